"""Data sets on the Hub, and folders laid out like them."""

import json
import shutil

import pytest

import jaxlora as jl
from jaxlora.data import cache
from tests import mock_hub
from tests.inference.talker import talker

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: sums
  data_files: [{split: train, path: sums/a.jsonl}, {split: test, path: sums/b.jsonl}]
- config_name: words
  data_files: [{split: train_sft, path: words/a.jsonl}, {split: test_sft, path: words/b.jsonl}]
---
"""


def records(name, count=10):
    return [{"prompt": f"{name} {n}", "completion": f" is {n}"} for n in range(count)]


def write(folder, files):
    for name, rows in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            datasets.Dataset.from_list(rows).to_parquet(path)
        else:
            path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    return folder


def shards(train="train"):
    rows = records(train)
    parts = {"train-00000-of-00002": rows[:6], "train-00001-of-00002": rows[6:], "test-00000-of-00001": records("test")}
    return {f"data/{name}.parquet": each for name, each in parts.items()}


def read(source, **options):
    return jl.load_data(source, talker().tokenizer, **options).fingerprint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "tokens"))
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        write(hub.root / "datasets/team/plain", shards())
        subsets = {f"{x}/{y}.jsonl": records(x + y) for x in ("sums", "words") for y in "ab"}
        write(hub.root / "datasets/team/two", {"README.md": CARD, **subsets})
        yield hub


@pytest.mark.parametrize("is_local", [False, True])
def test_each_split_and_slice_gives_its_own_records_alone(hub, is_local, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    plain, two = (hub.root / "datasets" / name if is_local else name for name in ("team/plain", "team/two"))
    assert read(plain) == read(records("train"))
    assert read(plain, split="test") == read(records("test"))
    assert read(plain, split="train[4:8]") == read(records("train")[4:8])
    assert read(plain, split="train[:20%]+train[-1:]") == read([records("train")[n] for n in (0, 1, 9)])
    assert read(two, subset="words", split="test_sft") == read(records("wordsb"))
    assert read(two, subset="sums") == read(records("sumsa"))
    assert len(list((tmp_path / "tokens/data").iterdir())) == 6


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("team/plain", {"split": "tset"}, "no split 'tset'; it has train, test. Did you mean 'test'"),
        ("team/plain", {"split": "train+test"}, "mixes train with test"),
        ("team/plain", {"split": "train[1]"}, r"train\[1\]"),
        ("team/plain", {"split": "train[20:]"}, "holds no records"),
        ("team/plain", {"revision": "v2"}, "Give a branch, tag or commit"),
        ("team/plain", {"columns": {"prompt": "question"}}, "team/plain, split train, index 0: "),
        ("team/absent", {}, "not a local file or folder.*Check the name"),
        ("team/two", {}, "sums.*words.*--subset"),
        ("team/two", {"subset": "sum"}, "'sum' not found.*--subset"),
        ("team/two", {"subset": "words"}, "has the splits train_sft, test_sft"),
        ("data/train.jsonl", {}, "does not exist"),
        (records("a"), {"split": "train"}, "split is for a Hub id"),
    ],
)
def test_a_refusal_names_the_cause(hub, source, options, said):
    with pytest.raises(jl.InputError, match=said):
        read(source, **options)


def test_a_commit_is_read_as_it_was_and_never_replaced_by_another_offline(hub, monkeypatch):
    from huggingface_hub import constants

    old, new, folder = mock_hub.COMMIT, "ab" * 20, hub.root / "datasets/team/plain"
    assert jl.load_data("team/plain", talker().tokenizer).made_with["paths"] == [f"team/plain@{old}"]
    shutil.copytree(folder, folder.with_name(f"plain@{old}"))
    write(folder, shards("newer"))
    hub.commits["datasets/team/plain"] = new
    assert read(f"team/plain@{old}") == read("team/plain", revision=old) == read(records("train"))
    assert read("team/plain") == read(records("newer"))
    for module in (constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    assert read("team/plain") == read(records("newer"))
    with pytest.raises(jl.InputError, match="cannot be reached"):
        read("team/plain", revision=old)


def test_files_that_only_their_names_divide_are_never_mixed(hub, tmp_path):
    named = write(tmp_path / "a", {"train.jsonl": records("train"), "test.jsonl": records("test")})
    assert read(named, split="train") == read(records("train"))
    for names, said in [
        (("sums.jsonl", "TEST.jsonl"), "TEST.jsonl looks held out"),
        (("trainset.jsonl", "testset.jsonl"), "testset.jsonl looks held out"),
        (("train.jsonl", "train_eval.jsonl"), "train_eval.jsonl is in both"),
    ]:
        with pytest.raises(jl.InputError, match=said):
            read(write(tmp_path / names[0], dict.fromkeys(names, records("x"))), split="train")
    three = write(tmp_path / "three", {f"{name}.jsonl": records(name) for name in ("train", "eval", "test")})
    with pytest.raises(jl.InputError, match="would be read as one split, test"):
        read(three, split="test")


def test_a_lone_test_split_is_trained_on_only_by_name(hub):
    write(hub.root / "datasets/team/lone", {"sums.jsonl": records("sums"), "test.jsonl": records("test")})
    with pytest.raises(jl.InputError, match="only the held-out split test"):
        read("team/lone")
    assert read("team/lone", split="test") == read(records("test"))


def test_text_files_are_read_as_they_are_written_and_then_offline(hub, monkeypatch):
    from huggingface_hub import constants

    rows = [{"prompt": "2020-01-01", "completion": text} for text in ("007", "1.50", "NA")]
    table = "prompt;completion\n" + "".join(f"{row['prompt']};{row['completion']}\n" for row in rows)
    for name, content in (("csv", table), ("jsonl", rows)):
        folder = write(hub.root / "datasets/team" / name, {f"{x}.{name}": content for x in ("train", "dev", "test")})
        for source in (folder, f"team/{name}"):
            assert read(source, split="train") == read(rows) and read(source, split="test[-2:]") == read(rows[1:])
    assert "dev.csv" not in hub.downloaded
    for module in (constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    assert read("team/csv") == read(rows)


def test_a_saved_data_set_keeps_the_names_of_its_classes(hub, tmp_path):
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, 1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved")
    table.to_parquet(hub.root / "datasets/team/classes/data/train-00000-of-00001.parquet")
    for source in (tmp_path / "saved", "team/classes"):
        assert read(source, objective="classify") == read(table, objective="classify")
