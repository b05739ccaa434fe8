"""Whole models with a GPU's kernels, run on a CPU in float32, against the CPU's own."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference import decode_loop
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.models import cache
from jaxlora.objectives import DPO, SFT
from tests.models.test_blocks import DELTA, EXPERTS, INDEXED, LATENT
from tests.objectives.packed import assert_close, measure, pairs
from tests.tiny import tiny_model, trained_adapter, write_model

MANY_EXPERTS = EXPERTS | {"num_experts": 16}
WINDOWS = {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 5, "sliding_window_pattern": 3}
WINDOWS |= {"num_hidden_layers": 8}
HYBRID = DELTA | {"num_hidden_layers": 7, "full_attention_interval": 3}
OSS = {"model_type": "gpt_oss", "head_dim": 8, "num_experts": 8, "num_experts_per_tok": 2, "sliding_window": 6}


class SmallChunks(GpuKernels):
    delta_chunk = 16


@pytest.mark.parametrize("config", [HYBRID, MANY_EXPERTS], ids=["hybrid", "experts"])
def test_a_step_on_rows_with_shared_prefixes_and_padding(config):
    model, layout = tiny_model(**config), jl.Layout(row_length=256)
    adapter = trained_adapter(model)
    if "num_experts" in config:  # A router that sends most tokens to the same experts, which takes further rounds.
        table = model.weights["model.embed_tokens"]["weight"]
        model = model.with_modules({"model.embed_tokens": {"weight": table + 0.5}})
    (loss, gradient, _), (expected, expected_gradient, _) = (
        measure(DPO(), each, adapter, pairs(), layout=layout) for each in (model.replace(kernels=SmallChunks()), model)
    )
    assert loss == pytest.approx(expected, rel=1e-4)
    assert_close(gradient, expected_gradient, 1e-3)


@pytest.mark.parametrize(
    "config", [{}, MANY_EXPERTS, {"model_type": "gpt_neox"}], ids=["dense", "experts", "side by side"]
)
def test_an_mlp_in_chunks_and_inputs_on_the_host_change_no_gradient(config):
    model, records = tiny_model(**config), [{"input_ids": list(range(3, 53))}]
    lean, adapter = model.replace(kernels=GpuKernels(mlp_chunk=24), remat="offload"), trained_adapter(model)
    (loss, gradient, _), (expected, expected_gradient, _) = (measure(SFT(), m, adapter, records) for m in (lean, model))
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_close(gradient, expected_gradient, 1e-3)


@pytest.mark.optimised
def test_in_bfloat16_the_gradients_of_many_chunks_are_added_in_float32(tmp_path):
    model = jl.load_model(write_model(tmp_path, num_hidden_layers=1), dtype="bfloat16")
    adapter, ids = trained_adapter(model, target_modules=["up_proj"]), np.full(512, 7)
    gradient = jax.jit(jax.grad(lambda own, model: jl.forward(model, ids, adapter=own)[:, 0].sum()))
    found, expected = (
        gradient(adapter, model.replace(kernels=GpuKernels(mlp_chunk=size), remat="offload")).tensors()
        for size in (1, 512)
    )
    assert_close(found, expected, 0.02)  # In bfloat16, a sum of equal terms stops growing after about 256.


@pytest.mark.parametrize(
    ("config", "quantize"),
    [(WINDOWS, None), (HYBRID, None), (OSS, "nf4"), (LATENT, "nf4"), (INDEXED, None)],
    ids=["windows", "hybrid", "nf4 experts with biases", "nf4 latent attention", "indexer"],
)
def test_generation_follows_the_whole_sequence_as_the_reach_grows(tmp_path, monkeypatch, config, quantize):
    model = jl.load_model(write_model(tmp_path, **config), quantize=quantize)
    adapter, prompts = trained_adapter(model), [[5, 6, 7], list(range(9, 30)), [11, 3], [8] * 9]
    reaches, advance = [], decode_loop.advance_rows
    monkeypatch.setattr(decode_loop, "advance_rows", lambda *given: reaches.append(given[-1]) or advance(*given))
    monkeypatch.setattr(cache, "_EMPTY_SHARE", 0)
    on_gpu = model.replace(kernels=SmallChunks())
    answers = jl.generate(on_gpu, None, prompts, adapter=adapter, max_new_tokens=20, batch_size=2)
    assert set(reaches) == {32, 64}
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = jl.forward(model, np.pad(prompt + answer, (0, 21 - len(prompt))), adapter=adapter)
        assert logits.argmax(-1)[len(prompt) - 1 : len(prompt) + 19].tolist() == answer


@pytest.mark.parametrize("kernels", [None, GpuKernels()], ids=["cpu", "gpu"])
def test_a_windows_cache_is_as_long_as_the_window(kernels):
    model = tiny_model(**WINDOWS)
    model, ids = dataclasses.replace(model, kernels=kernels or model.kernels), np.arange(3, 20)
    _, held = jl.prefill(model, ids[:8], capacity=100)
    size = sum(each.nbytes for each in jax.tree.leaves(held._kv_cache.states))
    assert size == cache.cache_bytes(model, 1, 100) == (6 * 5 + 2 * 100) * 2 * 2 * 8 * 4
    for token, expected in zip(ids[8:], jl.forward(model, ids)[8:], strict=True):
        logits, held = jl.decode_step(held, token)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
