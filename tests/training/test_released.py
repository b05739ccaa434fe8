"""Runs that earlier versions saved go on as an unbroken run would."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlora.core import fingerprint
from jaxlora.objectives import SFT
from tests.training import released, released_v2, toy

STORED = Path(__file__).parents[1] / "stored" / "runs-v1"


@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_run_resumes(name, tmp_path):
    resumed = released.train(name, shutil.copytree(STORED / name, tmp_path / name), steps=4)
    fresh = released.train(name, None, steps=4)
    assert toy.column(resumed, "seconds")[:2] == toy.logged(STORED / name, "seconds")
    np.testing.assert_allclose(toy.column(resumed), toy.column(fresh), rtol=1e-4)
    toy.assert_close(resumed.adapter.tensors(), fresh.adapter.tensors(), atol=1e-4)


@pytest.mark.parametrize("name", released_v2.NAMES)
def test_a_run_of_version_2_ends_as_it_would_have_then(name, tmp_path):
    stored = STORED.with_name("runs-v2")
    resumed = released_v2.train(name, out=shutil.copytree(stored / name, tmp_path / name))
    assert resumed.status == "finished" and toy.column(resumed, "seconds")[:3] == toy.logged(stored / name, "seconds")
    toy.assert_close(released_v2.outcome(resumed), json.loads((stored / f"{name}.json").read_text()), atol=1e-4)


@pytest.mark.parametrize("name", ["grpo", "own-objective"])
def test_the_probes_in_a_checkpoint_of_version_3_still_pass(name, tmp_path, caplog):
    """The samples are the same runs, made in the same way."""
    resumed = released_v2.train(name, out=shutil.copytree(STORED.with_name("runs-v3") / name, tmp_path / name))
    expected = json.loads((STORED.with_name("runs-v2") / f"{name}.json").read_text())
    toy.assert_close(released_v2.outcome(resumed), expected, atol=1e-4)
    assert "Your" not in caplog.text


def test_a_setting_that_a_released_objective_lacked_cannot_be_added_on_resuming():
    saved = {"objective": {"name": "sft"}}
    assert not fingerprint.differences(saved, {"objective": fingerprint.of_objective(SFT())})
    assert fingerprint.differences(saved, {"objective": fingerprint.of_objective(SFT(router_aux_loss_coef=0.1))})
