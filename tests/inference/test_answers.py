"""Why an answer ends, stop strings, and what goes to the template."""

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference import decode_loop
from jaxlora.inference.answers import Stream, Transcript
from tests.data.toy import toy_tokenizer, warnings
from tests.inference.talker import BOS, chat, talker


@pytest.fixture
def t():
    return talker()


def answers(t, prompts, **options):
    return jl.generate(t.model, t.tokenizer, prompts, adapter=t.adapter, details=True, **options)


def test_the_finish_reason_tells_a_stop_from_a_cut(t):
    free = answers(t, "hi", max_new_tokens=40, stop_tokens=[])
    place = max(map(free.token_ids.index, free.token_ids))
    found = [answers(t, "hi", max_new_tokens=n, stop_tokens=[free.token_ids[place]]) for n in (place, place + 1)]
    assert [(x.finish_reason, len(x.token_ids)) for x in (free, *found)] == [
        ("length", 40),
        ("length", place),
        ("stop", place),
    ]


def test_an_answer_that_fills_up_with_special_tokens_does_not_look_finished(t):
    transcript = Transcript(t.tokenizer, [BOS], 5)
    transcript.add([*t.tokenizer.encode("a", add_special_tokens=False), *[BOS] * 4])
    assert (transcript.answer().text, transcript.answer().finish_reason) == ("a", "length")


@pytest.mark.parametrize(
    ("stops", "text", "reason"),
    [
        (("END",), "éEN EN", "stop"),
        (("x", "N E"), "éE", "stop"),
        (("!?",), "éEN ENEND!", "length"),
        (("!<s>",), "éEN ENEND!", "stop"),
    ],
)
def test_a_stream_holds_back_what_may_become_a_stop_string(t, stops, text, reason):
    tokens = t.tokenizer.encode("éEN ENEND!<s>", add_special_tokens=False)
    stream = Stream(Transcript(t.tokenizer, [BOS], len(tokens), stops), iter(tokens))
    whole = Transcript(t.tokenizer, [BOS], len(tokens), stops)
    whole.add(tokens)
    assert stream.finish_reason is None
    assert ("".join(stream), stream.finish_reason) == (text, reason) == (whole.text(), whole.finish_reason)


def test_a_stop_string_ends_its_own_row_and_saves_the_work(t, monkeypatch):
    options = {"max_new_tokens": 100, "stop_tokens": [], "temperature": 1.0}
    a, b = (each.text for each in answers(t, ["hi", "yo"], **options))
    stop = next(a[n : n + 2] for n in range(2, 20) if "\ufffd" not in a[n : n + 2] and a[n : n + 2] not in b)
    found = answers(t, ["hi", "yo"], stop_strings=[stop], **options)
    assert [(x.text, x.finish_reason) for x in found] == [(a.partition(stop)[0], "stop"), (b, "length")]
    strides, original = [], decode_loop.advance_rows
    monkeypatch.setattr(decode_loop, "advance_rows", lambda *args: strides.append(1) or original(*args))
    assert answers(t, "hi", stop_strings=stop, **options) == found[0] and len(strides) == 1


def test_tools_and_variables_reach_the_template(t, caplog):
    template = "{{ tools[0].name }}{{ tone }}{{ messages[0].content }}"
    tokenizer, options = (
        jl.load_tokenizer(t.folder, chat_template=template),
        {"adapter": t.adapter, "max_new_tokens": 20},
    )
    given = {"tools": [{"name": "add"}], "chat_template_kwargs": {"tone": "!"}}
    expected = jl.generate(t.model, tokenizer, tokenizer.encode("add!hi", add_special_tokens=False), **options)
    assert jl.generate(t.model, tokenizer, chat("hi"), **given, **options) == expected
    assert "".join(jl.stream(t.model, tokenizer, chat("hi"), **given, **options)) == expected and not warnings(caplog)
    jl.generate(t.model, t.tokenizer, chat("hi"), **given, **options)
    assert ["'tone'" in each or "leaves out add" in each for each in warnings(caplog)] == [True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 0.1}, "do nothing at temperature 0"),
        ({"min_p": 2, "temperature": 1}, "min_p is 2"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"stop_strings": [""]}, "none of them empty"),
        ({"tools": [{"name": "f"}]}, "give each prompt as messages"),
    ],
)
def test_bad_options_are_refused(t, options, message):
    with pytest.raises(jl.InputError, match=message):
        jl.generate(t.model, toy_tokenizer(), "a", **options)


def test_best_of_n_pools_as_the_value_function_was_trained(t, tmp_path):
    records = [{"prompt": "a", "completion": "b" * n} for n in range(1, 5)]
    value = jl.OnlineValueFunction(t.model.config.hidden_size, min_samples=2, steps=1)
    for rating, vector in enumerate(jl.embed(t.model, t.tokenizer, records, pooling="last")):
        value.train_on(vector, rating)
    value.save(tmp_path)
    for chosen, pooling in ((None, "last"), ("mean", "mean")):
        loaded = jl.OnlineValueFunction.load(tmp_path)
        best = jl.best_of_n(t.model, t.tokenizer, "a", reward=loaded, max_new_tokens=4, pooling=chosen)
        drawn = [{"prompt": "a", "completion": text} for text in best.answers]
        np.testing.assert_array_equal(
            best.scores, value.score_many(jl.embed(t.model, t.tokenizer, drawn, pooling=pooling))
        )
