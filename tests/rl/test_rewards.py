"""The built-in rewards, and rewards in `best_of_n`."""

import pytest

import jaxlora as jl
from jaxlora.rl.matching import exact_match, last_number
from tests.inference.talker import chat, talker


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("First 3, so it is $1,250.00.", "5 + 2 = 7\n#### 1250", 1),
        ("It falls to -4", -4, 1),
        ("It is 9-4", 4, 1),
        ("1,2,3", "3", 1),
        ("about .5", 0.5, 1),
        ("40", "4.00E+01", 1),
        ("It is 18, or else 19", 18, 0),
        ("No idea.", 18, 0),
        ("18", None, None),
    ],
)
def test_the_last_number_is_compared_by_value(text, answer, expected):
    assert last_number([text], answer=[answer]) == last_number([chat("", text)[1:]], Answer=[answer]) == [expected]


def test_an_exact_match_ignores_only_space_at_the_ends():
    assert exact_match([" Paris\n", "paris", "7"], solution=["Paris", "Paris", 7]) == [1, 0, 1]
    assert exact_match(["a", "b"], answer=["a", None], solution=["x", "b"]) == [1, 1]


def test_best_of_n_takes_a_weighted_list():
    t, options = talker(), {"n": 5, "max_new_tokens": 6}
    alone = jl.best_of_n(t.model, t.tokenizer, "hi", reward=t.reward, **options)
    worst = alone.answers[alone.scores.index(min(alone.scores))]
    rewards = [(t.reward, 0.5), ("exact_match", 100), lambda completions: [None] * len(completions)]
    both = jl.best_of_n(t.model, t.tokenizer, "hi", reward=rewards, fields={"answer": [worst]}, **options)
    assert both.text == worst != alone.text and both.score == pytest.approx(100 + min(alone.scores) / 2)
