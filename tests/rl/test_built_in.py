"""The built-in rewards read a right answer as it is meant, or refuse it."""

import random

import pytest

import jaxlora as jl
from jaxlora.rl import exact_match, formulas, last_number, math
from tests.inference.talker import chat


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\frac{3}{8}", "0.375", "8"),
        (r"-\dfrac52", "So -5/2.", "2"),
        (r"2\frac{1}{4}", "2 1/4 cups", "0.25"),
        ("5/6", r"$\frac{10}{12}$", "6"),
        (r"48,\!000", "48000", "0"),
        ("1{,}500", "1 500 in all", "500"),
        ("7 300", "7,300", "300"),
        ("7\u202f300.5", "7300.50", "300.5"),
        ("12'000", "12000", "0"),
        ("\u22126", "-6", "6"),
        ("-$40", "It is -\\$40.", "40"),
        ("\uff14\uff12", "42", "4"),
        (r"72^\circ", "72 degrees", "7"),
        (r"25\%", "25%", "5"),
        (r"36 \text{ cm}^2", "The area is 36 cm^2.", "2"),
        ("60 km/h", "60", "6"),
        ("x = 9", "**9**", "3^9"),
        ("She has 3 pens and buys 4, so she has 7 pens.", "7", "4"),
        (r"By step 1, $\boxed{14}$, as in part 2.", "14", "2"),
        ("6 * 7 = <<6*7=42>>42\n#### 42", "42", r"\sqrt{42}"),
        ("3", "<think>5?</think>3", "<think>It may be 3"),
        ("2", "2", r"\frac{\pi}{2}"),
        ("2", "2.", r"2\pi"),
        (["19"], "19", "9"),
        ("minus 5", "-5", "5"),
        ("It is negative 5.", "Negative 5", "5"),
        ("5", "2, or rather 5", "2,5"),
        ("About 30 seconds", "30", "It is minus 30"),
        ("He ran a total of 5 times.", "5", "12,5"),
        (chat("?", "It is 11."), "11", "1"),
        (1e-7, "0.0000001", "7"),
    ],
)
def test_last_number_pays_the_value_that_is_meant(reference, right, wrong):
    assert last_number(completions=[right, wrong], answer=[reference] * 2) == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [
        *(r"5\sqrt{2}", r"\frac{\pi}{4}", r"3\pi", "x^3", "4x", "2 x", "1+2i", "y = 2x + 3", "2^{10}", r"x \le 5"),
        *(
            "(1, 7)",
            "[0, 4)",
            "4, 6",
            "4 or 6",
            "x = 1 or x = 2",
            "3x + y = 0",
            "2 hours and 5 minutes",
            "5 ft 3 in",
            "7,25",
            "3:45",
            "10-12",
            "x >= 5",
            "1.2.3",
            "5!",
        ),
        *("2021-03-04", "3/4/2021", "4-Mar", "(12)", "12-", "3 million", "15k", "2½", "1/0", "4.56789E+14", "v2"),
        *(
            "5 and a half",
            "5 hours and a half",
            "5 lakh",
            "2 Crores",
            "3 Million people",
            "5万",
            "2 thirds",
            "5 tenths",
        ),
        *("square root of 2", "It is half of 8", "ten minus 5", "moins 5", "log 2", "4 factorial", "5 below zero"),
        *("at least 5", "It is less than 5.", "5 or more", "two to the 5", "5bn"),
        *("#REF!", "#DIV/0!", "Err:502", "odd", True, float("inf"), ["3", "4"], {"ground_truth": 3, "style": "v2"}),
    ],
)
def test_last_number_refuses_what_is_not_plainly_a_number(reference):
    with pytest.raises(jl.InputError, match="The right answer is"):
        last_number(["1"], answer=[reference])


def test_every_spelling_of_a_number_equals_every_other_and_no_neighbour():
    rng = random.Random(0)
    for _ in range(200):
        number = rng.choice([-1, 1]) * rng.randrange(1, 10 ** rng.randrange(1, 9))
        grouped = [f"{number:,}".replace(",", mark) for mark in (",", " ", "{,}", ",\\!", "\\,", "\xa0")]
        spellings = [*grouped, f"{number}.00", f"{2 * number}/2", f"\\frac{{{3 * number}}}{{3}}", f"{number:.9e}"]
        reference, answer = (
            rng.choice(["{}", "${}$", "It is {}.", "\\boxed{{{}}}"]).format(x) for x in rng.sample(spellings, 2)
        )
        assert last_number([answer, str(number + 1)], answer=[reference] * 2) == [1, 0], (reference, answer)


def test_exact_match_reads_references_as_tables_and_trainers_keep_them():
    assert exact_match(["7", "true", "cafe\u0301", ""], answer=[7.0, True, "café", " "]) == [1, 1, 1, None]
    assert exact_match(["a", "b"], reward_model=[{"ground_truth": "a"}, "{'ground_truth': 'b'}"]) == [1, 1]
    assert exact_match(["named"], Answer=["other"], answer=["named"]) == [1]
    for reference in ("#N/A", {"text": "a"}):
        with pytest.raises(jl.InputError, match=r"spreadsheet's error|is an object"):
            exact_match(["a"], answer=[reference])


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\frac{3}{8}", "It is 0.375", "8"),
        (r"5\sqrt{2}", r"So we get $\boxed{\sqrt{50}}$.", "5"),
        (r"5\sqrt{2}", r"\sqrt{50}", "2"),
        ("5", "The answer is 5.", r"5\sqrt{2}"),
        (r"48,\!000", "48000", "0"),
        (r"$x^2 - 1$", r"\boxed{(x-1)(x+1)}", r"\boxed{x^2 + 1}"),
        (r"\left( 1, \frac{\pi}{2} \right)", r"\boxed{(1, \pi/2)}", r"\boxed{(\pi/2, 1)}"),
        ("4, 6", r"\boxed{6, 4}", "6"),
        (r"\text{Mara}", r"\boxed{\text{Mara}}", r"\boxed{\text{Jon}}"),
        (r"Add 1 and 2 to get $\boxed{\frac{6}{2}}$ in step 4.", "3", "4"),
        ("6 * 7 = 42 in all\n#### 42", r"<think>\boxed{1}</think>42", r"<think>\boxed{42}"),
        (0.25, "1/4", "25/10"),
        (2e-7, "2e-7", "0"),
        (r"\$1,\!250", r"\$1,\!250", "250"),
    ],
)
def test_math_compares_formulas(reference, right, wrong):
    assert math(completions=[right, wrong], solution=[reference] * 2) == [1, 0]


def test_math_refuses_a_solution_without_a_result_and_outlasts_an_answer_that_never_ends(monkeypatch, caplog):
    with pytest.raises(jl.InputError, match="does not mark its result"):
        math(["1"], answer=[r"First take $x^2$, and then $\sqrt{3}$ follows."])
    for unclear in ("n/a", "(3)", "#REF!"):
        with pytest.raises(jl.InputError, match="The right answer is"):
            math(["3"], answer=[unclear])
    assert math(["3"], answer=[3]) == [1]
    monkeypatch.setattr(formulas, "SECONDS", 1)
    assert math([r"\boxed{9^{9^{9^{9}}}}"], answer=[3]) == [0] and "scores 0" in caplog.text
    monkeypatch.undo()
    assert math(["3", "4"], answer=[3, 3]) == [1, 0]


def test_another_field_stands_in_for_an_absent_answer_but_not_for_a_blank_one():
    blanks = ["", " ", [], float("nan")]
    assert last_number(["3"] * 5, answer=[*blanks, None], label=[3] * 5) == [None, None, None, None, 1]


def test_final_answers_keep_untagged_reasoning_from_being_paid():
    assert last_number(["maybe 7", "maybe 8. 7"], final_answers=["", "7"], answer=[7, 7]) == [0, 1]
    assert exact_match(["Hm. Paris"], final_answers=["Paris"], answer=["Paris"]) == [1]
    assert exact_match(["paris"], final_answers=["<b>Paris</b>"], answer=["paris"]) == [1]  # The caller edited it.


def test_math_reads_no_value_in_words_as_its_digits():
    assert math(["-5", "5"], answer=["minus 5"] * 2) == [1, 0] and math(["2,5"], answer=[5]) == [0]
    for reference in ("5 lakh", "square root of 2"):
        with pytest.raises(jl.InputError, match="The right answer is"):
            math(["5"], answer=[reference])
