"""Fields inside other fields, which `columns` names with dots, as in "reward_model.ground_truth"."""

import ast
import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jaxlora.data.read.values import JSON, field_name, plain_value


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
    """`record` with a field for each of the dotted `columns`.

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
