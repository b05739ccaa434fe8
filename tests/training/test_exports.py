"""An export is whole or is made again, and a best adapter outlasts an extension of its run."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.runs.results import Results
from tests.inference.talker import talker
from tests.training import toy

WEIGHTS = "adapter/weights.safetensors"
TEXTS = [{"text": letter * 3, "label": name} for letter, name in zip("abab", ["spam", "ham"] * 2, strict=True)]


def classifier(out, steps):
    model, data = talker().model, jl.load_data(TEXTS, talker().tokenizer, objective="classify")
    adapter = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=["v_proj"]))
    return toy.train(model=model, adapter=adapter, data=data, objective="classify", row_length=32, out=out, steps=steps)


def exported(out):
    return {path.name: content for path, content in toy.contents(out / "adapter").items()}


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "over an earlier one"])
def test_an_export_that_is_cut_off_at_any_file_is_made_again(tmp_path, monkeypatch, earlier):
    """A copy of the folder at the moment when the disk fills up is what a kill would leave."""
    before, real, left, export = tmp_path / "before", os.replace, 0, Results.export
    if earlier:
        classifier(before, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Results, "export", lambda *_: None)
        classifier(before, 2)
    classifier(shutil.copytree(before, tmp_path / "whole"), 2)
    whole = exported(tmp_path / "whole")
    assert {"tokenizer.json", "README.md", "chat_format.json"} <= whole.keys()

    def failing(*paths):
        nonlocal left
        if (left := left - 1) == 0:
            shutil.copytree(out, killed)
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*paths)

    def cut_off(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            export(*arguments)

    for count in range(1, 50):
        left, out, killed = count, shutil.copytree(before, tmp_path / f"full-{count}"), tmp_path / f"killed-{count}"
        with monkeypatch.context() as patch:
            patch.setattr(Results, "export", cut_off)
            try:
                classifier(out, 2)
                break
            except jl.StorageError as error:
                assert "No space left" in str(error)
        for folder in (out, killed):
            assert earlier or not (folder / "adapter").exists()
            assert classifier(folder, 2).status == "finished" and exported(folder) == whole
            assert not list(folder.rglob("*.partial")) and not (folder / "replaced").exists()
    assert 3 < count < 49


def test_an_export_that_a_released_version_left_half_written_is_completed(tmp_path):
    classifier(tmp_path, 2)
    whole = exported(tmp_path)
    for name in ("tokenizer.json", "chat_format.json", "../.jaxlora-export.json"):
        (tmp_path / "adapter" / name).unlink()
    classifier(tmp_path, 2)
    assert exported(tmp_path) == whole
    (tmp_path / "adapter" / "tokenizer.json").unlink()
    classifier(tmp_path, 2)
    assert exported(tmp_path) == whole


def climbing(model, adapter, batch, key):
    """Adam raises x by the rate at each step, and the validation loss is lowest at step 5."""
    return jl.objectives.Loss((adapter["x"] - 0.25) ** 2 if key is None else -adapter["x"], 1)


def climb(**options):
    options = {"eval_every": 3, "best_metric": "loss", "keep": 1, "save_every": 1} | options
    return toy.train(adapter={"x": np.float32(0)}, objective=climbing, eval_data=toy.HELD_OUT, **options)


@pytest.mark.parametrize("best_metric", ["loss", None])
def test_an_extension_keeps_a_best_step_that_was_the_last(tmp_path, best_metric):
    first = climb(out=tmp_path, steps=5, best_metric=best_metric)
    longer = climb(out=tmp_path, steps=10, best_metric=best_metric)
    assert (first.best_step, longer.best_step, longer.checkpoints) == (5, 5, [5, 10])
    for run in (longer, jl.load_run(tmp_path)):
        assert run.adapter_step == (5 if best_metric else 10)
        assert float(run.adapter["x"]) == pytest.approx(0.05 * run.adapter_step, rel=1e-4)
    assert not (tmp_path / "replaced").exists()


def test_the_same_holds_for_a_released_run(tmp_path):
    """The sample is from `climb(steps=5)`."""
    out = shutil.copytree(Path(__file__).parents[1] / "stored" / "runs-v2" / "best-at-the-end", tmp_path / "out")
    before = toy.contents(out)
    assert climb(out=out, steps=5).best_step == 5 and toy.contents(out) == before
    longer = climb(out=out, steps=10)
    assert (longer.best_step, longer.checkpoints) == (5, [5, 10])
    assert (out / WEIGHTS).read_bytes() == before[out / WEIGHTS]


def test_an_extension_that_is_stopped_leaves_the_best_adapter(tmp_path):
    climb(out=tmp_path, steps=5)
    best = (tmp_path / WEIGHTS).read_bytes()
    assert climb(out=tmp_path, steps=10, callbacks=toy.stop_at(8)).status == "stopped"
    assert (tmp_path / WEIGHTS).read_bytes() == best


def test_a_best_adapter_is_kept_when_its_checkpoint_is_lost(tmp_path):
    climb(out=tmp_path, steps=5, keep=3)
    best = (tmp_path / WEIGHTS).read_bytes()
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000005")
    assert climb(out=tmp_path, steps=10).best_step == 6
    assert [path.read_bytes() for path in tmp_path.glob(f"replaced/*/{WEIGHTS}")] == [best]


def test_a_stopped_run_without_a_folder_still_has_its_best_adapter():
    run = climb(steps=20, save_every=None, callbacks=toy.stop_at(10))
    assert (run.best_step, run.adapter_step) == (6, 10)
    assert float(run.adapter_at(run.best_step)["x"]) == pytest.approx(0.3, rel=1e-4)
