"""Where a run's updates come from."""

import abc
import dataclasses
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset
from jaxlora.data.pack.loader import Loader, prefetch
from jaxlora.data.pack.update import Update
from jaxlora.parallel.group import Group

_EVALUATED_TOGETHER = 256  # Packing this many examples at once wastes fewer slots than a training batch does.


class Order(NamedTuple):
    """Which examples each update holds."""

    batch_size: int
    seed: int = 0
    shuffle: bool = False


class Updates(Protocol):
    """A source's updates, cut into micro-batches for some devices."""

    steps_per_epoch: int

    def update(self, step: int) -> Update: ...

    def largest_batch(self) -> Any:
        """A micro-batch with the largest shapes that any has."""


class Source(abc.ABC):
    """Examples of some kind. An update is a function of its step."""

    fingerprint: str
    slots: np.ndarray | None = None  # The slots that each example takes in a row, if examples are packed into rows.
    longest = 0  # Tokens in the longest sequence.
    dataset: Any = None  # The `Dataset`, if the examples are text.
    # When memory is short, rows are halved down to the first before more is recomputed, and to the second after that.
    shortest_rows = (1, 1)
    advice: tuple[str, ...] = ()  # How else to shorten the longest sequence.
    resident_bytes = 0  # What it keeps on a device throughout a run, such as a reward model's weights.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def working_bytes(self, batch_size: int, group: Group, *, reproducible: bool) -> int:
        """The memory on each device that making an update takes, and gives back before the step."""
        return 0

    @abc.abstractmethod
    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int | None:
        """The row length of a run that sets none. None gives each device an equal share of the batch at once."""

    @abc.abstractmethod
    def loader(self, order: Order, layout: Layout) -> Updates: ...

    def for_evaluation(self, batch_size: int) -> tuple["Source", Order]:
        """A source and an order whose first epoch holds every example once."""
        return self, Order(batch_size)

    def updates(self, loader: Any, steps: Iterable[int]) -> Generator[Update, None, None]:
        """The updates of `steps`, each prepared ahead."""
        return prefetch(loader, steps)


def has_images(sources: Iterable[Source]) -> bool:
    return any(getattr(each.dataset, "pictures", ()) for each in sources)


class TextSource(Source):
    """Tokenised examples, packed into rows."""

    shortest_rows = (512, 128)

    def __init__(self, dataset: Dataset, share_prefixes: bool = True) -> None:
        self.dataset, self.fingerprint, self._shares = dataset, dataset.fingerprint, share_prefixes
        self.slots = dataset.slots(share_prefixes=share_prefixes)
        self.longest = dataset.longest

    def __len__(self) -> int:
        return len(self.dataset)

    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int:
        return device_row_length

    def loader(self, order: Order, layout: Layout) -> Updates:
        layout = dataclasses.replace(layout, share_prefixes=self._shares)
        return Loader(self.dataset, layout=layout, pixels=False, **order._asdict())

    def for_evaluation(self, batch_size: int) -> tuple[Source, Order]:
        return TextSource(self.dataset.unweighted(), self._shares), Order(_EVALUATED_TOGETHER)
