"""Finding each record's right answer among its fields, as text."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxlora.data.read.nested import look_up
from jaxlora.data.read.values import SPREADSHEET_ERROR, as_text, describe, field_name, plain_value
from jaxlora.data.text.tasks import REFERENCE_FIELDS
from jaxlora.errors import InputError

_VERL = "reward_model"  # verl keeps the right answer in this object, as ground_truth.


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


def _first(record: Iterable[tuple[str, Any]]) -> Any:
    for key, value in record:
        if value is None:  # The record lacks this field. If it has a blank one, no other stands in for that.
            continue
        value = plain_value(look_up(value, ["ground_truth"]) if field_name(key) == _VERL else value)
        while isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
            value = value[0]
        return None if value == [] or (isinstance(value, str) and not value.strip()) else value
    return None


def reference_text(value: Any) -> str:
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
    if isinstance(value, float) and math.isinf(value):
        raise InputError("is not a finite number")
    try:
        text = as_text(value, "answer")
    except InputError:
        raise InputError(f"is {describe(value)}, and neither text nor a number") from None
    if SPREADSHEET_ERROR.fullmatch(text.strip()):
        raise InputError("is a spreadsheet's error")
    return after_reasoning(text)


def after_reasoning(text: str) -> str:
    """What follows `<think>...</think>`. Reasoning that never ends is followed by nothing."""
    if "</think>" in text:
        return text.rpartition("</think>")[2]
    return "" if re.match(r"\s*<think>", text) else text
