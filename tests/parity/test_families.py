"""Every family against transformers and PEFT, on models that transformers wrote."""

import functools
import types

import jax
import numpy as np
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.batch import Batch
from jaxlora.objectives import SFT
from tests.parity import reference

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 4 * reference.WINDOW))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = reference.write_reference(folder / "base", family, **reference.FAMILIES[family])
        tuned = reference.write_peft_adapter(theirs, folder / "adapter", r=4, lora_alpha=6, target_modules="all-linear")
        model = jl.load_model(folder / "base")
        adapter = jl.load_adapter(folder / "adapter", model)
        return types.SimpleNamespace(theirs=theirs, tuned=tuned, model=model, adapter=adapter)

    return write


@reference.quick_jit
@jax.value_and_grad
def loss_and_gradients(adapter, model, batch):
    return SFT()(model, adapter, batch, None).total


def forest(sequences, first_labels, length=64):
    """One row that holds each distinct prefix of the sequences once, in depth-first order."""
    prefixes = sorted({tuple(tokens[: i + 1]) for tokens in sequences for i in range(len(tokens))})
    ends = [1 + max(j for j, other in enumerate(prefixes) if other[: len(own)] == own) for own in prefixes]
    labels = [
        (prefixes.index(tuple(tokens[:i])), tokens[i])
        for tokens, first in zip(sequences, first_labels, strict=True)
        for i in range(first, len(tokens))
    ]

    def row(values, dtype=np.int32):
        return np.pad(np.array(values, dtype), (0, length - len(values)))[None]

    return Batch(
        **dict.fromkeys(Batch.__dataclass_fields__)
        | {
            "tokens": row([prefix[-1] for prefix in prefixes]),
            "positions": row([len(prefix) - 1 for prefix in prefixes]),
            "end": row([*ends, *range(len(ends) + 1, length + 1)]),
            "label_slot": row([slot for slot, _ in labels]),
            "label_token": row([token for _, token in labels]),
            "label_weight": row([1] * len(labels), np.float32),
        }
    )


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_logits_match_transformers(written, family):
    case = written(family)
    np.testing.assert_allclose(jl.forward(case.model, TOKENS), reference.logits(case.theirs, TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_a_packed_row_with_shared_prefixes_trains_as_peft_does_one_example_at_a_time(written, family):
    case = written(family)
    one, other = TOKENS.tolist()
    # The later branches lie further from their prefix in slots than in positions, and all outrun the window.
    sequences, first_labels = [one[:18], one[:7] + other[:9], one[:3] + other[10:18], other[2:16]], [7, 7, 1, 9]
    batch = forest(sequences, first_labels)
    loss, gradients = loss_and_gradients(case.adapter, case.model, batch)

    expected = reference.summed_loss(case.tuned, sequences, first_labels)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(case.tuned, expected))


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_transformers_loads_the_merged_export(written, family, tmp_path):
    case = written(family)
    jl.save_model(jl.merge(case.model, case.adapter), tmp_path)
    exported = reference.logits(reference.load_reference(tmp_path), TOKENS)
    np.testing.assert_allclose(exported, reference.logits(case.tuned, TOKENS), atol=1e-4)
    assert np.abs(exported - reference.logits(case.theirs, TOKENS)).max() > 0.1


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
    theirs = reference.write_reference(tmp_path, "gemma3_text", **reference.FAMILIES["gemma3_text"])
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
    batch = forest(TOKENS.tolist(), [1, 1])
    gradients = loss_and_gradients(adapter, model, batch)[1]
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, reference.summed_loss(tuned, TOKENS)))

    jl.save_model(reference.quick_jit(jl.merge)(model, adapter), tmp_path / "merged")
    merged = reference.logits(reference.load_reference(tmp_path / "merged"), TOKENS)
    np.testing.assert_allclose(merged, reference.logits(tuned, TOKENS), atol=1e-4)
