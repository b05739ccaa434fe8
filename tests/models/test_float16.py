"""Models that compute in float16, whose residual stream is float32."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxlora as jl
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.objectives import SFT
from tests.models.test_blocks import EXPERTS
from tests.objectives.packed import assert_close, measure, tokens
from tests.tiny import trained_adapter, write_model

TEXTS = [{"input_ids": [5, 6, 7, *tokens(np.random.default_rng(seed), 5, 14)]} for seed in range(4)]
GEMMA = {"model_type": "gemma3_text", "sliding_window": 6, "head_dim": 8}


def scale(folder, factors):
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        tensors[name] = tensors[name] * next((by for part, by in factors.items() if part in name), 1)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("config", "factors"),
    [
        (GEMMA, {"0.post_feedforward_layernorm": 2e5, "0.post_attention_layernorm": 2e5}),
        ({}, {"0.mlp.up_proj": 100, "0.mlp.down_proj": 1e4}),
        (EXPERTS, {}),
    ],
    ids=["large norms", "a large product", "experts"],
)
def test_logits_and_decoding_are_near_float32_where_the_residual_stream_outgrows_float16(tmp_path, config, factors):
    folder, ids = scale(write_model(tmp_path, **config), factors), np.arange(3, 15)
    exact, half = (jl.load_model(folder, dtype=name) for name in ("float32", "float16"))
    half, adapter = half.replace(kernels=GpuKernels()), trained_adapter(exact)
    expected = jl.forward(exact, ids, adapter=adapter)
    np.testing.assert_allclose(jl.forward(half, ids, adapter=adapter), expected, atol=0.02)
    logits, _ = jl.decode_step(jl.prefill(half, ids[:-1], adapter=adapter)[1], ids[-1])
    np.testing.assert_allclose(logits, expected[-1], atol=0.02)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_steps_gradients_are_near_float32_and_no_weight_is_multiplied_in_float32(tmp_path, quantize):
    exact, half = (jl.load_model(write_model(tmp_path), dtype=n, quantize=quantize) for n in ("float32", "float16"))
    half, adapter = half.replace(kernels=GpuKernels()), trained_adapter(exact)
    (loss, gradient, _), (expected, expected_gradient, _) = (measure(SFT(), m, adapter, TEXTS) for m in (half, exact))
    assert loss != expected and loss == pytest.approx(expected, rel=1e-3)
    assert_close(gradient, expected_gradient, 0.01)
    program = jax.jit(jax.grad(lambda own: jl.forward(half, np.arange(9), adapter=own).sum())).lower(adapter).as_text()
    products = [line.rpartition(" : ")[2].partition(" -> ")[0] for line in program.splitlines() if "dot_gen" in line]
    assert len(products) > 30 and not [operands for operands in products if "f32" in operands]


def test_a_weight_that_float16_cannot_hold_is_refused(tmp_path):
    with pytest.raises(jl.InputError, match=r'down_proj holds .* dtype="float32"'):
        jl.load_model(scale(write_model(tmp_path), {"down_proj": 1e6}), dtype="float16")
