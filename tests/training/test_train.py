"""The loop: optimiser settings, validation, callbacks and bad input."""

import logging

import numpy as np
import optax
import pytest

import jaxlora as jl
from tests import tiny
from tests.compiles import counting_compiles
from tests.training import toy


def adamw_in_float64(steps, rate, ratio, decay):
    weights = {name: array.astype(np.float64) for name, array in toy.ADAPTER.items()}
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    x, y = (toy.DATA[name].astype(np.float64) for name in "xy")
    for step in range(1, steps + 1):
        slope = 2 * x.T @ (x @ (toy.MODEL["W"] + weights["A"] @ weights["B"]) - y) / len(x)
        gradients = {"A": slope @ weights["B"].T, "B": weights["A"].T @ slope}
        clip = min(1, 1 / np.sqrt(sum((g**2).sum() for g in gradients.values())))
        for name, gradient in gradients.items():
            first[name] = 0.9 * first[name] + 0.1 * clip * gradient
            second[name] = 0.999 * second[name] + 0.001 * (clip * gradient) ** 2
            move = first[name] / (1 - 0.9**step) / (np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8)
            weights[name] = weights[name] - rate * (ratio if name == "B" else 1) * (move + decay * weights[name])
    return weights


@pytest.mark.parametrize(("ratio", "decay"), [(1, 0), (4, 0.1)])
def test_adamw_and_lora_plus_match_a_float64_formula(ratio, decay):
    run = toy.train(objective=toy.squared_error, batch_size=10, learning_rate=0.01, lr_ratio=ratio, weight_decay=decay)
    toy.assert_close(run.adapter, adamw_in_float64(5, 0.01, ratio, decay))


@pytest.mark.parametrize(
    ("schedule", "warmup", "shares"),
    [
        ("constant", 2, [0, 0.5, 1, 1, 1, 1]),
        ("linear", 2, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", 0.5, [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, warmup, shares):
    run = toy.train(steps=None, epochs=2, schedule=schedule, warmup=warmup)
    assert toy.column(run, "learning_rate") == pytest.approx(0.05 * np.array(shares), rel=1e-5)


def test_your_own_optimizer_and_a_block_that_is_not_full():
    options = {"batch_size": 10, "row_length": 4, "max_grad_norm": None, "learning_rate": 2e-4}
    run = toy.train(objective=toy.squared_error, optimizer=optax.sgd(0.1), steps=1, **options)
    x, y = toy.DATA["x"], toy.DATA["y"]
    toy.assert_close(run.adapter["B"], -0.1 * toy.ADAPTER["A"].T @ (2 * x.T @ (x @ toy.MODEL["W"] - y) / 10))


def test_no_model_and_bare_arrays():
    def distance(_, centre, points, key):
        return jl.objectives.Loss(((points - centre) ** 2).sum(), len(points))

    points = np.arange(4, dtype=np.float32)
    run = toy.train(model=None, adapter=np.float32(1), data=points, objective=distance, steps=1)
    assert (toy.column(run), float(run.adapter)) == ([1.5], pytest.approx(1.05))


def test_each_epoch_holds_every_example_once_in_a_new_order():
    run = toy.train(objective=toy.squared_error, steps=6, learning_rate=0)
    assert toy.column(run, "examples") == [4, 4, 2] * 2
    sums = (np.array(toy.column(run)) * toy.column(run, "examples")).reshape(2, 3)
    np.testing.assert_allclose(sums.sum(1), 3 * (toy.DATA["x"][:, 0] ** 2).sum(), rtol=1e-5)
    assert not np.allclose(*sums)


def test_dropout_differs_by_step_row_and_seed():
    same = {name: np.repeat(array[:1], 4, axis=0) for name, array in toy.DATA.items()}
    runs = [toy.train(data=same, learning_rate=0, steps=3, seed=seed) for seed in (0, 1)]
    assert len({*toy.column(runs[0]), *toy.column(runs[1])}) == 6
    one_row = toy.train(data=same, learning_rate=0, steps=1, batch_size=2)
    assert toy.column(one_row)[0] != toy.column(runs[0])[0]


def test_validation_is_at_each_epochs_edge_and_at_the_end():
    run = toy.train(eval_data=toy.HELD_OUT)
    assert [record["step"] for record in run.history if "eval_loss" in record] == [3, 5]
    found = jl.evaluate(
        toy.MODEL, toy.HELD_OUT, adapter=run.adapter, objective=toy.with_dropout, devices=1, row_length=2
    )
    errors = toy.HELD_OUT["x"] @ np.asarray(toy.MODEL["W"] + run.adapter["A"] @ run.adapter["B"]) - toy.HELD_OUT["y"]
    assert (found["loss"], found["absolute"]) == pytest.approx(((errors**2).sum() / 4, abs(errors).sum() / 4), rel=1e-5)
    assert (run.history[-1]["eval_loss"], run.history[-1]["eval_absolute"]) == (found["loss"], found["absolute"])


def test_a_metric_named_loss_does_not_replace_the_loss():
    def objective(*arguments):
        loss = toy.squared_error(*arguments)
        return loss.replace(metrics={"loss": loss.total / 2})

    (record,) = toy.train(objective=objective, steps=1, eval_data=toy.HELD_OUT).history
    assert (record["loss"], record["eval_loss"]) == (2 * record["loss_metric"], 2 * record["eval_loss_metric"])


def test_early_stopping_returns_the_best_adapter():
    run = toy.train(steps=50, eval_data=toy.HELD_OUT, eval_every=1, patience=2)
    losses = toy.column(run, "eval_loss")
    assert (run.status, run.best_step, run.step) == ("stopped early", np.argmin(losses) + 1, np.argmin(losses) + 3)
    assert toy.bits(run.adapter) == toy.bits(toy.train(steps=run.best_step).adapter)


def test_callbacks_see_each_step_and_can_stop():
    seen = []
    run = toy.train(callbacks=[lambda run: seen.append((run.history[-1]["step"], run.adapter)), *toy.stop_at(3)])
    assert (run.status, [step for step, _ in seen]) == ("stopped", [1, 2, 3])
    assert toy.bits(seen[1][1]) == toy.bits(toy.train(steps=2).adapter)


def poisoned(*indices):
    data = {name: array.copy() for name, array in toy.DATA.items()}
    data["y"][list(indices)] = np.nan
    return data


def test_a_non_finite_update_is_skipped_and_counted(tmp_path):
    options = {"objective": toy.squared_error, "shuffle": False}
    run = toy.train(data=poisoned(5), steps=3, out=tmp_path, **options)
    assert toy.column(run, "skipped") == [0, 1, 1]
    assert toy.logged(tmp_path, "loss")[1] is None
    without = {name: np.delete(array, range(4, 8), axis=0) for name, array in toy.DATA.items()}
    assert toy.bits(run.adapter) == toy.bits(toy.train(data=without, steps=2, **options).adapter)


def test_several_in_a_row_stop_the_run_with_advice():
    with pytest.raises(jl.TrainingError, match=r"2 updates in a row, up to step 3.*Lower the learning rate") as caught:
        toy.train(data=poisoned(5, 9), shuffle=False, max_skipped=2)
    assert not caught.value.recoverable
    assert toy.bits(caught.value.run.adapter) == toy.bits(toy.train(shuffle=False, steps=1).adapter)


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_step_is_compiled_once(reproducible):
    def fresh(*arguments):
        return toy.squared_error(*arguments)

    toy.train(objective=toy.squared_error, reproducible=reproducible)  # All that does not depend on the objective.
    with counting_compiles() as compiled:
        toy.train(objective=fresh, reproducible=reproducible)
    assert len(compiled) == 1


def test_a_language_model_run_twice(tmp_path, caplog):
    model = tiny.tiny_model()
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, target_modules=tiny.ATTENTION))
    data, before = toy.text([1, 9, 3, 5, 2]), toy.bits((model, adapter))
    config = jl.TrainConfig(epochs=4, batch_size=4, row_length=16, devices=1, out=tmp_path, progress=False)
    with caplog.at_level(logging.INFO, "jaxlora"):
        run = jl.train(model, adapter, data, config)
    assert caplog.messages.count("Training 1,792 of 23,456 parameters in float32 on 1 x cpu.") == 1
    assert sum(toy.column(run, "labels")) == 4 * 20 and toy.logged(tmp_path, "loss") == toy.column(run)
    assert toy.bits(jl.load_adapter(tmp_path / "adapter", model)) == toy.bits(run.adapter)
    assert '"learning_rate": 0.0002' in (tmp_path / "adapter" / "README.md").read_text()
    files, again = toy.contents(tmp_path), jl.train(model, adapter, data, config)
    assert (toy.bits(again.adapter), again.history) == (toy.bits(run.adapter), run.history)
    assert toy.contents(tmp_path) == files and toy.bits((model, adapter)) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1}, "Both epochs and steps"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"schedule": "cosin"}, "schedule is 'cosin'"),
        ({"patience": 1}, "pass eval_data"),
        ({"devices": 9}, "this process has 8"),
        ({"reproducible": True, "all_reduce": "ring"}, "fixed order"),
        ({"optimizer": optax.sgd(0.1)}, "learning_rate would have no effect"),
        ({"optimizer": "adam"}, "give an optax transformation"),
        ({"lr_ratio": 2, "adapter": {"w": np.ones(1, np.float32)}}, "arrays named 'B'"),
        ({"adapter": None}, "nothing to train"),
        ({"adapter": {"w": np.arange(2)}}, r"adapter\['w'\] is not a floating-point array"),
        ({"model": "owner/name"}, "model is a str"),
        ({"objective": "sft"}, "need a model from load_model"),
        ({"objective": jl.objectives.DPO}, "give an instance"),
        ({"data": [{"text": "hello"}]}, "the result of load_data"),
        ({"data": {"x": np.ones(3), "y": np.ones(2)}}, r"data\['x'\] has 3, data\['y'\] has 2"),
        ({"data": {"x": np.ones(0)}}, "no examples"),
        ({"callbacks": print}, "list of functions"),
        ({"notes": {"a": {1}}}, "notes must hold"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, options, message):
    with pytest.raises(jl.InputError, match=message):
        toy.train(out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
