"""What a template leaves out is reported, and reasoning can be kept. tests/parity has the stock templates."""

import json

import pytest
import tokenizers

from jaxlora.data import load_data, load_inputs, load_tokenizer
from jaxlora.errors import InputError
from tests.data.toy import CHATML, chat, shown, toy_tokenizer, turns, warnings, write_tokenizer

Q, A = turns("Q", "A")
CALL = {"name": "mix", "arguments": {"dye": "deep\nred"}}


def writing(content):
    return toy_tokenizer(CHATML.replace("{{ m.content }}", "{{ " + content + " }}"))


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


STRIPS = "m.content.split('</think>')[-1].lstrip()"
STRIPS_EARLIER = f"m.content if loop.last else {STRIPS}"


def test_the_warning_names_the_file_the_line_the_template_and_the_remedy(tmp_path, caplog):
    (tmp_path / "bare.jinja").write_text(CHATML.replace("m.content", STRIPS))
    tokenizer = load_tokenizer(write_tokenizer(tmp_path), chat_template=tmp_path / "bare.jinja")
    records = [turns("Q", "A"), turns("Q", thinking("Hm.", "A"))]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in records))
    for labels in ("answers", "last", "all"):
        load_data(tmp_path / "a.jsonl", tokenizer, labels=labels, keep_reasoning=False)
        (warning,) = warnings(caplog)
        assert all(part in warning for part in ("a.jsonl, line 2", "bare.jinja", "'Hm.'", "keep_reasoning=True"))
    assert shown(load_data(records, tokenizer))[1] == chat("Q", thinking("Hm.", "A"))
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("content", "answer", "event"),
    [
        ("m.content[:5]", {"content": "one two three"}, "lost_text"),
        ("m.content | replace('x', '')", {"content": "a x b"}, "lost_text"),
        ("'' if m.tool_calls else m.content", {"content": "mix", "tool_calls": [CALL]}, "lost_text"),
        ("m.content", {"thinking": "A"}, "lost_reasoning"),  # The answer does not stand in for its reasoning.
        ("m.content", {"thinking": "Q"}, "lost_reasoning"),  # Nor does the question.
        ("m.content | trim | replace('\n\n', '\n')", {"content": " a\n\nb "}, None),
        ("m.content | tojson(ensure_ascii=True)", {"content": 'é "a"', "tool_calls": [CALL]}, None),
    ],
)
def test_a_loss_is_told_from_a_change_of_layout(content, answer, event):
    counts = load_data([[Q, A | answer]], writing(content), keep_reasoning=False).counts
    assert [name for name, count in counts.items() if count] == [event] * bool(event)


def test_lost_arguments_and_tool_results_are_reported(caplog):
    template = CHATML.replace("call.function | tojson", "call.function.name").replace(
        "in messages", "in messages if m.role != 'tool'"
    )
    load_data([[Q, A | {"tool_calls": [CALL]}, {"role": "tool", "content": "Mixed."}]], toy_tokenizer(template))
    context, arguments = warnings(caplog)
    assert "the tool message 'Mixed.'" in context and "the tool call 'deep\\nred'" in arguments


def test_each_turn_keeps_its_reasoning_in_the_context_that_generation_gives_it(caplog):
    messages = turns("1", thinking("a", "2"), "3", "4", "5", thinking("c", "6"))
    data = load_data([messages], writing(STRIPS_EARLIER))
    whole = chat("1", "2", "3", "4", "5", thinking("c", "6")).replace("«", "", 1).replace("»", "", 1)
    assert shown(data) == [chat("1", thinking("a", "2")), whole]
    assert data.counts["split_turns"] == len(data) == 1 and not warnings(caplog)


def test_the_reasoning_of_turns_that_are_not_trained_may_go(caplog):
    load_data([turns("1", thinking("a", "2"), "3", thinking("b", "4"))], writing(STRIPS_EARLIER), labels="last")
    assert not warnings(caplog)


def test_pairs_keep_their_reasoning_and_are_scored_as_trained():
    tokenizer, answers = writing(STRIPS), [thinking("a", "A"), thinking("b", "A")]
    data = load_data([{"prompt": [Q], "chosen": answers[0], "rejected": answers[1]}], tokenizer)
    assert shown(data) == [chat("Q", answer) for answer in answers]
    scored = load_inputs([turns("Q", answers[0])], tokenizer, keep_reasoning=True)
    assert scored[0].tokens[0].tolist() == data[0].tokens[0].tolist()


def test_masked_reasoning_is_never_put_back_as_a_label():
    parts = [{"type": "reasoning", "text": "secret", "weight": 0}, {"text": "A"}]
    for tokenizer in (toy_tokenizer(), writing(STRIPS)):
        (text,) = shown(load_data([[Q, A | {"content": parts}]], tokenizer))
        assert not any("secret" in part.partition("»")[0] for part in text.split("«")[1:])


def test_two_different_reasonings_are_refused():
    with pytest.raises(InputError, match="different reasoning in 'reasoning' and 'thinking'"):
        load_data([[Q, A | {"thinking": "a", "reasoning": "b"}]], toy_tokenizer())


def test_characters_that_the_tokenizer_lacks_are_reported(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>"))
    backend.save(str(write_tokenizer(tmp_path) / "tokenizer.json"))
    assert load_data([{"text": "aa"}, {"text": "aé"}], load_tokenizer(tmp_path)).counts["unknown_tokens"] == 1
