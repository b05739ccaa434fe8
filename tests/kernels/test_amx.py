"""Products in three bf16 pieces. XLA can run them on any processor, so they are tested on all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.kernels.cpu import CpuKernels, amx
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from tests.models.test_blocks import EXPERTS
from tests.tiny import tiny_model, trained_adapter
from tests.training import toy

TOKENS = np.random.default_rng(0).integers(0, 96, (3, 9))


def pretend(monkeypatch, *, present, setting=""):
    monkeypatch.setenv("JAXLORA_AMX", setting)
    monkeypatch.setattr(amx, "is_present", lambda: present)


def halved(values):
    return Bfloat16Weight(jnp.asarray(values.astype(jnp.bfloat16).view(np.uint16)))


@pytest.mark.optimised
def test_every_bit_of_the_input_comes_through():
    random = np.random.default_rng(0)
    x = (random.normal(size=(5, 64)) * 10 ** random.uniform(-20, 20, (5, 64))).astype(np.float32)
    identity = halved(np.eye(64))
    for weight in (identity, amx.viewed(identity)):
        np.testing.assert_array_equal(jax.jit(amx.linear)(x, weight), x)


@pytest.mark.parametrize("form", [lambda weight: weight, amx.viewed], ids=["copied", "viewed"])
def test_first_and_second_derivatives_are_those_of_a_plain_product(form):
    random = np.random.default_rng(0)
    weight, x = halved(random.normal(0, 0.3, (7, 12))), random.normal(size=(2, 5, 12)).astype(np.float32)

    def derivatives(linear):
        first = jax.grad(lambda x: jnp.sin(linear(x)).sum())
        return jax.vmap(first)(x), jax.grad(lambda x: (first(x) ** 2).sum())(x)

    held = form(weight)
    found, expected = derivatives(lambda x: amx.linear(x, held)), derivatives(lambda x: x @ np.asarray(weight).T)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("shape", [(1, 7), (2, 3, 100)])
def test_each_layer_agrees_with_float64(shape, x64):
    random = np.random.default_rng(0)
    stack = halved(random.normal(0, shape[-1] ** -0.5, (3, 37, shape[-1])))
    x = random.normal(size=shape).astype(np.float32)
    with jax.enable_x64(x64):
        product = jax.jit(lambda weight, layer: amx.linear(x, weight.at_layer(layer)))
        found = np.stack([product(amx.viewed(stack), layer) for layer in range(3)])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.einsum("...i,loi->l...o", x, np.asarray(stack, np.float64)), atol=2e-6)


def test_the_views_take_no_memory():
    stack = CpuKernels().stack((halved(np.ones((8, 16))) for _ in range(3)), 3)
    start = stack.bits.unsafe_buffer_pointer()
    assert [each.unsafe_buffer_pointer() - start for each in amx.viewed(stack).matrices] == [0, 256, 512]


def test_training_agrees_with_float32_and_a_resume_on_another_processor_says_so(tmp_path, monkeypatch, caplog):
    jl.save_model(tiny_model(), tmp_path / "base", dtype="bfloat16")
    data = jl.load_data([{"input_ids": row} for row in np.random.default_rng(0).integers(0, 96, (2, 130)).tolist()])
    used, product = set(), amx.product
    monkeypatch.setattr(amx, "product", lambda x, bits, flag: used.add(bits.shape) or product(x, bits, flag))

    def train(present, **options):
        pretend(monkeypatch, present=present)
        model = jl.load_model(tmp_path / "base")
        config = jl.TrainConfig(steps=2, batch_size=2, devices=1, progress=False, out=options.pop("out", None))
        return jl.train(model, trained_adapter(model), data, config, **options)

    expected = train(False)
    assert not used
    found = train(True, out=tmp_path / "out", callbacks=toy.stop_at(1))
    assert {(48, 32), (96, 32)} <= used
    for name in ("loss", "grad_norm"):
        assert found.history[0][name] == pytest.approx(expected.history[0][name], rel=1e-5)
    assert train(False, out=tmp_path / "out").step == 2
    assert "used the kernels cpu/portable+amx and goes on with cpu/portable," in caplog.text


@pytest.mark.parametrize("present", [False, True])
@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, EXPERTS], ids=["tied", "experts"])
def test_decoding_agrees_with_the_whole_sequence(tmp_path, monkeypatch, config, present):
    jl.save_model(tiny_model(**config), tmp_path, dtype="bfloat16")
    pretend(monkeypatch, present=present)
    model, used, linear = jl.load_model(tmp_path), [], amx.linear
    monkeypatch.setattr(amx, "linear", lambda x, weight: used.append(weight.shape) or linear(x, weight))
    adapter = trained_adapter(model)
    _, cache = jl.prefill(model, TOKENS[:, :-1], adapter=adapter)
    logits, _ = jl.decode_step(cache, TOKENS[:, -1])
    np.testing.assert_allclose(logits, jl.forward(model, TOKENS, adapter=adapter)[:, -1], rtol=1e-4, atol=2e-5)
    assert ({(32, 32), (96, 32)} <= set(used)) == present


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    jl.save_model(tiny_model(), folder := tmp_path_factory.mktemp("base"), dtype="bfloat16")
    return folder


@pytest.mark.parametrize(("first", "second"), ["01", "10"])
def test_a_resume_and_a_branch_keep_the_form_that_the_run_started_with(
    base, tmp_path, monkeypatch, caplog, first, second
):
    data = jl.load_data([{"input_ids": row} for row in np.random.default_rng(0).integers(0, 96, (2, 130)).tolist()])

    def train(setting, out, **options):
        pretend(monkeypatch, present=True, setting=setting)
        model = jl.load_model(base)
        config = jl.TrainConfig(steps=3, batch_size=2, devices=1, progress=False, out=tmp_path / out)
        run = jl.train(model, trained_adapter(model), data, config, **options)
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(run.adapter)]

    unbroken = train(first, "unbroken")
    assert train(second, "other") != unbroken
    train(first, "broken", callbacks=toy.stop_at(1))
    assert train(second, "branch", branch_from=tmp_path / "broken") == unbroken
    assert train(second, "again", branch_from=tmp_path / "broken/checkpoints/step-00000001") == unbroken
    assert train(second, "broken") == unbroken
    assert "used the kernels" not in caplog.text


def test_only_the_processors_flags_and_the_user_choose_the_form(monkeypatch):
    def uses_amx(present, setting):
        pretend(monkeypatch, present=present, setting=setting)
        return CpuKernels().for_weights(jnp.bfloat16, np.dtype("float32")).uses_amx

    assert uses_amx(True, "") and not uses_amx(True, "0") and not uses_amx(False, "1")
    with pytest.raises(jl.InputError, match="JAXLORA_AMX"):
        uses_amx(True, "off")
