"""Going back from examples to the records that they came from, and from records to prompts."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlora.data.dataset import Dataset
from jaxlora.data.forest import Example
from jaxlora.errors import InputError


def records_of(data: Dataset) -> Iterator[dict[str, Any]]:
    """The record of each example, in order and with all its fields. The source is read again for them."""
    for source in data.sources:
        if source.read_records is None:
            raise InputError("The records' fields are gone, since an iterator gave them once. Load them from a list.")
        records, at, record = source.read_records(), -1, None
        for number in _record_numbers(source).tolist():
            if number > at:
                record, at = next(itertools.islice(records, number - at - 1, None), (None, None))[1], number
            if record is None or isinstance(record, InputError):
                raise InputError(
                    "The data has changed since it was loaded, so its fields are not known. Load it again."
                )
            yield record if isinstance(record, dict) else {_lone_field(record): record}


def _lone_field(value: Any) -> str:
    return "text" if isinstance(value, str) else "input_ids" if value and isinstance(value[0], int) else "messages"


def _record_numbers(data: Dataset) -> np.ndarray:
    """For each example, the place of its record in the source."""
    is_first = np.ones(len(data.store.facts["tokens"]), bool)
    for first, size in data.origin.pieces:
        is_first[first + 1 : first + size] = False
    kept = np.delete(np.arange(is_first.sum() + len(data.origin.dropped)), data.origin.dropped)
    return kept[np.cumsum(is_first) - 1][data.rows]


def prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before an example's last answer, and that answer. In preference data it is a chosen one."""
    wins = [np.bincount(side, minlength=len(example.tokens)) for side in example.pairs.T]
    side = int((wins[0] - wins[1]).argmax()) if len(example.pairs) else -1
    tokens, trained = example.tokens[side].tolist(), example.trained[side].tobytes()
    end = trained.rfind(1) + 1
    start = trained.rfind(0, 0, end) + 1
    return tokens[:start], tokens[start:end]
