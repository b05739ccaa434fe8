"""Metrics of generated answers, metrics that callbacks log, and choosing the best step by either."""

import json
import math

import pytest

import jaxlora as jl
from jaxlora.training.task_metrics import TaskMetrics
from tests.inference.taught import ANSWERS, SYSTEM, config, taught
from tests.training import toy

SCORES = [0.1, 0.5, 0.4, 0.5, 0.2, 0.9]


@pytest.fixture
def t():
    return taught()


def test_training_reports_the_task(t):
    before = jl.evaluate(t.model, t.data, metrics=["exact_match", "stop_rate"], devices=1)
    assert (before["exact_match"], before["stop_rate"]) == (0, 0)
    assert toy.logged(t.out, "eval_exact_match")[-1] == toy.logged(t.out, "eval_stop_rate")[-1] == 1
    assert "eval_exact_match" in repr(t.run)


def test_a_users_function_gets_what_it_asks_for(t):
    seen = {}

    def letters(completions):
        return [None if text.startswith("<") else len(text) for text in completions]

    metrics = {"letters": letters, "all": lambda **given: seen.update(given) or 0.25, "exact": "exact_match"}
    found = jl.evaluate(t.model, t.data, adapter=t.run.adapter, metrics=metrics, max_new_tokens=4, devices=1)
    assert (found["letters"], found["all"], found["exact"]) == (10 / 3, 0.25, 1)
    assert seen["completions"] == seen["references"] == list(ANSWERS.values())
    assert seen["finish_reasons"] == ["stop", "stop", "stop", "length"]
    assert seen["prompts"][1] == f"<|im_start|>s{SYSTEM}<|im_end|>\n<|im_start|>u2<|im_end|>\n<|im_start|>a"


def test_the_reference_is_the_last_answer_or_the_chosen_one(t):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    ranked = {"prompt": turns[:1], "answers": ["x", "y", "z"], "scores": [1, 3, 2]}
    seen = []
    metrics = {"m": lambda references: seen.extend(references) or 0}
    for record in ({"messages": turns}, ranked):
        TaskMetrics(metrics, jl.load_data([record] * 4, t.tokenizer), 1, 0, None, 0).measure(t.model, t.run.adapter)
    assert seen == list("ddddyyyy")


def test_a_task_metric_stops_the_run_and_a_resume_changes_nothing(t, tmp_path):
    def train(out, callbacks=()):
        settings = config(
            steps=200, eval_every=10, patience=2, best_metric="exact_match", eval_temperature=0.1, out=out
        )
        return jl.train(
            t.model, t.start, t.data, settings, eval_data=t.data, metrics="exact_match", callbacks=callbacks
        )

    whole = train(tmp_path / "a")
    scores = {record["step"]: record["eval_exact_match"] for record in whole.history if "eval_loss" in record}
    assert (whole.status, whole.best_step, whole.step) == (
        "stopped early",
        max(scores, key=scores.get),
        whole.best_step + 20,
    )
    assert scores[whole.best_step] > scores[10]
    assert whole.history[-1]["eval_loss"] < whole.history[whole.best_step - 1]["eval_loss"]
    train(tmp_path / "b", toy.stop_at(whole.best_step + 5))
    resumed = train(tmp_path / "b")
    assert toy.bits(resumed.adapter) == toy.bits(whole.adapter) == toy.bits(whole.adapter_at(whole.best_step))
    assert toy.logged(tmp_path / "b", "eval_exact_match") == toy.logged(tmp_path / "a", "eval_exact_match")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["exact"]}, "Did you mean 'exact_match'|is unknown"),
        ({"metrics": [lambda completions: 1]}, "Name it in a dict"),
        ({"metrics": {"m": lambda text: 1}}, "must be among prompts, completions"),
        ({"metrics": {"m": lambda completions: [1]}}, "each of the 4 answers"),
        ({"metrics": ["absent.py:f"]}, "not a file"),
        ({"temperature": 1}, "no effect without metrics"),
    ],
)
def test_bad_metrics_are_refused(t, options, message):
    with pytest.raises(jl.InputError, match=message):
        jl.evaluate(t.model, t.data, adapter=t.run.adapter, devices=1, **options)


def test_metrics_need_prompts_and_validation_data(t):
    with pytest.raises(jl.InputError, match="need prompts"):
        jl.evaluate(t.model, jl.load_data([{"text": "abc"}], t.tokenizer), metrics=["stop_rate"])
    with pytest.raises(jl.InputError, match="pass eval_data"):
        jl.train(t.model, t.start, t.data, metrics=["stop_rate"])


def log_score(run):
    run.log(score=SCORES[run.step - 1])


@pytest.mark.parametrize(("greater", "best", "end"), [(True, 2, 5), (False, 1, 4)])
def test_a_logged_metric_chooses_the_best_step(tmp_path, greater, best, end):
    options = {"steps": 6, "best_metric": "score", "greater_is_better": greater, "patience": 3, "keep": 1}
    run = toy.train(out=tmp_path, callbacks=[log_score], **options)
    assert (run.status, run.best_step, run.checkpoints) == ("stopped early", best, [best, end])
    assert toy.bits(run.adapter) == toy.bits(toy.train(steps=best).adapter)
    assert toy.logged(tmp_path, "score") == toy.column(run, "score") == SCORES[:end]


@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.parametrize("how", ["stop", "raise before", "raise after"])
def test_logged_metrics_survive_a_resume(tmp_path, step, how):
    options = {"steps": 6, "best_metric": "score", "greater_is_better": True, "patience": 3, "out": tmp_path}
    breaking = toy.stop_at(step) if how == "stop" else toy.at(step, lambda run: 1 / 0)
    try:
        toy.train(callbacks=[*breaking, log_score] if how == "raise before" else [log_score, *breaking], **options)
    except ZeroDivisionError:
        assert how != "stop"
    run = toy.train(callbacks=[log_score], **options)
    assert toy.logged(tmp_path, "score") == toy.column(run, "score") == SCORES[:5]
    assert toy.bits(run.adapter) == toy.bits(toy.train(steps=2).adapter)


def test_an_objectives_metric_can_choose_and_a_misspelt_one_is_refused(tmp_path):
    options = {"eval_data": toy.HELD_OUT, "eval_every": 1, "greater_is_better": True, "out": tmp_path}
    with pytest.raises(jl.InputError, match="Did you mean 'absolute'"):
        toy.train(best_metric="absolut", **options)
    run = toy.train(best_metric="absolute", **options)
    scores = toy.column(run, "eval_absolute")
    assert run.best_step == 1 + scores.index(max(scores)) != toy.train(eval_data=toy.HELD_OUT, eval_every=1).best_step


@pytest.mark.parametrize(
    ("values", "message"), [({"loss": 1}, "already has"), ({"a": "1"}, "one number"), ({"\x1b": 1}, "use letters")]
)
def test_what_cannot_be_logged_is_refused(values, message):
    with pytest.raises(jl.InputError, match=message):
        toy.train(steps=1, callbacks=[lambda run: run.log(values)])


def test_a_logged_nan_is_strict_json_and_never_the_best(tmp_path):
    run = toy.train(
        steps=2, out=tmp_path, best_metric="f1", callbacks=[lambda run: run.log(f1=[math.nan, -1][run.step - 1])]
    )
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["f1"] is None and run.best_step == 2
    with pytest.raises(jl.InputError, match="from a callback"):
        run.log(a=1)
