import json
from pathlib import Path

import pytest

from jaxlora.data import cache, dataset, load, load_data
from tests.data.toy import CHATML, chat, shown, toy_tokenizer


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q", "answer": "A"}) + "\n{}\n")
    return tmp_path / "a.jsonl"


def test_a_second_load_tokenises_nothing_and_repeats_the_warnings(source, monkeypatch, caplog):
    first = load_data(source, toy_tokenizer(), skip_bad=True, cache=False)
    assert not (source.parent / "cache").exists()
    load_data(source, toy_tokenizer(), skip_bad=True)
    monkeypatch.delattr(load, "build")
    caplog.clear()
    again = load_data(source, toy_tokenizer(), skip_bad=True)
    assert (shown(again), again.fingerprint, again.counts) == (shown(first), first.fingerprint, first.counts)
    assert "Bad records skipped: 1" in caplog.text


def test_a_change_of_contents_options_or_template_is_noticed(source):
    def read(tokenizer=None, **options):
        return shown(load_data(source, tokenizer or toy_tokenizer(), skip_bad=True, **options))

    assert read() == [chat("Q", "A")]
    assert read(system="S") == [chat("Q", "A", system="S")]
    assert read(toy_tokenizer("!" + CHATML)) == ["!" + chat("Q", "A")]
    source.write_text(source.read_text().replace('"A"', '"B"'))
    assert read() == [chat("Q", "B")]


@pytest.mark.parametrize("name", ["tokens.bin", "trained.bin", "examples.bin", "manifest.json"])
def test_a_damaged_entry_is_rebuilt(source, name):
    load_data(source, toy_tokenizer(), skip_bad=True)
    (path,) = (source.parent / "cache").rglob(name)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"\1", b"\0").replace(b'"bad_records": 1', b'"bad_records": 0'))
    assert path.read_bytes() != whole
    assert shown(load_data(source, toy_tokenizer(), skip_bad=True)) == [chat("Q", "A")]
    assert path.read_bytes() == whole


def test_an_unwritable_cache_only_warns(source, caplog):
    (source.parent / "cache").write_text("a file in the way")
    assert len(load_data(source, toy_tokenizer(), skip_bad=True)) == 1
    assert "not cached" in caplog.text


def test_columns_that_outgrow_memory_are_mapped_from_disk(monkeypatch):
    records = [{"input_ids": list(range(n, n + 40))} for n in range(50)]
    monkeypatch.setattr(dataset, "_IN_MEMORY", 1000)
    assert [each.tokens[0].tolist() for each in load_data(records)] == [each["input_ids"] for each in records]


@pytest.mark.parametrize("version", range(1, cache.VERSION + 1))
def test_the_stored_samples_open(version):
    data = cache.load(Path(__file__).parents[1] / "stored" / f"tokens-v{version}")
    record = {"prompt_ids": [7, 8], "chosen_ids": [3], "rejected_ids": [4, 5], "margin": 0.5}
    assert [ids.tolist() for ids in data[0].tokens] == [[7, 8, 3], [7, 8, 4, 5]]
    assert data.fingerprint == load_data([record]).fingerprint
    assert ["'weight' is not read" in warning for warning in data.origin.warnings()] == [True] * (version > 1)


def test_an_entry_of_an_earlier_version_is_not_reused(source, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "VERSION", 1)
        earlier.setattr(load, "read_files", lambda *_, **__: iter([("line 1", {"text": "as older rules read it"})]))
        load_data(source, toy_tokenizer(), skip_bad=True)
    assert list((source.parent / "cache").rglob("manifest.json"))
    assert shown(load_data(source, toy_tokenizer(), skip_bad=True)) == [chat("Q", "A")]
