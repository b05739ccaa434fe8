"""An affine recurrence over the N chunks of a row, in a loop of fixed length, and picks that add in a fixed order."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

_UNROLL = 8


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest" if a.dtype == jnp.float32 else None)


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for a few large entries. Its gradient is a product, and not a scatter."""
    return _pick(len(x), x, index)


def spread_back(x: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """The transpose of `pick`: `count` entries, each the sum of those of x that have its `index`."""
    found = product(jax.nn.one_hot(index, count, dtype=x.dtype).T, jax.lax.collapse(x, 1))
    return found.reshape(count, *x.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pick(count: int, x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


_pick.defvjp(
    lambda count, x, index: (_pick(count, x, index), index),
    lambda count, index, d_y: (spread_back(d_y, index, count), None),
)


def along_trees(maps: jax.Array, offsets: jax.Array, source: jax.Array) -> jax.Array:
    """The states, where states[n] = maps[n] states[source[n]] + offsets[n], source[n] < n, and states[0] is zero."""

    def enter(states: jax.Array, n: jax.Array, two_maps: jax.Array, above: jax.Array) -> jax.Array:
        found = _two(states, n) + product(two_maps, pick(states, above))
        return jax.lax.dynamic_update_slice_in_dim(states, found, n, 0, allow_negative_indices=False)

    return _by_twos(enter, offsets + product(maps, pick(offsets, source)), maps, source, reverse=False)


def along_trees_transposed(maps: jax.Array, d_states: jax.Array, source: jax.Array) -> jax.Array:
    """The gradient of the `offsets` of `along_trees`."""

    def leave(d_states: jax.Array, n: jax.Array, two_maps: jax.Array, above: jax.Array) -> jax.Array:
        passed, is_shared = product(two_maps.mT, _two(d_states, n)), above[0] == above[1]
        # If both go to one place, the first takes their sum, and the second is dropped.
        passed += jnp.where(is_shared, passed[::-1], 0)
        places = jnp.where(is_shared & (jnp.arange(2) == 1), len(maps), above)
        return d_states.at[places].add(passed, unique_indices=True, wrap_negative_indices=False)

    start = d_states + spread_back(product(maps.mT, d_states), source, len(maps))
    return _by_twos(leave, start, maps, source, reverse=True)


def _two(x: jax.Array, n: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, n, 2, allow_negative_indices=False)


def _by_twos(
    step: Callable[..., jax.Array], x: jax.Array, maps: jax.Array, source: jax.Array, *, reverse: bool
) -> jax.Array:
    """Fold `step` over the chunks. It gets the maps from their sources' sources, so it can take two chunks at once."""
    maps, above = product(maps, pick(maps, source)), source[source]

    def trip(number: jax.Array, x: jax.Array) -> jax.Array:
        n = len(x) - 2 - 2 * number if reverse else 2 - len(x) % 2 + 2 * number
        return step(x, n, _two(maps, n), _two(above, n))

    # Chunks 0 and 1 need no trip, since they would read only zeros.
    if len(x) > 2:  # The barriers let the first and the last trip work in place too.
        x = jax.lax.fori_loop(0, (len(x) - 1) // 2, trip, jax.lax.optimization_barrier(x), unroll=_UNROLL)
    return jax.lax.optimization_barrier(x)
