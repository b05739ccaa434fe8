"""Labels, and fields that the right result depends on: read as they are meant, or refused by name."""

import csv
import json
import shlex
from types import SimpleNamespace

import pytest

import jaxlora as jl
from tests.data.toy import chat, read, shown, toy_tokenizer, turns, warnings


def load(source, objective, **options):
    return jl.load_data(source, toy_tokenizer(), objective=objective, **options)


def marked(*marks, key="label"):
    return [{"question": f"Q{n}", "answer": f"A{n}", key: mark} for n, mark in enumerate(marks)]


def classed(*labels):
    return [{"text": f"T{n}", "label": label} for n, label in enumerate(labels)]


def labels(data):
    found = [int(each.extras["label" if data.classes else "desirable"][0]) for each in data]
    return [data.classes[n] for n in found] if data.classes else found


def table(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text, "utf-8")
    return path


def refused(source, objective, message, **options):
    """It is refused with and without skip_bad, which the error does not advise."""
    for skip_bad in (False, True):
        with pytest.raises(jl.InputError, match=message) as caught:
            load(source, objective, skip_bad=skip_bad, **options)
        assert "skip" not in str(caught.value).rpartition("/")[2]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ([1, 1, 3, 5], "index 2: The field 'rating' is 3, so it is not a mark"),
        ([0, 1, 0.7], "is 0.7"),
        (["good", "superb", "bad"], "is 'superb'"),
        ([1, 0, 1, -1], r"both -1 \(.*index 3\) and 0 \(.*index 1\)"),
        (["-1.0", "+1", "0"], "both -1"),
    ],
)
def test_marks_on_another_scale_are_refused_as_a_field(marks, message):
    refused(marked(*marks, key="rating"), "kto", message)


def test_marks_are_read_as_spreadsheets_write_them_and_only_missing_ones_are_skipped():
    assert labels(load(marked("WAHR", "Faux", "1,0", "\u22121", "+1", " N ", "True.", "\uff11"), "kto")) == [
        *(1, 0, 1, 0, 1, 0, 1, 1)
    ]
    assert labels(load(marked(True, "", "N/A", None, "neutral", False), "kto", skip_bad=True)) == [1, 0]
    with pytest.raises(jl.InputError, match=r"index 1: .*no mark may mean bad"):
        load(marked("1", "", "1"), "kto", skip_bad=True)
    assert labels(load([{"prompt": "a", "answers": ["b", "c"], "scores": [1, 2]}], "kto")) == [0, 1]


def test_marks_of_one_kind_bring_a_warning(caplog):
    load(marked(True, False), "kto")
    assert not warnings(caplog)
    load(marked(True, 1), "kto")
    assert "Every answer is marked as good" in warnings(caplog)[0]


def test_skipping_the_bad_answers_of_sft_never_keeps_worse_ones():
    assert read(marked("good", "bad", ""), skip_bad=True) == [chat("Q0", "A0"), chat("Q2", "A2")]
    with pytest.raises(jl.InputError, match=r"index 2: .*'awful'.*may be bad too"):
        read(marked("good", "bad", "awful"), skip_bad=True)


def test_skipping_never_keeps_a_stray_first_record_in_place_of_the_data():
    records = [{"text": "a"}, *[{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2]
    refused(records, None, "preference data")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["spam", "ham", "Spam", "spam."], r"3 ways: 'spam' \(.*index 0\), 'Spam' \(.*index 2\), 'spam.'"),
        (["spam", "Spam", ""], "2 ways"),
        (["not spam", "not_spam"], "2 ways"),
        (["ham", "\uff48\uff41\uff4d"], "2 ways"),
        (["07", 7], "2 ways"),
        ([4.0, 3.5, 2.0], "index 1: .* is a score"),
        (["4", "3,5"], "is a score"),
        (["art", ["art", "law"]], "one class"),
        (["art", "law", "art; law"], "index 2: .*lists classes"),
        (["1", "about 2"], "others are numbers"),
    ],
)
def test_classes_that_cannot_be_told_apart_are_refused_as_a_field(given, message):
    refused(classed(*given), "classify", message)


def test_a_class_has_one_name_and_a_missing_label_is_none():
    same = ["caf\xe9 bar", "cafe\u0301 bar", " caf\xe9\xa0bar\u200b", "2", 2.0, "2,00", "2.00E+00", "\uff12"]
    assert load(classed(*same), "classify").classes == ("2", "caf\xe9 bar")
    distinct = ["C", "C++", "C#", "A+", "A-", "A", "none", "-2", "-1", "1"]
    assert labels(load(classed(*distinct), "classify")) == distinct
    holes = classed("a", "#N/A", " ", None, "b")
    with pytest.raises(jl.InputError, match=r"index 1: .*has no label"):
        load(holes, "classify")
    assert labels(load(holes, "classify", skip_bad=True)) == ["a", "b"]
    with pytest.raises(jl.InputError, match=r"'ham' \(source 1\), 'Ham' \(source 2\)"):
        jl.mix_data([load(classed(name, "spam"), "classify") for name in ("ham", "Ham")], [1, 1])


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("order", ["APAC EU NA", "0 + -", "? no yes", "0 1 -1", "0 1 2 -1", "-1 ham spam", "a nan"])
def test_a_label_that_may_mean_none_is_a_class_only_when_listed(order, skip_bad, caplog):
    names, classify = order.split(), jl.objectives.Classify
    data = load(classed(*names[::-1]), "classify", skip_bad=skip_bad)
    assert labels(data) == names[::-1] and "may mean that there is none" in caplog.text
    with pytest.raises(jl.InputError, match="If it is a class, list the classes") as refusal:
        classify().for_data(None, data)
    advised = shlex.split(str(refusal.value).rpartition("(")[2].removesuffix(")."))[1::2]
    assert advised == names and classify(classes=advised).for_data(None, data).classes == data.classes


def test_poles_and_declared_names_are_classes_without_a_list():
    class Declared(list):
        features = {"label": SimpleNamespace(names=["EU", "NA"])}  # noqa: RUF012

    for source, classes in [(classed(-1, 1), ("1", "-1")), (Declared(classed(0, 1)), ("EU", "NA"))]:
        assert jl.objectives.Classify().for_data(None, load(source, "classify")).classes == classes


def test_a_second_field_beside_a_conversation_gets_advice_that_works():
    refused([{"messages": turns("Is it?"), "context": "Rain", "label": "a"}], "classify", "write it into the messages")
    assert len(load([{"messages": turns("Rain. Is it?"), "label": "a"}], "classify")) == 1


@pytest.mark.parametrize("key", ["aspect", "hypothesis", "text_b", "facet"])
def test_a_second_field_that_decides_the_class_is_joined_or_refused(key):
    records = [{"text": "Fast, dear", key: about, "label": label} for about, label in [("speed", "up"), ("cost", "no")]]
    refused(records, "classify", f"--column context={key}")
    joined = shown(load(records, "classify", columns={"context": key}))
    assert joined == ["<s>Fast, dear\n\nspeed", "<s>Fast, dear\n\ncost"]
    assert shown(jl.data.load_inputs(records, toy_tokenizer(), columns={"context": key}, add_eos=False)) == joined


def test_fields_that_only_describe_a_label_are_no_second_field():
    records = [{"text": "Fine", "id": f"r{n}", "rater": x, "label_text": x, "label": n} for n, x in enumerate("ab")]
    assert len(load(records, "classify")) == 2
    assert len(load([{"text": "Late", "company_response": "Closed", "label": "a"}], "classify")) == 1
    assert len(load([{"question": "Q", "answer": "A", "answer_1": "A", "answer_2": "B", "score": 3}], None)) == 1


def test_a_tree_of_turns_is_not_trained_as_its_root():
    reply = {"text": "Blue.", "role": "assistant"}
    refused([{"text": "Which colour?", "role": "prompter", "replies": [reply]}], None, "the field 'replies'")
    refused([reply | {"parent_id": "7"}], None, "the field 'parent_id'")


@pytest.mark.parametrize(
    ("first", "second", "pick"),
    [
        ("response_0", "response_1", "better_response_id"),
        ("answer_a", "answer_b", "winner"),
        ("response1", "response2", "label"),
    ],
)
def test_the_field_that_says_which_answer_is_better_is_never_dropped(first, second, pick):
    records = [{"prompt": "Q", first: "a", second: "b", pick: 2 if second.endswith("2") else 1}]
    for columns in ({}, {"chosen": first, "rejected": second}, {"completion": first}):
        refused(records, None, f"The field '{pick}' seems to say which", columns=columns)
    assert read([records[0] | {"chosen": "b", "rejected": "a"}]) == ["<s>Q«b</s>»", "<s>Q«a</s>»"]


@pytest.mark.parametrize(
    ("fields", "is_against"),
    [
        ({"score": [0.9, -0.4]}, False),
        ({"score": [1, 2, 5]}, False),
        ({"score": [2, 2]}, False),
        ({"label": ["maths", "law"]}, False),
        ({"winner": [1, "response_1", "tie"]}, False),
        ({"preference": [-3, -1, 0]}, False),
        ({"score_1": [5, 2], "score_2": [1, 2]}, False),
        ({"score_1": [5, 2], "score_2": [1, 3]}, True),
        ({"score": ["1", "2"]}, True),
        ({"label": [0, 1]}, True),
        ({"winner": ["response_1", "Response 2"]}, True),
        ({"best": ["a", "b"]}, True),
        ({"preference": [-3, 1]}, True),
    ],
)
def test_sides_that_columns_names_are_refused_only_if_a_field_contradicts_them(fields, is_against):
    rows = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    records = [{"prompt": "Q", "response_1": "a", "response_2": "b"} | row for row in rows]
    columns = {"chosen": "response_1", "rejected": "response_2"}
    if is_against:
        refused(records, None, "index 1: The field .* seems to say which", columns=columns)
    else:
        assert len(load(records, None, columns=columns)) == len(records)


def test_the_opening_of_an_answer_never_becomes_the_reference():
    refused([{"prompt": turns("2 + 2?", "In 3 steps:")}], "grpo", "may be the opening of an answer")
    refused([{"messages": turns("2 + 2?", "<think>Step 1")}], "grpo", "may be the opening of an answer")
    data = load([{"prompt": turns("2 + 2?", "4")}], "grpo", columns={"messages": "prompt"})
    assert data.fields(0).others == {"answer": "4"} and data.fields(0).prompt == turns("2 + 2?")


def test_nested_fields_can_be_named_and_their_unread_neighbours_are_reported(tmp_path, caplog):
    records = [{"input": {"text": "Q", "context": "C"}, "gold": {"texts": ["A"]}}]
    columns = {"question": "input.text", "answer": "gold.texts.0"}
    assert read(records, columns=columns) == [chat("Q", "A")] and "'input.context'" in warnings(caplog)[0]
    pytest.importorskip("pandas").DataFrame(records).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", columns=columns) == [chat("Q", "A")]


@pytest.mark.parametrize("objective", [None, "kto", "classify", "grpo"])
@pytest.mark.parametrize(
    "rows",
    [
        '"1","Rain due","It will be wet."\n"0","Sun","Dry."\n',
        "Is it wet?;yes\nIs it dry?;no\n",
        "great,up\nawful,down\nfine,up\n",
    ],
)
def test_a_table_without_a_header_is_said_to_have_none(tmp_path, objective, rows):
    refused(table(tmp_path, rows), objective, "line 1: The table seems to have no header")


@pytest.mark.parametrize(
    ("objective", "text"),
    [
        ("grpo", "question,answer\nTotal,4\nb,5\nTotal,9\n"),
        ("classify", "id,text,label\n1,a,1\n2,b,0\nSubtotal,,1\nGrand Total:,,1\n,,\n"),
        ("classify", "Sheet 1\n\nreview;Sentiment\na;up\nb;down\nSumme;\n"),
        ("grpo", "question;answer\na;1,25\nb;2\nAverage;1,63\nCount;2\n"),
        ("grpo", 'question,answer\na,"$1,200"\nb,(5)\nSum,"1,195.00"\n'),
        ("kto", "question,answer,label\na,b,1\nc,d,0\nTOTAL,,1\n"),
    ],
)
def test_a_row_of_totals_is_no_record(tmp_path, caplog, objective, text):
    columns = {"text": "review"} if "review" in text else {}
    assert len(load(table(tmp_path, text), objective, columns=columns)) == 2
    assert "is taken as a row of totals" in caplog.text


@pytest.mark.parametrize("last", ["Average,3", "Average,7", "Total,4"])
def test_a_last_row_that_does_not_sum_up_its_column_is_a_record(tmp_path, last):
    assert len(load(table(tmp_path, f"text,label\nGreat,5\nPoor,2\n{last}\n"), "classify")) == 3


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_conversations_in_a_table_are_read_as_conversations(tmp_path, write):
    question, answer = turns("Who's there?", "Me.")
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion", "label"], [write([question]), write([answer]), True]])
    assert shown(load(path, "kto")) == [chat("Who's there?", "Me.")]
    assert load(path, "grpo").fields(0).prompt == [question]


def test_a_text_that_is_missing_is_named():
    with pytest.raises(jl.InputError, match=r"'text' is missing or null; the record has 'review', 'label'.*text=NAME"):
        load([{"review": "a", "label": "b"}], "classify")


@pytest.mark.parametrize("seed", range(4))
def test_a_split_keeps_the_pieces_of_a_record_together(seed):
    documents = [{"text": letter * 10 * (1 + n % 4)} for n, letter in enumerate("cdefghijklmnopqr")]
    data = load(documents, None, max_length=8, overlong="split")

    def letters(part):
        return {letter for text in shown(part) for letter in text if letter in "cdefghijklmnopqr"}

    training, held = data.split(0.3, seed=seed)
    assert letters(training).isdisjoint(letters(held)) and len(training) + len(held) == len(data)
    assert 0.25 < len(held) / len(data) < 0.32
    assert set.isdisjoint(*map(letters, training.split(0.3, seed=seed)))
    assert not set.isdisjoint(*map(letters, data.split(0.3, seed=seed, whole_records=False)))
    book = load([{"text": "c" * 90 + "d" * 20}], None, max_length=8, overlong="split")
    assert letters(book.split(0.1, seed=seed)[1]) == {"d"}
    pairs = load([{"prompt": x, "chosen": "1", "rejected": "2"} for x in "cdefgh"], "kto")
    assert set.isdisjoint(*map(letters, pairs.split(0.3, seed=seed)))
