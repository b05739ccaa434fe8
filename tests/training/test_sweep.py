import dataclasses
import signal

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.objectives import SFT, Loss
from jaxlora.sweeps.job import SweepJob
from tests.inference.talker import talker
from tests.objectives import rollout_job
from tests.tiny import tiny_model
from tests.training import toy

LORA = jl.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"])
CONFIG = jl.TrainConfig(steps=6, batch_size=4, learning_rate=1e-2, warmup=1, max_skipped=2, devices=1, progress=False)


def token_data(seed, count=12):
    starts = np.random.default_rng(seed).integers(0, 80, count)
    return jl.load_data([{"input_ids": list(range(s, s + 12))} for s in starts], cache=False, progress=False)


def assert_equals_its_solo_run(trial, model, lora, data, config, held_out, objective="sft"):
    own = trial.settings
    start = jl.init_adapter(
        model, dataclasses.replace(lora, r=own["r"], lora_alpha=own["lora_alpha"]), seed=own["seed"]
    )
    config = dataclasses.replace(config, learning_rate=own["learning_rate"])
    solo = jl.train(model, start, data, config, objective=objective, eval_data=held_out)
    assert trial.adapter.config == solo.adapter.config
    assert trial.losses == pytest.approx([record["loss"] for record in solo.history], rel=1e-4, abs=1e-7)
    assert trial.eval_loss == pytest.approx((last := solo.history[solo.adapter_step - 1])["eval_loss"], rel=1e-4)
    assert trial.metrics == pytest.approx({name: last[f"eval_{name}"] for name in trial.metrics}, rel=1e-3, abs=1e-6)
    for ours, theirs in zip(jax.tree.leaves(trial.adapter), jax.tree.leaves(solo.adapter), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def test_language_model_trials_equal_their_solo_runs_beside_one_that_diverges():
    model, data, held_out = tiny_model(), token_data(0), token_data(1, 4)
    lora = dataclasses.replace(LORA, lora_dropout=0.1)
    trials = [{"learning_rate": 1e30}, {"r": 2, "lora_alpha": 3, "seed": 5}, {"r": 6, "learning_rate": 1e-3}]
    traced = []

    def objective(model, adapter, batch, key):
        traced.append((key is None, batch.tokens.shape))
        return SFT()(model, adapter, batch, key)

    result = jl.sweep(model, lora, data, CONFIG, trials=trials, eval_data=held_out, objective=objective)
    assert len(traced) == len(set(traced))  # One program for each shape serves every trial.
    assert [trial.diverged for trial in result.trials] == [False, False, True]
    assert result.best.eval_loss < result.trials[1].eval_loss
    narrow = next(trial for trial in result.trials if trial.settings["r"] == 2)
    assert_equals_its_solo_run(narrow, model, lora, data, CONFIG, held_out)


def test_dpo_trials_start_at_their_reference():
    pairs = [{"prompt": [1, n], "chosen": [3, 4, 5], "rejected": [6, 7]} for n in range(8)]
    data = jl.load_data(pairs, cache=False, progress=False)
    result = jl.sweep(tiny_model(), LORA, data, CONFIG, trials=[{"r": 2}], eval_data=data, objective="dpo")
    assert result.best.losses[0] == pytest.approx(np.log(2), abs=1e-5)
    assert result.best.eval_loss < 0.69 and result.best.metrics["accuracy"] == 1


def first_is_low(completion_ids):
    """Some updates then have no answer with an advantage, in some trials."""
    return [float(ids[0] < 40) for ids in completion_ids]


@pytest.mark.parametrize("name", ["kto", "grpo"])
def test_trials_with_rows_of_their_own_equal_their_solo_runs_and_resume(tmp_path, monkeypatch, name):
    t, lora, config = talker(), rollout_job.LORA, dataclasses.replace(CONFIG, batch_size=2, row_length=64, warmup=0)
    records = [{"prompt": f"q{n}", "completion": "ab" * n + "c", "label": n % 2} for n in range(5)]
    data = jl.load_data(records if name == "kto" else rollout_job.PROMPTS, t.tokenizer, objective=name)
    grpo = jl.objectives.GRPO(reward=first_is_low, generations=4, max_new_tokens=6, iterations=2)
    options = {"eval_data": data, "objective": grpo if name == "grpo" else None}
    options["trials"] = [{"learning_rate": 0.05}, {"r": 1, "lora_alpha": 3, "seed": 5}]
    result = jl.sweep(t.model, lora, data, config, **options)
    for trial in result.trials:
        assert_equals_its_solo_run(trial, t.model, lora, data, config, data, options["objective"])
    assert name == "kto" or any(each["0/flat_groups"] == 1 for each in result.run.history)

    config = dataclasses.replace(config, out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(SweepJob, "stop_if_all_diverged", lambda _, run: run.step == 3 and run.stop())
        assert jl.sweep(t.model, lora, data, config, **options).run.step == 3
    assert toy.bits(jl.sweep(t.model, lora, data, config, **options).run.adapter) == toy.bits(result.run.adapter)


@pytest.mark.parametrize("name", ["kto", "grpo"])
def test_a_trial_whose_own_rows_overflow_leaves_the_others_alone(name):
    t, config = talker(), dataclasses.replace(CONFIG, batch_size=2, row_length=64, warmup=0, max_skipped=3)
    records = [{"prompt": f"q{n}", "completion": "ab", "label": n % 2} for n in range(4)]
    data, model = jl.load_data(records, t.tokenizer, objective=name), jl.load_model(t.folder, dtype="float16")
    grpo = jl.objectives.GRPO(reward=rollout_job.low_tokens, generations=4, max_new_tokens=6, iterations=2)
    options = {"eval_data": data, "objective": grpo if name == "grpo" else None}
    result = jl.sweep(model, rollout_job.LORA, data, config, trials=[{"learning_rate": 1e6}, {}], **options)
    assert [trial.diverged for trial in result.trials] == [False, True] and len(result.best.losses) == config.steps


RANDOM = np.random.default_rng(0)
NET = {"first": RANDOM.normal(size=(6, 8)).astype("f"), "second": RANDOM.normal(size=(8, 3)).astype("f")}
POINTS = {"x": RANDOM.normal(size=(10, 6)).astype("f"), "y": RANDOM.normal(size=(10, 3)).astype("f")}
ALL = jl.LoraConfig(r=2, target_modules="all-linear")


def squared_error(model, adapter, batch, key):
    net = jl.with_adapter(model, adapter)
    errors = jax.nn.tanh(batch["x"] @ net["first"]) @ net["second"] - batch["y"]
    return Loss((errors**2).sum(), len(errors), {"error": abs(errors).sum()})


def sweep_net(trials, config=CONFIG, lora=ALL, eval_data=POINTS):
    return jl.sweep(NET, lora, POINTS, config, trials=trials, eval_data=eval_data, objective=squared_error)


def test_each_trial_equals_its_solo_run_on_two_devices_with_dora_and_patterns():
    lora = dataclasses.replace(ALL, use_dora=True, use_rslora=True, alpha_pattern={"second": 3})
    config = dataclasses.replace(CONFIG, steps=2, warmup=0, devices=2, weight_decay=0.1, lr_ratio=2, schedule="cosine")
    trials = [{"r": 3, "learning_rate": 0.05}, {"r": 1, "lora_alpha": 2, "seed": 1}]
    for trial in sweep_net(trials, config, lora).trials:
        assert_equals_its_solo_run(trial, NET, lora, POINTS, config, POINTS, squared_error)


def test_with_patience_each_trial_stops_by_itself_and_keeps_its_best(tmp_path, monkeypatch):
    config = dataclasses.replace(CONFIG, steps=60, warmup=0, eval_every=2, patience=2)
    held_out = {"x": POINTS["x"], "y": POINTS["y"] + RANDOM.normal(size=(10, 3)).astype("f")}
    trials = [{"learning_rate": 0.3}, {"learning_rate": 0.05, "r": 1}, {"learning_rate": 1e30}]
    result = sweep_net(trials, config, eval_data=held_out)
    assert result.run.status == "stopped early" and len({len(trial.losses) for trial in result.trials}) == 3
    for trial in result.trials[:2]:
        assert_equals_its_solo_run(trial, NET, ALL, POINTS, config, held_out, squared_error)

    config = dataclasses.replace(config, out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(SweepJob, "stop_if_all_diverged", lambda _, run: run.step == result.run.step - 1 and run.stop())
        sweep_net(trials, config, eval_data=held_out)
    assert str(sweep_net(trials, config, eval_data=held_out).table) == str(result.table)
    assert toy.bits(jl.load_adapter(tmp_path / "adapter", NET)) == toy.bits(result.best.adapter)


def test_a_diverging_neighbour_changes_no_bit_and_the_table_is_ranked():
    calm = sweep_net([{"learning_rate": 1e-3}, {"learning_rate": 3e-2}])
    wild = sweep_net([{"learning_rate": 1e30}, {"learning_rate": 3e-2}])
    jax.tree.map(np.testing.assert_array_equal, calm.best.adapter, wild.best.adapter)
    assert [(row["learning_rate"], row["diverged"]) for row in wild.table] == [(3e-2, False), (1e30, True)]
    assert [row["learning_rate"] for row in calm.table] == [3e-2, 1e-3]
    header, first, _ = repr(calm).splitlines()
    assert header.split() == ["learning_rate", "r", "lora_alpha", "seed", "eval_loss", "eval_error", "diverged"]
    assert first.split()[0] == "0.03" and "<td>0.03</td>" in calm._repr_html_()


def test_when_every_trial_diverges_the_sweep_ends_early_and_has_no_best(capsys):
    result = sweep_net([{"learning_rate": 1e30}] * 2, dataclasses.replace(CONFIG, progress=True))
    assert "examples/s" in capsys.readouterr().err
    assert len(result.trials[0].losses) < CONFIG.steps
    with pytest.raises(jl.TrainingError, match="Every trial diverged"):
        result.best  # noqa: B018


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": []}, "list of dicts"),
        ({"trials": {"r": [1, 2]}}, "list of dicts"),
        ({"trials": [{"alpha": 2}]}, "Did you mean 'lora_alpha'"),
        ({"trials": [{}, {"r": 0}]}, r"trials\[1\]\['r'\]"),
        ({"trials": [{"learning_rate": -1}]}, "learning_rate"),
        ({"trials": [{}], "eval_data": None}, "eval_data"),
        ({"trials": [{}], "lora": {"r": 2}}, "LoraConfig"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(jl.InputError, match=message):
        sweep_net(**options)


def test_a_sweep_evaluates_as_it_goes_stops_on_a_signal_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    trials = [{"learning_rate": 1e30}, {"learning_rate": 3e-2, "r": 3}, {}]
    config = dataclasses.replace(CONFIG, eval_every=2, out=tmp_path)
    unbroken = sweep_net(trials, dataclasses.replace(config, out=None))
    assert [record["step"] for record in unbroken.run.history if "eval_1/loss" in record] == [2, 4, 6]

    with monkeypatch.context() as patch:
        patch.setattr(
            SweepJob, "stop_if_all_diverged", lambda _, run: run.step == 3 and signal.raise_signal(signal.SIGINT)
        )
        stopped = sweep_net(trials, config)
    assert (stopped.run.status, len(stopped.best.losses)) == ("interrupted", 3) and np.isfinite(stopped.best.eval_loss)
    with pytest.raises(jl.InputError, match="the list of trials differs"):
        sweep_net([*trials[:2], {"learning_rate": 0.5}], config)

    resumed = sweep_net(trials, config)
    assert str(resumed.table) == str(unbroken.table) and resumed.trials[-1].diverged
    assert toy.bits([trial.adapter for trial in resumed.trials]) == toy.bits(
        [trial.adapter for trial in unbroken.trials]
    )
    assert toy.bits(jl.load_adapter(tmp_path / "adapter", NET)) == toy.bits(resumed.best.adapter)


def test_running_out_of_memory_in_an_update_gives_advice(monkeypatch):
    def exhausted(*args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr("jaxlora.core.programs.PlacedModel.sum_gradients", exhausted)
    with pytest.raises(jl.TrainingError, match="Lower row_length"):
        sweep_net([{}])
