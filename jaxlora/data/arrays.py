"""Plain arrays as training data, for models that do not read text."""

import functools
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxlora.batch import Array, Layout
from jaxlora.data.dataset import permutation
from jaxlora.data.pack.update import Update
from jaxlora.data.source import Order, Source
from jaxlora.errors import InputError
from jaxlora.storage import store

_REPRODUCIBLE_BLOCKS = 8  # An update is then cut in this many, however many devices there are.


@struct.dataclass
class Blocks:
    """One block of examples for each device. A block is all real, or else it only keeps an idle device in step."""

    row: Array  # [R] int32: the block's number within its update, or -1
    examples: Any  # Leaves [R, examples, ...]
    extras: dict[str, Array] = struct.field(default_factory=dict)  # Leaves [R, ...], which the objective does not see.


class ArraySource(Source):
    """A pytree of host arrays whose first axis runs over the examples."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "ArraySource":
        lengths = {}
        for path, leaf in jax.tree.leaves_with_path(data, is_leaf=lambda node: isinstance(node, list)):
            where = name + jax.tree_util.keystr(path)
            if not isinstance(leaf, np.ndarray | jax.Array) or not leaf.ndim or leaf.dtype.kind in "OSUM":
                raise InputError(
                    f"{where} is a {type(leaf).__name__}, not a numeric array with one entry for each example. "
                    "Give a dict or tuple of such arrays or, for text, the result of load_data."
                )
            lengths[where] = len(leaf)
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
            raise InputError(f"The arrays must hold the same number of examples, but {found}.")
        if not any(lengths.values()):
            raise InputError(f"{name} holds no examples.")
        return cls(jax.tree.map(np.asarray, data))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.tree)[0])

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return store.hash_tree(self.tree)

    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int | None:
        return -(-batch_size // _REPRODUCIBLE_BLOCKS) if reproducible else None

    def loader(self, order: Order, layout: Layout) -> "ArrayLoader":
        return ArrayLoader(self, block=layout.row_length, devices=layout.devices, **order._asdict())


class ArrayLoader:
    """Updates addressed by step, cut into blocks of at most `block` examples.

    No block is padded, so the user's loss needs no mask: a short block goes in a micro-batch of its own.
    """

    def __init__(
        self, data: ArraySource, *, batch_size: int, block: int, devices: int, seed: int, shuffle: bool
    ) -> None:
        self._data, self._batch_size, self._block, self._devices = data, batch_size, block, devices
        self._seed, self._shuffle = seed, shuffle
        self._order = functools.lru_cache(maxsize=2)(self._permute)
        self.steps_per_epoch = -(-len(data) // batch_size)

    def _permute(self, epoch: int) -> np.ndarray:
        count = len(self._data)
        return permutation(count, self._seed, 1, epoch) if self._shuffle else np.arange(count)

    def update(self, step: int) -> Update:
        epoch, index = divmod(step, self.steps_per_epoch)
        ids = self._order(epoch)[index * self._batch_size :][: self._batch_size]
        whole = len(ids) // self._block
        blocks = ids[: whole * self._block].reshape(whole, self._block)
        batches = [self._gather(first, blocks[first:][: self._devices]) for first in range(0, whole, self._devices)]
        if blocks.size < len(ids):
            batches.append(self._gather(whole, ids[None, blocks.size :]))
        return Update(step=step, examples=len(ids), tokens=0, labels=0, slots=0, batches=batches)

    def largest_batch(self) -> Blocks:
        return self.update(0).batches[0]

    def _gather(self, first: int, blocks: np.ndarray) -> Blocks:
        ranks = np.arange(self._devices, dtype=np.int32)
        real = ranks < len(blocks)
        ids = blocks[np.where(real, ranks, 0)]
        return Blocks(np.where(real, first + ranks, -1), jax.tree.map(lambda array: array[ids], self._data.tree))
