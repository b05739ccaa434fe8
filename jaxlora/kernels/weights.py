"""Frozen weights, which are plain arrays or are held in fewer bits, and the ways to read either kind."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Reader = Callable[[Any], Iterator[np.ndarray]]  # Gives an array's values on the host, in order and in pieces.

_PIECE_BYTES = 2**24


class Compact:
    """A pytree that stands for an array [..., out, in], and takes less room on a device."""

    lossless: ClassVar[bool] = False  # If so, `np.asarray` gives its values, and it is hashed as they are.
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def expand(self) -> jax.Array:
        """Its values, in float32."""
        raise NotImplementedError

    def stored_pieces(self, read: Reader) -> Iterator[np.ndarray]:
        """What a fingerprint hashes, in order, a little at a time."""
        raise NotImplementedError

    def at_layer(self, index: jax.Array | int) -> Self:
        """One layer of a stack."""
        return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, index, keepdims=False), self)


Weight = jax.Array | np.ndarray | Compact


def dense(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """`weight` as an ordinary array of `dtype`."""
    return (weight.expand() if isinstance(weight, Compact) else jnp.asarray(weight)).astype(dtype)


def layer_of(stack: Weight, index: jax.Array | int) -> Weight:
    """One layer of a stack of either kind."""
    if isinstance(stack, Compact):
        return stack.at_layer(index)
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def as_matrices(weight: Weight, rows: int) -> Weight:
    """A matrix or a stack of them, cut into [count, rows, columns]. Nothing is copied."""
    return jax.tree.map(lambda array: array.reshape(-1, rows, array.shape[-1]), weight)


def slice_rows(weight: Weight, start: jax.Array | int, count: int) -> jax.Array:
    """Consecutive rows of a matrix, as an ordinary array."""
    return dense(jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, count), weight), weight.dtype)


def take_rows(table: Weight, ids: jax.Array) -> jax.Array:
    """The rows `ids` of a table, or of one table for each row of `ids`. An id outside the table gives NaN."""
    if len(table.shape) == 3:
        return jax.vmap(take_rows)(table, ids)
    found = dense(jax.tree.map(lambda array: jnp.take(array, ids, axis=0, mode="clip"), table), table.dtype)
    return jnp.where(((ids >= 0) & (ids < table.shape[0]))[..., None], found, np.nan)


def stored_pieces(weight: Any, read: Reader) -> Iterator[np.ndarray]:
    """What a fingerprint hashes of a weight, in order."""
    return weight.stored_pieces(read) if isinstance(weight, Compact) else read(weight)


def host_pieces(weight: Any) -> Iterator[np.ndarray]:
    """An array's values on the host, in order. No piece is larger than one layer, on the device or the host."""
    if not isinstance(weight, np.ndarray) and len(weight.devices()) > 1 and weight.is_fully_replicated:
        weight = weight.addressable_data(0)
    # A CPU's array is read in place. Any other would keep the host copy that it gives out, so only its slices do.
    if isinstance(weight, np.ndarray) or all(device.platform == "cpu" for device in weight.devices()):
        weight = np.asarray(weight)
    count = max(1, _PIECE_BYTES * len(weight) // weight.nbytes)
    for start in range(0, len(weight), count):
        yield np.ascontiguousarray(weight[start : start + count])
