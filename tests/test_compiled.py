"""Steps compiled for an H100 by XLA's real GPU compiler, which needs no GPU. `make test-compiled` runs these."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxlora as jl
from bench import hlo
from jaxlora.device_memory import bytes_of
from jaxlora.kernels.gpu.cards import CARDS, compiling_offline, described_devices
from jaxlora.lora.adapter import outline_adapter
from jaxlora.lora.apply import bind
from jaxlora.models import cache
from jaxlora.models.decoder import with_rounded_factors
from jaxlora.models.loading import outline_model
from jaxlora.models.serving import Weights
from jaxlora.parallel.group import OutlineGroup

pytestmark = pytest.mark.compiled

# No two sizes are alike, so that an array's shape says what it is.
LAYERS, WIDTH, INNER, VOCABULARY, LENGTH = 7, 768, 2304, 5000, 640
CONFIG = {"model_type": "llama", "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": INNER}
CONFIG |= {"vocab_size": VOCABULARY, "num_attention_heads": 6, "num_key_value_heads": 2}
CONFIG |= {"max_position_embeddings": 32768}
MATRICES = [(WIDTH, WIDTH)] * 2 + [(256, WIDTH)] * 2 + [(INNER, WIDTH)] * 3
LORA = jl.LoraConfig(r=16, target_modules="all-linear")
FEW = jl.LoraConfig(target_modules=["v_proj"])  # It compiles sooner, where the adapter is not the point.
ONCE = {"label_chunks": 1, "whole_tiles": 1, "masked_tiles": 1, "expert_rounds": 1, "pair_rounds": 1}


@pytest.fixture(autouse=True)
def uncached():
    with compiling_offline():
        yield


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def planned(folder, length=LENGTH, devices=1, remat=None, gpu="h100", **options):
    config = jl.TrainConfig(batch_size=devices, devices=devices, remat=remat)
    return jl.plan(folder, config=config, length=length, gpu=gpu, **options)


def launches(kernels, target):
    return sum(kernel.times * len(kernel.calls(target)) for kernel in kernels)


def is_base(array, layers=1):
    """Whether `array` holds as much as a frozen matrix, or a stack of `layers`, in whatever shape or packing."""
    sizes = {rows * columns // packed for rows, columns in [*MATRICES, (VOCABULARY, WIDTH)] for packed in (1, 2)}
    return array.size / layers in sizes


def written(kernels):
    """What kernels write, less cuBLAS's workspace. An asynchronous copy lists its operands before its result."""
    return [
        array
        for kernel in kernels
        for array in kernel.op.results[-2 if kernel.is_async_copy else 0 :]
        if array.dtype != "s8"
    ]


def assert_base_is_read_in_place_as_bfloat16(kernels, *, quantized=False):
    operands = [each.results[0] for kernel in kernels for call in kernel.calls("cublas") for each in call.operands[:2]]
    assert {array.dtype for array in operands if is_base(array)} == {"bf16"}
    assert not [op for kernel in kernels for op in kernel.inner if op.code == "dot"]
    assert not [array for array in written(kernels) if is_base(array, LAYERS)]
    assert {array.dtype for array in written(kernels) if is_base(array)} == ({"bf16"} if quantized else set())


@pytest.mark.parametrize(
    ("options", "devices"),
    [({}, 1), ({"objective": "dpo"}, 8), ({"objective": "reward"}, 8), ({"quantize": "nf4"}, 8)],
    ids=["sft on one", "dpo on eight", "reward on eight", "qlora on eight"],
)
def test_a_step_runs_fused_attention_and_each_product_once(tmp_path, options, devices):
    plan = planned(write_config(tmp_path), devices=devices, **options)
    assert (plan.fits, plan.attention, plan.remat, plan.devices) == (True, "cudnn", "matmuls", devices)
    kernels = hlo.kernels(plan.hlo, ONCE)
    assert (launches(kernels, r"fmha\w+Softmax$"), launches(kernels, "fmha.*Backward")) == (LAYERS, LAYERS)
    for call in (call for kernel in kernels for call in kernel.calls("fmha")):
        assert '"mask_type": "CAUSAL"' in call.attributes
        assert len(call.results) == (4 if "Backward" in call.attributes else 3), "the bias has no gradient"
    assert_base_is_read_in_place_as_bfloat16(kernels, quantized="quantize" in options)
    head = 0 if options.get("objective") == "reward" else VOCABULARY * WIDTH
    needed = 4 * plan.row_lengths[-1] * (LAYERS * sum(rows * columns for rows, columns in MATRICES) + head)
    assert needed <= hlo.product_flops(kernels) < 1.1 * needed
    assert not any(name in plan.hlo for name in ("all-reduce", "all-gather", "collective-permute"))
    assert all(name in plan.hlo for name in ("embedding", "norm", "rope", "attention", "activation", "mlp.up_proj"))


@pytest.mark.parametrize(
    ("changes", "objective"),
    [({}, "sft"), ({"model_type": "gemma3_text", "sliding_window": 1024, "head_dim": 256}, "dpo")],
    ids=["one example", "a shared prompt, windows and wide heads"],
)
def test_a_long_row_has_no_square_array(tmp_path, changes, objective):
    length = 16384 if objective == "sft" else 8192
    plan = planned(write_config(tmp_path, **changes), length, objective=objective, lora=FEW)
    assert plan.attention == "cudnn" and plan.row_lengths == [16384]
    arrays = [array for ops in hlo.parse(plan.hlo).values() for op in ops for array in op.results]
    assert not [array for array in arrays if sum(size > 5000 for size in array.shape) > 1]
    assert max(array.size for array in arrays if array.shape[-2:] == (4096, 4096)) <= 16384 * 4096
    # For each of four tiles: the diagonal, then the loops over whole and over masked tiles, each counted once.
    assert launches(hlo.kernels(plan.hlo, ONCE), r"fmha\w*Softmax$") == 4 * 3 * LAYERS


def test_under_vmap_trials_join_the_rows_of_one_call(tmp_path):
    (device,) = described_devices("h100", 1)
    model = outline_model(write_config(tmp_path), device, dtype=None, quantize=None, revision=None)
    trials = jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), outline_adapter(model, FEW))
    gradient = jax.grad(lambda adapter, model, ids: jl.forward(model, ids, adapter=adapter).sum())
    arguments = OutlineGroup((device,)).share((trials, model, np.zeros((2, LENGTH), np.int32)))
    text = jax.jit(jax.vmap(gradient, (0, None, None))).lower(*arguments).compile().as_text()
    calls = [call for kernel in hlo.kernels(text, {}) for call in kernel.calls("fmha")]
    assert len(calls) == 2 and {each.results[0].shape[0] for call in calls for each in call.operands} == {6}


@pytest.mark.parametrize(("devices", "rows", "quantize"), [(1, 1, None), (1, 16, "int8"), (8, 16, None)])
def test_decoding_copies_neither_weights_nor_the_cache(tmp_path, devices, rows, quantize):
    group = OutlineGroup(described_devices("h100", devices))
    options = {"dtype": None, "quantize": quantize, "revision": None, "mesh": group.mesh if devices > 1 else None}
    model = outline_model(write_config(tmp_path), group.devices[0], **options)
    bound = group.share(
        jax.eval_shape(lambda m, own: with_rounded_factors(m, bind(m, own)), model, outline_adapter(model, LORA))
    )
    weights = Weights(model if devices > 1 else group.share(model), bound)
    held = jax.eval_shape(lambda: cache.empty_cache(weights, rows, 512, None))
    keys = held.states[0][0]
    lowered = cache._advance_in_place.lower(weights, *group.share((held, np.zeros(rows, np.int32))), None)
    kernels = hlo.kernels(text := lowered.compile().as_text(), {})
    if devices == 1:
        assert_base_is_read_in_place_as_bfloat16(kernels, quantized=bool(quantize))
    else:  # Only the results of products are gathered.
        assert max(each.result.size for each in hlo.gathers(text)) == rows * VOCABULARY
        assert not [array for array in written(kernels) if is_base(array._replace(shape=(8, *array.shape)), LAYERS)]
    caches = [each for each in kernels if {array.size for array in written([each])} & {keys.size, keys.size // LAYERS}]
    assert len(caches) == 2 and all(any(op.code == "scatter" for op in each.inner) for each in caches)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_sharded_step_gathers_a_layer_at_a_time_and_asynchronously(tmp_path, quantize):
    plan = planned(write_config(tmp_path), devices=8, shard=True, quantize=quantize)
    whole = outline_model(tmp_path, described_devices("h100", 1)[0], dtype=None, quantize=quantize, revision=None)
    assert plan.weight_bytes == pytest.approx(bytes_of(jax.tree.leaves(whole)) / 8, rel=0.02)
    gathers = hlo.gathers(plan.hlo)
    assert {each.is_async for each in gathers if each.is_in_loop} == {True}
    assert max(each.result.size for each in gathers) == VOCABULARY * WIDTH
    assert not [each for each in gathers if is_base(each.result, LAYERS)]
    assert launches(hlo.kernels(plan.hlo, ONCE), r"fmha\w+Softmax$") == LAYERS


EXPERTS = {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 1152, "num_hidden_layers": 3}


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_experts_are_read_in_place_or_a_few_at_a_time_and_nothing_is_sized_by_tokens_times_experts(tmp_path, quantize):
    plan = planned(write_config(tmp_path, model_type="qwen3_moe", **EXPERTS), 4096, quantize=quantize)
    assert plan.fits and plan.attention == "cudnn"
    kernels = hlo.kernels(plan.hlo, ONCE)
    one_layer, pairs = 64 * 2 * 1152 * WIDTH, 2 * 4096
    in_loops = [each for each in kernels if "expert_tiles" in each.op.attributes or "expert_rounds" in each.scope]
    assert max(array.size for array in written(in_loops) if array.dtype == "bf16") <= 2**26 < one_layer
    # The largest array is what the layers keep of the gates and ups, whose tiles are at most half as many again.
    assert max(array.size for array in written(kernels) if array.dtype == "bf16") <= 3 * 1.5 * pairs * 2 * 1152


@pytest.mark.parametrize(
    ("changes", "attention"),
    [
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 8, "head_dim": 128}, "cudnn"),
        ({"model_type": "gpt_oss", "num_experts": 8}, "cudnn"),
        ({"model_type": "gemma2"}, "portable"),
    ],
    ids=["delta rule", "sinks", "capped scores"],
)
def test_other_blocks_compile_and_copy_no_stack_of_weights(tmp_path, changes, attention):
    plan = planned(write_config(tmp_path, **changes))
    assert (plan.fits, plan.attention) == (True, attention)
    model = outline_model(tmp_path, described_devices("h100", 1)[0], dtype=None, quantize=None, revision=None)
    stacks = {each.size for each in jax.tree.leaves(model) if each.ndim == 3 and each.shape[1] > 1000}
    assert not stacks & {array.size for array in written(hlo.kernels(plan.hlo, ONCE))}


def test_a_small_card_gets_a_leaner_plan_and_then_advice(tmp_path):
    usual = planned(write_config(tmp_path), 2048, lora=FEW)

    def on_card(size):
        (tmp_path / "card.txtpb").write_text(CARDS["l4"]._replace(memory=size).description())
        return planned(tmp_path, 2048, gpu=tmp_path / "card.txtpb", lora=FEW)

    lean, tiny = on_card(usual.device_bytes), on_card(usual.weight_bytes)
    assert (lean.fits, lean.remat, lean.device) == (True, "full", "NVIDIA L4")
    assert lean.weight_bytes < lean.device_bytes <= lean.available_bytes < usual.device_bytes
    assert not tiny.fits and tiny.device_bytes > tiny.available_bytes and 'quantize="nf4"' in tiny.advice
    assert "--shard" in tiny.advice


def test_the_command_plans_from_a_config_alone_and_says_which_batch_would_fill_the_devices(tmp_path):
    flags = ["--gpu", "a100", "--devices", "8", "--length", "200", "--json", "--save-hlo", tmp_path / "step.txt"]
    command = [
        sys.executable,
        "-m",
        "jaxlora",
        "plan",
        "--model",
        write_config(tmp_path),
        *flags,
        "--targets",
        "v_proj",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    assert (found["fits"], found["remat"], found["attention"]) == (True, "matmuls", "cudnn")
    assert "batch_size=88 would fill them" in found["advice"]
    assert "__cudnn$fmha" in (tmp_path / "step.txt").read_text()


@pytest.mark.parametrize("first", ["", "jax.devices();"], ids=["before JAX starts", "after"])
def test_python_needs_no_setting_to_plan_without_a_gpu(tmp_path, first):
    plan = "jl.plan(sys.argv[1], length=64, gpu='l4', lora=jl.LoraConfig(target_modules=['v_proj']))"
    script = f"import sys, jax, jaxlora as jl; {first} print({plan}.attention)"
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-c", script, write_config(tmp_path)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.stdout == "cudnn\n" and (first or not done.stderr), done.stderr
