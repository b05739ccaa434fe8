import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from tests.value.taste import everything, fresh, samples, trained

STORED = Path(__file__).parents[1] / "stored" / "value-v1"
SCORES = [-0.011819, 0.015679, 0.010291, -0.002332]


@pytest.mark.parametrize(("method", "ratings"), [("newton", 14), ("span", 0), ("span", 14), ("dense", 5)])
def test_a_loaded_function_goes_on_with_the_same_bits(tmp_path, method, ratings):
    original = trained(ratings, method=method, seed=2**32 - 1)
    if ratings > 10:
        original.train_on_pair(*samples(2, seed=3))
    original.save(tmp_path / "taste")
    loaded = jl.OnlineValueFunction.load(tmp_path / "taste")
    assert (everything(loaded), loaded.config) == (everything(original), original.config)
    for reward, sample in enumerate(samples(2, seed=4)):
        assert loaded.train_on(sample, reward) == original.train_on(sample, reward)
    assert everything(loaded) == everything(original)


def test_the_stored_sample_of_version_1_still_loads():
    function = jl.OnlineValueFunction.load(STORED)
    assert (function.buffer_r, len(function.preferences), function.n_trained) == ([0, 1, 2], 1, 3)
    np.testing.assert_allclose(function.score_many(np.eye(4)), SCORES, atol=1e-5)
    assert function.config.method == "span" and function.train_on(np.ones(4), 3) > 0


def test_the_stored_sample_of_version_2_still_loads():
    function = jl.OnlineValueFunction.load(STORED.with_name("value-v2"))
    assert (function.config.method, function.buffer_r, len(function.preferences)) == ("newton", [2, 3, 4, 5], 1)
    np.testing.assert_allclose(function.score_many(np.eye(4)), [1.345217, 2.022171, 1.484277, 0.678976], atol=1e-5)
    assert function.train_on(np.ones(4), 3) == pytest.approx(0.53043, abs=1e-4)


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
@pytest.mark.parametrize("part", ["manifest", "arrays"])
def test_damage_is_an_error(tmp_path, part, damage):
    folder = shutil.copytree(STORED, tmp_path / "taste")
    for path in list(folder.glob("jaxlora.json" if part == "manifest" else "**/d/*")):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content if damage == "flip" else content[: len(content) // 2])
        if damage == "remove":
            path.unlink()
    with pytest.raises(jl.StorageError, match="damaged"):
        jl.OnlineValueFunction.load(folder)


def test_a_missing_save_or_the_other_kind_is_an_error(tmp_path):
    with pytest.raises(jl.InputError, match="not a folder"):
        jl.OnlineValueFunction.load(tmp_path / "absent")
    fresh(jl.LatentValueFunction).save(tmp_path / "latent")
    with pytest.raises(jl.InputError, match=r"LatentValueFunction\.load"):
        jl.OnlineValueFunction.load(tmp_path / "latent")
    assert jl.LatentValueFunction.load(tmp_path / "latent").config.pooling == "adaptive"
