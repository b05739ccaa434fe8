"""Telling whether an objective or optimiser is the one that a run started with, by what it does."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora.core import fingerprint
from jaxlora.objectives import Loss
from tests import tiny
from tests.training import released_v2, toy

SETTINGS = {"penalty": 0.1, "keep": 0.8, "frozen": False, "traces": []}


def penalised(model, adapter, batch, key):
    """Its penalty is 0 at the start, where B is, and all that it reads is inside a dict."""
    SETTINGS["traces"].append(1)
    kept = jax.random.bernoulli(key, SETTINGS["keep"], batch["x"].shape)
    adapter = adapter | {"A": jax.lax.stop_gradient(adapter["A"])} if SETTINGS["frozen"] else adapter
    loss = toy.squared_error(model, adapter, batch | {"x": batch["x"] * kept}, None)
    return Loss(loss.total + SETTINGS["penalty"] * abs(adapter["B"]).sum(), loss.weight)


def anew():
    """As in a new process, where JAX has not traced it yet."""
    return lambda *arguments: penalised(*arguments)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    return toy.train(objective=anew(), out=tmp_path_factory.mktemp("begun"), steps=2).folder


@pytest.mark.parametrize("change", [{"penalty": 0.2}, {"keep": 0.5}, {"frozen": True}], ids=str)
def test_a_changed_objective_is_refused(begun, tmp_path, monkeypatch, change):
    monkeypatch.setitem(SETTINGS, *change.popitem())
    before = toy.contents(begun)
    with pytest.raises(jl.InputError, match="the objective differs"):
        toy.train(objective=anew(), out=begun)
    with pytest.raises(jl.InputError, match=r"Cannot branch.*the objective differs"):
        toy.train(objective=anew(), out=tmp_path, branch_from=begun)
    assert toy.contents(begun) == before and not toy.contents(tmp_path)


def test_rewritten_code_resumes_on_other_devices_and_rows(begun, tmp_path, caplog):
    def rewritten(model, adapter, batch, key):
        loss = penalised(model, adapter, batch, key)
        return Loss(loss.total * 3 / 3, loss.weight, {"new": loss.total})

    out = shutil.copytree(begun, tmp_path / "out")
    assert toy.train(objective=lambda *given: rewritten(*given), out=out, devices=2, row_length=1).step == 5
    assert "objective" not in caplog.text


def test_an_objective_on_packed_text_is_checked_too(tmp_path):
    def train(factor, **options):
        def objective(model, adapter, batch, key):
            loss = jl.objectives.SFT()(model, adapter, batch, key)
            return Loss(factor * loss.total, loss.weight)

        model = tiny.tiny_model()
        adapter = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=["v_proj"], lora_dropout=0.1))
        options = {"row_length": 32, "out": tmp_path} | options
        return toy.train(model=model, adapter=adapter, data=toy.text([3, 5, 2, 9]), objective=objective, **options)

    train(1, steps=1)
    with pytest.raises(jl.InputError, match="the objective differs"):
        train(1.01, steps=2)
    assert train(1, steps=2, devices=2, remat="full").step == 2


def test_optimizers_are_told_apart_by_their_updates():
    def variants():
        found = [optax.adam(0.1), optax.adam(0.11), optax.adam(0.1, b1=0.8), optax.adam(0.1, eps=1e-6)]
        found += [optax.adamw(0.1), optax.sgd(0.1), optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))]
        found += [optax.sgd(optax.cosine_decay_schedule(1, steps)) for steps in (5000, 6000)]
        return [{"optimizer": fingerprint.of_optimizer(each, toy.ADAPTER)} for each in [*found, None]]

    found = variants()
    differs = [[bool(fingerprint.differences(a, b)) for a in found] for b in found]
    np.testing.assert_array_equal(differs, 1 - np.eye(len(found)))
    spelt_out = optax.chain(optax.scale_by_adam(), optax.scale(-0.1))
    assert not fingerprint.differences(found[0], {"optimizer": fingerprint.of_optimizer(spelt_out, toy.ADAPTER)})


def test_a_released_run_is_checked_from_its_next_checkpoint_on(tmp_path, caplog):
    out = shutil.copytree(Path(__file__).parents[1] / "stored" / "runs-v2" / "own-objective", tmp_path / "out")
    with pytest.raises(jl.InputError, match="the objective differs"):
        released_v2.train("own-objective", out=out, objective=toy.with_dropout)
    released_v2.train("own-objective", out=out)
    assert "Your optimizer is taken to be the same" in caplog.text
    with pytest.raises(jl.InputError, match="the optimizer differs"):
        released_v2.train("own-objective", out=out, steps=5, optimizer=optax.sgd(0.05, momentum=0.5))


def test_a_dataclass_names_the_setting_that_changed():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        factor: float

    saved, given = ({"objective": fingerprint.of_objective(Scaled(factor))} for factor in (1, 2))
    assert fingerprint.differences(saved, given) == ["factor was 1 and is now 2"]


def test_a_built_in_objective_may_gain_a_setting():
    saved = {"objective": {"name": "dpo", "loss": "sigmoid", "beta": 1}}

    def against(objective):
        return fingerprint.differences(saved, {"objective": fingerprint.of_objective(objective)})

    assert against(jl.objectives.DPO(beta=1.0)) == []
    assert against(jl.objectives.DPO(beta=2)) == ["beta was 1 and is now 2"]
    assert against(jl.objectives.Reward()) == against(toy.squared_error) == ["the objective differs"]


def test_an_upgrade_does_not_strand_a_run_with_its_own_code(begun, tmp_path, monkeypatch, caplog):
    newer = fingerprint.versions() | {"jax": "9.0"}
    monkeypatch.setattr(fingerprint, "versions", lambda: newer)
    same, out = (shutil.copytree(begun, tmp_path / name) for name in "ab")
    assert toy.train(objective=anew(), out=same, steps=3).step == 3 and "objective" not in caplog.text
    monkeypatch.setitem(SETTINGS, "keep", 0.5)  # As if the new version drew other masks.
    assert toy.train(objective=anew(), out=out, steps=4).step == 4
    assert "Your objective gives other results than before" in caplog.text and "is now '9.0'" in caplog.text
    monkeypatch.setitem(SETTINGS, "keep", 0.2)
    with pytest.raises(jl.InputError, match="the objective differs"):
        toy.train(objective=anew(), out=out)


@pytest.mark.parametrize("make", [lambda: optax.noisy_sgd(0.01, key=0), optax.polyak_sgd], ids=["key", "value"])
def test_an_optimizer_with_a_random_key_or_that_reads_the_loss_resumes(tmp_path, make):
    options = {"objective": toy.squared_error, "batch_size": 10, "learning_rate": 2e-4, "max_grad_norm": None}
    toy.train(out=tmp_path, steps=1, optimizer=make(), **options)
    rule = make()
    run = toy.train(out=tmp_path, steps=3, optimizer=rule, **options)

    @jax.jit
    def by_hand(adapter, state):
        loss, slope = jax.value_and_grad(lambda x: toy.squared_error(toy.MODEL, x, toy.DATA, None).total / 10)(adapter)
        updates, state = rule.update(slope, state, adapter, value=loss)
        return optax.apply_updates(adapter, updates), state

    adapter, state = toy.ADAPTER, rule.init(toy.ADAPTER)
    for _ in range(3):
        adapter, state = by_hand(adapter, state)
    toy.assert_close(run.adapter, adapter, atol=1e-5)
