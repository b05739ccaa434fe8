"""A resumed run scores saved answers again, to tell whether a reward or a metric has changed."""

import random
import shutil
import tempfile
import types

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.training import probes
from tests.inference.talker import talker
from tests.inference.taught import config, taught
from tests.objectives import rollout_job as job
from tests.training import toy


def train(reward, **options):
    return job.train(talker().model, talker().tokenizer, {"mine": reward}, **{"steps": 3} | options)


class Judge:
    def __init__(self):
        self.helper = types.SimpleNamespace(score=lambda ids: sum(ids) / 1000)
        self.calls, self.cache, self.scratch = 0, {}, tempfile.gettempdir() + str(random.random())

    def __call__(self, completion_ids, trainer_state):
        self.calls += 1
        ramp = trainer_state.global_step / trainer_state.max_steps
        return [self.cache.setdefault(tuple(ids), self.helper.score(ids)) + ramp for ids in completion_ids]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    return train(Judge(), out=tmp_path_factory.mktemp("begun"), callbacks=toy.stop_at(2)).folder


def test_counters_caches_and_scratch_folders_are_no_change(begun, tmp_path, caplog):
    judge = Judge()
    judge.calls = 99
    resumed = train(judge, out=shutil.copytree(begun, tmp_path / "out"))
    assert toy.bits(resumed.adapter) == toy.bits(train(Judge()).adapter)
    assert judge.calls == 99 + 2 + 1 and not caplog.text
    assert train(Judge(), out=tmp_path / "out", steps=4).step == 4


def test_a_changed_helper_is_refused_and_a_branch_takes_it(begun, tmp_path):
    judge, before = Judge(), toy.contents(begun)
    judge.helper.score = lambda ids: sum(ids) / 990
    with pytest.raises(jl.InputError, match=r"the reward mine differs \(a saved answer scored .*--branch-from"):
        train(judge, out=begun)
    assert toy.contents(begun) == before
    train(judge, out=tmp_path, branch_from=begun)
    assert train(judge, out=tmp_path, steps=4).step == 4
    with pytest.raises(jl.InputError, match="the reward mine differs"):
        train(Judge(), out=tmp_path, steps=5)


def test_a_reward_that_fails_on_the_saved_answers_changes_nothing(begun):
    judge, before = Judge(), toy.contents(begun)
    judge.helper.score = lambda ids: 1 / 0
    with pytest.raises(jl.InputError, match=r"could not be scored again.*ZeroDivisionError"):
        train(judge, out=begun)
    assert toy.contents(begun) == before


def test_a_random_reward_resumes_unless_it_has_moved_beyond_its_spread(tmp_path):
    def noisy(seed, shift=0):
        chance = random.Random(seed)
        return lambda completion_ids: [sum(ids) / 1000 + shift + chance.gauss(0, 0.1) for ids in completion_ids]

    train(noisy(0), out=tmp_path, steps=2)
    with pytest.raises(jl.InputError, match="the reward mine differs"):
        train(noisy(1, shift=0.3), out=tmp_path)
    assert train(noisy(1), out=tmp_path).step == 3


@pytest.mark.parametrize("kind", ["normal", "coin", "sometimes none"])
def test_an_unchanged_random_reward_is_hardly_ever_refused(kind):
    chance = np.random.default_rng(0)

    def draw():
        if kind == "normal":
            return {"r": (np.arange(32) + chance.normal(0, 1, 32)).tolist()}
        flips = chance.random(32) < (0.5 if kind == "coin" else 0.1)
        return {"r": [None if flip and kind != "coin" else float(flip) for flip in flips]}

    assert sum(bool(probes._changed(draw(), draw)) for _ in range(300)) <= 1


def test_the_metric_that_chooses_the_best_step_is_checked_in_the_same_way(tmp_path):
    def measured(per_letter, steps):
        t, metrics = taught(), {"length": lambda references: [per_letter * len(text) for text in references]}
        settings = config(steps=steps, out=tmp_path, best_metric="length", greater_is_better=False)
        return jl.train(t.model, t.start, t.data, settings, eval_data=t.data, metrics=metrics)

    measured(1, steps=1)
    with pytest.raises(jl.InputError, match=r"the metric length differs \(a saved answer scored 7, and now scores 14"):
        measured(2, steps=2)
    assert measured(1, steps=2).step == 2
