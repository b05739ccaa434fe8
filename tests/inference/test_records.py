"""Answers and scores for a file, the fields that metrics get, and a classifier's figures."""

import dataclasses
import json
from collections import Counter

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.data import cache
from jaxlora.data.records import prompt_and_answer, records_of
from jaxlora.inference import records, scoring
from jaxlora.inference.record_prompts import prompts_in, read_prompts
from jaxlora.training.class_metrics import class_figures
from tests.cli.conftest import at, cli  # noqa: F401
from tests.inference.talker import talker
from tests.objectives.test_labelled import TEXTS, load, train


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": " b"},
        {"prompt": "a", "context": "c", "completion": " b"},
        {"instruction": "a", "input": "c", "output": "b", "system": "s"},
        {"question": "a", "answer": "b", "history": [["q", "r"]]},
        {"source": "a", "target": "b"},
        {"messages": turns("a", "b", "c", "d"), "source": "web"},
        {"prompt": "c", "messages": turns("c", "d")},
        {"prompt": turns("a"), "chosen": "b", "rejected": "c"},
        {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")},
    ],
    ids="+".join,
)
def test_a_records_prompt_is_the_one_that_it_is_trained_after(record):
    tokenizer = talker().tokenizer
    (prompt,) = prompts_in(read_prompts([record], tokenizer, None))
    assert prompt == prompt_and_answer(jl.load_data([record], tokenizer)[0])[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("a", "b", "c", "old")},
        {"messages": turns("a", "b", "c")},
        {"prompt": "a", "messages": turns("a", "b", "c", "old")},
        {"prompt": turns("a", "b", "c"), "completion": "old"},
    ],
)
def test_an_answer_is_scored_after_the_prompt_that_it_was_made_for(record):
    tokenizer = talker().tokenizer
    found = jl.data.load_inputs([record | {"generated": "new"}], tokenizer, columns={"completion": "generated"})
    assert found.fingerprint == jl.data.load_inputs([turns("a", "b", "c", "new")], tokenizer).fingerprint
    assert not found.origin.warnings()


def test_a_file_is_answered_in_order_with_its_own_fields(cli, at, tmp_path):  # noqa: F811
    t, out = talker(), tmp_path / "new" / "answers.jsonl"
    rows = [{"id": f"é{n}", "Q": "ab"[n % 2] * (9 - n), "completion": " x", "meta": {"n": [n, None]}} for n in range(9)]
    options = {"model": at.model, "adapter": at.adapter, "max_new_tokens": 4, "column": "prompt=Q", "batch_size": 2}
    cli("generate", "--no-chat", data=write(tmp_path / "test.jsonl", rows), out=out, **options)
    wanted = jl.generate(
        t.model, t.tokenizer, [x["Q"] for x in rows], adapter=t.adapter, max_new_tokens=4, details=True
    )
    assert len({each.text for each in wanted}) > 1
    found = [{"generated": each.text, "finish_reason": each.finish_reason} for each in wanted]
    assert lines(text := out.read_text()) == [row | own for row, own in zip(rows, found, strict=True)]
    assert "would be overwritten" in cli("generate", data=at.sft, out=out, expect=2, **options).err
    assert out.read_text() == text

    columns = ["prompt=Q", "completion=generated"]
    scored = lines(cli("score", model=at.model, adapter=at.reward, data=out, column=columns).out)
    pairs = [{"prompt": row["Q"], "completion": each.text} for row, each in zip(rows, wanted, strict=True)]
    scores = jl.score(t.model, t.tokenizer, pairs, adapter=t.reward).tolist()
    assert scored == [row | {"index": n, "score": scores[n]} for n, row in enumerate(lines(text))]


def test_generate_takes_records_a_table_and_loaded_data(tmp_path):
    t, rows = talker(), [{"prompt": text, "completion": " x"} for text in ("aaa", "bb")]
    wanted = jl.generate(t.model, t.tokenizer, ["aaa", "bb"], max_new_tokens=4)
    table = pytest.importorskip("pandas").DataFrame(rows)
    for given in (rows, table, write(tmp_path / "a.jsonl", rows), jl.load_data(rows, t.tokenizer)):
        assert jl.generate(t.model, t.tokenizer, given, max_new_tokens=4) == wanted


def test_results_come_before_the_rest_is_worked_on_and_after_all_is_checked(monkeypatch):
    t, calls = talker(), []

    def generate(model, tokenizer, prompts, seed, **options):
        calls.append(seed)
        return [jl.Answer("x", "stop", [])] * len(prompts)

    monkeypatch.setattr(records, "generate", generate)
    with pytest.raises(jl.InputError, match="index 70"):
        jl.generate_records(t.model, t.tokenizer, [{"prompt": "a"}] * 70 + [{"id": 1}])
    answers = jl.generate_records(t.model, t.tokenizer, ({"prompt": "a", "generated": n} for n in range(70)))
    assert not calls
    assert next(answers) == {"prompt": "a", "original_generated": 0, "generated": "x", "finish_reason": "stop"}
    assert len(calls) == 1 and len(list(answers)) == 69 and len(set(calls)) == 2

    monkeypatch.setattr(scoring, "_read_into", lambda *_: calls.append("scored"))
    scores = jl.score_records(t.model, t.tokenizer, ["a"] * 300, adapter=t.reward)
    assert next(scores)["text"] == "a" and calls.count("scored") == 1


def test_each_example_finds_its_record_whatever_was_dropped_split_or_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    t, rows = talker(), [{"text": letter * (3 + 7 * (n % 3)), "id": letter} for n, letter in enumerate("abcdefghijkl")]
    rows[3] = rows[7] = {"id": "bad"}
    for overlong in ("drop", "split", "split"):  # The last comes from the cache.
        data = jl.load_data(
            write(tmp_path / "a.jsonl", rows), t.tokenizer, max_length=8, overlong=overlong, skip_bad=True
        )
        for part in (data, *data.split(0.4), jl.mix_data([data, data.split(0.4)[1]], [1, 1])):
            texts = [set(t.tokenizer.decode(part[n].tokens[0])) for n in range(len(part))]
            assert texts == [{record["id"]} for record in records_of(part)]


def test_metrics_get_the_fields_of_the_records_that_are_answered():
    t, rows = talker(), [{"prompt": f"{n}?", "completion": f" {n}", "tests": [n]} for n in range(8)]
    held_out, seen = jl.load_data(rows, t.tokenizer).split(0.5)[1], {}

    def passes(references, tests):
        return [text.strip() == str(own.pop()) for text, own in zip(references, tests, strict=True)]

    metrics = {"passes": passes, "all": lambda **given: seen.update(given) or 0}
    found = jl.evaluate(t.model, held_out, metrics=metrics, samples=3, max_new_tokens=2, devices=1)
    assert found["passes"] == 1 and len(seen["tests"]) == 3 and all(seen["tests"]) and "prompt" in seen
    with pytest.raises(jl.InputError, match=r"missing a required argument: 'test'.*among.*tests"):
        jl.evaluate(t.model, held_out, metrics={"typo": lambda test: 0})
    with pytest.raises(jl.InputError, match="an iterator gave them once"):
        jl.evaluate(t.model, jl.load_data(iter(rows), t.tokenizer), metrics=[passes])


def test_class_figures_are_those_worked_out_by_hand():
    """The class c is never predicted, d is only predicted, and e does not occur."""
    found = class_figures(np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 3, 0]), tuple("abcde"))
    assert found["classes"]["a"] == pytest.approx({"precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3, "support": 3})
    assert [own["f1"] for own in found["classes"].values()] == pytest.approx([2 / 3, 1 / 2, 0, 0, 0])
    assert found["f1"] == pytest.approx(7 / 24) and found["confusion"][:3] == [
        [2, 1, 0, 0, 0],
        [0, 1, 0, 1, 0],
        [1, 0, 0, 0, 0],
    ]


def test_a_classifier_reports_its_figures_and_takes_metrics(cli, at, tmp_path):  # noqa: F811
    t, labels = talker(), [row["label"] for row in TEXTS]
    rows = [row | {"label": labels[n + (n < 2)], "id": n} for n, row in enumerate(TEXTS)]  # Two are labelled wrongly.

    def right(predictions, references, probabilities, id):
        assert id == list(range(len(rows))) and references == [row["label"] for row in rows]
        assert predictions == [max(each, key=each.get) for each in probabilities]
        return [a == b for a, b in zip(predictions, references, strict=True)]

    data, adapter = load(rows, "classify"), train("classify", steps=24).adapter
    config = jl.TrainConfig(steps=1, learning_rate=0, row_length=32, batch_size=4, devices=1, best_metric="f1")
    config = dataclasses.replace(config, progress=False, out=tmp_path / "run")
    run = jl.train(t.model, adapter, data, config, eval_data=data, metrics=[right])
    options = {"adapter": tmp_path / "run/adapter", "data": write(tmp_path / "test.jsonl", rows)}
    scored = lines(cli("score", **options).out)
    assert [(x["label"], x["original_label"]) for x in scored] == [
        (x, y["label"]) for x, y in zip(labels, rows, strict=True)
    ]

    counts, classes = Counter((x["original_label"], x["label"]) for x in scored), adapter.classes
    found, last = jl.evaluate(t.model, data, adapter=adapter, devices=2), run.history[-1]
    assert found["confusion"] == [[counts[true, predicted] for predicted in classes] for true in classes]
    assert found["accuracy"] == last["eval_accuracy"] == last["eval_right"] == pytest.approx(1 - 2 / len(rows))
    assert found["f1"] == last["eval_f1"] < 1 and run.best_step == 1
    assert found["loss"] == pytest.approx(
        -np.mean([np.log(x["probabilities"][x["original_label"]]) for x in scored]), 1e-4
    )
    assert [last[f"eval_f1/{name}"] for name in classes] == [found["classes"][name]["f1"] for name in classes]
    table = cli("eval", devices=2, **options).out.split("true \\ predicted")[1].splitlines()[1:]
    assert [list(map(int, line.split()[1:])) for line in table] == found["confusion"]


def test_a_files_images_are_found_beside_it(cli, tmp_path):  # noqa: F811
    pytest.importorskip("transformers")
    from tests.parity import vision

    vision.write_checkpoint(base := tmp_path / "base", "idefics3")
    (folder := tmp_path / "data").mkdir()
    rows = [{"question": "What?", "image": f"{n}.png", "answer": "x"} for n in range(3)]
    for n in range(3):
        vision.picture(30, 30, seed=n).save(folder / f"{n}.png")
    options = {"max_new_tokens": 6}
    found = lines(cli("generate", model=base, data=write(folder / "test.jsonl", rows), **options).out)
    asked = [{"question": "What?", "image": str(folder / row["image"])} for row in rows]
    wanted = jl.generate(jl.load_model(base), jl.load_tokenizer(base), asked, details=True, **options)
    assert found == [row | records._of_answer(each) for row, each in zip(rows, wanted, strict=True)]
    (folder / "2.png").unlink()
    assert "test.jsonl, line 3" in cli("generate", model=base, data=folder / "test.jsonl", expect=2).err
