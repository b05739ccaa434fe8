"""The built-in rewards, which compare each answer with a field of its record."""

import re
from decimal import Decimal
from typing import Any

from jaxlora.data.read.values import field_name
from jaxlora.data.text.tasks import REFERENCE_FIELDS
from jaxlora.errors import InputError

# A hyphen after a word or a number is no minus sign, and a comma joins only groups of three digits.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?"
)


def exact_match(completions: list[Any], **fields: Any) -> list[float | None]:
    """1 where the answer equals the record's, apart from space at either end."""
    return [
        None if wanted is None else float(text_of(made).strip() == text_of(wanted).strip())
        for made, wanted in zip(completions, _references(fields), strict=True)
    ]


def last_number(completions: list[Any], **fields: Any) -> list[float | None]:
    """1 where the last number in the answer equals the last number in the record's."""
    references = _references(fields)
    wanted = [None if each is None else _last_number(text_of(each)) for each in references]
    if wrong := [each for each, number in zip(references, wanted, strict=True) if number is None and each is not None]:
        raise InputError(f"the right answer is {wrong[0]!r:.60}, which holds no number")
    return [
        None if number is None else float(_last_number(text_of(made)) == number)
        for made, number in zip(completions, wanted, strict=True)
    ]


def _references(fields: dict[str, list[Any]]) -> list[Any]:
    """Each record's own right answer, since the sources of a mixture may have other names for it."""
    rows = zip(*(fields[key] for key in reference_fields(fields)), strict=True)
    return [next((each for each in row if each is not None), None) for row in rows]


def reference_fields(names: Any) -> list[str]:
    if not (keys := [key for wanted in REFERENCE_FIELDS for key in names if field_name(key) == wanted]):
        raise InputError(
            "exact_match and last_number need the right answer in a field named answer. For another name, pass "
            "columns={'answer': NAME} to load_data (--column answer=NAME), or fields= to best_of_n (--answer)."
        )
    return keys


def text_of(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(value[-1].get("content"))
    return str(getattr(value, "text", value))  # A number from a file knows how it was spelt.


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", found[-1]).replace("\u2212", "-")) if found else None


BUILT_IN = {"exact_match": exact_match, "last_number": last_number}
