"""The learning rate of a config that has none."""

import dataclasses

import numpy as np
import pytest
import yaml

import jaxlora as jl
from jaxlora.objectives import DPO
from jaxlora.objectives.named import OBJECTIVES
from tests import tiny
from tests.objectives.packed import pairs
from tests.training import toy

LORA = jl.LoraConfig(r=2, target_modules=["v_proj"])
CONFIG = jl.TrainConfig(steps=1, batch_size=4, row_length=64, devices=1, progress=False)


@pytest.fixture(scope="module")
def given():
    model = tiny.tiny_model()
    return model, jl.init_adapter(model, LORA), jl.load_data(pairs())


def changed(**settings):
    return dataclasses.replace(CONFIG, **settings)


def test_only_dpo_and_kto_have_a_lower_rate():
    rates = {name: kind().default_learning_rate for name, kind in OBJECTIVES.items()}
    assert rates == dict.fromkeys(OBJECTIVES, 2e-4) | {"dpo": 2e-5, "kto": 2e-5}
    assert DPO(loss="orpo").default_learning_rate == 2e-4


def test_a_run_uses_and_records_its_objectives_rate(given, tmp_path):
    run = jl.train(*given, changed(out=tmp_path))
    # Adam's first step moves a weight by the rate, and B starts at zero.
    moved = max(np.abs(x).max() for name, x in run.adapter.tensors().items() if "lora_B" in name)
    assert moved == pytest.approx(2e-5, rel=1e-2)
    assert jl.load_run(tmp_path).settings["train"]["learning_rate"] == 2e-5
    assert yaml.safe_load((tmp_path / "run.yaml").read_text())["lr"] == 2e-5


@pytest.mark.parametrize("rate", [2e-4, 0])
def test_a_run_resumes_at_its_own_rate(given, rate, tmp_path):
    jl.train(*given, changed(out=tmp_path, learning_rate=rate))
    with pytest.raises(jl.InputError, match="learning_rate was"):
        jl.train(*given, changed(out=tmp_path, steps=2, learning_rate=2e-5))
    run = jl.train(*given, changed(out=tmp_path, steps=2))
    assert toy.column(run, "learning_rate") == pytest.approx([rate, rate])
    assert run.settings["train"]["learning_rate"] == rate


@pytest.mark.parametrize("objective", ["dpo", None])
def test_a_trainer_takes_the_rate_of_its_objective_or_of_its_save(given, objective, tmp_path):
    model, adapter, data = given

    def trainer(**settings):
        return jl.Trainer(model, adapter, changed(steps=2, **settings), objective=objective)

    def rate_of(trainer):
        return trainer.step(next(trainer.updates(data))).learning_rate

    assert rate_of(trainer()) == np.float32(2e-5)
    earlier, later = trainer(learning_rate=2e-4), trainer()
    assert rate_of(earlier) == np.float32(2e-4)
    earlier.save(tmp_path)
    later.load(tmp_path)
    assert rate_of(later) == np.float32(2e-4)


def test_so_does_a_state(given, tmp_path):
    model, adapter, data = given
    like = jl.init_state(model, adapter, data=data)
    assert like.optimizer.learning_rate == np.float32(2e-5)
    jl.save_state(jl.init_state(model, adapter, jl.TrainConfig(learning_rate=2e-4), data=data), tmp_path)
    assert jl.load_state(tmp_path, like).optimizer.learning_rate == np.float32(2e-4)


def test_a_trial_without_a_rate_has_the_objectives(given):
    model, _, data = given
    result = jl.sweep(model, LORA, data, CONFIG, trials=[{}, {"learning_rate": 1e-3}], eval_data=data)
    assert sorted(row["learning_rate"] for row in result.table) == [2e-5, 1e-3]
