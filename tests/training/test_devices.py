"""Data parallelism on virtual devices, and devices that fail."""

import contextlib
import math

import jax
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora import parallel
from jaxlora.batch import Layout
from jaxlora.core import programs
from jaxlora.parallel.group import Group
from tests import tiny
from tests.training import toy

MANY = toy.examples(38)  # Updates of 18, 18 and 2 examples: 9 blocks, then 1.
SGD = optax.sgd(0.1)


def reproducible(**options):
    return toy.train(data=MANY, batch_size=18, reproducible=True, eval_data=toy.HELD_OUT, **options)


def outcome(run):
    return toy.bits(run.adapter), [toy.column(run, name) for name in ("loss", "grad_norm", "eval_loss")]


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_reproducible_gives_the_same_bits_on_any_number_of_devices(devices):
    assert outcome(reproducible(devices=devices)) == outcome(reproducible())


def test_reproducible_when_the_count_changes_at_each_resume(tmp_path):
    for steps, devices in enumerate([4, 1, 2, 8, 3], start=1):
        run = reproducible(out=tmp_path, devices=devices, callbacks=toy.stop_at(steps))
    assert outcome(run) == outcome(reproducible())
    with pytest.raises(jl.InputError, match="row_length was 2 and is now 3"):
        reproducible(out=tmp_path, row_length=3)


@pytest.mark.parametrize("all_reduce", ["xla", "ring"])
def test_the_default_mode_matches_one_device_on_uneven_batches(all_reduce):
    options = {"objective": toy.squared_error, "batch_size": 7, "row_length": None}
    one, four = toy.train(**options | {"row_length": 2}), toy.train(devices=4, all_reduce=all_reduce, **options)
    toy.assert_close((four.adapter, toy.column(four)), (one.adapter, toy.column(one)))
    assert all(0 < record["sync_share"] < 1 and record["sync_seconds"] > 0 for record in four.history[1:])
    assert "sync_seconds" not in one.history[-1]


def test_saved_on_four_devices_and_restored_on_one(tmp_path):
    toy.train(objective=toy.squared_error, out=tmp_path, steps=2, devices=4)
    resumed = toy.train(objective=toy.squared_error, out=tmp_path)
    toy.assert_close(resumed.adapter, toy.train(objective=toy.squared_error).adapter)


def test_all_devices_are_the_default_and_the_base_is_placed_once(monkeypatch):
    real, seen = Group.run, []

    def spy(group, function, *args, **options):
        if function is programs.gradients:
            seen.append(args[1]["W"])
        return real(group, function, *args, **options)

    monkeypatch.setattr(Group, "run", spy)
    reproducible(devices=None)
    assert len(seen) > 5 and all(weight is seen[0] for weight in seen) and seen[0].devices() == set(jax.devices())


def test_four_devices_with_uneven_labels_count_each_label_once():
    """One update has 1, 9, 0 and 5 labels on the devices. Evaluation has five examples for four."""
    model = tiny.tiny_model()
    adapter, data = tiny.trained_adapter(model, target_modules=tiny.ATTENTION), toy.text([1, 9, 5, 3, 2])
    options = {"model": model, "adapter": adapter, "data": data, "objective": "sft", "row_length": 16}
    options |= {"batch_size": 3, "steps": 2, "shuffle": False, "optimizer": SGD, "learning_rate": 2e-4}
    one, four = toy.train(**options), toy.train(devices=4, **options)
    assert toy.column(four, "labels") == [15, 5]
    toy.assert_close((four.adapter, toy.column(four)), (one.adapter, toy.column(one)))

    rows = np.stack([data[index].tokens[0] for index in range(5)])
    logprobs = np.asarray(jax.nn.log_softmax(jl.forward(model, rows, adapter=adapter)))
    picked = np.take_along_axis(logprobs[:, :-1], rows[:, 1:, None], axis=-1)[..., 0]
    losses = [-row[-count:].sum() for row, count in zip(picked, [1, 9, 5, 3, 2], strict=True)]
    assert toy.column(four)[0] == pytest.approx(sum(losses[:3]) / 15, rel=1e-5)
    found = jl.evaluate(model, data, adapter=adapter, devices=4, row_length=16)
    assert found == pytest.approx({"loss": sum(losses) / 20, "examples": 5, "labels": 20}, rel=1e-5)


def pairs():
    rows = np.random.default_rng(0).integers(1, 96, (5, 14)).tolist()
    records = [{"prompt_ids": ids[:5], "chosen_ids": ids[5:9], "rejected_ids": ids[9:]} for ids in rows]
    return jl.load_data(records, progress=False)


@pytest.mark.parametrize("objective", ["sft", "dpo", "reward"])
def test_every_objective_resumes_on_another_count_with_the_same_bits(objective, tmp_path, monkeypatch):
    model = tiny.tiny_model()
    adapter = tiny.trained_adapter(model, target_modules=["v_proj"], lora_dropout=0.2 if objective == "sft" else 0.0)
    options = {"model": model, "adapter": adapter, "data": toy.text([1, 9, 5, 3, 2]) if objective == "sft" else pairs()}
    options |= {"objective": objective, "batch_size": 3, "row_length": 16, "reproducible": True}
    unbroken = toy.train(**options)
    toy.train(out=tmp_path, steps=1, devices=2, **options)
    toy.train(out=tmp_path, steps=2, **options)  # DPO meets new examples here, after the policy has moved.
    monkeypatch.setattr(programs, "references", lambda *_: pytest.fail("every example has its reference by now"))
    resumed = toy.train(out=tmp_path, devices=2, **options)
    assert outcome(resumed) == outcome(unbroken)
    assert toy.bits(jl.load_adapter(tmp_path / "adapter", model)) == toy.bits(unbroken.adapter)
    if objective == "dpo":
        assert toy.column(unbroken)[0] == pytest.approx(math.log(2), abs=1e-6)
        assert toy.column(unbroken)[1] != pytest.approx(math.log(2), abs=1e-3)


def test_the_dpo_reference_in_evaluation_and_in_your_own_loop():
    model, data = tiny.tiny_model(), pairs()
    adapter = tiny.trained_adapter(model, target_modules=["v_proj"])
    options = {"adapter": adapter, "objective": "dpo", "devices": 1, "row_length": 16}
    assert jl.evaluate(model, data, reference=adapter, **options)["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert jl.evaluate(model, data, **options)["loss"] != pytest.approx(math.log(2), abs=1e-3)
    state = jl.init_state(model, adapter, jl.TrainConfig(learning_rate=0.05), objective="dpo")
    batch = next(jl.batches(data, batch_size=1, layout=Layout(16))).batches[0]
    state, first = jl.train_step(model, state, batch)
    assert first.loss == pytest.approx(math.log(2), abs=1e-6) and jl.train_step(model, state, batch)[1].loss < 0.69


def failing(stack, step, *indices):
    devices = [jax.devices()[index] for index in indices]
    return toy.at(step, lambda _: stack.enter_context(parallel.simulate_failure(*devices)))


def test_training_goes_on_without_a_failed_device():
    with contextlib.ExitStack() as stack:
        run = reproducible(devices=4, callbacks=failing(stack, 2, 0))
    assert outcome(run) == outcome(reproducible())
    assert toy.column(run, "devices") == [None, None, 3, None, None] and run.history[2]["recovery_seconds"] > 0


def test_a_failure_that_takes_the_state_with_it_goes_back_to_the_last_save(tmp_path, monkeypatch):
    real, updates = jl.Trainer.step, []

    def update(*args):
        updates.append(real(*args))
        if len(updates) == 5:
            stack.enter_context(parallel.simulate_failure(jax.devices()[3]))
            raise jax.errors.JaxRuntimeError("INTERNAL: lost after the state was donated")
        return updates[-1]

    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
        patch.setattr(jl.Trainer, "step", update)
        run = reproducible(devices=4, out=tmp_path, save_every=3)
    assert len(updates) == 7 and toy.logged(tmp_path) == [1, 2, 3, 4, 5]
    assert outcome(run) == outcome(reproducible())


def test_with_no_device_left_the_error_is_recoverable(tmp_path):
    with contextlib.ExitStack() as stack, pytest.raises(jl.TrainingError, match="Run it again") as caught:
        reproducible(devices=2, out=tmp_path, callbacks=failing(stack, 2, 0, 1))
    assert caught.value.recoverable and list((tmp_path / "checkpoints").glob("step-*"))
    assert outcome(reproducible(out=tmp_path)) == outcome(reproducible())
    with parallel.simulate_failure(jax.devices()[0]), pytest.raises(jl.TrainingError, match="Set out") as caught:
        reproducible()
    assert not caught.value.recoverable
