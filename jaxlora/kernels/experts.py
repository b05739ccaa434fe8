"""Products with the matrices of experts, whose cost follows the experts that the tokens use.

Each (token, expert) pair gets a slot. The slots are sorted by expert and cut into tiles, so that a tile has one expert.
There is room for every pair however the tokens are routed, so none is dropped. `jax.lax.ragged_dot` is not used,
because XLA gives it scratch memory for every token times every expert.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.kernels.matmul import matmul
from jaxlora.kernels.weights import Weight, dense

Span = tuple[Any, Any]  # The first tile, and one past the last.


class Tiles(NamedTuple):
    """Where the pairs of N tokens and their k groups lie. A group is an expert, or one row's copy of an expert."""

    slot: jax.Array  # [N, k]: each pair's slot.
    pair: jax.Array  # [tiles, size]: the pair in each slot, or N x k for an empty one.
    group: jax.Array  # [tiles]
    used: jax.Array  # The tiles after this many are empty.


def sort_into_tiles(groups: jax.Array, count: int, size: int) -> Tiles:
    """Lay out `groups` [N, k], which are numbers below `count`, in tiles of `size` slots."""
    flat, pairs = groups.ravel(), groups.size
    tiles = min(pairs, (pairs + count * (size - 1)) // size)
    order = jnp.argsort(flat, stable=True).astype(jnp.int32)
    ordered = flat[order]
    starts = jnp.searchsorted(ordered, jnp.arange(count + 1), method="compare_all")
    needed = -(-jnp.diff(starts) // size)
    ends = jnp.cumsum(needed)
    slots = ((ends - needed) * size - starts[:-1])[ordered] + jnp.arange(pairs)
    return Tiles(
        jnp.zeros_like(slots).at[order].set(slots, unique_indices=True).reshape(groups.shape),
        jnp.full(tiles * size, pairs).at[slots].set(order, unique_indices=True).reshape(tiles, size),
        jnp.minimum(jnp.searchsorted(ends, jnp.arange(tiles), side="right", method="compare_all"), count - 1),
        ends[-1],
    )


def dispatch(x: jax.Array, tiles: Tiles) -> jax.Array:
    """Tokens [N, width] in their slots [tiles, size, width]."""
    return _take(x, tiles.pair // tiles.slot.shape[1], tiles.slot)


def collect(y: jax.Array, tiles: Tiles) -> jax.Array:
    """Slots [tiles, size, width] by token [N, k, width]."""
    return _take(jax.lax.collapse(y, 0, 2), tiles.slot, tiles.pair.reshape(-1, 1))


def _rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _take(x: jax.Array, index: jax.Array, readers: jax.Array) -> jax.Array:
    """`x[index]`. `readers` says where each row went, so the gradient is a gather too, and adds in a fixed order."""
    return _rows(x, index)


_take.defvjp(
    lambda x, index, readers: (_rows(x, index), readers),
    lambda readers, d_y: (_rows(jax.lax.collapse(d_y, 0, 2), readers).sum(1), None, None),
)


def _over_tiles(
    at_once: int, matrices: Weight, x: jax.Array, chosen: jax.Array, span: Span, *, backward: bool
) -> jax.Array:
    at_once = min(at_once, len(x))

    def product(tile: jax.Array, number: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, number, keepdims=False), matrices)
        return matmul(tile, dense(own, x.dtype) if backward else dense(own, x.dtype).T)

    def fill(n: jax.Array, y: jax.Array) -> jax.Array:
        # The last few tiles may reach back into those before, which are then written twice with the same values.
        own, numbers = (jax.lax.dynamic_slice_in_dim(each, n * at_once, at_once) for each in (x, chosen))
        found = product(own[0], numbers[0])[None] if at_once == 1 else jax.vmap(product)(own, numbers)
        return jax.lax.dynamic_update_slice_in_dim(y, found, n * at_once, 0)

    empty = jnp.zeros((*x.shape[:2], matrices.shape[2 if backward else 1]), x.dtype)
    with jax.named_scope("expert_tiles"):
        return jax.lax.fori_loop(span[0] // at_once, -(-span[1] // at_once), fill, empty)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tiled_linear(at_once: int, matrices: Weight, x: jax.Array, chosen: jax.Array, span: Span) -> jax.Array:
    """Tile `i` of x [tiles, size, in] through the frozen matrix `chosen[i]` of [count, out, in].

    Tiles outside `span` may be left as zeros.
    """
    return _over_tiles(at_once, matrices, x, chosen, span, backward=False)


def _forward(at_once: int, matrices: Weight, x: jax.Array, *tiles: Any) -> tuple[jax.Array, Any]:
    return _over_tiles(at_once, matrices, x, *tiles, backward=False), (matrices, tiles)


def _backward(at_once: int, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    matrices, tiles = saved
    return None, _over_tiles(at_once, matrices, d_y, *tiles, backward=True), None, None


tiled_linear.defvjp(_forward, _backward)
