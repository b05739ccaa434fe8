"""Which slots of a packed row see which."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

# The score of a key that cannot be seen. It is finite, so that a wholly hidden block gives no NaN.
MASK_VALUE = -1e30


@struct.dataclass
class Chosen:
    """For sparse attention: which groups of `size` consecutive positions each query sees, with a bit for each."""

    bits: jax.Array  # [R, queries, bytes], the lowest bit first
    size: int = struct.field(pytree_node=False)

    def map(self, change: Callable[[jax.Array], jax.Array]) -> "Chosen":
        return Chosen(change(self.bits), self.size)

    def includes(self, positions: jax.Array) -> jax.Array:
        """Whether each query has chosen the keys at `positions` [..., keys], as [..., queries, keys]."""
        byte, bit = jnp.divmod(positions[..., None, :] // self.size, 8)
        return jnp.take_along_axis(self.bits, byte, -1, mode="clip") >> bit & 1 == 1


class Mask(NamedTuple):
    """Slot `i` sees slot `j` when `j <= i < end[j]` and their positions are less than `window` apart."""

    end: jax.Array  # [R, T]
    positions: jax.Array  # [R, T]
    window: jax.Array | None = None
    chosen: Chosen | None = None  # Slot `i` must also have chosen the position of slot `j`.
    reach: jax.Array | None = None  # [R, T]: `j <= reach[i]` replaces `j <= i`, so an image's tokens see each other.

    def row(self, index: jax.Array) -> "Mask":
        chosen = self.chosen and self.chosen.map(lambda bits: bits[index])
        reach = None if self.reach is None else self.reach[index]
        return Mask(self.end[index], self.positions[index], self.window, chosen, reach)

    def padded(self, extra: int) -> "Mask":
        """With `extra` more slots, each seeing only itself."""
        rows, length = self.end.shape
        alone = jnp.broadcast_to(jnp.arange(length, length + extra, dtype=self.end.dtype) + 1, (rows, extra))
        room = (0, 0), (0, extra)
        chosen = self.chosen and self.chosen.map(lambda bits: jnp.pad(bits, (*room, (0, 0)), constant_values=1))
        reach = None if self.reach is None else jnp.concatenate([self.reach, alone - 1], 1)
        return Mask(jnp.concatenate([self.end, alone], 1), jnp.pad(self.positions, room), self.window, chosen, reach)

    def between(self, query: jax.Array | int, queries: int, key: jax.Array | int, keys: int) -> jax.Array:
        """Visibility [..., queries, keys] between the runs of slots that start at `query` and at `key`."""

        def run(x: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, size, axis=-1)

        i, j = query + jnp.arange(queries)[:, None], key + jnp.arange(keys)
        last = i if self.reach is None else run(self.reach, query, queries)[..., None]
        visible = (j <= last) & (i < run(self.end, key, keys)[..., None, :])
        if self.chosen is not None:
            own = self.chosen.map(lambda bits: jax.lax.dynamic_slice_in_dim(bits, query, queries, axis=-2))
            visible &= own.includes(run(self.positions, key, keys))
        if self.window is None:
            return visible
        distance = run(self.positions, query, queries)[..., None] - run(self.positions, key, keys)[..., None, :]
        return visible & (distance < self.window)

    def within_blocks(self, size: int) -> jax.Array:
        """Visibility [R x blocks, size, size] of each block of `size` slots to itself."""
        starts = jnp.arange(self.end.shape[1]) // size * size
        chosen = self.chosen and self.chosen.map(lambda bits: bits.reshape(-1, size, bits.shape[-1]))
        end, reach = (None if x is None else (x - starts).reshape(-1, size) for x in (self.end, self.reach))
        assert end is not None
        return Mask(end, self.positions.reshape(-1, size), self.window, chosen, reach).between(0, size, 0, size)

    def visible_blocks(self, size: int) -> tuple[jax.Array, jax.Array]:
        """For blocks of queries and of keys [R, blocks, blocks]: whether some keys may be seen, and whether all are."""
        end, positions = (x.reshape(len(x), -1, size) for x in (self.end, self.positions))
        keys = jnp.arange(end.shape[1]) * size
        queries = keys[:, None]
        last = queries if self.reach is None else self.reach.reshape(end.shape).max(-1, keepdims=True)
        some = (keys <= last) & (end.max(-1)[:, None] > queries)
        whole = (keys < queries) & (end.min(-1)[:, None] >= queries + size)
        if self.window is not None:
            some &= positions.min(-1)[:, :, None] - positions.max(-1)[:, None] < self.window
            whole &= positions.max(-1)[:, :, None] - positions.min(-1)[:, None] < self.window
        return some, whole if self.chosen is None else jnp.zeros_like(whole)
