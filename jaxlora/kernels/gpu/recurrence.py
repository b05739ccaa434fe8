"""Affine recurrences over the N chunks of some rows, in loops of fixed length. Their gradients add in a fixed order.

`maps` and `offsets` are [N, heads, key, key] and [N, heads, key, value]. The states are kept for the backward pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.matmul import KEEP

_UNROLL = 16


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest" if a.dtype == jnp.float32 else None)


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for a few large entries, with zeros for -1. Its gradient is a product, and not a scatter."""
    return _pick(len(x), x, index)


def spread_back(x: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """The transpose of `pick`: `count` entries, each the sum of those of x that have its `index`."""
    return product(jax.nn.one_hot(index, count, dtype=x.dtype).T, x.reshape(len(x), -1)).reshape(count, *x.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pick(count: int, x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


_pick.defvjp(
    lambda count, x, index: (_pick(count, x, index), index),
    lambda count, index, d_y: (spread_back(d_y, index, count), None),
)


def _by_row(x: jax.Array, rows: int) -> jax.Array:
    return x.reshape(rows, -1, *x.shape[1:])


def _scan(rows: int, maps: jax.Array, offsets: jax.Array, *, reverse: bool = False) -> jax.Array:
    def step(state: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        return own[1] + product(own[0].mT if reverse else own[0], state), state

    inputs = [_by_row(x, rows).swapaxes(0, 1) for x in (maps, offsets)]
    states = jax.lax.scan(step, jnp.zeros_like(inputs[1][0]), inputs, reverse=reverse, unroll=_UNROLL)[1]
    return states.swapaxes(0, 1).reshape(offsets.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def along_rows(rows: int, maps: jax.Array, offsets: jax.Array) -> jax.Array:
    """The states, which are zero at the start of a row. After that, states[n + 1] = maps[n] states[n] + offsets[n]."""
    return _scan(rows, maps, offsets)


def _rows_forward(rows: int, maps: jax.Array, offsets: jax.Array) -> tuple[jax.Array, Any]:
    states = checkpoint_name(_scan(rows, maps, offsets), KEEP)
    return states, (maps, states)


def _rows_backward(rows: int, saved: Any, d_states: jax.Array) -> tuple[jax.Array, jax.Array]:
    maps, states = saved
    d_offsets = _scan(rows, maps, d_states, reverse=True)
    return product(d_offsets, states.mT), d_offsets


along_rows.defvjp(_rows_forward, _rows_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def along_trees(rows: int, maps: jax.Array, offsets: jax.Array, source: jax.Array) -> jax.Array:
    """The states, where states[n] = maps[n] states[source[n]] + offsets[n]. A source is earlier in its row, or -1."""
    return _trees_forward(rows, maps, offsets, source)[0]


def _nth(x: jax.Array, rows: int, n: jax.Array) -> jax.Array:
    """Each row's chunk `n`."""
    return jax.lax.dynamic_index_in_dim(_by_row(x, rows), n, 1, keepdims=False)


def _trees_forward(rows: int, maps: jax.Array, offsets: jax.Array, source: jax.Array) -> tuple[jax.Array, Any]:
    def enter(n: jax.Array, states: jax.Array) -> jax.Array:
        found = _nth(states, rows, n) + product(_nth(maps, rows, n), pick(states, _nth(source, rows, n)))
        return jax.lax.dynamic_update_index_in_dim(_by_row(states, rows), found, n, 1).reshape(states.shape)

    states = checkpoint_name(jax.lax.fori_loop(1, len(maps) // rows, enter, offsets, unroll=_UNROLL), KEEP)
    return states, (maps, states, source)


def _trees_backward(rows: int, saved: Any, d_states: jax.Array) -> tuple[Any, ...]:
    maps, states, source = saved
    last = len(maps) // rows - 1

    def leave(done: jax.Array, d_states: jax.Array) -> jax.Array:
        passed = product(_nth(maps, rows, last - done).mT, _nth(d_states, rows, last - done))
        places = _nth(source, rows, last - done)
        # Each row that has no source gets an index of its own past the end, where nothing is added.
        return d_states.at[jnp.where(places < 0, len(maps) + jnp.arange(rows), places)].add(passed, unique_indices=True)

    d_states = jax.lax.fori_loop(0, last, leave, d_states, unroll=_UNROLL)
    return product(d_states, pick(states, source).mT), d_states, None


along_trees.defvjp(_trees_forward, _trees_backward)
