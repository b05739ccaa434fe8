"""Masks, parts, tool calls and template variables, as other trainers and APIs write them."""

import json

import pytest

from jaxlora.data import load_data, load_tokenizer
from jaxlora.errors import InputError
from tests.data.toy import CHATML, chat, read, shown, toy_tokenizer, turns, warnings, write_tokenizer

Q, A = turns("Q", "A")
CALLED = '{"name": "mix", "arguments": {"dye": "red"}}'
SWITCHED = "{{ 'terse:' if terse }}" + CHATML


def calling(call):
    return [Q, {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    "mask",
    [
        {"train": False},
        {"loss": False},
        {"Loss Weight": 0.0},
        {"loss_mask": 0},
        {"masked": True},
        {"training": "false"},
    ],
    ids=str,
)
def test_a_masked_turn_is_context(mask, caplog):
    wrong, right = A | {"content": "no"} | mask, A | {"train": True}
    assert read([[Q | mask, wrong, Q, right]]) == [chat("Q", "no", "Q", "A").replace("«", "", 1).replace("»", "", 1)]
    assert not warnings(caplog)
    read([[Q, wrong, Q, right]], labels="all")
    assert "trained all the same" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([("x", 0), (" y", 1)], "x« y"),
        ([("x", 1), (" bad", 0), (" x", 1)], "«x» bad« x"),  # The space is part of the token " b".
        ([("assistant", 0), ("assistant", 1)], "assistant«assistant"),
    ],
)
def test_a_masked_part_is_context(parts, expected):
    content = [{"type": "text", "text": text, "weight": weight} for text, weight in parts]
    assert read([[Q, A | {"content": content}]])[0].endswith(f"assistant\n{expected}<|im_end|>\n»")


def test_a_part_that_cannot_be_masked_is_refused():
    content = [{"text": "x", "train": False}, {"text": "y"}]
    counting = toy_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.content | length }}"))
    with pytest.raises(InputError, match="masked part"):
        load_data([[Q, A | {"content": content}]], counting)
    with pytest.raises(InputError, match="masks a tool call alone"):
        read([[Q, A | {"content": [{"type": "tool_call", "value": CALLED, "weight": 0}, {"text": "y"}]}]])


@pytest.mark.parametrize(
    ("messages", "key"),
    [
        ([Q, A | {"learn": False}], "'learn' of the assistant message"),
        ([Q, A | {"loss_weight": 0.5}], "'loss_weight'"),
        ([Q | {"name": "Ada"}, A], "'name' of the user message"),
        ([Q, A | {"content": [{"text": "A", "importance": 0}]}], "'importance' of messages[1].content[0]"),
        ([Q, A | {"reasoning": {"steps": ["Hm"]}}], "'reasoning'"),
        (calling({"name": "mix", "kwargs": {"dye": "red"}}), "'kwargs' of messages[1].tool_calls[0]"),
        ([Q | {"train": True}, A], "messages[0] is marked to be trained"),
    ],
)
def test_a_key_that_nothing_reads_is_reported_once(messages, key, caplog):
    read([[Q, A], messages, messages])
    (warning,) = warnings(caplog)
    assert "index 1" in warning and key in warning


def test_metadata_and_keys_that_the_template_reads_are_quiet(caplog):
    part = {"type": "text", "text": "A", "annotations": [], "cache_control": {"type": "ephemeral"}}
    messages = [Q | {"id": 1, "mood": "calm"}, A | {"content": [part], "created_at": 5, "refusal": None}]
    load_data([messages], toy_tokenizer("{{ messages[0].mood }}" + CHATML))
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "answer",
    [
        calling({"name": "mix", "parameters": {"dye": "red"}})[1],
        calling({"name": "mix", "args": {"dye": "red"}, "id": "1", "type": "tool_call"})[1],
        calling({"index": 0, "function": {"name": "mix", "arguments": json.dumps(json.dumps({"dye": "red"}))}})[1],
        {"from": "function_call", "value": CALLED.replace("arguments", "parameters")},
        {"from": "function_call", "value": f"<tool_call>\n{CALLED}\n</tool_call>"},
        A | {"content": [{"type": "tool_call", "value": CALLED}]},
        A | {"content": [{"type": "tool_use", "id": "1", "name": "mix", "input": {"dye": "red"}}]},
    ],
)
def test_each_spelling_of_a_call_gives_the_arguments_meant(answer, caplog):
    assert read([[Q, answer]]) == [chat("Q", CALLED)]
    assert not warnings(caplog)


def test_reasoning_before_a_sharegpt_call_is_kept():
    thought = "<think>\nNeeds {dye}.\n</think>"
    assert read([[Q, {"from": "function_call", "value": f"{thought}\n\n{CALLED}"}]]) == [chat("Q", thought + CALLED)]


def test_typed_parts_are_read():
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}]
    messages = [Q | {"content": [{"type": "text", "value": "Q"}]}, A | {"content": parts}]
    assert read([messages]) == [chat("Q", "<think>\nHm.\n</think>\n\nA")]


def test_nulls_that_pad_arguments_are_removed(caplog):
    def record(**padding):
        tool = {"name": "mix", "parameters": {"properties": {"dye": {"type": "string", **padding}, **padding}}}
        return {"messages": calling({"name": "mix", "arguments": {"dye": "red", **padding}}), "tools": [tool]}

    assert read([record(heat=None)]) == read([record()])
    assert "padded with nulls" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("arguments", "schema", "warned"),
    [
        ({"dye": None}, None, True),
        ({"dye": None}, {"type": "string"}, True),
        ({"dye": None}, {"type": ["string", "null"]}, False),
        ('{"dye": null}', None, False),
    ],
)
def test_a_null_that_may_be_meant_is_kept(arguments, schema, warned, caplog):
    tools = schema and [{"name": "mix", "parameters": {"properties": {"dye": schema}}}]
    (text,) = read([{"messages": calling({"name": "mix", "arguments": arguments}), "tools": tools}])
    assert '«{"name": "mix", "arguments": {"dye": null}}' in text
    assert ["'dye' of mix" in warning for warning in warnings(caplog)] == [True] * warned


def test_arguments_that_are_no_object_are_reported(caplog):
    read([calling({"name": "mix", "arguments": '"red"'})])
    assert "messages[1].tool_calls[0].arguments" in warnings(caplog)[0]


def test_an_empty_answer_is_counted(caplog):
    empty = A | {"content": " "}
    records = [[Q, A], [Q, empty, Q, empty], [Q, empty | {"weight": 0}, Q, A], calling({"name": "mix"})]
    assert load_data(records, toy_tokenizer()).counts["empty_answers"] == 1
    assert "empty assistant turn" in warnings(caplog)[0]


def test_template_variables_come_from_the_tokenizer_or_the_record(tmp_path, caplog):
    terse = load_tokenizer(write_tokenizer(tmp_path, SWITCHED), chat_template_kwargs={"terse": True})
    records = [{"messages": [Q, A], "chat_template_kwargs": each} for each in (None, {"terse": False}, '{"terse": 1}')]
    assert [text.startswith("terse:") for text in shown(load_data(records, terse))] == [True, False, True]
    assert terse.decode(terse.encode_prompt([Q])).startswith("terse:")
    assert terse.fingerprint != load_tokenizer(tmp_path).fingerprint
    assert not warnings(caplog)


def test_template_variables_that_do_nothing_are_reported(tmp_path, caplog):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, SWITCHED), chat_template_kwargs={"ters": True})
    load_data([{"messages": [Q, A], "chat_template_kwargs": {"tersee": True}}], tokenizer)
    assert ["Did you mean 'terse'" in warning for warning in warnings(caplog)] == [True, True]
    load_data([{"prompt": "Q", "completion": "A", "chat_template_kwargs": {"terse": True}}], tokenizer)
    assert "chat=True" in warnings(caplog)[0]
    for wrong, message in (
        ({"messages": []}, "sets 'messages'"),
        ("[1]", "must be an object"),
        ("{a", "must hold JSON"),
    ):
        with pytest.raises(InputError, match=message):
            load_tokenizer(tmp_path, chat_template_kwargs=wrong)
