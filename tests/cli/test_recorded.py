"""What `train` says of its result, and what `--config` takes back from a run."""

import json
import shutil
import types
from pathlib import Path

import pytest

import jaxlora as jl
from tests import tiny
from tests.inference.talker import TEMPLATE, talker

QUICK = {"steps": 1, "rank": 2, "targets": "v_proj", "devices": 1}
LORA = jl.LoraConfig(r=2, lora_alpha=4, target_modules=["v_proj"])


def identity(out):
    return json.loads((out / "settings.json").read_text())["fingerprints"]


def script(out, data, model=None, adapter=None, **options):
    model, config = model or talker().model, jl.TrainConfig(steps=1, devices=1, progress=False, out=out)
    return jl.train(model, adapter or jl.init_adapter(model, LORA), data, config, **options)


def test_the_last_message_says_which_step_the_adapter_is_and_where_the_best_is(cli, at, tmp_path):
    (other := tmp_path / "other.jsonl").write_text(json.dumps({"prompt": "1 is", "completion": "ZQXJZQ"}) + "\n")
    flags = QUICK | {"steps": 6, "lr": 0.05, "eval_every": 1, "targets": "lm_head"}
    said = cli("train", model=at.model, data=at.sft, eval_data=other, out=tmp_path / "a", **flags).err
    best = jl.load_run(tmp_path / "a").best_step
    assert best < 6 and f"The adapter of step 6 is in {tmp_path / 'a/adapter'}. Step {best} did best" in said
    assert (path := tmp_path / f"a/checkpoints/step-{best:08d}").exists() and str(path) in said


def test_a_new_run_says_when_the_recorded_data_has_changed(cli, at, tmp_path):
    data = shutil.copy(at.sft, tmp_path / "data.jsonl")
    cli("train", model=at.model, data=data, out=tmp_path / "a", **QUICK)
    assert "Warning" not in cli("train", config=tmp_path / "a", out=tmp_path / "b", lr=0.1).err
    data.write_text(data.read_text().replace("odd", "ODD"))
    said = cli("train", config=tmp_path / "a", out=tmp_path / "c").err
    assert f"Warning: The training data is not that of the run in {tmp_path / 'a'}. A file has changed" in said
    assert "is not that of" not in cli("train", config=tmp_path / "a", out=tmp_path / "d", data=data).err


def test_nothing_is_lost_of_a_run_made_in_python(cli, at, tmp_path):
    (path := tmp_path / "own.csv").write_text("Q,A\n" + "".join(f"{n}?,{'x' * 4 * n}y\n" for n in range(8)))
    tokenizer = jl.load_tokenizer(at.model, chat_template="{{ mark }}" + TEMPLATE, chat_template_kwargs={"mark": "#"})
    data = jl.load_data(path, tokenizer, system="Hi", max_length=30, columns={"question": "Q", "answer": "A"})
    data, held_out = data.split(0.25, seed=7)
    model = jl.load_model(at.model, quantize="int8")
    script(tmp_path / "a", data, model, eval_data=held_out, metrics=["stop_rate"])
    assert "is not that of" not in cli("train", config=tmp_path / "a", out=tmp_path / "b").err
    assert identity(tmp_path / "b") == identity(tmp_path / "a")
    assert "eval_stop_rate" in jl.load_run(tmp_path / "b").history[-1]
    assert "Resuming from step 1" in cli("train", config=tmp_path / "b", steps=2).err


def test_what_python_could_not_record_is_named(cli, at, tmp_path):
    records = [json.loads(line) for line in at.sft.read_text().splitlines()]
    data, trained = (
        jl.load_data(records[:4], talker().tokenizer),
        script(None, jl.load_data(records, talker().tokenizer)),
    )
    script(tmp_path / "a", data, adapter=trained.adapter, eval_data=data, metrics={"one": lambda completions: 1})
    said = cli("train", config=tmp_path / "a", out=tmp_path / "b", data=at.sft).err
    for words in ("Give --adapter.", "Give --eval-data.", "Give --metric.", "The training data and the validation"):
        assert words in said


@pytest.mark.parametrize("max_length", [2048, 19])
def test_a_released_run_made_in_python_keeps_its_system_prompt(cli, at, tmp_path, max_length):
    script(tmp_path / "a", jl.load_data(at.sft, talker().tokenizer, system="Hi", max_length=max_length))
    settings = json.loads((path := tmp_path / "a" / "settings.json").read_text())
    path.write_text(json.dumps({name: value for name, value in settings.items() if name != "inputs"}))
    said = cli("train", config=tmp_path / "a", out=tmp_path / "b", data=at.sft).err
    assert ("The training data is not that of" in said) == (max_length == 19)


def test_a_classifier_made_in_python_resumes_with_its_order_of_classes(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\ngood,yes\nbad,no\n")
    data = jl.load_data(path, talker().tokenizer, objective="classify").with_classes(["yes", "no"])
    script(out := tmp_path / "a", data)
    settings = json.loads((out / "settings.json").read_text())
    assert settings.pop("inputs")["flags"]["classes"] == ["yes", "no"]
    (out / "settings.json").write_text(json.dumps(settings))  # As a released version wrote it.
    assert "Resuming from step 1" in cli("train", config=out, data=path, steps=2).err


def test_a_run_that_split_its_records_apart_resumes_with_that_split(cli, at, tmp_path):
    data = jl.load_data(at.pairs, talker().tokenizer, objective="kto")
    apart, held_out = data.split(0.25, whole_records=False)
    assert apart.fingerprint != data.split(0.25)[0].fingerprint
    script(tmp_path, apart, eval_data=held_out, objective="kto")
    assert "Resuming from step 1" in cli("train", config=tmp_path, steps=2).err


def test_the_default_divides_the_rank_among_experts_unless_the_run_began_otherwise(cli, tmp_path, monkeypatch):
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    (data := tmp_path / "ids.jsonl").write_text('{"input_ids": [3, 4, 5]}\n')
    base = {"model": tiny.write_model(tmp_path / "base", num_hidden_layers=1, **experts), "data": data}

    def train(model, adapter, data, config, **options):
        """It leaves what the command reads of a run, and notes the ranks of the gate and up, and of the down."""
        Path(config.out, "checkpoints", "step-00000001").mkdir(parents=True, exist_ok=True)
        settings = {"model": model.name, "lora": adapter.config.to_dict(), "notes": options["notes"]}
        Path(config.out, "settings.json").write_text(json.dumps(settings))
        tensors = sorted(adapter.tensors().items())
        ranks.append([len(x) // 4 for name, x in tensors if "experts" in name and "lora_A" in name])
        return types.SimpleNamespace(status="interrupted")

    ranks = []
    monkeypatch.setattr(jl, "train", train, raising=False)
    for out, flags, expected in [
        ("default", base, [16, 8]),
        ("default", base, [16, 8]),
        ("same", {"config": tmp_path / "default"}, [16, 8]),
        ("smaller", {"config": tmp_path / "default", "rank": 4}, [4, 2]),
        ("whole", {"config": tmp_path / "default", "targets": "all-linear"}, [32, 16]),
        ("whole", base, [32, 16]),  # As a released version began it.
    ]:
        cli("train", out=tmp_path / out, expect=130, **flags)
        assert ranks[-1] == expected, out
