"""Which slots of a packed row see which."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# The score of a key that cannot be seen. It is finite, so that a wholly hidden block gives no NaN.
MASK_VALUE = -1e30


class Mask(NamedTuple):
    """Slot `i` sees slot `j` when `j <= i < end[j]` and their positions are less than `window` apart."""

    end: jax.Array  # [R, T]
    positions: jax.Array  # [R, T]
    window: jax.Array | None = None

    def row(self, index: jax.Array) -> "Mask":
        return Mask(self.end[index], self.positions[index], self.window)

    def padded(self, extra: int) -> "Mask":
        """With `extra` more slots, each seeing only itself."""
        rows, length = self.end.shape
        alone = jnp.broadcast_to(jnp.arange(length, length + extra, dtype=self.end.dtype) + 1, (rows, extra))
        return Mask(jnp.concatenate([self.end, alone], 1), jnp.pad(self.positions, ((0, 0), (0, extra))), self.window)

    def between(self, query: jax.Array | int, queries: int, key: jax.Array | int, keys: int) -> jax.Array:
        """Visibility [..., queries, keys] between the runs of slots that start at `query` and at `key`."""

        def run(x: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, size, axis=-1)

        i, j = query + jnp.arange(queries)[:, None], key + jnp.arange(keys)
        visible = (j <= i) & (i < run(self.end, key, keys)[..., None, :])
        if self.window is None:
            return visible
        distance = run(self.positions, query, queries)[..., None] - run(self.positions, key, keys)[..., None, :]
        return visible & (distance < self.window)

    def within_blocks(self, size: int) -> jax.Array:
        """Visibility [R x blocks, size, size] of each block of `size` slots to itself."""
        starts = jnp.arange(self.end.shape[1]) // size * size
        blocks = Mask((self.end - starts).reshape(-1, size), self.positions.reshape(-1, size), self.window)
        return blocks.between(0, size, 0, size)

    def visible_blocks(self, size: int) -> tuple[jax.Array, jax.Array]:
        """For blocks of queries and of keys [R, blocks, blocks]: whether some keys may be seen, and whether all are."""
        end, positions = (x.reshape(len(x), -1, size) for x in (self.end, self.positions))
        keys = jnp.arange(end.shape[1]) * size
        queries = keys[:, None]
        some = (keys <= queries) & (end.max(-1)[:, None] > queries)
        whole = (keys < queries) & (end.min(-1)[:, None] >= queries + size)
        if self.window is not None:
            some &= positions.min(-1)[:, :, None] - positions.max(-1)[:, None] < self.window
            whole &= positions.max(-1)[:, :, None] - positions.min(-1)[:, None] < self.window
        return some, whole
