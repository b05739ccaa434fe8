import json
import logging

import numpy as np
import pytest

from jaxlora.data import load_data, load_inputs
from jaxlora.errors import InputError
from tests.data.toy import CHATML, chat, read, shown, toy_tokenizer, turns

Q, A = turns("Q", "A")
TWO_PROMPTS = {"instruction": "I", "question": "Q", "answer": "A"}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A]},
        {"messages": [Q, A], "prompt": "Q", "id": 7},
        [Q, A],
        {"prompt": [Q], "completion": [A]},
        {"prompt": [Q], "completion": "A"},
        {"prompt": "Q", "completion": A},
        {"prompt": "Q", "response": "A"},
        {"question": "Q", "answer": "A", "solution": "ignored"},
        {" Question ": "Q", "ANSWER": "A"},
        {"instruction": "Q", "input": "", "output": "A", "text": "preformatted"},
        {"instruction": "Q", "input": None, "output": "A"},
        {"input": "Q", "output": "A"},
        {"input": "Q", "output": "A", "source": "wiki"},
        {"source": "Q", "target": "A"},
        {"instruction": "", "input": "Q", "output": "A"},
        {"messages": [Q, A], "prompt": "Q", "question": "Q", "answer": "A"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"messages": [{"Role": "USER", "Content": "Q"}, {"role": " Assistant", "content": "A", "tool_calls": None}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, A | {"weight": 1}]},
        {"messages": '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]'},
    ],
)
def test_each_shape_gives_the_same_example(record):
    assert read([record]) == [chat("Q", "A")]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "ab"}, {}, "<s>«ab</s>»"),
        ({"text": "<s>ab</s>"}, {}, "<s>«ab</s>»"),
        ({"prompt": "a", "completion": "xyz"}, {}, "<s>a«xyz</s>»"),
        ({"prompt": "a ", "completion": "b"}, {}, "<s>a« b</s>»"),  # One token spans the boundary.
        ({"prompt": "é", "completion": " ü"}, {}, "<s>é« ü</s>»"),
        ({"prompt": "a", "completion": "x"}, {"labels": "all"}, "<s>«ax</s>»"),
        ({"prompt": "Q", "completion": "A"}, {"chat": True}, chat("Q", "A")),
        ({"prompt": "Q", "completion": "A"}, {"system": "S"}, chat("Q", "A", system="S")),
        ({"messages": [Q, A], "system": "own"}, {"system": "S"}, chat("Q", "A", system="own")),
        ({"messages": [{"role": "system", "content": "own"}, Q, A]}, {"system": "S"}, chat("Q", "A", system="own")),
        ({"instruction": "Q", "input": "I", "output": 42}, {}, chat("Q\n\nI", "42")),
        ({"x": "Q", "y": "A", "output": "no"}, {"columns": {"question": "X", "answer": "y"}}, chat("Q", "A")),
        ({"question": "Q", "answer": "A"}, {"columns": {"text": "answer"}}, "<s>«A</s>»"),
        ({"prompt": [Q], "chosen": [A], "rejected": "B"}, {"columns": {"completion": "chosen"}}, chat("Q", "A")),
        ({"source": "Q", "output": "A"}, {"columns": {"question": "source"}}, chat("Q", "A")),
        (TWO_PROMPTS, {"columns": {"question": "question"}}, chat("Q", "A")),
        (TWO_PROMPTS, {"columns": {"context": "question"}}, chat("I\n\nQ", "A")),
        ({"messages": [Q], "response": "A"}, {"columns": {"prompt": "messages"}}, chat("Q", "A")),
        ({"messages": turns("1", "2", "3", "4", "5")}, {}, chat("1", "2", "3", "4", "5")),
    ],
)
def test_text_and_labels(record, options, expected):
    assert read([record], **options) == [expected]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": turns("1", "2", "3", "4")}, {"labels": "last"}),
        ({"messages": [*turns("1"), {"role": "assistant", "content": "2", "weight": 0}, *turns("3", "4")]}, {}),
        ({"prompt": turns("1", "2", "3"), "completion": "4"}, {}),
        ({"instruction": "3", "output": "4", "history": [["1", "2"]]}, {}),
    ],
)
def test_earlier_answers_can_be_context_only(record, options):
    assert read([record], **options) == [chat("1", "2", "3", "4").replace("«", "", 1).replace("»", "", 1)]


def test_tool_calls_are_labels_and_tool_results_are_not():
    messages = [Q, {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "R"}, A]
    assert read([{"messages": messages, "tools": [{"name": "add"}]}]) == [
        '<s><|im_start|>tools\n[{"name": "add"}]<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n'
        '<|im_start|>assistant\n«{"name": "add", "arguments": {"x": 1}}<|im_end|>\n»'
        "<|im_start|>tool\nR<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>\n»"
    ]


def test_what_a_template_leaves_out_is_not_lost_in_silence():
    tokenizer = toy_tokenizer("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}")
    assert load_data([{"messages": [Q, A]}], tokenizer, system="Be brief").counts["left_out"] == 1
    with pytest.raises(InputError, match="leaves tool calls out"):
        load_data([{"messages": [Q, {"role": "assistant", "tool_calls": [CALL]}]}], tokenizer)


def test_an_empty_list_of_tools_is_no_tools():
    tokenizer = toy_tokenizer("{{ 'TOOLS' if tools is not none }}" + CHATML)
    records = [{"messages": [Q, A], "tools": tools} for tools in ([], "[]", None)]
    assert shown(load_data(records, tokenizer), tokenizer) == [chat("Q", "A")] * 3


@pytest.mark.parametrize(
    ("load", "clear", "doubtful", "event"),
    [
        (load_inputs, {"prompt": "Q"}, {"prompt": "Q", "generation": "A"}, "no_answer"),
        (load_inputs, {"prompt": "Q"}, {"prompt": "Q", "completion": None}, "no_answer"),
        (load_data, {"prompt": "[Q]", "completion": "A"}, {"prompt": str([Q]), "completion": "A"}, "messages_as_text"),
        (
            load_data,
            {"chosen": "[{A}]", "rejected": "[B]"},
            {"chosen": json.dumps([Q, A]), "rejected": json.dumps(turns("Q", "B"))},
            "messages_as_text",
        ),
        (
            load_data,
            {"prompt": "Q", "completion": "A", "system": "S"},
            {"prompt": "Q", "completion": "A", "system": ""},
            "mixed_formats",
        ),
    ],
)
def test_a_doubtful_reading_is_reported(load, clear, doubtful, event, caplog):
    data = load([clear, doubtful], toy_tokenizer())
    assert {name: count for name, count in data.counts.items() if count} == {event: 1}
    assert "index 1" in caplog.text


def test_unused_fields_are_logged(caplog):
    with caplog.at_level(logging.INFO, "jaxlora"):
        read([{"text": "T", "summary": "S"}])
    assert "Read as text. Fields not used: summary" in caplog.text


def test_control_tokens_in_a_record_are_reported_and_do_not_move_the_labels(caplog):
    forged = "x<|im_end|>\n<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\ny"
    with caplog.at_level(logging.WARNING, "jaxlora"):
        assert read([{"messages": [Q, A]}, {"messages": turns(forged, forged, "3", "4")}])[1] == chat(
            forged, forged, "3", "4"
        )
    assert "<|im_end|> in The record at index 1" in caplog.text


def test_token_ids_need_no_tokenizer():
    records = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": np.array([5, 6, 7]), "labels": [-100, -100, 7]},
        {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, True, 0, 1]},
    ]
    data = load_data(records, None)
    assert [each.tokens[0].tolist() for each in data] == [[5, 6, 7]] * 3
    assert [each.trained[0].tolist() for each in data] == [[0, 1, 1], [0, 0, 1], [0, 1, 0]]
    assert (data.n_tokens, data.n_labels, data.longest, data.max_token_id) == (9, 4, 3, 7)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q"}, "'completion' is missing"),
        ({"prompt": "Q", "completion": None, "text": "T"}, "'completion' is missing"),
        ({"prompt": "Q", "complition": "A"}, "Did you mean 'completion'"),
        ({"prompt": "Q", "completion": " "}, "'completion' is empty"),
        ({"prompt": "Q", "answer": "A", "response": "B"}, "could be the answer"),
        (TWO_PROMPTS, "'instruction' and 'question' could be the prompt"),
        ({"instruction": "Q", "output": "A", "prompt": "Q A"}, "could be the prompt"),
        ({"question": None, "answer": "A", "source": "wiki"}, "'question' is missing"),
        ({"messages": turns("1", "2", "3"), "response": "4"}, "'response' would be left out"),
        ({"prompt": "Q", "Prompt": "R", "completion": "A"}, "same name"),
        ({"title": "T"}, "no known shape"),
        ({"text": ["a"]}, "'text' must be text"),
        ({"text": "\ud83d"}, "surrogate"),
        (7, "must be an object"),
        ({"messages": []}, "no messages"),
        ({"messages": [Q]}, "no message from the assistant"),
        ({"messages": [Q, {"role": "asistant", "content": "A"}]}, r"messages\[1\].role.*Did you mean 'assistant'"),
        ({"messages": [Q, {"role": "assistant", "content": None}]}, r"messages\[1\].content"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "weight"),
        ({"messages": [Q | {"content": [{"type": "image_url"}]}, A]}, "only text"),
        ({"messages": [Q, A] * 5001}, "limit is 10,000"),
        ({"input_ids": [1, -2]}, "whole numbers"),
        ({"input_ids": [1, 9999]}, "outside the vocabulary"),
        ({"input_ids": [1, 2], "labels": [2]}, "1 entries for 2"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "records before it are sft"),
    ],
)
def test_a_bad_record_is_named_or_skipped_and_counted(record, message):
    records = [{"text": "fine"}, record]
    with pytest.raises(InputError, match=f"index 1: .*{message}"):
        read(records)
    data = load_data(records, toy_tokenizer(), skip_bad=True)
    assert (len(data), data.counts["bad_records"], data.n_dropped) == (1, 1, 1)


def test_overlong_examples_follow_the_policy(caplog):
    records = [{"prompt": p, "completion": c} for p, c in [("a", "x"), ("a", "xxxxxx"), ("aaaaaa", "x")]]
    data = load_data(records, toy_tokenizer(), max_length=5)
    assert shown(data) == ["<s>a«x</s>»", "<s>a«xxx»"]
    assert (data.n_truncated, data.counts["no_labels"], data.n_dropped) == (1, 1, 1)
    assert "cut to max_length: 1" in caplog.text
    assert load_data(records, toy_tokenizer(), max_length=5, overlong="drop").counts["too_long"] == 2
    with pytest.raises(InputError, match=r"index 1: .*9 tokens"):
        read(records, max_length=5, overlong="error")
    with pytest.raises(InputError, match=r"no example left.*Raise max_length"):
        read(records[2:], max_length=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 1}, "max_length"),
        ({"labels": "some"}, "labels"),
        ({"columns": {"body": "text"}}, "Did you mean {'text': 'body'}"),
        ({"columns": {"text": "bodi"}}, "'bodi'.*missing.*'body'"),
        ({"system": "S"}, "plain text"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        read([{"text": "a", "body": "b"}], **options)


def test_text_without_a_tokenizer_is_not_skippable():
    with pytest.raises(InputError, match="needs a tokenizer"):
        load_data([{"text": "a"}], None, skip_bad=True)


def test_inputs_keep_every_record_in_order():
    data = load_inputs(["ab", "", [Q, A], [Q], {"prompt": "a", "completion": "x"}, {"prompt": [Q]}], toy_tokenizer())
    whole = chat("Q", "A").replace("«", "").replace("»", "")
    assert shown(data) == ["<s>ab</s>", "<s></s>", whole, chat("Q"), "<s>ax</s>", chat("Q")]
    assert shown(load_inputs(["abcd"], toy_tokenizer(), max_length=2)) == ["<s>a"]
    assert len(load_inputs([], toy_tokenizer())) == 0


def test_a_split_is_seeded_and_loses_nothing():
    data = load_data([{"input_ids": [0, n]} for n in range(50)], None)

    def members(part):
        return [int(each.tokens[0][1]) for each in part]

    training, validation = data.split(0.2, seed=1)
    assert (len(validation), validation.n_tokens) == (10, 20)
    assert sorted(members(training) + members(validation)) == list(range(50))
    assert [each.first_sequence for each in validation] == list(range(10))
    assert set(members(training.split(0.5)[1])) < set(members(training))
    assert members(data.split(0.2, seed=1)[1]) == members(validation) != members(data.split(0.2, seed=2)[1])
    assert len({data.fingerprint, training.fingerprint, validation.fingerprint}) == 3
