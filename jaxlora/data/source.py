"""Where a run's updates come from."""

import abc
import dataclasses
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset
from jaxlora.data.pack.loader import Loader, Update, prefetch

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
    """Examples of some kind. An update is a function of its step and, if they are sampled, of the adapter."""

    fingerprint: str
    slots: np.ndarray | None = None  # The slots that each example takes in a row, if examples are packed into rows.
    longest = 0  # Tokens in the longest sequence.
    sequences = 0  # How many there are, for an objective that keeps a reference value for each.
    # When memory is short, rows are halved down to the first before more is recomputed, and to the second after that.
    shortest_rows = (1, 1)

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int | None:
        """The row length of a run that sets none. None gives each device an equal share of the batch at once."""

    @abc.abstractmethod
    def loader(self, order: Order, layout: Layout) -> Updates: ...

    def for_evaluation(self, batch_size: int) -> tuple["Source", Order]:
        """A source and an order whose first epoch holds every example once."""
        return self, Order(batch_size)

    def updates(
        self, loader: Updates, steps: Iterable[int], adapter: Callable[[], Any]
    ) -> Generator[Update, None, None]:
        """The updates of `steps`. Fixed examples do not depend on `adapter()`, so they are prepared ahead."""
        return prefetch(loader, steps)  # type: ignore[arg-type]


class TextSource(Source):
    """Tokenised examples, packed into rows."""

    shortest_rows = (512, 128)

    def __init__(self, dataset: Dataset, share_prefixes: bool = True) -> None:
        self.dataset, self.fingerprint, self._shares = dataset, dataset.fingerprint, share_prefixes
        self.slots = dataset.each("slots" if share_prefixes or dataset.kind == "sft" else "tokens")
        self.longest, self.sequences = dataset.longest, dataset.n_sequences

    def __len__(self) -> int:
        return len(self.dataset)

    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int:
        return device_row_length

    def loader(self, order: Order, layout: Layout) -> Loader:
        layout = dataclasses.replace(layout, share_prefixes=self._shares)
        return Loader(self.dataset, layout=layout, **order._asdict())

    def for_evaluation(self, batch_size: int) -> tuple[Source, Order]:
        return TextSource(self.dataset.unweighted(), self._shares), Order(_EVALUATED_TOGETHER)
