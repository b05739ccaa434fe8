"""Nothing in the input goes unread without a word."""

import json

import pytest

from jaxlora.data import cache, inspect_data, load, load_data, load_inputs, load_tokenizer
from jaxlora.errors import InputError
from tests.data.toy import chat, read, toy_tokenizer, turns, warnings, write_tokenizer

Q, A = turns("Q", "A")
PAIR = {"question": "Q", "answer": "A"}


@pytest.mark.parametrize(
    ("record", "field"),
    [
        *((PAIR | {name: 0.5}, name) for name in ("weight", "sample_weight", "qualityScore", "Rating", "reward")),
        (PAIR | {"loss_mask": [0, 1]}, "loss_mask"),
        (PAIR | {"image_url": "a.png"}, "image_url"),
        ({"text": "T", "label_id": 2}, "label_id"),
        (PAIR | {"reviewed": False}, "reviewed"),
        (PAIR | {"reasoning": "Hm."}, "reasoning"),
        (PAIR | {"solution": "Longer."}, "solution"),
        ({"text": "T", "system": "S"}, "system"),
        ({"messages": [Q, A], "context": "A passage."}, "context"),
        ({"messages": [{"role": "system", "content": "one"}, Q, A], "system": "other"}, "system"),
        ({"prompt": [Q], "completion": [A], "history": [["a", "b"]]}, "history"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "label": 1}, "label"),
        (
            {
                "prompt": turns("1", "2", "Q"),
                "chosen": turns("x", "y", "Q", "A"),
                "rejected": turns("x", "y", "Q", "B"),
            },
            "prompt",
        ),
        ({"prompt": "Q", "answers": [{"text": "A", "score": 1, "weight": 2}, {"text": "B", "score": 0}]}, "weight"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, "loss_mask"),
    ],
)
def test_a_field_that_could_change_the_training_is_reported_once(record, field, caplog):
    read([record, record])
    (warning,) = warnings(caplog)
    assert "index 0" in warning and repr(field) in warning


@pytest.mark.parametrize(
    "record",
    [
        PAIR | {"id": 1, "source": "web", "created_at": 2, "metadata": {"score": 1}, "prompt_id": "x", "topic": "y"},
        PAIR | {"score": "", "answer_length": 1, "reward_model": "m"},
        {"messages": [Q, A], "prompt": "Q"},
        {"instruction": "Q", "output": "A", "text": "### Instruction: Q ### Response: A"},
        {"prompt": "Q", "chosen": [Q, A], "rejected": turns("Q", "B"), "messages": [Q, A]},
    ],
)
def test_metadata_and_copies_are_quiet(record, caplog):
    read([record])
    assert not warnings(caplog)


def test_a_field_is_watched_until_it_holds_something(caplog):
    read([{"messages": [Q, A], "prompt": prompt} for prompt in ("", "Q", "Another")])
    assert "index 2: The field 'prompt'" in warnings(caplog)[0]


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"feedback": "thumbs down"}], ids=str
)
def test_an_answer_marked_as_bad_is_never_trained(mark):
    records = [{"messages": [Q, A]} | dict.fromkeys(mark, True), {"question": "Q", "answer": "Shoo."} | mark]
    with pytest.raises(InputError, match=r"index 1: .*KTO"):
        read(records)
    assert read(records, skip_bad=True) == [chat("Q", "A")]
    assert len(load_inputs(records, toy_tokenizer())) == 2


def test_labels_of_zero_are_refused_unless_they_number_classes(caplog):
    def labelled(answers, labels):
        return [{"prompt": "Q", "completion": a, "label": label} for a, label in zip(answers, labels, strict=True)]

    for labels in ((1, 0, 1), ("1", "-1", "1")):
        with pytest.raises(InputError, match=r"index 1: .*KTO"):
            read(labelled("abc", labels))
    assert len(read(labelled("abc", (1, 0, 2)))) == len(read(labelled("aba", (1, 0, 1)))) == 3
    assert ["'label' is not read" in warning for warning in warnings(caplog)] == [True, True]


def test_a_label_that_is_the_answer_is_no_verdict():
    assert read([{"question": "Q", "answer": "False.", "label": False}]) == [chat("Q", "False.")]


def test_texts_with_labels_point_to_classification(caplog):
    records = [{"text": "Dull.", "label": 0}]
    read(records)
    assert "classification" in warnings(caplog)[0]
    assert read(records, columns={"question": "text", "answer": "label"}) == [chat("Dull.", "0")]
    load_inputs(records, toy_tokenizer())
    assert not warnings(caplog)


def test_columns_of_parquet_are_watched_too(tmp_path, caplog):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame([PAIR | {"label": label, "weight": 2} for label in (True, False)]).to_parquet(tmp_path / "a.pq")
    assert len(read(tmp_path / "a.pq", skip_bad=True)) == 1
    assert any("'weight' is not read" in warning for warning in warnings(caplog))


def test_other_splits_in_a_json_file_are_named(tmp_path, caplog):
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "train": [PAIR], "extra": [PAIR]}))
    assert len(read(tmp_path / "a.json")) == 1
    (warning,) = warnings(caplog)
    assert "'extra' is not" in warning


def test_skipped_files_are_named(tmp_path, caplog):
    for name in ("a.txt", "README.md", ".DS_Store"):
        (tmp_path / name).write_text("words\n")
    read(tmp_path)
    assert not warnings(caplog)
    (tmp_path / "more").mkdir()
    for name in ("b.md", "c.md", "license_plates.txt"):
        (tmp_path / name).write_text("words\n")
    assert len(read(tmp_path)) == 1
    (warning,) = warnings(caplog)
    assert "b.md, c.md, license_plates.txt, more/" in warning and "text_as='documents'" in warning
    assert warning in inspect_data(tmp_path, toy_tokenizer()).to_dict()["remarks"]


def test_cached_tokens_come_with_the_same_warnings(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JAXLORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    (folder := tmp_path / "data").mkdir()
    record = {"messages": [Q, A | {"content": "é<s>", "learn": 0}], "weight": 2}
    (folder / "a.jsonl").write_text(json.dumps(record, ensure_ascii=False), "cp1252")
    read(folder)
    first = warnings(caplog)
    assert len(first) == 4
    monkeypatch.delattr(load, "build")
    (folder / "new.md").write_text("words")
    load_data(folder, toy_tokenizer())
    skipped, *again = warnings(caplog)
    assert "new.md" in skipped and again == first


@pytest.mark.parametrize("field", ["image", "images", "audio", "video_path"])
def test_media_for_a_multimodal_model_are_refused_by_name(tmp_path, field):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    tokenizer = load_tokenizer(tmp_path)
    assert len(load_data([PAIR | {field: []}], tokenizer)) == 1
    with pytest.raises(InputError, match=f"'{field}' holds images, sound or video"):
        load_data([PAIR | {field: []}, PAIR | {field: ["a.png"]}], tokenizer)
