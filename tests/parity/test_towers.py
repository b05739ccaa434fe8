"""Vision towers, and adapters on them, against transformers and PEFT."""

import functools
import types

import numpy as np
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.batch import Patches
from jaxlora.lora.apply import bind
from jaxlora.models.vision import encode_images
from tests.parity import reference, vision

KINDS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"]  # One family for each kind of tower.


def tiles_of(tower):
    """Two tiles. Where they can, they differ in shape, and neither is a whole number of windows."""
    grids = [(round(tower.tile_tokens**0.5),) * 2] * 2 if tower.tile_tokens else [(3, 5), (4, 1)]
    random = np.random.default_rng(0)
    return [random.random((rows * tower.side, columns * tower.side, 3), np.float32) for rows, columns in grids]


def patches_of(tower):
    tiles = tiles_of(tower)
    return Patches.of(tiles, tower.side, 3 * tower.tile_tokens if tower.tile_tokens else 22)


def their_features(model, tiles):
    """What transformers makes of each tile by itself, one under another."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    family, config, found = model.config.model_type, model.config.vision_config, []
    for tile in map(torch.tensor, tiles):
        size, pixels = config.patch_size, tile.permute(2, 0, 1)
        rows, columns = len(tile) // size, tile.shape[1] // size
        if family.startswith("qwen"):
            cut = pixels.reshape(3, 1, rows // 2, 2, size, columns // 2, 2, size).permute(2, 5, 3, 6, 0, 1, 4, 7)
            given = cut.repeat(1, 1, 1, 1, 1, 2, 1, 1).reshape(rows * columns, -1), torch.tensor([[1, rows, columns]])
        elif family == "gemma4":
            cut = tile.reshape(rows, size, columns, size, 3).transpose(1, 2).reshape(1, rows * columns, -1)
            given = cut, torch.tensor([[(column, row) for row, column in np.ndindex(rows, columns)]])
        else:
            given = (pixels[None] if family == "gemma3" else pixels[None, None],)
        out = model.model.get_image_features(*given, return_dict=True)
        found.append(torch.cat([each[0] for each in (out.pooler_output, *out.get("deepstack_features", ()))], -1))
    return torch.cat(found)


@reference.quick_jit
def features(model, adapter, patches):
    return encode_images(model, bind(model, adapter), patches)


def assert_same_features(model, adapter, theirs, tolerance=1e-5):
    tower = model.config.vision
    found = np.asarray(features(model.with_tower(), adapter, patches_of(tower)), np.float32)
    expected = their_features(theirs, tiles_of(tower)).detach().numpy()
    assert np.isfinite(found).all() and found.shape[1] == tower.depth * model.config.hidden_size
    np.testing.assert_allclose(found[: len(expected)], expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = vision.write_checkpoint(folder, family)
        return types.SimpleNamespace(theirs=theirs, folder=folder, model=jl.load_model(folder))

    return write


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_features_match_transformers(written, family):
    case = written(family)
    assert_same_features(case.model, None, case.theirs)
