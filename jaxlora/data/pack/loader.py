"""Updates addressed by step, and building them ahead of the training loop."""

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxlora.batch import Batch, Layout
from jaxlora.data.dataset import Dataset
from jaxlora.data.forest import Example, fill_row
from jaxlora.data.pack.images import pixel_reader, with_images
from jaxlora.data.pack.packing import Packer, Round, to_items
from jaxlora.data.pack.row_lengths import plan
from jaxlora.data.pack.update import Update, with_blanks
from jaxlora.errors import InputError, check_choice, check_number

ORIGINS: dict[int, Dataset] = {}  # For the id of each batch that a loader has made, its data.


class Loader:
    """Packs any update on request.

    Each update is a function of the data, the settings and its step, so resuming needs no replay.

    Args:
        data: From `load_data`.
        batch_size: The number of examples in an update. An epoch's last update may be short.
        layout: How an update is cut into micro-batches. Which examples it holds does not depend on this.
        seed: Sets the order of each epoch.
        shuffle: Draw a new order for each epoch, instead of taking the examples as they come.
        reference: A float32 array [data.n_sequences], which reaches the objective as `Batch.reference`.
        pixels: Read the data's images into the batches. A `Trainer` does not, since it caches the tower's results.

    Example:
        >>> loader = jl.data.Loader(data, batch_size=8)
    """

    def __init__(
        self,
        data: Dataset,
        *,
        batch_size: int,
        layout: Layout | None = None,
        seed: int = 0,
        shuffle: bool = True,
        reference: np.ndarray | None = None,
        pixels: bool = True,
    ) -> None:
        if not isinstance(data, Dataset):
            raise InputError(
                f"Expected data from load_data, not a {type(data).__name__}. Call load_data(it, tokenizer)."
            )
        layout = layout or Layout()
        check_number("batch_size", batch_size, whole=True, least=1)
        check_number("seed", seed, whole=True, least=0)
        for field in ("row_length", "rows_per_device", "devices"):
            check_number(field, getattr(layout, field), whole=True, least=1)
        check_choice("max_shapes", layout.max_shapes, (None, 1, 2))
        if reference is not None and (reference := np.asarray(reference, np.float32)).shape != (data.n_sequences,):
            raise InputError(
                f"reference has shape {reference.shape}; it needs one value for each of {data.n_sequences} sequences."
            )
        self.data, self.batch_size, self.layout, self._reference = data, batch_size, layout, reference
        self.steps_per_epoch = -(-len(data) // batch_size)
        self._packer = dataclasses.replace(plan(data, batch_size, layout), images=bool(data.pictures))
        self._with_pixels = pixel_reader(data.pictures if pixels else ())
        self._order = functools.lru_cache(2)(functools.partial(data.order, seed, shuffle=shuffle))

    @property
    def row_lengths(self) -> tuple[int, ...]:
        """Every length that a row may have, shortest first."""
        return tuple(sorted(self._packer.usual + self._packer.long))

    def indices(self, step: int) -> list[int]:
        """The examples of an update."""
        check_number("step", step, whole=True, least=0)
        if not self.steps_per_epoch:
            raise InputError("The data holds no examples.")
        epoch, place = divmod(step, self.steps_per_epoch)
        part = slice(place * self.batch_size, (place + 1) * self.batch_size)
        return self._order(epoch)[part].tolist()

    def update(self, step: int) -> Update:
        """Pack the examples of one optimiser step.

        Args:
            step: The update's number, counted from 0 and on through the epochs.

        Returns:
            An `Update`, whose `batches` are the micro-batches to accumulate before the optimiser steps.

        Example:
            >>> update = jl.data.Loader(data, batch_size=8).update(100)
        """
        indices = self.indices(step)
        examples = [self.data[index] for index in indices]
        update = pack_update(step, examples, self._packer, self.layout)
        batches = [with_reference(self._with_pixels(batch), self._reference) for batch in update.batches]
        batches = [with_origin(batch, self.data) for batch in batches]
        return dataclasses.replace(update, batches=batches, data=self.data, indices=indices)

    def largest_batch(self) -> Batch:
        return self.empty_batch(self.row_lengths[-1])

    def empty_batch(self, length: int) -> Batch:
        """A micro-batch of padding only, with the shapes of all that have rows of this length."""
        batch = with_blanks(empty_batch(self._packer, self.layout, length), self.data.extras)
        return with_reference(batch, self._reference)


def with_reference(batch: Batch, table: np.ndarray | None) -> Batch:
    if table is None:
        return batch
    return dataclasses.replace(batch, reference=np.where(batch.sequence_id >= 0, table[batch.sequence_id], 0))


def with_origin(batch: Any, data: Dataset) -> Any:
    """Note a batch's data, whose format `train_step` passes on. What JAX rebuilds from its arrays has no such note."""
    if isinstance(batch, Batch):
        ORIGINS[id(batch)] = data
        weakref.finalize(batch, ORIGINS.pop, id(batch), None)
    return batch


def pack_update(step: int, examples: Sequence[Example], packer: Packer, layout: Layout) -> Update:
    rounds = packer.pack(to_items(examples, share=layout.share_prefixes))
    if layout.fixed_rows:
        rounds = _regroup(rounds, layout.devices * layout.rows_per_device)
    batches, numbers, used = [], itertools.count(), 0
    has_images = packer.images or any(ids.min() < 0 for example in examples for ids in example.tokens)
    for length, rows in rounds:
        batch = empty_batch(packer, layout, length)
        for index, members in enumerate(rows):
            batch.row[index] = next(numbers)
            row = {name: values[index] for name, values in vars(batch).items() if isinstance(values, np.ndarray)}
            used += fill_row(row, members, share=layout.share_prefixes)
        batches.append(with_images(batch) if has_images else batch)
    tokens = sum(len(ids) for example in examples for ids in example.tokens)
    slots = sum(batch.tokens.size for batch in batches)
    update = Update(step, len(examples), tokens, sum(e.labels for e in examples), slots, batches, slots - used)
    extras = {
        name: {number: x for each in examples for number, x in enumerate(each.extras[name], each.first_sequence)}
        for name in (examples[0].extras if examples else ())
    }
    return update.with_extras(**extras)


def empty_batch(packer: Packer, layout: Layout, length: int) -> Batch:
    (labels, sequences, pairs), rows = packer.capacity(length), layout.devices * layout.rows_per_device

    def full(size: int, value: int = 0, dtype: type = np.int32) -> np.ndarray:
        return np.full((rows, size), value, dtype)

    batch = Batch(
        row=np.full(rows, -1, np.int32),
        tokens=full(length),
        positions=full(length),
        end=full(length) + np.arange(1, length + 1, dtype=np.int32),
        label_slot=full(labels),
        label_token=full(labels),
        label_weight=full(labels, dtype=np.float32),
        label_sequence=full(labels),
        sequence_id=full(sequences, -1),
        last_slot=full(sequences),
        reference=None,
        chosen=full(pairs),
        rejected=full(pairs),
        margin=full(pairs, dtype=np.float32),
        pair_weight=full(pairs, dtype=np.float32),
    )
    return with_images(batch) if packer.images else batch


def _regroup(single: list[Round], width: int) -> list[Round]:
    """Rows cut one at a time, in micro-batches of `width`. Their order is the same for any width."""
    rounds = []
    for length in sorted({each.length for each in single}, reverse=True):
        rows = [each.rows[0] for each in single if each.length == length]
        rounds += [Round(length, rows[start : start + width]) for start in range(0, len(rows), width)]
    return rounds


def prefetch(
    loader: Loader,
    steps: Iterable[int],
    *,
    workers: int = 1,
    depth: int = 2,
    place: Callable[[Batch], Any] | None = None,
) -> Generator[Update, None, None]:
    """Build updates in the background, ahead of the loop that uses them.

    Args:
        loader: The `Loader` that packs them.
        steps: The numbers of the updates to build.
        workers: How many threads build updates ahead. With none, each update is built when it is asked for.
        depth: How many updates may be built ahead for each worker.
        place: A function, such as `jax.device_put`, that is applied to each micro-batch on the worker.

    Returns:
        A generator of the updates of `steps`, in order. The threads end when it is exhausted or closed.

    Example:
        >>> for update in jl.data.prefetch(loader, range(100), place=jax.device_put):
        ...     print(update.step, update.tokens)
    """
    check_number("workers", workers, whole=True, least=0)
    check_number("depth", depth, whole=True, least=0)

    def make(step: int) -> Update:
        update = loader.update(step)
        placed = [with_origin(place(batch), update.data) for batch in update.batches] if place else update.batches
        return dataclasses.replace(update, batches=placed)

    def run() -> Generator[Update, None, None]:
        if not workers or not depth:
            yield from map(make, steps)
            return
        pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxlora-data")
        ahead: collections.deque[Future[Update]] = collections.deque()
        try:
            for step in steps:
                ahead.append(pool.submit(make, step))
                if len(ahead) > workers * depth:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    return run()


def batches(
    data: Dataset,
    *,
    batch_size: int = 8,
    epochs: int = 1,
    start: int = 0,
    seed: int = 0,
    shuffle: bool = True,
    layout: Layout | None = None,
    reference: np.ndarray | None = None,
    workers: int = 1,
    depth: int = 2,
    place: Callable[[Batch], Any] | None = None,
) -> Generator[Update, None, None]:
    """Pack data into updates for your own loop, from step `start` to the end of `epochs`.

    Args:
        data: From `load_data`.
        batch_size, seed, shuffle, layout, reference: As for `jaxlora.data.Loader`.
        epochs: How many times to go through the data.
        start: The first step, counted from 0 and on through the epochs. Use it to resume.
        workers, depth, place: As for `jaxlora.data.prefetch`.

    Returns:
        A generator of updates. Each update's `batches` are the micro-batches to accumulate before the optimiser steps.

    Example:
        >>> for update in jl.batches(data, batch_size=8):
        ...     for batch in update.batches:
        ...         state, stats = jl.train_step(model, state, batch, update=batch is update.batches[-1])
    """
    check_number("epochs", epochs, whole=True, least=1)
    check_number("start", start, whole=True, least=0)
    loader = Loader(data, batch_size=batch_size, layout=layout, seed=seed, shuffle=shuffle, reference=reference)
    return prefetch(loader, range(start, epochs * loader.steps_per_epoch), workers=workers, depth=depth, place=place)
