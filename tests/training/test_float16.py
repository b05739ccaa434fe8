"""Training in float16: the loss scale, and what happens when either pass overflows."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.core.loss_scale import FIRST, GROWTH_INTERVAL, HIGHEST, LossScale
from jaxlora.objectives import Loss
from jaxlora.storage import checkpoint_files
from tests.objectives.packed import pairs
from tests.tiny import trained_adapter, write_model
from tests.training import toy


@functools.cache
def model(dtype="float16", **options):
    with tempfile.TemporaryDirectory() as folder:
        return jl.load_model(write_model(folder, num_hidden_layers=1), dtype=dtype, **options)


def regression(model, adapter, batch, key):
    """It compiles in a moment. Its products are in the model's type, and `size` multiplies an example's loss."""
    x, a, b = (each.astype(model.dtype) for each in (batch["x"], adapter["A"], adapter["B"]))
    errors = (x @ a @ b).astype(jnp.float32) - batch["y"]
    return Loss(jnp.sum(errors**2 * batch["size"][:, None]), len(errors))


def sized(size):
    return toy.DATA | {"size": np.broadcast_to(np.float32(size), 10)}


def train(size=1.0, dtype="float16", **options):
    return toy.train(**{"model": model(dtype), "data": sized(size), "objective": regression} | options)


def moved(adapter, start):
    return np.concatenate([np.ravel(a - b) for a, b in zip(*map(jax.tree.leaves, (adapter, start)), strict=True)])


def distance(found, expected, start):
    """Between two results, as a share of the way that training went."""
    return np.linalg.norm(moved(found, expected)) / np.linalg.norm(moved(expected, start))


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6], ids=["would underflow", "usual", "would overflow"])
def test_every_update_is_made_and_is_near_that_of_float32(size, caplog):
    half, exact = (train(size, dtype, max_skipped=1, epsilon=1e-30) for dtype in ("float16", "float32"))
    assert toy.column(half, "skipped") == [0] * 5 and not caplog.records
    assert toy.column(half, "grad_norm") == pytest.approx(toy.column(exact, "grad_norm"), rel=0.01)
    assert distance(half.adapter, exact.adapter, toy.ADAPTER) < 0.01
    assert (half.history[-1]["loss_scale"] < 1) == (size > 1) and "loss_scale" not in exact.history[-1]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.adapter)} == {"float32"}


def test_the_scale_doubles_after_enough_good_updates_up_to_a_limit():
    def after(exponent, steps, is_good):
        scale = LossScale(np.int32(exponent), np.int32(steps)).grown(np.bool_(is_good))
        return int(scale.exponent), int(scale.good_steps)

    last = GROWTH_INTERVAL - 1
    assert [after(3, 0, True), after(3, last, False), after(3, last, True)] == [(3, 1), (3, last), (4, 0)]
    assert after(HIGHEST, last, True) == (HIGHEST, 0)


def test_a_run_resumes_with_its_scale_to_the_same_bits(tmp_path):
    """One large example brings the scale down early, and the resumed run must not forget it."""
    options = {"size": [1e5] + [1] * 9, "shuffle": False, "batch_size": 2, "learning_rate": 1e-3}
    whole = train(**options)
    train(out=tmp_path, callbacks=toy.stop_at(2), **options)
    arrays, _ = checkpoint_files.read(tmp_path / "checkpoints" / "step-00000002")
    assert 2.0 ** arrays["learner/loss_scale/exponent"] == whole.history[1]["loss_scale"] < 1
    resumed = train(out=tmp_path, **options)
    assert toy.bits(resumed.adapter) == toy.bits(whole.adapter)
    assert toy.column(resumed, "loss_scale") == toy.column(whole, "loss_scale")


def test_other_types_store_no_scale(tmp_path):
    train(dtype="bfloat16", out=tmp_path, steps=1)
    assert not [
        name for name in checkpoint_files.read(tmp_path / "checkpoints" / "step-00000001")[0] if "scale" in name
    ]


def test_an_overflow_on_one_device_is_redone_by_all_and_reproducibly():
    one, two = (train([1e5] + [1] * 9, devices=count, reproducible=True) for count in (1, 2))
    assert toy.bits(one.adapter) == toy.bits(two.adapter) and one.history[-1]["loss_scale"] < 1
    assert distance(train([1e5] + [1] * 9, devices=2).adapter, one.adapter, toy.ADAPTER) < 0.01


def test_gradients_that_no_scale_mends_are_skipped_and_leave_the_scale_as_it_was():
    def kinked(model, adapter, batch, key):
        loss = regression(model, adapter, batch, key)
        return loss.replace(total=loss.total + jnp.sqrt(batch["size"].min() * (1 + adapter["A"][0, 0] ** 2)))

    run = train([1] * 4 + [0] + [1] * 5, objective=kinked, shuffle=False, steps=3)
    scales = toy.column(run, "loss_scale")
    assert toy.column(run, "skipped") == [0, 1, 1] and scales[1] == scales[0] > 1


def overflowing(at):
    data = sized(1)
    return data | {"x": np.where(np.arange(10)[:, None] == at, np.float32(6e4), data["x"])}


def test_an_overflow_in_the_forward_pass_stops_the_run_and_keeps_its_work(tmp_path):
    with pytest.raises(jl.JaxloraError, match=r'loss of step 2 is not finite in float16.*dtype="float32"') as caught:
        train(data=overflowing(5), shuffle=False, out=tmp_path)
    assert caught.value.run.step == 1 and (tmp_path / "checkpoints" / "step-00000001").is_dir()
    assert toy.column(train(dtype="float32", data=overflowing(5), shuffle=False), "skipped") == [0] * 5


def test_evaluation_and_reference_values_that_overflow_are_refused():
    with pytest.raises(jl.JaxloraError, match="evaluation's loss is not finite in float16"):
        jl.evaluate(model(), overflowing(5), adapter=toy.ADAPTER, objective=regression, devices=1)
    huge = jax.tree.map(lambda x: x * 1e4, trained_adapter(model()))
    with pytest.raises(jl.JaxloraError, match="reference log-probability is not finite in float16"):
        jl.evaluate(model(), jl.load_data(pairs(count=2)), objective="dpo", reference=huge, devices=1)


def own_state(dtype="float16"):
    config = jl.TrainConfig(learning_rate=0.05)
    return jl.init_state(model(dtype), toy.ADAPTER, config, objective=regression, accumulate=2)


def test_your_own_loop_loses_no_micro_batch_and_saves_its_scale(tmp_path):
    def steps(dtype, state, sizes):
        for size in sizes:
            state, stats = jl.train_step(model(dtype), state, sized(size))
        return state, stats

    sizes = [1, 1e5, 1, 1, 1, 1]
    (half, stats), (exact, _) = (steps(dtype, own_state(dtype), sizes) for dtype in ("float16", "float32"))
    assert distance(half.adapter, exact.adapter, toy.ADAPTER) < 0.01
    assert half.learner.skipped == 0 and stats.metrics["loss_scale"] < 1

    jl.save_state(steps("float16", own_state(), sizes[:3])[0], tmp_path / "half")
    assert toy.bits(steps("float16", jl.load_state(tmp_path / "half", own_state()), sizes[3:])[0]) == toy.bits(half)
    assert jl.load_state(tmp_path / "half", own_state("float32")).learner.scale is None
    jl.save_state(exact, tmp_path / "exact")
    assert jl.load_state(tmp_path / "exact", own_state()).learner.scale.exponent == FIRST

    with pytest.raises(jl.JaxloraError, match="not finite in float16"):
        jl.train_step(model(), half, overflowing(5))
    with pytest.raises(jl.InputError, match="this same model"):
        jl.train_step(model(), exact, sized(1))


def test_under_pmap_all_devices_lower_the_scale_together():
    step = jax.pmap(functools.partial(jl.train_step, model(), update=True, axis_name="d"), "d", in_axes=(None, 0))
    state, stats = step(own_state(), jax.tree.map(lambda *each: np.stack(each), sized(1), sized(1e5)))
    assert stats.stepped.all() and len(set(state.learner.scale.exponent.tolist())) == 1
    assert stats.metrics["loss_scale"][0] < 1


def test_each_trial_of_a_sweep_has_its_own_scale():
    data, lora = toy.text([12] * 4), jl.LoraConfig(r=4, lora_alpha=4, target_modules=["down_proj"])
    config = jl.TrainConfig(steps=3, batch_size=4, learning_rate=1e-3, devices=1, progress=False, max_skipped=1)
    trials = [{}, {"learning_rate": 1e5}]
    found = jl.sweep(model(), lora, data, config, trials=trials, eval_data=data)
    alone = jl.train(model(), start := jl.init_adapter(model(), lora), data, config)
    assert [trial.diverged for trial in found.trials] == [False, True]
    assert toy.column(found.run, "0/loss_scale") == toy.column(alone, "loss_scale")
    assert distance(found.best.adapter, alone.adapter, start) < 0.01


@pytest.mark.parametrize(
    ("objective", "options"),
    [("dpo", {"quantize": "nf4"}), ("reward", {}), ("sft", {"shard": True, "devices": 2})],
)
def test_a_decoders_gradient_is_near_that_of_float32(objective, options):
    data = toy.text([12] * 4) if objective == "sft" else jl.load_data(pairs(count=4))
    config = jl.TrainConfig(steps=1, batch_size=4, devices=options.get("devices", 1), progress=False)
    half, exact = (
        jl.train(base, trained_adapter(base, target_modules=["v_proj"]), data, config, objective=objective).history[0]
        for base in (model(**options), model("float32", **options))
    )
    assert half["loss"] == pytest.approx(exact["loss"], rel=2e-3)
    assert half["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.01) and half["grad_norm"] != exact["grad_norm"]


@pytest.mark.parametrize("objective", ["kto", "classify"])
def test_labelled_examples_give_nearly_the_gradient_of_float32(objective):
    data = jl.load_data([{"input_ids": [n + 3, 9, 20 + n, 7], "label": n % 2} for n in range(4)], objective=objective)
    config = jl.TrainConfig(steps=1, batch_size=4, devices=1, progress=False)
    half, exact = (
        jl.train(base, trained_adapter(base, target_modules=["v_proj"]), data, config, objective=objective).history[0]
        for base in (model(), model("float32"))
    )
    assert half["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.01) and half["grad_norm"] != exact["grad_norm"]


def test_grpo_samples_and_trains_on_the_same_probabilities():
    def even_share(completion_ids, **_):
        return [np.mean(np.array(ids) % 2 == 0) for ids in completion_ids]

    data = jl.load_data([{"input_ids": [5, 6, n + 7]} for n in range(2)], objective="grpo")
    config = jl.TrainConfig(steps=2, batch_size=2, devices=1, progress=False, row_length=64)
    objective = jl.objectives.GRPO(reward=even_share, generations=4, max_new_tokens=4)
    run = jl.train(model(), trained_adapter(model(), target_modules=["v_proj"]), data, config, objective=objective)
    assert toy.column(run, "skipped") == [0, 0] and min(toy.column(run, "grad_norm")) > 0
    assert max(toy.column(run, "logprob_gap")) < 0.005
