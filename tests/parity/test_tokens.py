"""Trained tokens, tied tables and resized vocabularies against PEFT."""

import copy
import json

import numpy as np
import pytest

pytest.importorskip("peft")

import jaxlora as jl
from tests import families
from tests.parity import reference

SIZE = 96
TABLES = ["embed_tokens", "lm_head"]
ROWS = {  # (tied, the vocabulary, the config)
    "tokens": (True, SIZE, {"trainable_token_indices": [70, 3]}),
    "tokens, untied": (False, SIZE, {"trainable_token_indices": [70, 3]}),
    "tokens by table": (True, SIZE, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 3]}}),
    "new tokens": (True, 98, {"trainable_token_indices": [3, 96, 97]}),
    "new tokens, untied": (False, 98, {"trainable_token_indices": {name: [96, 97] for name in TABLES}}),
}
CASES = ROWS | {
    "tied whole": (True, SIZE, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "tied factors": (True, SIZE, {"target_modules": ["q_proj", "lm_head"], "ensure_weight_tying": True}),
    "grown": (True, 98, {}),
    "grown, untied": (False, 98, {}),
    "grown, one trained": (False, 98, {"trainable_token_indices": [97]}),
    "grown, whole": (False, 98, {"modules_to_save": TABLES}),
    "grown, tied whole": (True, 98, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "grown, embedding whole": (True, 98, {"modules_to_save": ["embed_tokens"]}),
    "grown, factors": (False, 98, {"target_modules": ["q_proj", *TABLES], "use_dora": True}),
    "grown, head's factors": (True, 98, {"target_modules": ["q_proj", "lm_head"]}),
    "shrunk": (True, 90, {}),
}


def resized(base, size):
    base = copy.deepcopy(base)
    base.resize_token_embeddings(size, mean_resizing=False)
    return base


def tokens(size):
    drawn = np.random.default_rng(0).integers(0, size, (2, 12))
    return np.concatenate([drawn, [[3, 70, size - 1, size - 2, 4]] * 2], 1)


def written(folder, tied, size, config, family="llama"):
    options = families.FAMILIES[family] | {"tie_word_embeddings": tied}
    theirs = reference.write_reference(folder / "base", family, **options)
    theirs.name_or_path = theirs.config._name_or_path = str(folder / "base")
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | config
    tuned = reference.write_peft_adapter(resized(theirs, size), folder / "adapter", **config)
    model = jl.load_model(folder / "base")
    return theirs, tuned, model, jl.load_adapter(folder / "adapter", model)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_both_directions_and_after_a_merge(tmp_path, case):
    _, size, config = CASES[case]
    theirs, tuned, model, adapter = written(tmp_path, *CASES[case])
    ids = tokens(size)
    expected = reference.logits(tuned, ids)
    np.testing.assert_allclose(reference.quick_jit(jl.forward)(model, ids, adapter=adapter), expected, atol=1e-4)

    jl.save_adapter(adapter, tmp_path / "ours")
    back = reference.peft.PeftModel.from_pretrained(resized(theirs, size), tmp_path / "ours")
    np.testing.assert_allclose(reference.logits(back, ids), expected, atol=1e-4)
    reference.assert_same_tensors(jl.load_adapter(tmp_path / "ours", model).tensors(), adapter.tensors(), 0)

    jl.save_model(jl.merge(model, adapter), tmp_path / "merged")
    merged = reference.load_reference(tmp_path / "merged")
    np.testing.assert_allclose(reference.logits(merged, ids), expected, atol=1e-4)
    stays_tied = case in ("tokens", "new tokens", "grown", "shrunk") or "ensure_weight_tying" in config
    assert merged.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize(("case", "family"), [*((case, "llama") for case in ROWS), ("new tokens", "gemma2")])
def test_the_loss_and_the_rows_gradients_match(tmp_path, case, family):
    _, tuned, model, adapter = written(tmp_path, *CASES[case], family)
    sequences = tokens(CASES[case][1]).tolist()
    loss, gradients = reference.loss_and_gradients(adapter, model, reference.forest(sequences, [1, 1]))
    expected = reference.summed_loss(tuned, sequences)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, expected))


@pytest.mark.parametrize("shard", [False, True])
def test_rows_with_and_without_new_tokens_decode_together(tmp_path, shard):
    theirs, tuned, _, _ = written(tmp_path, *CASES["new tokens"])
    model = jl.load_model(tmp_path / "base", shard=shard, devices=3 if shard else None)
    adapter, prompts = jl.load_adapter(tmp_path / "adapter", model), [[5, 97, 3], [5, 8, 3]]
    answers = jl.generate(model, None, prompts, adapter=[adapter, None], max_new_tokens=6)
    for prompt, answer, own in zip(prompts, answers, (tuned, theirs), strict=True):
        assert reference.logits(own, [prompt + answer])[0, 2:-1].argmax(-1).tolist() == answer
    assert (
        shard or jl.generate(model, None, prompts, adapter=[adapter, None], max_new_tokens=6, batch_size=1) == answers
    )
    with pytest.raises(jl.InputError, match="outside the vocabulary of 96"):
        jl.generate(model, None, prompts, adapter=[None, adapter])
    jl.save_model(jl.merge(model, adapter), tmp_path / "merged")
    merged = reference.logits(reference.load_reference(tmp_path / "merged"), tokens(98))
    np.testing.assert_allclose(merged, reference.logits(tuned, tokens(98)), atol=1e-4)


def test_fields_that_only_say_how_training_began_are_passed_over(tmp_path):
    _, tuned, model, _ = written(tmp_path, True, SIZE, {})
    file = tmp_path / "adapter" / "adapter_config.json"
    extra = {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}, "unsloth_training_method": "lora"}
    file.write_text(json.dumps(json.loads(file.read_text()) | extra))
    found = jl.forward(model, tokens(SIZE), adapter=jl.load_adapter(file, model))
    np.testing.assert_allclose(found, reference.logits(tuned, tokens(SIZE)), atol=1e-4)


def test_a_resized_file_that_lacks_a_table_is_refused(tmp_path):
    with pytest.raises(jl.InputError, match=r"resized from 96 to 98.*save_embedding_layers"):
        written(tmp_path, False, 98, {"target_modules": ["lm_head"]})
