"""What published models' programs move, launch and wait for on an H100. `make test-compiled` runs these."""

import jax
import pytest

import jaxlora as jl
from bench import hlo, programs
from bench.counts import TOKENS, UNSLOTH, packed_plan
from bench.lm.generated import model_config
from bench.lm.published import PUBLISHED
from jaxlora.kernels.gpu.cards import compiling_offline, described_devices

pytestmark = pytest.mark.compiled

LLAMA = model_config("random-8b")


def planned(folder, values, length=2048, remat=None, **options):
    config = jl.TrainConfig(batch_size=1, remat=remat)
    return jl.plan(programs.write_config(folder, values), config=config, length=length, **{"gpu": "h100"} | options)


def test_a_step_with_128_experts_and_the_default_adapter(tmp_path):
    plan = planned(tmp_path, PUBLISHED["qwen3-30b-a3b"])
    counts = programs.step_counts(plan)
    assert plan.fits and counts.bytes <= 400e9 and counts.waits <= 300
    rounds = programs.uneven_routings(tmp_path, 2048)["worst"]
    assert rounds and programs.step_counts(plan, expert_rounds=rounds).waits <= 300


@pytest.mark.parametrize("examples", [1, 8])
def test_a_step_with_the_delta_rule(tmp_path, examples):
    plan = packed_plan(programs.write_config(tmp_path, PUBLISHED["qwen3.5-9b"]), examples)
    counts = programs.step_counts(plan)
    assert (plan.rows_per_device, list(plan.row_lengths)) == (1, [2048])
    assert counts.bytes <= 280e9 and counts.launches <= 8000 and counts.waits <= 10


def test_the_arithmetic_of_a_batched_product_is_counted():
    sharding = jax.sharding.make_single_device_sharding(described_devices("h100", 1)[0])
    a, b = (jax.ShapeDtypeStruct(shape, "bfloat16", sharding=sharding) for shape in ((5, 64, 32), (5, 64, 128)))
    with compiling_offline():
        text = jax.jit(lambda a, b: a.mT @ b).lower(a, b).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    assert hlo.product_flops(hlo.kernels(text, {})) == 2 * 5 * 32 * 64 * 128


def test_shared_prefixes_add_no_wait_to_the_delta_rule(tmp_path):
    values = PUBLISHED["qwen3.5-9b"] | {"num_hidden_layers": 2, "full_attention_interval": 3, "vocab_size": 1024}
    assert programs.step_counts(planned(tmp_path, values, 256, objective="dpo")).waits == 2


def test_a_t4_multiplies_in_float16_and_does_not_wait_for_attention(tmp_path):
    plan = planned(tmp_path, LLAMA, gpu="t4", quantize="nf4", remat="full")
    counts = programs.step_counts(plan)
    operands = [each for kernel in counts.kernels for call in kernel.calls("cublas") for each in call.operands[:2]]
    assert plan.dtype == "float16" and {each.results[0].dtype for each in operands} == {"f16"}
    assert counts.waits == 2


@pytest.mark.parametrize("case", TOKENS)
def test_a_token_moves_little_more_than_it_needs(tmp_path, case):
    settings = dict(TOKENS[case])
    values = PUBLISHED.get(settings.pop("model", None), LLAMA)
    token = programs.decoded_token(programs.write_config(tmp_path, values), **settings)
    assert 1 <= token.ratio <= 1.2
    # The loop over tokens asks whether to go on. Only many rows of experts ask anything else, once a layer.
    assert token.counts.waits == 2 + 48 * (case == "token-64-experts")


@pytest.mark.parametrize("gigabytes", UNSLOTH)
def test_long_examples_fit_in_nf4(tmp_path, gigabytes):
    card = programs.card_with(tmp_path, gigabytes)
    assert planned(tmp_path, LLAMA, UNSLOTH[gigabytes], "offload", gpu=card, quantize="nf4").fits
