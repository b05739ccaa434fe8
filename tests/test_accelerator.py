"""The accelerator path: what a CPU can check of it, and with `pytest -m gpu` the rest."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.batch import Layout
from jaxlora.kernels import Heads, Kernels
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.kernels.gpu import GpuKernels, cudnn, probe
from jaxlora.kernels.mask import Mask
from jaxlora.lora.adapter import Adapter
from jaxlora.models.families import read_config
from jaxlora.objectives import DPO, SFT, Reward
from tests.objectives.packed import assert_close, measure, micro_batches, pairs, tokens
from tests.tiny import tiny_model, trained_adapter, write_model

WIDER = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256}  # cuDNN refuses very narrow heads.
LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
TEXTS = [{"input_ids": [5, 6, 7, *tokens(np.random.default_rng(seed), 5, 50)]} for seed in range(8)]
gpu = pytest.mark.gpu


def gradient_of(objective):
    return jax.jit(jax.grad(lambda adapter, model, batch: objective(model, adapter, batch, jax.random.key(0)).total))


def assert_bfloat16_is_near_float32(folder, kernels=None):
    """Both read weights that are already rounded, as published ones are, so that only the arithmetic differs."""
    jl.save_model(jl.load_model(folder, dtype="float32"), folder / "rounded", dtype="bfloat16")
    exact, half = (jl.load_model(folder / "rounded", dtype=dtype) for dtype in ("float32", "bfloat16"))
    half = half.replace(kernels=kernels or half.kernels)
    adapter = trained_adapter(exact)
    (loss, gradient, _), (expected, expected_gradient, _) = (measure(SFT(), m, adapter, TEXTS) for m in (half, exact))
    assert loss != expected
    assert loss == pytest.approx(expected, rel=5e-3)
    assert_close(gradient, expected_gradient, 0.05)


def test_bfloat16_loss_and_gradient_are_near_float32(tmp_path):
    assert_bfloat16_is_near_float32(write_model(tmp_path), Kernels())


@pytest.mark.parametrize("objective", [SFT(), DPO(), Reward()], ids=["sft", "dpo", "reward"])
def test_the_step_lowers_for_cuda_with_cudnn_and_bfloat16_products(tmp_path, objective):
    model = jl.load_model(write_model(tmp_path), dtype="bfloat16").replace(kernels=GpuKernels(attention="cudnn"))
    adapter = trained_adapter(model, lora_dropout=0.1, task_type="SEQ_CLS" if objective == Reward() else None)
    batch = micro_batches(TEXTS if objective == SFT() else pairs())[0]
    state = jl.init_state(model, adapter, objective=objective)

    def step(weights, batch):
        return jl.train_step(model.replace(weights=weights), state, batch)[0].adapter.weights

    lowered = jax.jit(step).trace(model.weights, batch).lower(lowering_platforms=("cuda",))
    lines = lowered.as_text().splitlines()
    products = [line.partition("->")[0] for line in lines if "dot_general" in line]
    assert sum("bf16>" in line for line in products) >= 40
    assert sum("f32>" in line for line in products) == 3 * (objective == Reward())  # A reward's head has three.
    assert sum("cudnn$fmhaScaleBiasSoftmaxBackward" in line for line in lines) == 1
    assert {output.dtype.name for output in jax.tree.leaves(lowered.out_info)} == {"float32"}


def test_an_8b_model_compiles_from_shapes_and_its_scratch_is_linear_in_length():
    config = read_config(LLAMA_8B, "config")

    def shaped(site, shape, dtype):
        return jax.ShapeDtypeStruct(shape if site.layers is None else (site.layers, *shape), dtype)

    # In float32, because XLA widens bfloat16 weights for a CPU and would count those copies.
    weights = {site.name: {"weight": shaped(site, site.shape, jnp.float32)} for site in config.stored_sites}
    model = jl.Model(weights, config, remat="full")
    factors = {
        site.name: {
            "A": shaped(site, (16, site.shape[1]), "float32"),
            "B": shaped(site, (site.shape[0], 16), "float32"),
        }
        for site in config.sites
        if site.kind == "linear"
    }
    adapter = Adapter(factors, jl.LoraConfig(r=16, target_modules="all-linear"), config.sites)
    assert 8.0e9 < model.parameter_count() < 8.1e9

    def scratch(length):
        (batch,) = micro_batches([{"input_ids": [1] * length}], Layout(row_length=length))
        return gradient_of(SFT()).lower(adapter, model, batch).compile().memory_analysis().temp_size_in_bytes

    short, long = scratch(4096), scratch(8192)
    assert long < 2.1 * short
    assert long < 16e9


@gpu
def test_gpu_default_is_bfloat16_with_fused_attention_and_is_near_float32(tmp_path):
    if float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("this card has no bfloat16")
    model = jl.load_model(write_model(tmp_path, **WIDER))
    assert probe.find_fault(cudnn.KERNEL, Heads(4, 2, 64), jax.devices()[0]) is None
    assert (model.dtype, model.kernels.attention) == (jnp.bfloat16, "cudnn")
    assert_bfloat16_is_near_float32(tmp_path)


@gpu
@pytest.mark.parametrize(("trials", "length", "window"), [(3, 2048, None), (1, 12500, None), (2, 12500, 5000)])
def test_gpu_fused_attention_matches_the_portable_kernel_at_real_sizes(trials, length, window):
    random, slots = np.random.default_rng(0), np.arange(length)[None]
    fork, second = length // 2, length * 3 // 4  # A prompt with two answers.
    end = np.where((slots >= fork) & (slots < second), second, length)
    mask = Mask(end, np.where(slots < second, slots, slots - second + fork), window)
    shapes = [(128**-0.5, 8), (1, 2), (1, 2), (1, 8)]
    arrays = [random.normal(0, scale, (trials, 1, length, heads, 128)).astype(jnp.bfloat16) for scale, heads in shapes]
    fused, portable = (
        jax.jit(functools.partial(probe.both_passes, kernels.attend))(mask, *arrays)
        for kernels in (GpuKernels(attention="cudnn"), Kernels())
    )
    for ours, theirs in zip(*jax.tree.map(np.float32, (fused, portable)), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


@gpu
@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_gpu_float32_matches_the_cpu(tmp_path, quantize):
    model = jl.load_model(write_model(tmp_path), dtype="float32", quantize=quantize)
    adapter = trained_adapter(model)
    loss, gradient, _ = measure(SFT(), model, adapter, TEXTS)
    on_cpu = jax.device_put((model.replace(kernels=CpuKernels()), adapter), jax.devices("cpu")[0])
    expected, expected_gradient, _ = measure(SFT(), *on_cpu, TEXTS)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert_close(gradient, expected_gradient, 1e-3)


@gpu
def test_gpu_cache_matches_the_full_pass():
    model, ids = tiny_model(), np.arange(3, 13)
    logits, cache = jl.prefill(model, ids[:6])
    for token in ids[6:]:
        logits, cache = jl.decode_step(cache, token)
    np.testing.assert_allclose(logits, jl.forward(model, ids)[-1], atol=0.1)


@gpu
def test_gpu_value_function_trains_there_from_host_samples():
    value = jl.OnlineValueFunction(64)
    for reward, sample in enumerate(np.random.default_rng(0).normal(size=(3, 64))):
        value.train_on(sample, reward)
    assert value.last_train_device == "gpu"


@gpu
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_gpu_float16_trains_as_float32_does(tmp_path, quantize):
    config, folder = jl.TrainConfig(steps=4, batch_size=4, learning_rate=1e-3), write_model(tmp_path, **WIDER)
    half, exact = (
        jl.train(model, trained_adapter(model), jl.load_data(TEXTS), config).history
        for model in (jl.load_model(folder, dtype=dtype, quantize=quantize) for dtype in ("float16", "float32"))
    )
    assert half[-1]["skipped"] == 0 and half[-1]["loss_scale"] > 1
    for name, tolerance in (("loss", 2e-3), ("grad_norm", 0.02)):
        assert [each[name] for each in half] == pytest.approx([each[name] for each in exact], rel=tolerance)


@gpu
@pytest.mark.parametrize(("objective", "dtype"), [("sft", "float16"), ("sft", ""), ("dpo", ""), ("reward", "")])
def test_gpu_resume_gives_the_unbroken_runs_bytes_with_no_setting(tmp_path, objective, dtype):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, TEXTS if objective == "sft" else pairs(count=8))))
    # Each process compiles afresh, since a timing while compiling is one way for bits to differ.
    script = (
        "import sys, jax, jaxlora as jl; jax.config.update('jax_enable_compilation_cache', False);"
        "_, base, data, objective, dtype, out, steps = sys.argv;"
        "m = jl.load_model(base, dtype=dtype or None); a = jl.init_adapter(m, jl.LoraConfig(lora_dropout=0.1));"
        "c = jl.TrainConfig(steps=int(steps), batch_size=4, learning_rate=1e-2, out=out);"
        "jl.train(m, a, jl.load_data(data, None), c, objective=objective)"
    )
    command = [sys.executable, "-c", script, write_model(tmp_path / "base", **WIDER), data, objective, dtype]
    for out, steps in (("whole", "6"), ("broken", "3"), ("broken", "6")):
        subprocess.run([*command, tmp_path / out, steps], check=True)
    whole, broken = (tmp_path / out / "adapter" / "adapter_model.safetensors" for out in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()
