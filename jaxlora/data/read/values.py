"""Reading one field's value as text, a number, a list or the fields inside it, without changing how it was written."""

import ast
import contextlib
import functools
import json
import math
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from jaxlora.data.limits import NESTING, RECORD_CHARACTERS
from jaxlora.errors import InputError

_Items = TypeVar("_Items", str, list[int])


class Written(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


class SemicolonCell(str):
    """A number from a table with semicolons between its cells, where a comma may be the decimal mark."""


class FieldFault(InputError):
    """A field cannot be read safely in any record, so leaving out this record would not help."""


# How a list of messages starts, as JSON or as Python prints it.
WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NV|NAME\?|[A-ZÀ-Ý¡]{3,8}!|##+|ERROR!?|GETTING_DATA)|Err:\d{3}")
_MISSING = {"", "n/a", "n.a.", "na", "<na>", "nan", "null", "\\n", "-", "--", "\u2013", "\u2014", "?", "(blank)"}
_MISSING |= {"unlabeled", "unlabelled"}


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(items)
    if len(fields) < len(items):
        twice = Counter(name for name, _ in items).most_common(1)[0][0]
        raise InputError(f"The field {twice!r} is given twice. Keep one.")
    return fields


JSON = json.JSONDecoder(
    parse_float=Written,
    parse_constant=lambda name: None if name == "NaN" else float(name),
    object_pairs_hook=_unique,
    strict=False,  # Allows a tab typed inside a string.
)
TOO_DEEP = f"The record is nested more than {NESTING} levels deep, which is the limit."
TOO_LARGE = f"The record has more than {RECORD_CHARACTERS:,} characters, which is the limit. Split it."


def field_name(name: object) -> str:
    """`name` without differences of case, spacing and hyphens."""
    name = str(name)
    return _folded(name) if len(name) < 100 else _folded.__wrapped__(name)


@functools.lru_cache(1024)  # Every record has the same few names.
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\xa0\ufeff\u200b").lower())


def is_missing(label: Any) -> bool:
    """Whether a label is one of the ways in which tables say that there is none. It is not for texts."""
    if not isinstance(label, str):
        return label is None
    return label.strip().lower() in _MISSING or bool(SPREADSHEET_ERROR.fullmatch(label.strip()))


def plain_value(value: Any, *, keep_nulls: bool = True) -> Any:
    """`value` in Python's own types, with None for each spelling of a missing value. Enforces the limits."""
    room = RECORD_CHARACTERS

    def convert(item: Any, depth: int) -> Any:
        nonlocal room
        room -= len(item) + 1 if isinstance(item, str) else 1
        if room < 0 or depth > NESTING:
            raise InputError(TOO_LARGE if room < 0 else TOO_DEEP)
        if item is None or isinstance(item, str | int):
            return item
        if isinstance(item, Mapping):
            return {name: convert(each, depth + 1) for name, each in item.items() if keep_nulls or each is not None}
        if isinstance(item, list | tuple | range):
            return [convert(each, depth + 1) for each in item]
        if isinstance(item, numbers.Real) and not isinstance(item, numbers.Integral):
            return None if math.isnan(item) else item if isinstance(item, Written) else Written(str(item))
        if hasattr(item, "tolist"):
            return convert(item.tolist(), depth + 1)
        return None if type(item).__name__ in ("NAType", "NaTType") else item

    return convert(value, 0)


def common_start(values: Sequence[_Items]) -> _Items:
    """The longest prefix of all these strings, or of all these lists."""
    first, last = min(values), max(values)
    return first[: next((index for index, item in enumerate(first) if item != last[index]), len(first))]


def describe(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", type(None): "null"}
    return kinds.get(type(value)) or repr(value)[:60]


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise InputError(f"The field {field!r} holds half of a surrogate pair. Remove it.") from None
        return value
    if isinstance(value, Written):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | Decimal):
        return str(value)
    raise InputError(f"The field {field!r} must be text, not {describe(value)}.")


def as_number(value: Any, field: str) -> float:
    try:
        if abs(number := float(value)) < 1e38:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"The field {field!r} must be a finite number such as 1.5, not {describe(value)}.")


def from_json(value: Any, field: str) -> Any:
    """`value`, decoded if it is JSON text, which is how a table's cell holds a list or an object."""
    if not isinstance(value, str):
        return value
    try:
        return plain_value(JSON.decode(value))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The field {field!r} must hold JSON, not {describe(value)} ({error}).") from error


def as_list(value: Any, field: str) -> list[Any]:
    items = from_json(value, field)
    if not isinstance(items, list):
        raise InputError(f"The field {field!r} must be a list, not {describe(items)}.")
    return items


def as_ids(value: Any, field: str, *, also: int | None = None) -> list[int]:
    ids = as_list(value, field)
    for token in ids:
        if type(token) is not int or not (0 <= token < 2**31 or token == also):
            raise InputError(f"The field {field!r} must hold whole numbers from 0 up, not {describe(token)}.")
    return ids


def decoded(value: Any) -> Any:
    """The list or object in a table's cell, be it JSON or as Python prints it. Any other value stays as it is."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        for read in (JSON.decode, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return plain_value(read(value.strip()))
    return value


def look_up(value: Any, path: Sequence[str]) -> Any:
    """What lies under the keys or list positions of `path`, or None."""
    for step in path:
        value = decoded(value)
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        elif isinstance(value, dict):
            value = next((each for key, each in value.items() if field_name(key) == step), None)
        else:
            return None
    return value


def with_nested(record: dict[str, Any], columns: Iterable[str], *, keep: bool) -> dict[str, Any]:
    """`record` with a field for each of the dotted `columns`, such as "reward_model.ground_truth".

    Unless told to `keep` it, an outer field gives way to all its inner ones, so that those left unread are reported.
    """
    keys, found = {field_name(key): key for key in record}, dict(record)
    for column in columns:
        outer, *path = column.split(".")
        if column in keys or outer not in keys:
            continue
        whole = decoded(record[keys[outer]])
        if not keep:
            found.pop(keys[outer], None)
            inner = whole if isinstance(whole, dict) else {}
            found |= {f"{outer}.{field_name(key)}": each for key, each in inner.items() if field_name(key) != path[0]}
        found[column] = look_up(record[keys[outer]], path)
    return found
