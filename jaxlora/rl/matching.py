"""The built-in rewards, which compare each answer with a field of its record."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isinf
from typing import Any

from jaxlora.data.read.values import SPREADSHEET_ERROR, as_text, describe, field_name, look_up, plain_value
from jaxlora.data.text.tasks import REFERENCE_FIELDS
from jaxlora.errors import InputError
from jaxlora.rl import formulas, numerals

_VERL = "reward_model"  # verl keeps the right answer in this object, as ground_truth.


def exact_match(completions: Sequence[Any], **fields: Any) -> list[float | None]:
    """1 where an answer equals the right one, apart from space at either end, and otherwise 0.

    A completion that you have edited is scored as you give it, even if you pass `final_answers` too.

    Args:
        completions: The answers, each a string or a list of messages. Reasoning in `<think>` tags is passed over.
        fields: The records' fields, each with a value for each answer. The right answer is in `answer`, `solution` or
            `ground_truth`.

    Returns:
        A reward for each answer, or None where the record has no right answer.

    Example:
        >>> jl.rl.exact_match(completions=[" Paris", "Lyon"], answer=["Paris", "Paris"])
        [1.0, 0.0]
    """
    return _rewards(exact_match, completions, fields, lambda text, wanted: _composed(text) in wanted)


def last_number(completions: Sequence[Any], **fields: Any) -> list[float | None]:
    """1 where the last number in an answer has the value of the right answer, and otherwise 0.

    A right answer that is not plainly a number, such as a formula or a list, is refused.

    These all mean 1250: "$1,250.00", "1 250", "1.25E+03", "1250 kg", "x = 1250", LaTeX's "1,\\!250", a sentence that
    ends on that number, and a worked solution that has it after "####" or in a box. "3/4" and LaTeX's fractions have
    their value, and "minus 5" and "negative 5" are -5. "2,5" is 2.5 in a table with semicolons between its cells. These
    are refused: "2,5" elsewhere, "1,250" and "1.250" in such a table, a value partly in words ("5 lakh", "at least 5"),
    "(3)", "n/a" and a spreadsheet's error. An answer that ends in a formula, such as "2^10", or in "2,5", has no last
    number.

    Args:
        completions, fields: As for `exact_match`. A record with no right answer gets None.

    Example:
        >>> jl.rl.last_number(completions=["It costs $1,250.00.", "So 3/4"], answer=[1250, "0.75"])
        [1.0, 1.0]
    """
    return _rewards(last_number, completions, fields, lambda text, wanted: numerals.last_in(text) == wanted)


def math(completions: Sequence[Any], **fields: Any) -> list[float | None]:
    """1 where an answer is mathematically equal to the right one, and otherwise 0. It needs `jaxlora[math]`.

    The math-verify library compares them. An answer that takes it too long scores 0. The right answer may be a number,
    LaTeX, or a worked solution with its result in a box.

    It reads and refuses right answers as `last_number` does, except that it takes formulas, and "2,5" as a list outside
    a table with semicolons. It runs in a process of its own.

    Args:
        completions, fields: As for `exact_match`. A record with no right answer gets None.

    Example:
        >>> jl.rl.math(completions=["The answer is $x + 1$."], answer=["1 + x"])
        [1.0]
    """
    return _rewards(math, completions, fields, functools.cache(formulas.are_equal))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _spellings(value: Any) -> set[str]:
    """A table with an empty cell turns 7 into 7.0, and a JSON `true` is Python's `True`."""
    found = {_composed(_reference_text(value))}
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        found.add(str(value if isinstance(value, bool) else int(value)))
    return found


_READERS: dict[Callable[..., Any], Callable[[Any], Any]] = {
    exact_match: _spellings,
    last_number: lambda value: numerals.meant_by(_reference_text(value)),
    math: lambda value: formulas.meant_by(_reference_text(value)),
}
BUILT_IN = {function.__name__: function for function in _READERS}


def built_in(judge: Any) -> Callable[..., Any] | None:
    """The built-in reward that `judge` is, if it is one."""
    return next((function for function in _READERS if function is judge), None)


def read_reference(reward: Callable[..., Any], value: Any) -> Any:
    """A right answer in the form in which a built-in `reward` compares it."""
    try:
        return _READERS[reward](value)
    except formulas.Unavailable:
        raise
    except InputError as error:
        shown = f"{value!r}" if len(f"{value!r}") <= 80 else "..." + f"{value!r}"[-77:]
        raise InputError(f"The right answer is {shown}, which {error}.") from None


def _rewards(
    reward: Callable[..., Any],
    completions: Sequence[Any],
    fields: Mapping[str, Any],
    matches: Callable[[str, Any], bool],
) -> list[float | None]:
    references = references_in(fields)
    if isinstance(completions, str) or len(completions) != len(references):
        raise InputError(f"completions must be a list with an entry for each of the {len(references)} right answers.")
    finals = fields.get("final_answers") or [None] * len(references)
    if isinstance(finals, str) or len(finals) != len(references):
        raise InputError("final_answers must be a list with an entry for each completion.")
    return [
        None if each is None else float(matches(_answer(text_of(made), final), read_reference(reward, each)))
        for made, final, each in zip(completions, finals, references, strict=True)
    ]


def _answer(completion: str, final: Any) -> str:
    """Reasoning that the prompt opened has no tag, so only `final` tells it apart. An edited completion stands."""
    is_its_end = isinstance(final, str) and completion.rstrip().endswith(final.strip())
    return _after_reasoning(final if is_its_end else completion)


def text_of(value: Any) -> str:
    """A string, or the content of the last of some messages."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(value[-1].get("content") or "")
    return str(value)


def reference_fields(names: Iterable[str]) -> list[str]:
    """Those of `names` that may hold the right answer, the likeliest first."""
    names = sorted(names, key=lambda key: key != field_name(key))  # What `columns` names is spelt exactly.
    if not (keys := [key for wanted in (*REFERENCE_FIELDS, _VERL) for key in names if field_name(key) == wanted]):
        raise InputError(
            "The built-in rewards need the right answer in a field named answer. For another name, pass "
            "columns={'answer': NAME} to load_data (--column answer=NAME), or fields= to best_of_n (--answer)."
        )
    return keys


def references_in(fields: Mapping[str, Sequence[Any]]) -> list[Any]:
    """Each record's own right answer or None, since the sources of a mixture may have other names for it."""
    keys = reference_fields(fields)
    if loose := [key for key in keys if isinstance(fields[key], str) or not isinstance(fields[key], Iterable)]:
        raise InputError(f"{loose[0]} must be a list with a right answer for each completion.")
    return [_first(zip(keys, row, strict=True)) for row in zip(*(fields[key] for key in keys), strict=True)]


def reference_in(record: Mapping[str, Any]) -> Any:
    """The right answer among one record's fields, or None."""
    try:
        return _first((key, record[key]) for key in reference_fields(record))
    except InputError:
        return None


def _first(record: Iterable[tuple[str, Any]]) -> Any:
    for key, value in record:
        if value is None:  # The record lacks this field. If it has a blank one, no other stands in for that.
            continue
        value = plain_value(look_up(value, ["ground_truth"]) if field_name(key) == _VERL else value)
        while isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
            value = value[0]
        return None if value == [] or (isinstance(value, str) and not value.strip()) else value
    return None


def _reference_text(value: Any) -> str:
    """The text of a right answer. An error continues the sentence "The right answer is X, which"."""
    if isinstance(value, list) and isinstance(value[-1], dict) and "role" in value[-1]:
        value = value[-1].get("content")
    if isinstance(value, dict):
        inner = next((key for key in value if field_name(key) in REFERENCE_FIELDS), "KEY")
        raise InputError(
            f"is an object. Name the key that holds the answer, as in columns={{'answer': 'FIELD.{inner}'}} "
            f"(--column answer=FIELD.{inner})"
        )
    if isinstance(value, list):
        raise InputError("is a list, and could be one answer or several")
    if isinstance(value, float) and isinf(value):
        raise InputError("is not a finite number")
    try:
        text = as_text(value, "answer")
    except InputError:
        raise InputError(f"is {describe(value)}, and neither text nor a number") from None
    if SPREADSHEET_ERROR.fullmatch(text.strip()):
        raise InputError("is a spreadsheet's error")
    return _after_reasoning(text)


def _after_reasoning(text: str) -> str:
    """What follows `<think>...</think>`. Reasoning that never ends is followed by nothing."""
    if "</think>" in text:
        return text.rpartition("</think>")[2]
    return "" if re.match(r"\s*<think>", text) else text
