"""KTO and classification: their data, and their runs."""

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.objectives import kto
from tests.inference.talker import chat, talker
from tests.training import toy

MARKED = [{"prompt": f"{n}?", "completion": " yes" if n % 2 else " nah", "label": n % 2 == 1} for n in range(8)]
TEXTS = [
    {"text": f"{n}{letter * 3}", "label": name}
    for n in range(4)
    for letter, name in zip("abc", ["x", "<y>", "z"], strict=True)
]
CASES = {"kto": MARKED, "classify": TEXTS}


def load(records, objective, **options):
    return jl.load_data(records, talker().tokenizer, objective=objective, **options)


def train(objective, data=None, **options):
    t = talker()
    adapter = options.pop("adapter", None) or jl.init_adapter(t.model, jl.LoraConfig(r=2, target_modules=["v_proj"]))
    data = data or load(CASES[objective], objective)
    return toy.train(**{"model": t.model, "row_length": 32} | options, adapter=adapter, data=data, objective=objective)


def labels(data):
    return [int(data[n].extras["label" if data.classes else "desirable"][0]) for n in range(len(data))]


@pytest.mark.parametrize("objective", CASES)
def test_it_learns_and_resumes_on_another_count_with_the_same_bits(objective, tmp_path):
    options = {"steps": 24, "reproducible": True, "eval_data": load(CASES[objective], objective), "eval_every": 24}
    unbroken = train(objective, **options)
    train(objective, out=tmp_path, devices=2, callbacks=toy.stop_at(3), **options)
    assert toy.bits(train(objective, out=tmp_path, **options).adapter) == toy.bits(unbroken.adapter)
    assert unbroken.history[-1]["eval_accuracy"] == 1
    assert objective == "classify" or unbroken.history[0]["loss"] == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("objective", CASES)
def test_a_sharded_base_gives_the_same_losses(objective):
    sharded = train(objective, model=jl.load_model(talker().folder, shard=True, devices=2), devices=None, steps=2)
    np.testing.assert_allclose(toy.column(sharded), toy.column(train(objective, steps=2)), rtol=1e-4)


def test_marks_are_read_as_people_write_them():
    words = [True, "FALSE", 1, "0", "thumbs up", "👎", "0.0", "yes"]
    records = [{"messages": chat("a", "first", "b", "last"), "Feedback": word} for word in words]
    data = load([*records, {"prompt": "a", "chosen": " b", "rejected": " c"}], "kto")
    assert labels(data) == [1, 0, 1, 0, 1, 0, 0, 1, 1, 0]
    assert talker().tokenizer.decode(data[0].tokens[0][data[0].trained[0]]) == "last"
    assert jl.inspect_data(data).to_dict()["label_counts"] == {"good": 5, "bad": 5}


def test_classes_keep_their_numbers_whatever_a_file_holds():
    numbered = load([{"text": "a", "Stars": x} for x in (10, "2", 2.0, 0)], "classify", columns={"label": "stars"})
    assert (numbered.classes, labels(numbered)) == (("0", "2", "10"), [2, 1, 1, 0])
    only_z, data = load(TEXTS[2::3], "classify"), load(TEXTS, "classify")
    assert labels(jl.mix_data([only_z, data], [1, 1]))[:7] == [2, 2, 2, 2, 1, 0, 2]
    run = train("classify", steps=24, eval_data=only_z, eval_every=24)
    assert run.history[-1]["eval_accuracy"] == 1
    (found,) = jl.score(talker().model, talker().tokenizer, ["1bbb"], adapter=run.adapter)
    assert found.label == "<y>" and sum(found.probabilities.values()) == pytest.approx(1)
    assert "<y>" not in jl.inspect_data(data)._repr_html_()
    with pytest.raises(jl.InputError, match="add_eos=False"):
        jl.score(talker().model, None, jl.data.load_inputs(["a"], talker().tokenizer), adapter=run.adapter)
    with pytest.raises(jl.InputError, match="the label 'w', which is not among"):
        train("classify", load([{"text": "a", "label": "w"}], "classify"), adapter=run.adapter)


@pytest.mark.parametrize(
    ("objective", "record", "message"),
    [
        ("kto", {"prompt": "a", "completion": "b"}, "'label' is missing"),
        ("kto", {"prompt": "a", "completion": "b", "label": 3}, "true for a good answer"),
        ("kto", {"text": "a", "label": True}, "needs a prompt, one answer and a label"),
        ("classify", {"text": "a", "label": ["x", "y"]}, "one class"),
        ("classify", {"text": "a", "label": 3.8}, "one class"),
        ("classify", {"text": " ", "label": "x"}, "nothing to classify"),
        ("classify", {"text": "a", "class": "x", "category": "y"}, "could be the label"),
        ("grpo", {"answer": "4"}, "is missing"),
        ("grpo", {"question": " "}, "is empty"),
    ],
)
def test_a_bad_record_is_named(objective, record, message):
    with pytest.raises(jl.InputError, match=f"index 0: .*{message}"):
        load([record], objective)


def test_prompts_are_tokenised_as_generation_does_and_keep_their_other_fields():
    tokenizer = talker().tokenizer
    records = [{"Q": "hi", "A": 4, "id": 7}, {"Q": "x" * 99, "A": 5}, {"Q": "yo", "A": 6, "system": "s"}]
    data = load(records, "grpo", columns={"question": "Q", "answer": "A"}, max_length=20)
    expected = [chat("hi"), [{"role": "system", "content": "s"}, *chat("yo")]]
    assert [data[n].tokens[0].tolist() for n in range(len(data))] == list(map(tokenizer.encode_prompt, expected))
    assert (data.fields(0).prompt, data.fields(0).others) == ("hi", {"A": 4, "id": 7, "answer": 4})
    assert data.fields(1).others["answer"] == 6 and data.counts["too_long"] == 1
    assert load(["hi"], "grpo")[0].tokens[0].tolist() == tokenizer.encode_prompt("hi")


def test_tables_keep_the_columns_that_these_objectives_read(tmp_path):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    rows = [{"prompt": chat("hi"), "question": "hi", "ground_truth": "4", "category": name} for name in "xy"]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet", "grpo").fields(0).others["ground_truth"] == "4"
    with pytest.raises(jl.InputError, match=r"'ground_trth', which columns names.*'ground_truth'"):
        load(rows, "grpo", columns={"answer": "ground_trth"})
    pandas.DataFrame(rows).drop(columns="prompt").to_parquet(tmp_path / "b.parquet")
    assert load(tmp_path / "b.parquet", "classify").classes == ("x", "y")
    named = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data = load(named.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])), "classify")
    assert (data.classes, labels(data)) == (("neg", "pos"), [1, 0])


@pytest.mark.parametrize("prompts", ["abc", "abcc"])
def test_kto_pairs_a_last_batch_with_the_answer_to_another_prompt(prompts, monkeypatch):
    seen = []
    monkeypatch.setattr(kto, "Trajectory", lambda *args: seen.append(args) or jl.Trajectory(*args))
    records = [{"prompt": x, "completion": f"{x.upper()}{n}", "label": n % 2} for n, x in enumerate(prompts)]
    train("kto", load(records, "kto"), batch_size=2, steps=2, shuffle=False)
    decode = talker().tokenizer.decode
    pairs = [decode(tokens.tolist()) for tokens, _ in seen]
    assert pairs == ["aB1", "bA0", *["cB1"] * (len(prompts) - 2)]


def test_checking_many_classes_compares_each_name_only_a_few_times():
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(1)
            return str.__eq__(self, other)

    t, data = talker(), load([{"text": "a", "label": f"c{n}"} for n in range(500)], "classify")
    adapter = jl.init_adapter(t.model, jl.LoraConfig(r=2, target_modules=["v_proj"]))
    objective = jl.objectives.Classify().for_data(adapter, data)
    data.classes = tuple(map(Name, data.classes))
    objective.check(t.model, objective.prepare(t.model, adapter, 0), data)
    assert 500 <= len(compared) < 2000
