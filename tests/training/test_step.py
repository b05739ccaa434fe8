"""The low-level state and step."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora.batch import Layout
from jaxlora.objectives import Loss
from tests import tiny
from tests.training import toy

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 1, 12))
CONFIG = jl.TrainConfig(learning_rate=1e-2)


@pytest.fixture(scope="module")
def model():
    return tiny.tiny_model()


@pytest.fixture(scope="module")
def adapter(model):
    return jl.init_adapter(model, jl.LoraConfig(r=4, target_modules=tiny.ATTENTION))


def run(model, state, batches, **options):
    stats = []
    for batch in batches:
        state, measured = jl.train_step(model, state, batch, **options)
        stats.append(measured)
    return state, stats


def test_forty_steps_halve_the_loss_and_leave_the_inputs_alone(model, adapter):
    before = toy.bits((model, adapter))
    assert len(adapter.tensors()) == 2 * 4 * 2
    _, stats = run(model, jl.init_state(model, adapter, CONFIG), [np.tile([5, 9, 2, 7], 3)[None]] * 40)
    losses = [float(each.loss) for each in stats]
    assert np.isfinite(losses).all() and losses[-1] < losses[0] / 2
    assert toy.bits((model, adapter)) == before


def test_the_loss_is_that_of_the_next_tokens(model, adapter):
    _, (stats,) = run(model, jl.init_state(model, adapter, CONFIG), TOKENS[:1])
    logprobs = jax.nn.log_softmax(jl.forward(model, TOKENS[0]))[0]
    assert stats.loss == pytest.approx(-np.asarray(logprobs)[np.arange(11), TOKENS[0, 0, 1:]].mean(), rel=1e-5)


def test_only_b_moves_at_first_and_then_every_tensor_does(model, adapter):
    def moved(state):
        return {name for name, now in state.adapter.tensors().items() if (now != adapter.tensors()[name]).any()}

    state, _ = run(model, jl.init_state(model, adapter, CONFIG), TOKENS[:1])
    assert moved(state) == {name for name in adapter.tensors() if "lora_B" in name}
    assert moved(run(model, state, TOKENS[1:])[0]) == set(adapter.tensors())


def test_with_accumulation_the_second_call_steps(model, adapter):
    start = jl.init_state(model, adapter, CONFIG, accumulate=2)
    halfway, (first,) = run(model, start, TOKENS[:1])
    assert not first.stepped and halfway.step == 0 and toy.bits(halfway.adapter) == toy.bits(adapter)
    end, (second,) = run(model, halfway, TOKENS[1:])
    assert second.stepped and end.step == 1
    assert toy.bits(run(model, start, TOKENS)[0]) == toy.bits(end)
    assert toy.bits(run(model, jl.init_state(model, adapter, CONFIG), TOKENS)[0].adapter) != toy.bits(end.adapter)
    assert repr(halfway) == "TrainState(step: 0, accumulated: 1 of 2)"


def linear(model, adapter, batch, key):
    """`count` labels, each with a loss and a gradient of `slope`."""
    count, slope = batch
    return Loss(count * slope * adapter["w"], count)


def linear_state(accumulate=1, **config):
    config = jl.TrainConfig(**{"max_grad_norm": None} | config)
    return jl.init_state(None, {"w": np.float32(1)}, config, objective=linear, optimizer=SGD, accumulate=accumulate)


SGD = optax.sgd(1.0)


def test_micro_batches_are_weighted_by_their_labels():
    state, (_, stats) = run(None, linear_state(2), [(1.0, 4.0), (9.0, 1.0)])
    assert (stats.loss, 1 - state.adapter["w"]) == pytest.approx((1.3, 1.3))


def test_clipping_follows_accumulation():
    state, _ = run(None, linear_state(2, max_grad_norm=1.0), [(1.0, 10.0), (1.0, -9.0)])
    assert 1 - state.adapter["w"] == pytest.approx(0.5)
    state, (_, stats) = run(None, state, [(1.0, 10.0), (1.0, 10.0)])
    assert (stats.grad_norm, state.adapter["w"]) == pytest.approx((10, -0.5))


@pytest.mark.parametrize("bad", [(1.0, np.nan), (1.0, np.inf), (0.0, 1.0)])
def test_a_bad_update_is_skipped_and_poisons_nothing(bad):
    state, stats = run(None, linear_state(2), [bad, (0.0, 1.0), (1.0, 0.25), (1.0, 0.25)])
    assert [(bool(each.skipped), bool(each.stepped)) for each in stats[1::2]] == [(True, False), (False, True)]
    assert (state.adapter["w"], state.learner.skipped) == (0.75, 1)


def test_the_step_works_under_scan_and_pmap():
    batches = (jnp.array([1.0, 9.0]), jnp.array([4.0, 1.0]))
    scanned, _ = jax.lax.scan(lambda state, batch: jl.train_step(None, state, batch), linear_state(2), batches)
    mapped, _ = jax.pmap(lambda batch: jl.train_step(None, linear_state(), batch, axis_name="i"), "i")(batches)
    np.testing.assert_allclose([scanned.adapter["w"], *mapped.adapter["w"]], -0.3, rtol=1e-6)


def test_your_own_loop_over_packed_batches_equals_train(model, adapter):
    data = toy.text([1, 9, 3, 5, 2])
    config = jl.TrainConfig(batch_size=4, learning_rate=1e-2, row_length=16, devices=1, progress=False)
    state = jl.init_state(model, adapter, config)
    for update in jl.batches(data, batch_size=4, layout=Layout(16)):
        for batch in update.batches:
            state, _ = jl.train_step(model, state, batch, update=batch is update.batches[-1])
    toy.assert_close(state.adapter, jl.train(model, adapter, data, config).adapter, atol=1e-5)


def toy_state(**options):
    return jl.init_state(toy.MODEL, toy.ADAPTER, jl.TrainConfig(**options), objective=toy.with_dropout, accumulate=2)


def test_a_save_at_any_call_goes_on_with_the_same_bits(tmp_path):
    batches = [toy.examples(2, seed) for seed in range(6)]
    unbroken, _ = run(toy.MODEL, toy_state(), batches)
    for stop in range(len(batches)):
        jl.save_state(run(toy.MODEL, toy_state(), batches[:stop])[0], tmp_path / "state")
        resumed, _ = run(toy.MODEL, jl.load_state(tmp_path / "state", toy_state()), batches[stop:])
        assert toy.bits(resumed) == toy.bits(unbroken)
    with pytest.raises(jl.InputError, match=r"learning_rate was 0\.0002 and is now 0\.1"):
        jl.load_state(tmp_path / "state", toy_state(learning_rate=0.1))


def test_the_stored_state_still_goes_on(model, adapter):
    """It was saved after the first three of these calls, in mid-accumulation."""
    start, batches = jl.init_state(model, adapter, CONFIG, accumulate=2), [*TOKENS, *TOKENS]
    resumed, (stats,) = run(model, jl.load_state(Path(__file__).parents[1] / "stored" / "state-v1", start), batches[3:])
    assert stats.stepped and resumed.step == 2
    toy.assert_close(resumed.adapter, run(model, start, batches)[0].adapter, atol=1e-4)


def test_a_state_of_another_rank_is_refused(model, adapter, tmp_path):
    jl.save_state(jl.init_state(model, adapter), tmp_path)
    smaller = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=tiny.ATTENTION))
    with pytest.raises(jl.InputError, match=r"k_proj/A is float32\[2, 4, 32\], not float32\[2, 2, 32\]"):
        jl.load_state(tmp_path, jl.init_state(model, smaller))


def test_a_checkpoint_of_train_loads_as_a_state(tmp_path):
    trained = toy.train(out=tmp_path)
    state = jl.load_state(tmp_path / "checkpoints" / "step-00000005", toy_state())
    assert state.step == 5 and toy.bits(state.adapter) == toy.bits(trained.adapter)


def test_bad_input(model, adapter):
    state = jl.init_state(model, adapter, CONFIG)
    for batch, message in [([[1, 96]], "outside the vocabulary"), ([[1]], "T at least 2"), ([[0.5, 1]], "integer")]:
        with pytest.raises(jl.InputError, match=message):
            jl.train_step(model, state, batch)
    with pytest.raises(jl.InputError, match="needs pairs"):
        jl.train_step(model, jl.init_state(model, adapter, CONFIG, objective="dpo"), TOKENS[0])
    with pytest.raises(jl.InputError, match="set steps"):
        jl.init_state(model, adapter, jl.TrainConfig(schedule="cosine"))
    with pytest.raises(jl.InputError, match=r"must return jaxlora\.objectives\.Loss"):
        jl.train_step(None, jl.init_state(None, toy.ADAPTER, objective=lambda *_: 1.0), ())
