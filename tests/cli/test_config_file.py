"""`--config run.yaml`, the file that each run writes, and other trainers' names for settings."""

import dataclasses
import json
import shutil

import pytest
import typer
import yaml

import jaxlora as jl
from jaxlora.cli import config_file, flags, recorded
from jaxlora.cli.app import app
from jaxlora.runs import config_file as written
from tests import mock_hub
from tests.cli.test_recorded import LORA, QUICK, identity, script
from tests.inference.talker import talker


def read(tmp_path, text):
    (path := tmp_path / "own.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config_file.read(path, typer.Context(typer.main.get_command(app)))


def test_every_flag_is_a_key_in_each_spelling(tmp_path):
    options = [each for each in typer.main.get_command(app).commands["train"].params if each.name != "config"]
    assert {each.name for each in options} == flags.TRAIN.keys() - {"config"}
    for spell in (lambda x: x.opts[0][2:], lambda x: x.opts[0][2:].replace("-", "_"), lambda x: x.name):
        assert len(
            read(tmp_path, "".join(f"{spell(each)}: {'yes' if each.is_flag else 1}\n" for each in options))
        ) == len(options)
    keys = {each.name: each.opts[0][2:].replace("-", "_") for each in options}
    assert written._KEYS.items() - keys.items() == {("epsilon", "adam_epsilon")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_do_on_the_command_line(tmp_path, encoding):
    text = """
        lr: 1e-4  # A string to PyYAML.
        adam_epsilon: 1e-6
        revision: 1.10
        class: [yes, no, 007, é]
        data: a.jsonl
        weights: [3, 1]
        targets: q_proj,v_proj
        column: {question: Q}
        chat-template-kwargs: {enable_thinking: false}
        no-shuffle: true
        dora: yes
        max_grad_norm: null
        max_length: null
        trainable_token_indices:
        system: null
        rank_pattern: {q_proj: 4}
        bias: none
    """
    assert read(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == {
        "learning_rate": 1e-4,
        "epsilon": 1e-6,
        "revision": "1.10",
        "classes": ["yes", "no", "007", "é"],
        "data": ["a.jsonl"],
        "weights": "3,1",
        "target_modules": ["q_proj", "v_proj"],
        "columns": ["question=Q"],
        "chat_template_kwargs": '{"enable_thinking": false}',
        "shuffle": False,
        "use_dora": True,
        "max_grad_norm": None,
        "max_length": 2**31 - 1,
        "rank_pattern": {"q_proj": 4},
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("steps: 1\nlora_r: 8\noutput_dir: a", "(?s)line 2: .*calls it 'rank'.*line 3: .*calls it 'out'"),
        ("micro_batch_size: 2", "'batch_size'. It counts all"),
        ("epsilon: 0.2", "calls it 'epsilon_low'"),
        ("adapter: qlora", "QLoRA is quantize: nf4"),
        ("sample_packing: true", "always packed"),
        ("bias: all", "only PEFT's default, 'none'"),
        ("epochz: 1", "Did you mean 'epochs'"),
        ("lr: 1\nlearning_rate: 2", "line 2: learning_rate is already set on line 1"),
        ("{lr: 1, lr: 2}", "lr is already set"),
        ("rank_pattern:\n  q_proj: 2\n  q_proj: 4", "'q_proj' twice"),
        ("system: Rule #1 is to be brief.", "in quotes"),
        ("steps: many", "line 1: steps is 'many'; it must be a whole number"),
        ("steps: [1]", "one value"),
        ("model: {name: a}", "The file is flat"),
        ("lr: 1\nsplit: [a\nsteps: 1", "line 3: This is not valid YAML"),
        ("lr:\xa01\nsteps: 1", "no-break space"),
        ("lr:1", "a space after the colon"),
        ("betas: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("system: é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, said):
    with pytest.raises(jl.InputError, match=said):
        read(tmp_path, text)


def test_public_is_for_the_files_own_repository():
    own = {"push_to_hub": "me/a", "public": True}
    assert recorded.over(own, {"push_to_hub": "me/b"}) == {"push_to_hub": "me/b"}
    assert recorded.over(own, {"push_to_hub": "me/a"}) == recorded.over(own, {}) == own


def test_a_setting_that_a_run_put_back_to_its_default_stays_there(cli, at, tmp_path):
    cli("train", model=at.model, data=at.sft, out=tmp_path / "a", weight_decay=0.5, dropout=0.5, **QUICK)
    started = {"adapter": tmp_path / "a/adapter", "data": at.sft, "dropout": 0, "steps": 1, "devices": 1}
    for name, own in [("b", {"branch_from": tmp_path / "a", "weight_decay": 0, "steps": 2}), ("c", started)]:
        cli("train", out=tmp_path / name, **own)
        cli("train", config=tmp_path / name / "run.yaml", out=(again := tmp_path / f"{name}2"))
        assert identity(again) == identity(tmp_path / name)


def test_classes_in_another_order_have_one_fingerprint_whenever_it_is_first_asked_for():
    """To resume with eval_fraction, the command asks before the objective has put them in order."""
    records = [{"text": name, "label": name} for name in ("yes", "no")]
    asked, fresh = (jl.load_data(records, talker().tokenizer, objective="classify") for _ in range(2))
    assert asked.fingerprint != asked.with_classes(["yes", "no"]).fingerprint
    assert asked.with_classes(["yes", "no"]).fingerprint == fresh.with_classes(["yes", "no"]).fingerprint


def test_python_gives_our_names_too():
    for call, said in [
        (lambda: jl.TrainConfig(num_train_epochs=1), "calls it 'epochs'.$"),
        (lambda: jl.TrainConfig(max_seq_length=1), "calls it 'max_length', and gives it to load_data"),
        (lambda: jl.TrainConfig(max_length=1), "belongs to load_data"),
        (lambda: jl.LoraConfig(lora_r=1), "calls it 'r'"),
        (lambda: jl.LoraConfig(bias="all"), "only PEFT's default"),
        (lambda: jl.objectives.GRPO(num_generations=4), "calls it 'generations'"),
        (lambda: jl.load_model("a", load_in_4bit=True), "calls it 'quantize'"),
        (lambda: jl.load_data("a", dataset_config="b"), "calls it 'subset'"),
        (lambda: jl.train(None, None, None, eval_dataset=[]), "calls it 'eval_data'"),
    ]:
        with pytest.raises(jl.InputError, match=said):
            call()
    assert dataclasses.replace(jl.LoraConfig(r=4, bias="none", inference_mode=False), r=8) == jl.LoraConfig()


def test_a_file_takes_a_hub_data_set_to_a_run_that_its_own_file_repeats(cli, at, tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "own"))
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        (folder := hub.root / "datasets/team/sums").mkdir(parents=True)
        shutil.copy(at.sft, folder / "train.jsonl")
        (folder / "test.jsonl").write_text('{"prompt": "9 is", "completion": " odd."}\n')
        own = QUICK | {"model": str(at.model), "data": "team/sums", "split": "train[:6]", "eval-split": "test"}
        (path := tmp_path / "a/run.yaml").parent.mkdir()
        path.write_text(text := yaml.safe_dump(own | {"out": str(path.parent), "lr": 1, "betas": [0.8, 0.9]}))
        cli("train", config=path, lr=0.01)
        record = yaml.safe_load((kept := tmp_path / "a/run.recorded.yaml").read_text())
        assert path.read_text() == text
        assert (record["data"], record["lr"]) == (f"team/sums@{mock_hub.COMMIT}", 0.01)
        records = [json.loads(line) for line in at.sft.read_text().splitlines()]
        assert identity(tmp_path / "a")["training_data"] == jl.load_data(records[:6], talker().tokenizer).fingerprint

        shutil.copytree(folder, folder.with_name(f"sums@{mock_hub.COMMIT}"))
        shutil.copy(folder / "test.jsonl", folder / "train.jsonl")
        hub.commits["datasets/team/sums"] = "ab" * 20
        for config, out in [(kept, "b"), (tmp_path / "a", "c")]:
            assert "Warning" not in cli("train", config=config, out=tmp_path / out).err
            assert identity(tmp_path / out) == identity(tmp_path / "a")
        assert "Resuming from step 1" in cli("train", config=tmp_path / "b/run.yaml", steps=2).err
        said = cli("train", config=kept, out=tmp_path / "d", eval_split="train[5:]", expect=2).err
        assert "1 rows of the split train" in said
        assert "All rows" in cli("train", config=kept, out=tmp_path / "d", split="test", expect=2).err
        with pytest.raises(jl.InputError, match="Name one with split"):
            jl.score_records(talker().model, talker().tokenizer, "team/sums", adapter=talker().reward)
        assert "Name one with split" in cli("eval", model=at.model, data="team/sums", expect=2).err


def test_a_run_made_in_python_writes_a_file_that_gives_the_same_bytes(cli, at, tmp_path):
    data, held_out = jl.load_data(at.sft, talker().tokenizer, max_length=None).split(0.25, seed=7)
    adapter = jl.init_adapter(talker().model, dataclasses.replace(LORA, lora_alpha=3), seed=5)
    script(tmp_path / "a", data, adapter=adapter, eval_data=held_out, notes={"data": "mine", "author": "me"})
    cli("train", config=tmp_path / "a/run.yaml", out=tmp_path / "b")
    assert identity(tmp_path / "b") == identity(tmp_path / "a")
    assert len({(tmp_path / out / "adapter/adapter_model.safetensors").read_bytes() for out in "ab"}) == 1


def test_what_python_could_not_record_must_be_given(cli, at, tmp_path):
    script(tmp_path / "a", jl.load_data([json.loads(x) for x in at.sft.read_text().splitlines()], talker().tokenizer))
    assert "Give --data." in cli("train", config=tmp_path / "a/run.yaml", out=tmp_path / "b", expect=2).err
    cli("train", config=tmp_path / "a/run.yaml", out=tmp_path / "b", data=at.sft)
    assert identity(tmp_path / "b") == identity(tmp_path / "a")
