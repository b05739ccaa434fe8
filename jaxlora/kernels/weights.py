"""Frozen weights, which are plain arrays or are held in fewer bits, and the ways to read either kind."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from jaxlora.storage.stored_names import stored_as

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
        return take_layers(self, index)


Weight = jax.Array | np.ndarray | Compact


@stored_as(parts="parts")
@struct.dataclass
class Mixed(Compact):
    """A stack whose layers are held in several forms, as when some are left unquantised. Each form has a stack."""

    parts: tuple[Weight, ...]
    forms: tuple[int, ...] = struct.field(pytree_node=False)  # For each layer, the part that holds it.

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.parts[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    def at_layer(self, index: jax.Array | int) -> jax.Array:  # type: ignore[override]
        """An ordinary array. It is selected from a layer of each part, since a branch would make a GPU's host wait."""
        layer, within = divmod(index, each := self.shape[0] // len(self.forms))  # `as_matrices` cuts layers up.
        found = None
        for number, part in enumerate(self.parts):
            holds = np.equal(self.forms, number)
            place = jnp.asarray(np.maximum(holds.cumsum() - 1, 0), jnp.int32)[layer] * each + within
            own = dense(take_layers(part, place), self.dtype)
            found = own if found is None else jnp.where(jnp.asarray(holds)[layer][..., None, None], own, found)
        return jnp.asarray(found)

    def expand(self) -> jax.Array:
        return jax.lax.map(self.at_layer, jnp.arange(self.shape[0])).astype(jnp.float32)

    def stored_pieces(self, read: Reader) -> Iterator[np.ndarray]:
        for layer in range(self.shape[0]):
            yield from read(self.at_layer(layer))


def take_layers(stacks: Any, index: jax.Array | int) -> Any:
    """One layer, or an array of them, copied out of every stack in a pytree."""

    def take(stack: Any) -> Any:
        if isinstance(stack, Mixed):
            return stack.at_layer(index)
        return stack[index] if np.ndim(index) else jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)

    return jax.tree.map(take, stacks, is_leaf=lambda node: isinstance(node, Mixed))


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


def rows_of(weight: Any, start: jax.Array | int, count: int) -> Any:
    """Consecutive rows of a matrix, in the form that it has."""
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, count), weight)


def slice_rows(weight: Weight, start: jax.Array | int, count: int) -> jax.Array:
    """Consecutive rows of a matrix, as an ordinary array."""
    return dense(rows_of(weight, start, count), weight.dtype)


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
