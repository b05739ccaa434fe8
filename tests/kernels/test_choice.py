"""Choosing kernels for a device, and running an accelerator's kernels on a CPU."""

import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora import device_memory
from jaxlora.kernels import Heads, Kernels, gpu, kernels_for, weights
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.kernels.gpu import GpuKernels, cudnn
from jaxlora.kernels.gpu.attention import attend_in_tiles
from jaxlora.models import loading
from jaxlora.objectives import DPO, SFT
from jaxlora.parallel.group import Group
from tests.kernels import flash
from tests.objectives.packed import assert_close, measure, pairs, tokens
from tests.tiny import tiny_model, trained_adapter, write_model

BF16 = jnp.dtype("bfloat16")
TEXTS = [{"input_ids": [5, 6, 7, *tokens(np.random.default_rng(seed), 5, 150)]} for seed in range(8)]


def card(version, limit=2**34):
    client, stats = types.SimpleNamespace(runtime_type="pjrt"), lambda: {"bytes_limit": limit}
    return types.SimpleNamespace(
        platform="gpu", compute_capability=version, device_kind="Some GPU", client=client, memory_stats=stats
    )


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr(gpu, "_known_options", lambda *_: ())
    monkeypatch.setattr(gpu, "find_fault", lambda *_: None)


@pytest.mark.parametrize(
    ("version", "width", "dtype", "attention", "warning"),
    [
        ("9.0", 256, BF16, "cudnn", ""),
        ("10.0", 256, BF16, "cudnn", ""),
        ("12.0", 256, BF16, "portable", "at most 128 wide on this card"),
        ("9.0", 128, np.dtype("float16"), "portable", ""),
        ("8.9", 128, BF16, "cudnn", ""),
        ("8.0", 256, BF16, "portable", "at most 128 wide on this card"),
        ("7.5", 64, BF16, "portable", "Some GPU has no bfloat16 arithmetic"),
        ("7.5", 64, np.dtype("float32"), "portable", ""),
        ("gfx942", 64, BF16, "portable", ""),
    ],
)
def test_the_choice_follows_the_target_card(no_probe, caplog, version, width, dtype, attention, warning):
    device = card(version)
    assert kernels_for(device).choose(device, [Heads(4, 2, width)], dtype) == GpuKernels(attention=attention)
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_float16_is_the_default_only_on_cards_without_bfloat16():
    found = [GpuKernels.default_dtype(card(version)) for version in ("7.0", "7.5", "8.0", "12.0", "gfx942")]
    assert found == ["float16"] * 2 + ["bfloat16"] * 3


@pytest.mark.parametrize("version", ["9.0", "7.5", "gfx942"])
def test_a_gpu_compiles_for_the_same_bits_unless_told_not_to(monkeypatch, no_probe, version):
    monkeypatch.setattr(gpu, "_known_options", lambda device, wanted: wanted)
    usual, fast = (GpuKernels.choose(card(version), [], BF16, **own) for own in ({}, {"deterministic": False}))
    assert dict(usual.compiler_options) == dict(fast.compiler_options) | {"xla_gpu_deterministic_ops": True}
    assert "xla_gpu_deterministic_ops" not in dict(fast.compiler_options) and usual.stored_name != fast.stored_name


def test_a_gpu_whose_fused_kernel_fails_falls_back_and_says_why(caplog):
    assert not gpu._can_fuse(jax.devices("cpu")[0], 9.0, Heads(2, 1, 16))
    assert "because cuDNN's kernel failed" in caplog.text


def test_compiler_options_leave_the_users_flags_alone_and_survive_an_unknown_one(monkeypatch, caplog):
    find, device = gpu._known_options.__wrapped__, jax.devices()[0]
    assert find(device, gpu._OPTIONS) == gpu._OPTIONS
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert find(device, gpu._OPTIONS) == gpu._OPTIONS[1:]
    assert find(device, (("xla_gpu_gone", True),)) == () and "xla_gpu_gone" in caplog.text


def test_a_model_from_a_gpu_gets_a_cpus_kernels_there():
    model = tiny_model().replace(kernels=GpuKernels(attention="cudnn"))
    assert model.for_device(jax.devices()[0]).kernels == CpuKernels()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A GPU's kernels, with cuDNN's arithmetic written out, and tiles so small that these rows have several."""
    monkeypatch.setattr(cudnn, "KERNEL", flash.KERNEL)
    monkeypatch.setattr(gpu, "attend_in_tiles", functools.partial(attend_in_tiles, tile=128))
    return GpuKernels(attention="cudnn", compiler_options=gpu._OPTIONS)


@pytest.mark.parametrize("config", [{}, {"model_type": "gemma3_text", "sliding_window": 70, "head_dim": 8}])
def test_a_gpus_bfloat16_step_is_near_the_float32_one(tmp_path, as_on_a_gpu, config):
    exact, half = (jl.load_model(write_model(tmp_path, **config), dtype=name) for name in ("float32", "bfloat16"))
    adapter = trained_adapter(exact)
    loss, gradient, _ = measure(SFT(), half.replace(kernels=as_on_a_gpu), adapter, TEXTS)
    expected, expected_gradient, _ = measure(SFT(), exact, adapter, TEXTS)
    assert loss != expected and loss == pytest.approx(expected, rel=5e-3)
    assert_close(gradient, expected_gradient, 0.05)


@pytest.mark.parametrize("lora", [{"rank_pattern": {"k_proj": 2}, "use_dora": True}, {"lora_dropout": 0.2}])
def test_a_gpus_float32_step_is_the_cpus(as_on_a_gpu, lora):
    model, ids = tiny_model(), np.random.default_rng(0).integers(0, 96, (2, 20))
    state = jl.init_state(model, trained_adapter(model, **lora), accumulate=2)
    found, expected = (
        jl.train_step(m, state, ids)[0].pending.acc_grads for m in (model.replace(kernels=as_on_a_gpu), model)
    )
    assert float(found.loss.total) == pytest.approx(float(expected.loss.total), rel=1e-5)
    assert_close(found.gradients.tensors(), expected.gradients.tensors())


def test_a_gpus_decoding_agrees_with_the_whole_sequence_also_inside_a_users_jit(tmp_path, as_on_a_gpu):
    model = jl.load_model(write_model(tmp_path), dtype="bfloat16")
    adapter, ids = trained_adapter(model), np.arange(3, 13)
    _, cache = jl.prefill(model.replace(kernels=as_on_a_gpu), ids[:-1], adapter=adapter)
    for logits in (jl.decode_step(cache, ids[-1])[0], jax.jit(lambda: jl.decode_step(cache, ids[-1])[0])()):
        np.testing.assert_allclose(logits, jl.forward(model, ids, adapter=adapter)[-1], atol=0.1)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_stack_filled_on_the_device_a_layer_at_a_time_is_the_same(tmp_path, monkeypatch, quantize):
    expected = jl.load_model(write_model(tmp_path), quantize=quantize)
    monkeypatch.setattr(loading, "kernels_for", lambda device: Kernels)
    model = jl.load_model(tmp_path, dtype="float32", quantize=quantize)
    assert model.kernels == Kernels() and model.fingerprint == expected.fingerprint


def test_hashing_reads_a_devices_stack_a_layer_at_a_time(monkeypatch):
    class OnDevice:
        values, nbytes = np.arange(24.0).reshape(4, 3, 2), 24 * 8

        def devices(self):
            return [card("9.0")]

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.values[index]

    monkeypatch.setattr(weights, "_PIECE_BYTES", 10)
    assert [piece.tolist() for piece in weights.host_pieces(OnDevice())] == OnDevice.values[:, None].tolist()


def test_weights_too_large_for_the_card_are_refused_before_they_are_read(tmp_path, monkeypatch, no_probe):
    (write_model(tmp_path) / "model.safetensors").unlink()
    monkeypatch.setattr(loading, "default_device", lambda: card("9.0", limit=1000))
    for name in device_memory.SHARE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(jl.InputError, match=r'MEM_FRACTION=0\.92 before JAX starts .* quantize="nf4"'):
        jl.load_model(tmp_path)


def test_running_out_of_memory_at_any_stage_gives_advice(tmp_path, monkeypatch):
    def exhausted(*args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    model, data = tiny_model(), jl.load_data(TEXTS)
    adapter, folder = trained_adapter(model), write_model(tmp_path)
    stages = {
        "loading": ("jaxlora.models.loading.read_site", lambda: jl.load_model(folder)),
        "making the optimiser": ("jaxlora.core.step.UpdateRule.start", lambda: jl.train(model, adapter, data)),
        "evaluating": ("jaxlora.parallel.group.Group.share", lambda: jl.evaluate(model, data)),
        "generating": ("jaxlora.inference.decoding.read_prompts", lambda: jl.generate(model, None, [1, 2])),
        "hashing": ("jaxlora.models.model.host_pieces", lambda: model.replace().fingerprint),
        "scoring": ("jaxlora.inference.scoring._read", lambda: jl.embed(model, None, TEXTS)),
        "merging": ("jaxlora.lora.apply._merge_site", lambda: jl.merge(model, adapter)),
    }
    for stage, (target, work) in stages.items():
        with monkeypatch.context() as patch, pytest.raises(jl.JaxloraError, match=f"ran out while {stage}.* To fit, "):
            patch.setattr(target, exhausted)
            work()


def test_devices_that_hold_their_thread_up_still_start_together(monkeypatch):
    both = threading.Barrier(2, timeout=20)

    def blocking(x):
        both.wait()
        return x + 1

    monkeypatch.setattr("jaxlora.parallel.group._single", lambda program: blocking)
    group = Group.of(2)
    assert group.fetch_all(group.run(abs, group.replicate(1), single_device=True, threaded=True)).tolist() == [2, 2]


@pytest.mark.optimised
def test_dpo_in_bfloat16_starts_each_epoch_at_ln_2(tmp_path):
    model = jl.load_model(write_model(tmp_path), dtype="bfloat16")
    records = [{name: ids * 4 for name, ids in record.items()} for record in pairs(count=12)]
    config = jl.TrainConfig(epochs=3, batch_size=4, learning_rate=1e-30, devices=1, progress=False)
    run = jl.train(model, trained_adapter(model), jl.load_data(records), config, objective=DPO(beta=1.0))
    assert [record["loss"] for record in run.history] == pytest.approx([np.log(2)] * 9, abs=1e-3)
