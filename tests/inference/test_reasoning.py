"""An answer is returned apart from its reasoning. tests/parity has the stock templates."""

import functools
import tempfile

import pytest

import jaxlora as jl
from jaxlora.inference.answers import Stream, Transcript
from tests.data.toy import CHATML, turns, write_tokenizer

CHANNELS = (
    "{% for m in messages %}{% if m.thinking %}<|from|>assistant<|lane|>notes<|body|>{{ m.thinking }}<|over|>"
    "{% endif %}<|from|>{{ m.role }}{{ '<|lane|>reply' if m.role == 'assistant' }}<|body|>{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '<|over|>' }}{% endfor %}"
    "{{ '<|from|>assistant' if add_generation_prompt }}"
)
OPENS = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
THINKS = "<|lane|>notes<|body|>Twice 6.<|over|><|from|>assistant<|lane|>reply<|body|>12"


@functools.cache
def tokenizer_of(template):
    special = ["<|im_start|>", "<|im_end|>", "<|from|>", "<|lane|>", "<|body|>", "<|over|>"]
    with tempfile.TemporaryDirectory() as folder:
        return jl.load_tokenizer(write_tokenizer(folder, template, special))


def said(template, text, prompt=turns("Q"), *, is_cut=False, stops=()):  # noqa: B008
    """The answer, after checking that a stream gives the same."""
    tokenizer = tokenizer_of(template)
    ids = tokenizer.encode(text, add_special_tokens=False)
    whole, piecewise, by_kind = (
        Transcript(tokenizer, tokenizer.encode_prompt(prompt), len(ids) + (not is_cut), stops) for _ in range(3)
    )
    whole.add(ids)
    answer, stream = whole.answer(), Stream(piecewise, iter(ids))
    assert ("".join(stream), stream.reasoning) == (answer.text, answer.reasoning)
    thoughts = [piece for kind, piece in Stream(by_kind, iter(ids)).with_reasoning() if kind == "reasoning"]
    assert not answer.reasoning or "".join(thoughts) == answer.reasoning
    return answer


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "answer", "written"),
    [
        (CHANNELS, THINKS, "Twice 6.", "12", "12"),
        (CHANNELS, "<|lane|>reply<|body|>12", None, "12", "12"),
        (CHATML, "<think>\né < 2\n</think>\n\n12", "é < 2", "12", "<think>\né < 2\n</think>\n\n12"),
        (CHATML, "<think>\n\n</think>\n\n12<|im_start|>", None, "12", "<think>\n\n</think>\n\n12"),
        (CHATML, " <b>Say <think>.", None, " <b>Say <think>.", " <b>Say <think>."),
        (CHATML, "<", None, "<", "<"),
        (OPENS, "Hm.\n</think>\n\n12", "Hm.", "12", "Hm.\n</think>\n\n12"),
        (OPENS, "12", None, "12", "12"),
    ],
)
def test_the_answer_comes_apart_from_its_reasoning(template, text, reasoning, answer, written):
    found = said(template, text)
    assert (found.reasoning, found.text, found.written) == (reasoning, answer, written)


@pytest.mark.parametrize(("template", "text"), [(OPENS, "Maybe 3"), (CHANNELS, "<|lane|>notes<|body|>Maybe 3")])
def test_reasoning_that_is_cut_off_is_no_answer(template, text):
    found = said(template, text, is_cut=True)
    assert (found.reasoning, found.text, found.finish_reason) == ("Maybe 3", "", "length")


def test_a_stop_string_ends_the_answer_and_not_the_reasoning():
    found = said(OPENS, "One. Two.\n</think>\n\n3. 4", stops=(". ",))
    assert (found.reasoning, found.text, found.written) == ("One. Two.", "3", "One. Two.\n</think>\n\n3")


def test_text_that_is_continued_is_left_as_it_is():
    assert said(OPENS, "Hm.</think>12", "Q <think>").text == "Hm.</think>12"
