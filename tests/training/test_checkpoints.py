"""Stopping, resuming, and what can go wrong with a run's folder."""

import dataclasses
import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.parallel.group import Group
from jaxlora.runs.folder import Folder
from jaxlora.storage import store, store_arrays
from tests import tiny
from tests.training import toy

STORED = Path(__file__).parents[1] / "stored" / "checkpoint-v1"


def saved(folder):
    return sorted(entry.name.removeprefix("step-").lstrip("0") for entry in (folder / "checkpoints").iterdir())


def assert_same(run, unbroken, folder):
    assert toy.bits(run.adapter) == toy.bits(unbroken.adapter)
    assert (run.status, run.best_step) == (unbroken.status, unbroken.best_step)
    for name in ("step", "loss", "eval_loss"):
        assert toy.logged(folder, name) == toy.column(run, name) == toy.column(unbroken, name)


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    toy.train(out=folder, steps=3, save_every=1)
    return folder


@pytest.fixture
def out(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "out")


EVERYTHING = {"steps": 12, "schedule": "cosine", "warmup": 1, "eval_data": toy.HELD_OUT, "eval_every": 2, "patience": 2}


def test_a_stop_at_every_step_gives_the_unbroken_runs_bits(tmp_path):
    unbroken = toy.train(**EVERYTHING)
    assert unbroken.status == "stopped early" and unbroken.step >= 6
    for step in range(1, unbroken.step + 1):
        run = toy.train(out=tmp_path, callbacks=[lambda run: run.stop()], **EVERYTHING)
        assert run.step == step
    assert_same(run, unbroken, tmp_path)
    assert_same(toy.train(out=tmp_path, **EVERYTHING), unbroken, tmp_path)


def test_an_interruption_before_every_stage_gives_the_unbroken_runs_bits(tmp_path, monkeypatch):
    """In mid-accumulation, in mid-evaluation, and before and after the state is donated."""
    options = {"steps": 4, "eval_data": toy.HELD_OUT}
    real, left = Group.run, 0

    def counted(*args, **options):
        nonlocal left
        result, left = real(*args, **options), left - 1
        if left == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Group, "run", counted)
    unbroken = toy.train(out=tmp_path / "unbroken", **options)
    for calls in range(1, 1 - left):
        left, folder = calls, tmp_path / str(calls)
        assert toy.train(out=folder, **options).status == "interrupted"
        assert_same(toy.train(out=folder, **options), unbroken, folder)
    assert calls > 20


def test_a_finished_run_is_extended_but_not_shortened(out):
    assert_same(toy.train(out=out, steps=None, epochs=2), toy.train(steps=6), out)
    with pytest.raises(jl.InputError, match="already at step 6"):
        toy.train(out=out)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    run = toy.train(out=tmp_path, steps=7, save_every=1, keep=2, eval_data=toy.HELD_OUT, eval_every=1)
    assert run.best_step < 6 and saved(tmp_path) == [str(run.best_step), "6", "7"]


def test_what_a_kill_leaves_behind_is_cleared(out):
    shutil.move(out / "checkpoints" / "step-00000003", out / "checkpoints" / ".step-00000003.0123abcd.partial")
    (out / "checkpoints" / "notes.txt").write_text("mine")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert_same(toy.train(out=out), toy.train(), out)
    assert saved(out) == ["1", "2", "5", "notes.txt"]


def shifted(tree):
    return {name: array + 1 for name, array in tree.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.1, "seed": 1}, "seed was 0 and is now 1; learning_rate was 0.05 and is now 0.1"),
        ({"model": shifted(toy.MODEL)}, "the base model differs"),
        ({"adapter": shifted(toy.ADAPTER)}, "the starting adapter differs"),
        ({"data": shifted(toy.DATA)}, "the training data differs"),
        ({"eval_data": toy.HELD_OUT}, "the evaluation data differs"),
        ({"objective": toy.squared_error}, "the objective differs"),
        ({"reproducible": True}, "reproducible was False"),
    ],
)
def test_a_changed_run_is_refused_and_nothing_is_overwritten(out, change, message):
    before = toy.contents(out)
    with pytest.raises(jl.InputError, match=message):
        toy.train(out=out, **change)
    assert toy.contents(out) == before


def test_results_without_a_checkpoint_are_not_overwritten(out):
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(jl.InputError, match="seed was 0"):
        toy.train(out=out, seed=1)
    before = toy.contents(out)
    with pytest.raises(jl.InputError, match="starting over would overwrite its adapter"):
        toy.train(out=out)
    assert toy.contents(out) == before
    (out / "settings.json").write_text('{"mine": true}')
    before = toy.contents(out)
    with pytest.raises(jl.InputError, match="would overwrite"):
        toy.train(out=out)
    assert toy.contents(out) == before


def test_a_second_run_on_one_folder_is_refused(tmp_path):
    def second(_):
        with pytest.raises(jl.InputError, match="Another run is using"):
            toy.train(out=tmp_path)

    assert_same(toy.train(out=tmp_path, callbacks=toy.at(2, second)), toy.train(), tmp_path)


def flip(path):
    data = bytearray(path.read_bytes())
    start = data.find(toy.bits(toy.train(steps=3).adapter)[0][:8])
    data[start if start >= 0 else len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, path.stat().st_size // 2), os.remove])
@pytest.mark.parametrize("pattern", ["jaxlora.json", "*/**/d/*"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(out, caplog, damage, pattern):
    for path in list((out / "checkpoints" / "step-00000003").glob(pattern)):
        damage(path)
    steps = []
    assert_same(toy.train(out=out, callbacks=[lambda run: steps.append(run.step)]), toy.train(), out)
    assert steps == [3, 4, 5]
    (aside,) = (out / "checkpoints").glob("damaged-*-step-00000003")
    assert "step-00000003 is damaged" in caplog.text and aside.name in caplog.text


@pytest.mark.parametrize(
    ("name", "error", "raised"),
    [("orbax", ImportError, ImportError), ("load_arrays", MemoryError, MemoryError), ("load_arrays", OSError, None)],
)
def test_a_fault_of_the_machine_costs_no_checkpoint(out, monkeypatch, name, error, raised):
    def fail(*_):
        raise error("the cause")

    before = toy.contents(out)
    monkeypatch.setattr(store_arrays, name, fail)
    with pytest.raises(raised or jl.StorageError, match="the cause"):
        toy.train(out=out)
    assert toy.contents(out) == before


def fail_without_saving(_):
    raise jl.StorageError("The disk is full.")


def test_a_run_whose_only_checkpoint_is_damaged_starts_over(tmp_path):
    toy.train(out=tmp_path, steps=1)
    os.remove(tmp_path / "checkpoints" / "step-00000001" / "jaxlora.json")
    with pytest.raises(jl.StorageError):  # It ends before its first save, as a kill might.
        toy.train(out=tmp_path, callbacks=toy.at(1, fail_without_saving))
    assert_same(toy.train(out=tmp_path), toy.train(), tmp_path)


def test_a_full_disk_is_reported_and_the_last_checkpoint_stays(out, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = toy.contents(out / "checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(store, "_sync", full)
        with pytest.raises(jl.StorageError, match="No space left on device") as caught:
            toy.train(out=out, save_every=1, keep=1)
    assert toy.contents(out / "checkpoints") == before
    assert toy.bits(caught.value.run.adapter) == toy.bits(toy.train(steps=caught.value.run.step).adapter)
    assert_same(toy.train(out=out), toy.train(), out)


def test_ctrl_c_saves_and_keeps_the_adapter(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    run = toy.train(out=tmp_path, callbacks=toy.at(2, lambda _: signal.raise_signal(signal.SIGINT)))
    assert (run.status, saved(tmp_path)) == ("interrupted", ["2"])
    assert toy.bits(run.adapter) == toy.bits(toy.train(steps=2).adapter)
    assert signal.getsignal(signal.SIGINT) is before


def test_sigterm_saves_and_exits(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        toy.train(out=tmp_path, callbacks=toy.at(2, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert saved(tmp_path) == ["2"]
    assert_same(toy.train(out=tmp_path), toy.train(), tmp_path)


def test_a_sigterm_after_the_last_update_is_passed_on(out, monkeypatch):
    monkeypatch.setattr(Folder, "export", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        toy.train(out=out, steps=3)


def test_an_error_in_a_callback_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy.train(out=tmp_path, callbacks=toy.at(2, lambda _: 1 / 0))
    assert saved(tmp_path) == ["2"]


def test_a_checkpoint_holds_no_base_weights(three_steps):
    arrays, metadata = store.load(three_steps / "checkpoints" / "step-00000003", kind="checkpoint", version=3)
    assert sum(array.size for name, array in arrays.items() if name != "probes") == 3 * 18 + 3
    assert metadata["position"] == {"epoch": 1, "update": 0}


def stored_run(out, steps):
    """The run that made tests/stored/checkpoint-v1 and checkpoint-v2, with steps=2."""
    model = tiny.tiny_model()
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, target_modules=tiny.ATTENTION))
    config = jl.TrainConfig(steps=steps, batch_size=4, learning_rate=0.01, row_length=16, devices=1, out=out)
    return jl.train(model, adapter, toy.text([1, 9, 3, 5, 2]), dataclasses.replace(config, progress=False))


def test_a_checkpoint_does_not_load_as_a_state_with_another_alpha():
    def like(alpha):
        config = jl.LoraConfig(r=4, lora_alpha=alpha, target_modules=tiny.ATTENTION)
        return jl.init_state(tiny.tiny_model(), jl.init_adapter(tiny.tiny_model(), config))

    assert jl.load_state(STORED / "checkpoints" / "step-00000002", like(8)).step == 2
    with pytest.raises(jl.InputError, match="lora_alpha was 8 and is now 16"):
        jl.load_state(STORED / "checkpoints" / "step-00000002", like(16))


@pytest.mark.parametrize("stored", [STORED, STORED.with_name("checkpoint-v2")], ids=lambda path: path.name)
def test_the_stored_checkpoint_still_resumes(tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "out")
    resumed, fresh = stored_run(folder, 4), stored_run(None, 4)
    assert toy.column(resumed, "seconds")[:2] == toy.logged(stored, "seconds")
    np.testing.assert_allclose(toy.column(resumed), toy.column(fresh), rtol=1e-4)
    toy.assert_close(resumed.adapter, fresh.adapter, atol=1e-4)
