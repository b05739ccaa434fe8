"""Laying sequences out in a row, with each shared prefix held once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Example(NamedTuple):
    """The sequences of one record. They always share a row."""

    tokens: list[np.ndarray]  # int32
    trained: list[np.ndarray]  # bool: whether each token is a label
    held: list[bytes]  # The tokens that need a slot, as bytes, which sort and compare quickly.
    first_sequence: int  # Its number in the data set.
    pairs: np.ndarray  # [pairs, 2] int32: chosen and rejected, counted within the example
    margins: np.ndarray  # [pairs] float32
    labels: int
    extras: Mapping[str, Sequence[Any]] = {}  # By name, each sequence's number, or an array with one for each label.


def shared(a: bytes, b: bytes) -> int:
    """How many int32 tokens two sequences have in common at the start."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (8 * size - difference.bit_length()) // 32


def overlaps(ordered: Sequence[bytes]) -> list[int]:
    """For sorted sequences, the tokens that each shares with the one before, and so with any before it."""
    return list(map(shared, [b"", *ordered], ordered))


def forest_size(sequences: Sequence[bytes]) -> int:
    return sum(map(len, sequences)) // 4 - sum(overlaps(sorted(sequences)))


def fill_row(row: dict[str, np.ndarray], examples: Sequence[Example], *, share: bool) -> int:
    """Write `examples` into one empty row of each of `Batch`'s fields, and return the slots used."""
    members: list[tuple[bytes, int, np.ndarray, np.ndarray]] = []
    pairs = 0
    for example in examples:
        first, count = len(members), len(example.tokens)
        row["sequence_id"][first : first + count] = range(example.first_sequence, example.first_sequence + count)
        members += zip(example.held, range(first, first + count), example.tokens, example.trained, strict=True)
        if len(example.pairs):
            place = slice(pairs, pairs := pairs + len(example.pairs))
            row["chosen"][place], row["rejected"][place] = example.pairs.T + first
            row["margin"][place], row["pair_weight"][place] = example.margins, 1

    if share:
        members.sort()  # Sorted order is depth-first order.
    common = overlaps([held for held, *_ in members]) if share else [0] * len(members)
    used = labels = 0
    path = np.empty(len(row["tokens"]), np.int32)  # The slot of each token of the current sequence.
    for (held, number, tokens, trained), start in zip(members, common, strict=True):
        length = len(held) // 4
        fresh = slice(used, used := used + length - start)
        path[start:length] = np.arange(fresh.start, fresh.stop)
        row["tokens"][fresh], row["positions"][fresh] = tokens[start:length], np.arange(start, length)
        row["end"][path[:length]] = used
        row["last_slot"][number] = path[length - 1]

        (targets,) = trained.nonzero()
        place = slice(labels, labels := labels + len(targets))
        row["label_slot"][place], row["label_token"][place] = path[targets - 1], tokens[targets]
        row["label_sequence"][place] = number
    row["label_weight"][:labels] = 1
    return used
