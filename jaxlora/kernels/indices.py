"""Finding entries of an array, in forms that take few kernels. Each kernel costs time to compile and to launch."""

import jax
import jax.numpy as jnp


def indices_of(mask: jax.Array, size: int, fill: int = 0) -> jax.Array:
    """As `jnp.flatnonzero`, with one sort in place of two running sums and a scatter."""
    places = jnp.where(mask.ravel(), jnp.arange(mask.size, dtype=jnp.int32), mask.size)
    places = jnp.pad(jax.lax.sort(places, is_stable=False), (0, max(size - mask.size, 0)), constant_values=mask.size)
    return jnp.where(places[:size] < mask.size, places[:size], fill)


def rows_at(x: jax.Array, index: jax.Array, fill: int = 0) -> jax.Array:
    """Rows of x, with `fill` for an index past the last."""
    return x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def first_largest(x: jax.Array) -> jax.Array:
    """As `x.argmax(-1)`, which a CPU works out one value at a time. A row with NaN gives some valid index."""
    places = jnp.arange(x.shape[-1], dtype=jnp.int32)
    return jnp.where(x == x.max(-1, keepdims=True), places, x.shape[-1] - 1).min(-1)
