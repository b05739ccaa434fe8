"""The numbers of a record that `load_data(extras=...)` carries to an objective."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlora.data.read.shapes import KNOWN_FIELDS
from jaxlora.data.read.values import as_number, decoded, field_name, look_up
from jaxlora.data.text.sides import Tokens
from jaxlora.errors import InputError, suggest

Numbers = float | np.ndarray  # For a whole record, or for each of its labels or tokens.


def check_names(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise InputError(f'extras is {names!r:.60}; give a list of fields\' names, such as ["weight"].')
    return tuple(dict.fromkeys(names))


def read_extras(record: Any, names: Sequence[str]) -> dict[str, Numbers]:
    found: dict[str, Numbers] = {}
    for name in names:
        value: Any = look_up(record, [field_name(name)])
        value = decoded(look_up(record, list(map(field_name, name.split(".")))) if value is None else value)
        if value is None:
            hint = suggest(name, record.keys() - {name}) if isinstance(record, dict) else ""
            raise InputError(f"The field {name!r}, which extras names, is missing or null.{hint} Fill it in.")
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value
        is_list = isinstance(value, list)
        found[name] = np.array([as_number(x, name) for x in value], np.float32) if is_list else as_number(value, name)
    return found


def without_extras(record: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """`record` without the fields that only extras read, which would otherwise be reported as unread."""
    taken = {field_name(part) for name in names for part in (name, name.partition(".")[0])} - KNOWN_FIELDS
    return {key: value for key, value in record.items() if field_name(key) not in taken}


def by_sequence(name: str, numbers: Numbers, sequences: Sequence[Tokens]) -> list[Numbers]:
    """For each of a record's sequences, its number, or those of its labels."""
    if not isinstance(numbers, np.ndarray):
        return [numbers] * len(sequences)
    masks = [np.frombuffer(each.trained, bool) for each in sequences]
    is_label = np.concatenate(masks)
    if len(numbers) not in (is_label.sum(), len(is_label)):
        raise InputError(
            f"The field {name!r} has {len(numbers):,} numbers, and the record has {is_label.sum():,} labels among "
            f"{len(is_label):,} tokens. Give one number, or one for each label, or one for each token."
        )
    numbers = numbers[is_label] if len(numbers) == len(is_label) else numbers
    return list(np.split(numbers, np.cumsum([mask.sum() for mask in masks])[:-1]))
