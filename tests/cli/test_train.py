import dataclasses
import json
import shutil
import types
from pathlib import Path

import pytest

import jaxlora as jl
from jaxlora.objectives import DPO, Reward
from tests.inference.talker import talker


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def weights(out):
    return (out / "adapter" / "adapter_model.safetensors").read_bytes()


@pytest.fixture
def calls(monkeypatch):
    """What the command hands to `train`, which is not run."""
    found = []

    def train(model, adapter, data, config, **options):
        found.append(types.SimpleNamespace(model=model, adapter=adapter, data=data, config=config, **options))
        status = "interrupted" if config.seed == 130 else "finished"
        return types.SimpleNamespace(status=status, adapter=adapter, adapter_step=1, best_step=None)

    monkeypatch.setattr(jl, "train", train, raising=False)
    return found


def test_a_run_learns_and_its_settings_repeat_and_extend_it(cli, at, tmp_path, monkeypatch):
    a, b = tmp_path / "a", tmp_path / "b"
    monkeypatch.chdir(at.sft.parent)
    printed = cli("train", model=at.model, data=at.sft.name, out=a, steps=6, lr=0.01, rank=4, max_length=9, devices=1)
    assert printed.out == "" and printed.err.count("parameters in float32") == 1 and "6/6" in printed.err
    assert len(losses(a)) == 6 and losses(a)[-1] < 0.8 * losses(a)[0] and any((a / "checkpoints").iterdir())

    monkeypatch.chdir(tmp_path)
    cli("train", config=a / "settings.json", out=b, epochs=3)
    assert losses(b) == losses(a)[:3]
    assert "Resuming from step 3" in cli("train", config=b, steps=6).err
    assert weights(b) == weights(a)
    assert "holds another run" in cli("train", config=b, lr=0.5, expect=2).err

    result = json.loads(cli("eval", "--json", model=at.model, data=at.sft, max_length=9, devices=1).out)
    assert result == {"loss": pytest.approx(losses(a)[0], rel=1e-5), "examples": 8, "labels": 32}
    tuned = cli("eval", model=at.model, data=at.sft, adapter=a / "adapter", max_length=9, devices=1).out
    assert float(tuned.split()[1]) < losses(a)[-1]


def test_flags_reach_the_library(cli, at, tmp_path, calls):
    table = tmp_path / "table.csv"
    table.write_text("Q,good,bad\n" + "".join(f"q{n},yes,no\n" for n in range(8)))
    lora = {"rank": 2, "alpha": 3, "targets": "q_proj, up_proj", "dropout": 0.1}
    train = {"epochs": 2, "batch_size": 3, "seed": 5, "save_every": 7, "devices": 2, "schedule": "cosine", "warmup": 2}
    data = {"data": table, "column": ["prompt=Q", "chosen=good", "rejected=bad"], "eval_fraction": 0.25, "system": "s"}
    others = {"model": at.model, "out": tmp_path, "quantize": "int8", "objective": "dpo", "loss": "ipo", "beta": 0.3}
    cli("train", "--reproducible", "--dora", "--no-shuffle", lr=0.5, **lora, **train, **data, **others)
    (call,) = calls
    assert call.config == jl.TrainConfig(
        **train, learning_rate=0.5, reproducible=True, shuffle=False, out=str(tmp_path)
    )
    names = ["q_proj", "up_proj"]
    assert call.adapter.config == jl.LoraConfig(
        r=2, lora_alpha=3, target_modules=names, lora_dropout=0.1, use_dora=True
    )
    assert call.objective == DPO(loss="ipo", beta=0.3) and call.model.quantization == "int8"
    assert (len(call.data), len(call.eval_data)) == (6, 2)
    assert talker().tokenizer.decode(call.data[0].tokens[0]).startswith("s:su:q")


def test_defaults_and_target_spellings(cli, at, tmp_path, calls):
    common = {"model": at.model, "data": [at.sft, at.sft], "out": tmp_path}
    cli("train", **common)
    cli("train", **common, targets=r".*\.[qv]_proj", rank=4)
    cli("train", **common, adapter=at.adapter, rank=4, dropout=0.2)
    assert calls[0].adapter.config == jl.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    assert calls[0].config == jl.TrainConfig(out=str(tmp_path)) and len(calls[0].data) == 16
    assert calls[1].adapter.config == jl.LoraConfig(r=4, lora_alpha=8, target_modules=r".*\.[qv]_proj")
    assert (calls[2].adapter.config.lora_alpha, calls[2].adapter.config.lora_dropout) == (8, 0.2)


def test_an_interrupted_run_exits_with_130(cli, at, tmp_path, calls):
    cli("train", model=at.model, data=at.sft, out=tmp_path, seed=130, expect=130)


def test_a_failed_run_exits_with_1(cli, at, tmp_path, monkeypatch):
    def fail(*args, **options):
        raise jl.StorageError("The disk is full.")

    monkeypatch.setattr(jl, "train", fail, raising=False)
    assert cli("train", model=at.model, data=at.sft, out=tmp_path, expect=1).err.endswith("Error: The disk is full.\n")


def test_the_flags_for_several_hosts_start_the_job(cli, at, tmp_path, calls, monkeypatch):
    jobs, common = [], {"model": at.model, "data": at.sft, "out": tmp_path}
    monkeypatch.setattr(jl.parallel, "start_distributed", lambda **job: jobs.append(job))
    cli("train", **common)
    cli("train", "--distributed", **common)
    cli("train", **common, coordinator="localhost:1", processes=2, process_id=0, timeout=9)
    assert jobs == [{}, {"coordinator": "localhost:1", "processes": 2, "process_id": 0, "timeout": 9}]


def test_settings_that_have_no_flag_are_taken_back_too(cli, at, tmp_path, calls):
    config = jl.TrainConfig(betas=(0.8, 0.9), max_grad_norm=None, out="elsewhere")
    lora = jl.LoraConfig(rank_pattern={"q_proj": 2})
    settings = {"model": str(at.model), "objective": {"name": "reward", "center": 0.5}, "train": config.to_dict()}
    settings["lora"] = dataclasses.replace(lora, task_type="SEQ_CLS").to_dict()
    (tmp_path / "settings.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    cli("train", config=tmp_path, data=at.pairs)
    cli("train", config=tmp_path, data=at.pairs, objective="dpo")
    assert (calls[0].config, calls[0].adapter.config, calls[0].objective) == (config, lora, Reward(center=0.5))
    assert calls[1].objective == DPO()


def test_the_stored_settings_still_open_and_name_the_folder_they_are_in(cli, at, tmp_path, calls):
    moved = shutil.copytree(Path(__file__).parents[1] / "stored" / "settings-v1", tmp_path / "moved")
    cli("train", config=moved, model=at.model, data=at.pairs)
    (moved / "metrics.jsonl").touch()
    cli("train", config=moved, model=at.model, data=at.pairs)
    assert [call.config.out for call in calls] == ["runs/a", str(moved)]
    assert calls[0].config == jl.TrainConfig(steps=1, learning_rate=0.01, devices=1, out="runs/a")
    assert calls[0].adapter.config == jl.LoraConfig(r=2, lora_alpha=4, target_modules=["o_proj"])
    assert calls[0].objective == DPO(loss="simpo", beta=0.3) and (len(calls[0].data), len(calls[0].eval_data)) == (6, 2)


BAD_SETTINGS = {
    "its own optimizer": '{"fingerprints": {"optimizer": {"name": null}}}',
    "not valid JSON": "{",
    "Did you mean 'learning_rate'": '{"train": {"learning_rat": 1}}',
    "unknown field 'epochs'": '{"epochs": 1}',
    "unknown field 'dta'": '{"notes": {"dta": "a"}}',
    "must be a JSON object": '{"lora": 8}',
    "model is 3": '{"model": 3}',
    "list of texts": '{"notes": {"eval_data": [1]}}',
    "Upgrade jaxlora": '{"format": "jaxlora run", "version": 2}',
}


@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_a_bad_settings_file_is_named(cli, at, tmp_path, message):
    (path := tmp_path / "mine.json").write_text(BAD_SETTINGS[message])
    error = cli("train", config=path, model=at.model, data=at.sft, out=tmp_path / "out", expect=2).err
    assert message in error and "mine.json" in error


BAD = {
    "does not exist": lambda at: {"model": at.model / "missing"},
    "nowhere.jsonl": lambda at: {"data": at.model / "nowhere.jsonl"},
    "line 2": lambda at: {"data": at.broken},
    "Did you mean 'q_proj'": lambda at: {"targets": "v_proj,q_prj"},
    "Both epochs and steps": lambda at: {"epochs": 1, "steps": 1},
    "r is 0": lambda at: {"rank": 0},
    "Invalid value for '--steps'": lambda at: {"steps": "many"},
    "objective is 'ppo'": lambda at: {"objective": "ppo"},
    "--beta belongs to --objective dpo": lambda at: {"beta": 0.1},
    "chosen and rejected": lambda at: {"objective": "dpo"},
    "preference data": lambda at: {"data": at.pairs},
    "reward adapter": lambda at: {"adapter": at.reward},
    "cannot change its shape": lambda at: {"adapter": at.adapter, "rank": 2},
    "FIELD=NAME": lambda at: {"column": "Q"},
    "--eval-fraction": lambda at: {"eval_data": at.sft, "eval_fraction": 0.5},
    "devices is 0": lambda at: {"devices": 0},
    "train needs --model and --data": lambda at: {"model": [], "data": []},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_exits_with_2_and_writes_nothing(cli, at, tmp_path, message):
    printed = cli("train", **{"model": at.model, "data": at.sft, "out": tmp_path / "out"} | BAD[message](at), expect=2)
    assert message in printed.err and not printed.out and not any(tmp_path.iterdir())


def test_a_mixture_and_named_validation_sets_are_recorded_and_taken_back(cli, at, tmp_path, monkeypatch):
    monkeypatch.chdir(at.sft.parent)
    sets = [f"first={at.sft.name}", f"second={at.sft}"]
    common = {"model": at.model, "data": [at.sft] * 2, "out": tmp_path, "rank": 4, "max_length": 9, "devices": 1}
    assert "12 of 8 + 4 of 8" in cli("train", **common, weights="3,1", eval_set=sets, steps=1).err
    assert "a number for each --data" in cli("train", **common, weights="3", expect=2).err
    assert "write NAME=PATH" in cli("train", **common, eval_set="first", expect=2).err
    monkeypatch.chdir(tmp_path)
    assert "Resuming from step 1" in cli("train", config=tmp_path, steps=2).err
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_first_loss"] == last["eval_second_loss"] == last["eval_loss"]
