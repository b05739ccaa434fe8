"""A run never replaces results with worse ones, and does not take an error in reading for damage."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.parallel.group import Group
from jaxlora.runs.checkpoints import Checkpoints, Progress, Snapshot
from jaxlora.storage import store, store_arrays
from tests.training import toy

WEIGHTS = "adapter/weights.safetensors"
NEWEST = "checkpoints/step-00000005"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    toy.train(out=folder, save_every=2)
    return folder


@pytest.fixture
def out(finished, tmp_path):
    """A finished run with checkpoints of steps 2, 4 and 5."""
    return shutil.copytree(finished, tmp_path / "out")


def drop_checkpoints(out, *steps):
    for step in steps:
        shutil.rmtree(out / "checkpoints" / f"step-{step:08d}")


@pytest.mark.parametrize(
    "pattern",
    ["checkpoints", NEWEST, f"{NEWEST}/jaxlora.json", f"{NEWEST}/*/**/d/*", f"{NEWEST}/*/*/_METADATA", "metrics.jsonl"],
)
@pytest.mark.parametrize("target", ["itself", "a disk that is away"])
def test_what_cannot_be_read_stops_the_run_and_nothing_changes(out, tmp_path, pattern, target):
    """Permissions do not stop root, and these links stop everyone."""
    away = {path: path.rename(tmp_path / str(index)) for index, path in enumerate(list(out.glob(pattern)))}
    for path in away:
        path.symlink_to(path.name if target == "itself" else tmp_path / "unmounted" / path.name)
    before = toy.contents(out), sorted(out.rglob("*"))
    with pytest.raises(jl.StorageError, match=r"^Cannot read .*Nothing has been changed"):
        toy.train(out=out, steps=6)
    assert (toy.contents(out), sorted(out.rglob("*"))) == before
    for path, moved in away.items():
        path.unlink()
        moved.rename(path)
    assert toy.train(out=out, callbacks=[lambda _: pytest.fail("No step is left to take.")]).status == "finished"


@pytest.mark.parametrize(("failures", "text"), [(1, "Something odd."), (2, "PERMISSION_DENIED: Error reading a0")])
def test_a_failure_inside_orbax_is_not_taken_for_damage(out, monkeypatch, failures, text):
    real, errors = store_arrays.load_arrays, [ValueError(text)] * failures

    def load(source):
        if errors:
            raise errors.pop()
        return real(source)

    before = toy.contents(out)
    monkeypatch.setattr(store_arrays, "load_arrays", load)
    if failures == 1:
        assert toy.train(out=out).status == "finished"
    else:
        with pytest.raises(jl.StorageError, match="Cannot read"):
            toy.train(out=out)
    assert toy.contents(out) == before


def test_a_save_that_cannot_be_read_is_not_saved_over(out):
    manifest = out / NEWEST / "jaxlora.json"
    manifest.unlink()
    manifest.symlink_to(manifest.name)
    before = toy.contents(out)
    with pytest.raises(jl.StorageError, match="Cannot read"):
        store.save(out / NEWEST, {}, {}, kind="checkpoint", version=1)
    assert toy.contents(out) == before


def test_a_finished_run_does_not_start_over_for_a_missing_file(out, tmp_path):
    drop_checkpoints(out, 2, 4)
    moved = (out / NEWEST / "jaxlora.json").rename(tmp_path / "moved")
    before = toy.contents(out)
    with pytest.raises(jl.StorageError, match="Put the missing file back"):
        toy.train(out=out, callbacks=toy.stop_at(1))
    assert toy.contents(out) == before
    moved.rename(out / NEWEST / "jaxlora.json")
    assert toy.train(out=out, callbacks=toy.stop_at(1)).status == "finished"


@pytest.mark.parametrize("loss", ["the only one damaged", "the newest deleted"])
def test_a_run_that_is_set_back_and_stopped_leaves_the_later_adapter(out, finished, caplog, loss):
    if loss == "the only one damaged":
        drop_checkpoints(out, 2, 4)
        os.truncate(out / NEWEST / "jaxlora.json", 10)
    else:
        drop_checkpoints(out, 4, 5)
    assert toy.train(out=out, callbacks=toy.stop_at(3)).status == "stopped"
    assert (out / WEIGHTS).read_bytes() == (finished / WEIGHTS).read_bytes()
    assert (out / "replaced/001/metrics.jsonl").read_bytes() == (finished / "metrics.jsonl").read_bytes()
    assert f"kept in {out / 'replaced/001'}" in caplog.text and "is from step 5, so it stays" in caplog.text
    assert toy.logged(out) == [1, 2, 3]
    toy.train(out=out)
    assert toy.logged(out, "loss") == toy.logged(finished, "loss")


@pytest.mark.parametrize("case", ["a shorter run", "an unfinished extension", "no note", "the user's own"])
def test_an_adapter_that_may_be_better_is_kept_before_it_is_replaced(out, caplog, case):
    options = {"steps": 9, "callbacks": toy.stop_at(6)} if case == "an unfinished extension" else {"steps": 6}
    if case == "a shorter run":
        drop_checkpoints(out, 4, 5)
        options = {"steps": 3}
    elif case == "no note":
        (out / ".jaxlora-export.json").unlink()
    elif case == "the user's own":
        (out / WEIGHTS).write_bytes(b"mine")
    before = (out / WEIGHTS).read_bytes()
    toy.train(out=out, **options)
    (kept,) = out.glob(f"replaced/*/{WEIGHTS}")
    assert kept.read_bytes() == before != (out / WEIGHTS).read_bytes() and str(kept.parent) in caplog.text


def test_plain_progress_keeps_no_copies(tmp_path):
    toy.train(out=tmp_path, callbacks=toy.stop_at(2))
    toy.train(out=tmp_path)
    toy.train(out=tmp_path, steps=6)
    assert not (tmp_path / "replaced").exists()


def test_the_stored_note_of_an_export_still_protects_its_adapter(out, finished):
    """The sample is from `toy.train(steps=8)`."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "export-v1", out, dirs_exist_ok=True)
    before = (out / WEIGHTS).read_bytes()
    toy.train(out=out, steps=9, callbacks=toy.stop_at(6))
    assert (out / WEIGHTS).read_bytes() == before != (finished / WEIGHTS).read_bytes()


def test_the_metrics_that_a_kill_leaves_without_a_checkpoint_are_kept(out, caplog):
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "loss": 1.5}\n{"step": 7, "lo')
    with caplog.at_level(logging.INFO, "jaxlora"):
        toy.train(out=out, steps=6)
    assert (out / "replaced/metrics.jsonl").read_text() == '{"step": 6, "loss": 1.5}\n{"step": 7, "lo\n'
    assert str(out / "replaced/metrics.jsonl") in caplog.text and toy.logged(out) == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_run_again_touches_no_file(out):
    def state():
        return {path: path.stat().st_mtime_ns for path in toy.contents(out)}

    before = state()
    toy.train(out=out, keep=1)
    assert state() == before
    toy.train(out=out, tensorboard=True)  # A tracker that lacks the run is given it, once.
    tracked = state()
    assert before.items() < tracked.items()
    toy.train(out=out, keep=1, tensorboard=True)
    assert state() == tracked
    (out / WEIGHTS).unlink()
    toy.train(out=out)
    assert (out / WEIGHTS).exists()


def test_a_part_of_the_next_checkpoint_does_not_push_out_the_last_whole_one(tmp_path):
    saves = Checkpoints(tmp_path, 1, Group.of(1))
    saves.start(Snapshot(Progress(step=1), {"w": np.ones(2)}), {}, {})
    (tmp_path / "step-00000002.part-1").mkdir()
    saves.settle()
    (_, metadata), passed_over = saves.newest()
    assert metadata["step"] == 1 and list(passed_over) == [2]
    saves.tidy(passed_over)
    assert len(list(tmp_path.glob("incomplete-*-step-00000002.part-1"))) == 1


def nothing_finite():
    return toy.DATA | {"y": toy.DATA["y"] * np.nan}


def test_a_run_with_every_update_skipped_fails_and_exports_nothing(tmp_path):
    for _ in range(2):
        with pytest.raises(jl.TrainingError, match=r"Nothing was trained.*all 3 step") as caught:
            toy.train(out=tmp_path, data=nothing_finite(), steps=3)
        assert type(caught.value) is jl.TrainingError and caught.value.run.status == "failed"
        assert not (tmp_path / "adapter").exists()
    toy.train(out=tmp_path, steps=3)  # Nothing was saved, so the corrected run may use the folder.
    (kept,) = tmp_path.glob("replaced/*/settings.json")
    assert json.loads(kept.read_text()) != json.loads((tmp_path / "settings.json").read_text())


def test_stopping_early_with_every_update_skipped_fails_too():
    with pytest.raises(jl.TrainingError, match="Nothing was trained"):
        toy.train(data=nothing_finite(), eval_data=toy.HELD_OUT, eval_every=1, patience=1)


def test_a_run_that_learnt_little_says_so(caplog):
    toy.train(steps=1, warmup=1)
    assert "left the adapter unchanged" in caplog.text
    data = {name: array.copy() for name, array in toy.DATA.items()}
    data["y"][4:] = np.nan
    run = toy.train(data=data, steps=3, shuffle=False)
    assert "2 of the 3 updates were skipped" in caplog.text and "skipped: 2" in repr(run)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 3 * 10**9},
        {"steps": 10**400},
        {"steps": None, "epochs": 1e308},
        {"warmup": 3e9},
        {"row_length": 2**31},
    ],
)
def test_a_count_that_the_devices_cannot_hold_is_refused(options):
    with pytest.raises(jl.InputError, match=f"^{[*options][-1]} is"):
        toy.train(**options)
