"""What was saved while adapters left a vision tower alone goes on as it began."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.errors import InputError
from jaxlora.lora.adapter import add_head
from tests.training import released_towers, toy
from tests.training.released_towers import CONFIG

STORED = Path(__file__).parents[1] / "stored" / "towers-v1"


@pytest.fixture(scope="module")
def inputs():
    return released_towers.inputs(STORED)


def test_a_run_ends_as_it_would_have_then(inputs, tmp_path, caplog):
    model, adapter, data = inputs
    run = released_towers.train(*inputs, shutil.copytree(STORED / "run", tmp_path / "run"))
    assert adapter.adapts_tower and not run.adapter.adapts_tower and "goes on without" in caplog.text
    toy.assert_close(run.adapter.tensors(), dict(np.load(STORED / "ended.npz")), atol=1e-4)
    assert released_towers.train(*inputs, tmp_path / "run").status == "finished"  # Now from a checkpoint of today's.

    other = dataclasses.replace(adapter, config=dataclasses.replace(adapter.config, lora_alpha=3))
    with pytest.raises(InputError, match="lora_alpha was 8"):
        released_towers.train(model, other, data, shutil.copytree(STORED / "run", tmp_path / "other"))


def test_a_checkpoint_a_trainer_and_a_state_open(inputs, tmp_path):
    """Their config names `fc1`, which only the tower has."""
    model, adapter, data = inputs
    saved = jl.load_adapter(STORED / "run" / "checkpoints" / "step-00000001", model)
    assert "fc1" in saved.config.target_modules and not saved.adapts_tower and not add_head(model, saved).adapts_tower
    trainer = jl.Trainer(model, adapter, CONFIG)
    trainer.load(STORED / "trainer")
    trainer.save(tmp_path / "trainer")
    (trainer := jl.Trainer(model, adapter, CONFIG)).load(tmp_path / "trainer")
    like = jl.init_state(model, adapter, CONFIG, data=data)
    jl.save_state(jl.load_state(STORED / "state", like), tmp_path / "state")
    state = jl.load_state(tmp_path / "state", like)
    for found in (trainer.adapter, state.adapter):
        toy.assert_close(found.tensors(), saved.tensors(), atol=1e-4)


def test_a_trainer_that_asks_for_the_tower_refuses_a_save_without_it(inputs):
    model, adapter, _ = inputs
    asked = jl.init_adapter(model, dataclasses.replace(adapter.config, adapt_vision="all"))
    with pytest.raises(InputError, match="adapt_vision was None"):
        jl.Trainer(model, asked, CONFIG).load(STORED / "trainer")
