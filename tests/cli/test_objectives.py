"""GRPO, KTO and classification from the command line."""

import json

import numpy as np

import jaxlora as jl

SMALL = {"rank": 2, "targets": "v_proj", "devices": 1, "batch_size": 2}


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_grpo_trains_resumes_from_its_settings_and_is_evaluated(cli, at, tmp_path):
    (tmp_path / "data.csv").write_text("question,answer\n1+1,2\n2+2,4\n3+3,6\n")
    (tmp_path / "mine.py").write_text("def length(completions, **kwargs):\n    return [len(x) for x in completions]\n")
    value = jl.OnlineValueFunction(32, embed_pooling="mean")
    value.train_on_many(np.random.default_rng(0).normal(size=(12, 32)), range(12))
    value.save(tmp_path / "taste")
    rewards = [f"{tmp_path / 'mine.py'}:length", "last_number", tmp_path / "taste"]
    task = {"model": at.model, "data": tmp_path / "data.csv", "objective": "grpo"}
    sampling = {"generations": 2, "max_new_tokens": 5, "temperature": 0.9}
    cli("train", **task, **sampling, **SMALL, reward=rewards, reward_weights="1,2,0.5", steps=1, out=tmp_path / "run")
    cli("train", config=tmp_path / "run", steps=2)
    _, line = lines((tmp_path / "run" / "metrics.jsonl").read_text())
    assert (
        abs(line["reward"] - line["rewards/length"] - 2 * line["rewards/last_number"] - line["rewards/value"] / 2)
        < 1e-5
    )
    found = cli(
        "eval", "--json", **task, **sampling, adapter=tmp_path / "run" / "adapter", reward=rewards[0], devices=1
    )
    assert 0 < json.loads(found.out)["reward"] <= 5
    assert "answer" in cli("inspect", **task).out
    assert json.loads(cli("plan", "--json", **task, **sampling, **SMALL).out)["fits"]
    (best,) = lines(
        cli("generate", "--json", "--no-chat", model=at.model, prompt="a", reward=rewards[0], max_new_tokens=5).out
    )
    assert best["score"] == len(best["completion"])
    assert (
        "--generations belongs to --objective grpo"
        in cli("train", model=at.model, data=at.sft, out="x", generations=2, expect=2).err
    )


def test_a_classifier_scores_from_its_folder_alone(cli, at, tmp_path):
    (tmp_path / "data.csv").write_text("text,label\naaa,spam\nbbb,ham\n")
    data = {"data": tmp_path / "data.csv"}
    cli("train", model=at.model, objective="classify", steps=12, lr=0.05, out=tmp_path / "run", **data, **SMALL)
    for adapter in ("adapter", "checkpoints/step-00000012"):
        found = lines(cli("score", adapter=tmp_path / "run" / adapter, **data).out)
        assert [(x["label"], x["probabilities"][x["label"]] > 0.5) for x in found] == [("spam", True), ("ham", True)]
    found = cli("eval", "--json", adapter=tmp_path / "run" / "adapter", objective="classify", devices=1, **data)
    assert json.loads(found.out)["accuracy"] == 1
    assert json.loads(cli("plan", "--json", model=at.model, objective="classify", length=8, **SMALL).out)["fits"]


def test_kto_is_what_thumbs_are_pointed_to(cli, at, tmp_path):
    (tmp_path / "data.csv").write_text("question,answer,label\nHi,Hello.,true\nHi,Go away.,false\n")
    flags = {"model": at.model, "data": tmp_path / "data.csv", "out": tmp_path / "run", "steps": 2, **SMALL}
    assert "--objective kto" in cli("train", expect=2, **flags).err
    cli("train", objective="kto", undesirable_weight=3, **flags)
    assert lines((tmp_path / "run" / "metrics.jsonl").read_text())[0]["loss"] == 1
