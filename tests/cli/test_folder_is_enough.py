"""Given an adapter's folder alone, the commands see the model, the objective and the tokens of its training."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxlora as jl
from tests.inference.talker import chat, talker

SMALL = {"steps": 2, "lr": 0.05, "devices": 1}


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def last_line(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def evaluated(cli, adapter, **flags):
    return json.loads(cli("eval", "--json", adapter=adapter, devices=1, **flags).out)


def test_the_base_is_quantised_and_the_data_read_as_in_training(cli, at, tmp_path):
    data = written(tmp_path / "a.jsonl", [{"tide": f"{n} feet", "call": "Cast off, and be quick."} for n in range(4)])
    reading = {"max_length": 20, "labels": "all", "column": ["question=tide", "answer=call"]}
    run, adapter = tmp_path / "run", tmp_path / "run" / "adapter"
    cli("train", model=at.model, data=data, eval_data=data, quantize="nf4", out=run, rank=2, **reading, **SMALL)
    reported = last_line(run)["eval_loss"]
    for source in (adapter, run / "checkpoints" / "step-00000002"):
        assert evaluated(cli, source, data=data)["loss"] == pytest.approx(reported, rel=1e-6)
    assert evaluated(cli, adapter, data=data, quantize="none")["loss"] != pytest.approx(reported, rel=1e-4)

    model, _, tuned = jl.load_tuned(adapter)
    plain, name = talker().model, "model.layers.*.mlp.up_proj"
    for flags, base in (({}, model), ({"quantize": "none"}, plain)):
        cli("merge", adapter=adapter, out=tmp_path / "merged", **flags)
        found, expected = jl.load_model(tmp_path / "merged"), jl.merge(base, tuned)
        np.testing.assert_allclose(found.weights[name]["weight"], expected.weights[name]["weight"], atol=1e-6)
    assert model.quantization == "nf4" and jl.load_tokenizer(tmp_path / "merged").format.quantize is None


def test_the_objective_and_its_reference_come_from_the_adapter(cli, at, tmp_path):
    start, run = shutil.copytree(at.adapter, tmp_path / "start"), tmp_path / "run"
    cli("train", adapter=start, data=at.pairs, eval_data=at.pairs, objective="dpo", beta=0.4, out=run, **SMALL)
    cli("export", adapter=run / "adapter", out=tmp_path / "shipped")
    reported = {name: pytest.approx(last_line(run)[f"eval_{name}"], abs=1e-5) for name in ("loss", "margin")}
    shutil.rmtree(start)
    found = evaluated(cli, tmp_path / "shipped", data=at.pairs)
    assert {name: found[name] for name in reported} == reported
    assert evaluated(cli, run / "adapter", data=at.pairs, reference="none")["margin"] != reported["margin"]
    assert "margin" not in evaluated(cli, run / "adapter", data=at.sft)

    model, tokenizer, adapter = jl.load_tuned(run / "checkpoints" / "step-00000002")
    assert jl.evaluate(model, jl.load_data(at.pairs, tokenizer), adapter=adapter, devices=1)["loss"] == reported["loss"]


def test_a_classifier_of_conversations_reads_a_text_as_a_users_turn(cli, at, tmp_path):
    texts, t = {"The net held.": "sound", "The mast split.": "broken"}, talker()
    data = written(tmp_path / "a.jsonl", [{"messages": chat(text), "label": label} for text, label in texts.items()])
    run = tmp_path / "run"
    cli("train", model=at.model, data=data, eval_data=data, objective="classify", system="Sort.", out=run, **SMALL)
    bare = written(tmp_path / "b.jsonl", [{"text": text} for text in texts])
    found = [json.loads(line) for line in cli("score", adapter=run / "adapter", data=bare).out.splitlines()]
    losses = [-np.log(each["probabilities"][label]) for each, label in zip(found, texts.values(), strict=True)]
    assert np.mean(losses) == pytest.approx(last_line(run)["eval_loss"], abs=1e-5)
    assert evaluated(cli, run / "adapter", data=data)["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    # So it does with the base's own tokenizer.
    again = jl.score(t.model, t.tokenizer, list(texts), adapter=jl.load_adapter(run / "adapter", t.model))
    assert [each.probabilities for each in again] == [pytest.approx(each["probabilities"]) for each in found]


def test_export_and_merge_overwrite_only_what_they_can_make_again(cli, at, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "metrics.jsonl").touch()
    others = [shutil.copytree(at.adapter, run / "adapter"), shutil.copytree(at.reward, tmp_path / "other")]
    model = shutil.copytree(at.model, tmp_path / "model")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out in others:
        assert "holds another adapter" in cli("export", adapter=at.adapter, out=out, expect=2).err
    assert "holds a model" in cli("export", adapter=at.adapter, out=model, expect=2).err
    assert "holds another model" in cli("merge", adapter=at.adapter, out=model, expect=2).err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for _ in range(2):
        cli("export", adapter=at.adapter, out=tmp_path / "shipped")


def test_a_merge_replaces_only_a_merge_of_the_same_adapter(cli, at, tmp_path, monkeypatch):
    t, out, other = talker(), tmp_path / "merged", tmp_path / "other"
    jl.save_adapter(jax.tree.map(lambda x: 2 * x, t.adapter), other)

    def refused(adapter):
        before = {path: path.read_bytes() for path in out.iterdir()}
        assert "remove that folder" in cli("merge", adapter=adapter, out=out, expect=2).err
        assert before == {path: path.read_bytes() for path in out.iterdir()}

    def fill_disk(*_):
        raise jl.InputError("No space left.")

    with monkeypatch.context() as patch:
        patch.setattr("jaxlora.models.saving._write_descriptions", fill_disk)
        cli("merge", adapter=at.adapter, out=out, quantize="int8", expect=2)
    cli("merge", adapter=at.adapter, out=out, dtype="bfloat16")  # Other weights, so only the note vouches for them.
    refused(other)
    (out / "merged_from.json").unlink()
    refused(other)
    cli("merge", adapter=at.adapter, out=out)
    jl.save_model(t.model, out)
    refused(at.adapter)


def test_the_demo_gives_the_hubs_own_reason(cli, monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    monkeypatch.setattr("jaxlora.cli.demo._show", lambda *_: None)
    printed = cli("demo").out
    assert "No space left on device" in printed and "reached" not in printed


def test_the_demo_does_not_blame_the_hub_for_a_file_that_it_supplied(cli, monkeypatch, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    assert "not a usable tokenizer" in cli("demo", expect=2).err
