"""Telling whether an objective or optimiser is the one that a run started with."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora.runs import fingerprint
from tests.training import toy


def test_code_is_told_apart_by_what_it_does_and_holds():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        factor: float

        def __call__(self, x):
            return self.factor * x

    def times(factor):
        return lambda x: factor * x

    def variants():
        scaled = [times(1), times(2)]
        partial = [functools.partial(toy.examples, seed=seed) for seed in (1, 2)]
        optimizers = [optax.adam(0.1), optax.adam(0.2), optax.adam(0.1, b1=0.8), optax.sgd(0.1)]
        optimizers += [optax.sgd(optax.linear_schedule(1, 0, steps)) for steps in (5, 6)]
        others = [
            lambda x: x + 1,
            lambda x: x - 1,
            Scaled(1),
            Scaled(2),
            jl.objectives.DPO(),
            jl.objectives.DPO(beta=1),
        ]
        return [repr(fingerprint.of_code(each)) for each in scaled + partial + optimizers + others]

    assert variants() == variants() and len(set(variants())) == len(variants())


def in_a_notebook(**variables):
    variables = {"weights": np.ones(2), "power": 2, "scale": jax.jit(lambda x: 2 * x)} | variables
    exec("def objective(x): return scale(weights * x).mean() + sum(each**power for each in x)", variables)
    return fingerprint.of_code(variables["objective"])


def test_only_the_globals_that_a_function_reads_count():
    assert in_a_notebook(mean=0.5) == in_a_notebook()
    for change in ({"weights": np.zeros(2)}, {"power": 3}, {"scale": jax.jit(lambda x: 3 * x)}):
        assert in_a_notebook(**change) != in_a_notebook()


def test_a_built_in_objective_may_gain_a_setting():
    saved = {"objective": {"name": "dpo", "loss": "sigmoid", "beta": 1}}

    def against(objective):
        return fingerprint.differences(saved, {"objective": fingerprint.of_code(objective)})

    assert against(jl.objectives.DPO(beta=1.0)) == []
    assert against(jl.objectives.DPO(beta=2)) == ["beta was 1 and is now 2"]
    assert against(jl.objectives.Reward()) == against(toy.squared_error) == ["the objective differs"]


def test_an_upgrade_does_not_strand_a_run_with_its_own_code(tmp_path, monkeypatch, caplog):
    options = {"optimizer": optax.sgd(0.01), "learning_rate": 2e-4}
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "_outline", lambda *_: "other bytecode")
        patch.setattr(fingerprint, "versions", lambda: {"optax": "0.1"})
        toy.train(out=tmp_path, steps=2, **options)
    with pytest.raises(jl.InputError, match="the objective differs"):
        toy.train(out=tmp_path, objective=toy.squared_error, **options)
    assert toy.bits(toy.train(out=tmp_path, **options).adapter) == toy.bits(toy.train(**options).adapter)
    assert "Your optimizer is taken to be the same, which cannot be checked: optax was '0.1'" in caplog.text
    with pytest.raises(jl.InputError, match="the optimizer differs"):
        toy.train(out=tmp_path, **options | {"optimizer": optax.sgd(0.02)})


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
