"""Every family against transformers and PEFT, on models that transformers wrote."""

import functools
import os
import re
import types

import numpy as np
import pytest

pytest.importorskip("peft")

import torch
from safetensors.numpy import load_file

import jaxlora as jl
from jaxlora.inference.decode_loop import Rules
from jaxlora.inference.decoding import Decoder, Shapes, Waiting
from jaxlora.inference.sampling import sampling
from jaxlora.lora.apply import bind
from jaxlora.models.default_lora import default_lora
from jaxlora.models.layers.layer import Sharing
from jaxlora.models.serving import Weights
from tests import families
from tests.parity import reference
from tests.tiny import trained_adapter

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 45))  # Longer than a window, and than a chunk of the delta rule.
# The slowest test takes one family of each kind. ALL_FAMILIES=1 in the environment makes it take them all.
ONE_OF_EACH = families.FAMILIES if os.environ.get("ALL_FAMILIES") else ["gpt2", "qwen3_5", "gpt_oss", "gemma4_text"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = reference.write_reference(folder / "base", family, **families.FAMILIES[family])
        towers = (
            {"exclude_modules": r".*(vision|visual|multi_modal).*"} if hasattr(theirs.config, "vision_config") else {}
        )
        config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
        tuned = reference.write_peft_adapter(theirs, folder / "adapter", **config, **towers)
        model = jl.load_model(folder / "base")
        adapter = jl.load_adapter(folder / "adapter", model)
        return types.SimpleNamespace(
            theirs=theirs, tuned=tuned, model=model, adapter=adapter, folder=folder, config=config
        )

    return write


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logits_match_transformers(written, family):
    case = written(family)
    np.testing.assert_allclose(
        reference.quick_jit(jl.forward)(case.model, TOKENS), reference.logits(case.theirs, TOKENS), atol=1e-4
    )


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_packed_row_with_shared_prefixes_trains_as_peft_does_one_example_at_a_time(written, family):
    case = written(family)
    one, other = TOKENS.tolist()
    # The later branches lie further from their prefix in slots than in positions, and all outrun the window.
    sequences = [one, one[:7] + other[:30], one[:36] + other[10:18], one[:3] + other[5:13], other[2:16]]
    first_labels = [7, 7, 30, 1, 9]
    batch = reference.forest(sequences, first_labels)
    loss, gradients = reference.loss_and_gradients(case.adapter, case.model, batch)

    expected = reference.summed_loss(case.tuned, sequences, first_labels)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(case.tuned, expected))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_cached_logits_match_before_across_and_beyond_the_window(written, family):
    case = written(family)
    expected, lengths = reference.logits(case.tuned, TOKENS), np.array([2 + (case.model.config.long_after or 0), 34])
    prompts = [row[:length] for row, length in zip(TOKENS, lengths, strict=True)]
    logits, cache = jl.prefill(case.model, prompts, adapter=case.adapter, capacity=48)
    for step in range(2 * families.WINDOW):
        np.testing.assert_allclose(logits, expected[[0, 1], lengths + step - 1], atol=1e-4)
        logits, cache = jl.decode_step(cache, TOKENS[[0, 1], lengths + step])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_all_linear_means_what_it_does_in_peft_which_loads_the_adapter(written, family, tmp_path):
    case = written(family)
    new = jl.init_adapter(case.model, jl.LoraConfig(**case.config))
    assert new.targets == case.adapter.targets
    assert bool(default_lora(case.model.config).rank_pattern) == bool(new.config.rank_pattern)
    jl.save_adapter(new.replace(weights=case.adapter.weights), tmp_path)
    loaded = reference.load_reference(case.folder / "base", tmp_path)
    np.testing.assert_allclose(reference.logits(loaded, TOKENS), reference.logits(case.tuned, TOKENS), atol=1e-6)


@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", "q_proj"), ("deepseek_v3", "shared_experts.down_proj")])
def test_peft_loads_the_default_adapter_whose_experts_share_its_rank(written, family, name, tmp_path):
    case = written(family)
    config = default_lora(case.model.config)
    adapter = trained_adapter(
        case.model, r=16, lora_alpha=32, rank_pattern=config.rank_pattern, alpha_pattern=config.alpha_pattern
    )
    for end, rank in {name: 16, "gate_up_proj": 32 // case.theirs.config.num_experts_per_tok}.items():
        found = {(each.ranks[0], each.scales[0]) for each in adapter.targets if each.site.name.endswith(end)}
        assert found == {(rank, 2)}
    jl.save_adapter(adapter, tmp_path)
    expected = reference.logits(reference.load_reference(case.folder / "base", tmp_path), TOKENS)
    np.testing.assert_allclose(
        reference.quick_jit(jl.forward)(case.model, TOKENS, adapter=adapter), expected, atol=1e-4
    )


@pytest.mark.parametrize("family", families.FAMILIES)
def test_transformers_loads_the_merged_export(written, family, tmp_path):
    case = written(family)
    jl.save_model(reference.quick_jit(jl.merge)(case.model, case.adapter), tmp_path)
    before, after = (load_file(folder / "model.safetensors") for folder in (case.folder / "base", tmp_path))
    assert before.keys() == after.keys()
    assert all(
        np.array_equal(before[name], after[name]) for name in before if re.search("vision|visual|multi_modal", name)
    )
    exported = reference.logits(reference.load_reference(tmp_path), TOKENS)
    np.testing.assert_allclose(exported, reference.logits(case.tuned, TOKENS), atol=1e-4)
    assert np.abs(exported - reference.logits(case.theirs, TOKENS)).max() > 0.1


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_quantised_sharded_base_trains_generates_and_merges_as_peft_does_on_its_weights(written, family, tmp_path):
    case = written(family)
    model = jl.load_model(case.folder / "base", quantize="nf4", shard=True, devices=2)
    jl.save_model(model, tmp_path / "expanded")
    tuned = reference.load_reference(tmp_path / "expanded", case.folder / "adapter")
    sequences = [TOKENS[0, :20].tolist(), [*TOKENS[0, :7], *TOKENS[1, :9]], TOKENS[1].tolist()]
    data = jl.load_data([{"input_ids": list(map(int, tokens))} for tokens in sequences], None)
    config = jl.TrainConfig(batch_size=3, steps=1, progress=False, row_length=64)
    (first,) = jl.train(model, case.adapter, data, config).history
    loss = reference.summed_loss(tuned, sequences) / sum(len(tokens) - 1 for tokens in sequences)
    norm = np.sqrt(sum(np.square(each).sum() for each in reference.gradients(tuned, loss).values()))
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)

    prompts = [TOKENS[0, :12].tolist(), TOKENS[1, :10].tolist()]
    for prompt, answer in zip(
        prompts, jl.generate(model, None, prompts, adapter=case.adapter, max_new_tokens=4), strict=True
    ):
        assert reference.logits(tuned, [prompt + answer])[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer
    jl.save_model(jl.merge(model, case.adapter), tmp_path / "merged")
    merged = reference.logits(reference.load_reference(tmp_path / "merged"), TOKENS)
    np.testing.assert_allclose(merged, reference.logits(tuned, TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3"])
def test_a_reward_adapter_scores_alike_in_peft(written, family, tmp_path):
    case = written(family)
    adapter = trained_adapter(case.model, task_type="SEQ_CLS")
    jl.save_adapter(adapter, tmp_path)
    kind = reference.transformers.AutoModelForSequenceClassification
    theirs = reference.load_reference(case.folder / "base", tmp_path, kind=kind, num_labels=1)
    tokens = TOKENS[0, :20].tolist()
    np.testing.assert_allclose(
        jl.score(case.model, None, [tokens], adapter=adapter), reference.logits(theirs, [tokens])[0], atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sharded_files_of_each_precision_are_read_exactly(tmp_path, dtype):
    theirs = reference.write_reference(tmp_path / "whole").to(dtype)
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    model = jl.load_model(tmp_path / "shards")
    expected = reference.logits(reference.load_reference(tmp_path / "shards"), TOKENS)
    np.testing.assert_allclose(jl.forward(model, TOKENS), expected, atol=1e-4)


def test_transformers_loads_a_sharded_half_precision_export(written, tmp_path, monkeypatch):
    case = written("qwen2")
    monkeypatch.setattr("jaxlora.models.saving._SHARD_BYTES", 10_000)
    jl.save_model(case.model, tmp_path, dtype="bfloat16")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    exported = reference.transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for name, tensor in case.theirs.state_dict().items():
        torch.testing.assert_close(exported[name], tensor.bfloat16(), rtol=0, atol=0)


def test_bfloat16_compute_is_as_close_to_float32_as_it_is_in_transformers(tmp_path):
    theirs = reference.write_reference(tmp_path, "gemma3_text", **families.FAMILIES["gemma3_text"])
    exact = reference.logits(theirs, TOKENS)
    with torch.no_grad():
        their_logits = theirs.bfloat16()(torch.tensor(TOKENS)).logits.float().numpy()
    our_logits = jl.forward(jl.load_model(tmp_path, dtype="bfloat16"), TOKENS)
    assert np.linalg.norm(our_logits - exact) < 1.5 * np.linalg.norm(their_logits - exact)


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_qlora_trains_as_peft_does_on_the_expanded_weights(tmp_path, scheme):
    reference.write_reference(tmp_path / "base", "qwen2")
    model = jl.load_model(tmp_path / "base", quantize=scheme)
    jl.save_model(model, tmp_path / "expanded")
    config = {"r": 4, "target_modules": "all-linear", "use_dora": scheme == "int8"}
    tuned = reference.write_peft_adapter(reference.load_reference(tmp_path / "expanded"), tmp_path / "a", **config)
    adapter = jl.load_adapter(tmp_path / "a", model)
    batch = reference.forest(TOKENS.tolist(), [1, 1])
    gradients = reference.loss_and_gradients(adapter, model, batch)[1]
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, reference.summed_loss(tuned, TOKENS)))

    jl.save_model(reference.quick_jit(jl.merge)(model, adapter), tmp_path / "merged")
    merged = reference.logits(reference.load_reference(tmp_path / "merged"), TOKENS)
    np.testing.assert_allclose(merged, reference.logits(tuned, TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", dict.fromkeys([*ONE_OF_EACH, "deepseek_v3", "qwen4_moe"]))
def test_answers_that_share_their_prompts_keys_have_pefts_log_probabilities(written, family):
    case, prompts = written(family), [TOKENS[0, :19].tolist(), TOKENS[1, :4].tolist()]
    if case.model.config.long_after:
        pytest.skip("long RoPE shares nothing")
    bound, shapes = bind(case.model, case.adapter), Shapes(4, 9, 1, (32,), Sharing(2, 32))
    rules = Rules(sampling(1.0, None, None), np.zeros(96, bool), np.uint32(0), np.uint32(0))
    decoder = Decoder(case.model, bound, Weights(case.model, bound), shapes, rules)
    pieces = list(decoder.run([Waiting(n, tuple(prompts[n // 2])) for n in range(4)], 9))
    for number in range(4):
        prompt, own = prompts[number // 2], [piece for piece in pieces if piece.number == number]
        answer = [token for piece in own for token in piece.tokens]
        expected = torch.tensor(reference.logits(case.tuned, [prompt + answer])[0, len(prompt) - 1 : -1]).log_softmax(
            -1
        )
        np.testing.assert_allclose(np.concatenate([x.logprobs for x in own]), expected[range(9), answer], atol=1e-4)
