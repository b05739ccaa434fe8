"""Runs that version 1 saved go on as a fresh run would."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.training import released, toy

STORED = Path(__file__).parents[1] / "stored" / "runs-v1"


@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_run_resumes(name, tmp_path):
    resumed = released.train(name, shutil.copytree(STORED / name, tmp_path / name), steps=4)
    fresh = released.train(name, None, steps=4)
    assert toy.column(resumed, "seconds")[:2] == toy.logged(STORED / name, "seconds")
    np.testing.assert_allclose(toy.column(resumed), toy.column(fresh), rtol=1e-4)
    toy.assert_close(resumed.adapter.tensors(), fresh.adapter.tensors(), atol=1e-4)
