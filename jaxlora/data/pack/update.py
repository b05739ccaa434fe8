"""The micro-batches of one optimiser step, and the numbers that go with their sequences."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.batch import Batch
from jaxlora.errors import InputError


@dataclasses.dataclass(frozen=True)
class Update:
    """The micro-batches of one optimiser step."""

    step: int  # Counted from 0, on through the epochs.
    examples: int
    tokens: int  # In the examples as they stand, before any is shared.
    labels: int
    slots: int  # In the rows, padding included.
    batches: list[Any] = dataclasses.field(repr=False)
    padding: int = 0  # The slots that hold no token.
    data: Any = dataclasses.field(default=None, repr=False, compare=False)  # The `Dataset` that it is drawn from.
    indices: Sequence[int] = dataclasses.field(default=(), repr=False)  # Its examples' places in that.
    origin: tuple[str, int] | None = dataclasses.field(
        default=None, repr=False
    )  # A trainer's note of the data and step.

    def with_extras(self, **values: Any) -> "Update":
        """Add numbers to `batch.extras` in every micro-batch.

        Args:
            **values: For each name, one number for all sequences, or a list, array or dict with an entry for each
                `sequence_id`. An entry is a number, or an array with a number for each of that sequence's labels.

        Returns:
            A copy of the update, whose new extras are [R, S] or [R, L], and 0 in padding.

        Example:
            >>> update = trainer.pack(rollout).with_extras(advantage=advantages.ravel())
        """
        batches = [
            batch.replace(extras={**batch.extras, **{name: _spread(batch, name, x) for name, x in values.items()}})
            for batch in self.batches
        ]
        return dataclasses.replace(self, batches=batches)


def sequences_in(batch: Batch) -> Iterator[tuple[int, tuple[int, int], tuple[int, slice]]]:
    """Each sequence of a batch on the host: its id, its place in an array [R, S], and its labels' in one [R, L]."""
    for row, ids in enumerate(batch.sequence_id):
        owners = batch.label_sequence[row][batch.label_weight[row] > 0]
        places = {
            own: slice(start, start + count)
            for own, start, count in zip(*np.unique(owners, return_index=True, return_counts=True), strict=True)
        }
        for own in np.flatnonzero(ids >= 0):
            yield int(ids[own]), (row, int(own)), (row, places.get(own, slice(0, 0)))


def with_blanks(batch: Batch, extras: Mapping[str, str]) -> Batch:
    """`batch` with zeros for those of `extras` that it lacks. Each is for a "sequence" or for a "label"."""
    like = {"sequence": batch.sequence_id, "label": batch.label_token}
    blanks = {name: np.zeros(like[each].shape, np.float32) for name, each in extras.items()}
    return dataclasses.replace(batch, extras={**blanks, **batch.extras})


def _spread(batch: Batch, name: str, values: Any) -> np.ndarray:
    if not isinstance(values, Mapping | Sequence) and values is not None and not np.ndim(values):
        return np.where(batch.sequence_id >= 0, values, 0).astype(np.float32)
    found = None
    for number, sequence, labels in sequences_in(batch):
        try:
            entry = np.asarray(values[number], np.float32)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The extra {name!r} has no number for the sequence {number}. Give each one.") from error
        if found is None:
            by_label = entry.ndim > 0
            found = np.zeros((batch.label_token if by_label else batch.sequence_id).shape, np.float32)
        if entry.shape != (wanted := found[labels].shape if by_label else ()):
            raise InputError(
                f"The extra {name!r} has the shape {entry.shape} for the sequence {number}, where {wanted} is needed. "
                "Give each sequence one number, or one for each of its labels. Flatten an array [prompts, answers]."
            )
        found[labels if by_label else sequence] = entry
    assert found is not None
    return found
