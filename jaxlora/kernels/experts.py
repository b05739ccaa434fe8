"""Products with the matrices of experts, whose cost follows the experts that the tokens use.

Each (token, expert) pair gets a slot. The slots are sorted by expert and cut into tiles, so that a tile has one expert.
There is room for every pair however the tokens are routed, so none is dropped. `jax.lax.ragged_dot` is not used,
because XLA gives it scratch memory for every token times every expert.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.kernels.indices import rows_at
from jaxlora.kernels.matmul import matmul
from jaxlora.kernels.weights import Weight, dense, take_layers

Span = tuple[Any, Any]  # The first tile, and one past the last.


class Tiles(NamedTuple):
    """Where the pairs of N tokens and their k groups lie. A group is an expert, or one row's copy of an expert."""

    slot: jax.Array  # [N, k]: each pair's slot, or a number past the last for a pair that is not here.
    pair: jax.Array  # [tiles, size]: the pair in each slot, or N x k for an empty one.
    group: jax.Array | None  # [tiles], or None if there is a tile for each group, in order.
    used: Any  # The tiles after this many are empty.


# (frozen arrays, arrays with a gradient, tiles) -> what the pairs in those tiles add to each token [N, width].
Through = Callable[[Any, Any, Tiles], jax.Array]


class Halves(NamedTuple):
    """An expert's MLP. Each half takes kernels, the frozen arrays, a tile's group and that group's own arrays."""

    first: Callable[..., jax.Array]  # It also takes the tile's tokens.
    second: Callable[..., jax.Array]  # It also takes the result of the first, and the tokens' shares [size, 1].


class Routing(NamedTuple):
    """Pairs, sorted by group."""

    groups: jax.Array  # [N, k]: a pair whose group is past the last is left out.
    ranks: jax.Array  # [N, k]: how many pairs of its group come before each.
    order: jax.Array  # [N x k]: the pairs of the first group, then those of the second, and so on.
    starts: jax.Array  # [groups + 1]: where each group's pairs start in `order`.

    @classmethod
    def of(cls, groups: jax.Array, count: int) -> "Routing":
        order = jnp.argsort(groups.ravel(), stable=True).astype(jnp.int32)
        starts = (groups.ravel() < jnp.arange(count + 1)[:, None]).sum(-1, dtype=jnp.int32)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32), unique_indices=True)
        return cls(groups, places.reshape(groups.shape) - starts[groups], order, starts)

    def tiles_needed(self, size: int, skip: int = 0) -> jax.Array:
        """For each group, the tiles that hold its pairs after the first `skip`."""
        return -(-jnp.maximum(jnp.diff(self.starts) - skip, 0) // size)

    def tiles(self, size: int, number: int, first: Any = 0, skip: int = 0) -> Tiles:
        """Of the tiles of `tiles_needed`, so many from the `first` on."""
        needed = self.tiles_needed(size, skip)
        ends, own = jnp.cumsum(needed), first + jnp.arange(number)
        before = ends - needed
        group = jnp.minimum(jnp.searchsorted(ends, own, side="right", method="compare_all"), len(ends) - 1)
        slots = (before[self.groups] - first) * size + self.ranks - skip
        is_here = (self.ranks >= skip) & (slots >= 0) & (self.groups < len(ends))
        pairs = self._pairs(group, skip + (own - before[group]) * size, size)
        return Tiles(jnp.where(is_here, slots, number * size), pairs, group, ends[-1] - first)

    def first_tiles(self, size: int) -> Tiles:
        """A tile for each group, with its first pairs."""
        count = len(self.starts) - 1
        slots = jnp.where(self.ranks < size, self.groups * size + self.ranks, count * size)
        return Tiles(slots, self._pairs(jnp.arange(count), jnp.zeros(count, jnp.int32), size), None, count)

    def _pairs(self, group: jax.Array, rank: jax.Array, size: int) -> jax.Array:
        places = (self.starts[group] + rank)[:, None] + jnp.arange(size)
        return jnp.where(places < self.starts[group + 1, None], self.order[places], len(self.order))


def sort_into_tiles(groups: jax.Array, count: int, size: int) -> Tiles:
    """Lay out all of `groups` [N, k], which are numbers up to `count`, in tiles of `size` slots."""
    return Routing.of(groups, count).tiles(size, min(groups.size, (groups.size + count * (size - 1)) // size))


def dispatch(x: jax.Array, tiles: Tiles) -> jax.Array:
    """Tokens [N, width] in their slots [tiles, size, width]."""
    return _take(x, tiles.pair // tiles.slot.shape[1], tiles.slot)


def dispatch_pairs(values: jax.Array, tiles: Tiles) -> jax.Array:
    """A value for each pair [N, k], in its slot [tiles, size, 1]."""
    return _take(values.reshape(-1, 1), tiles.pair, tiles.slot.reshape(-1, 1))


def collect(y: jax.Array, tiles: Tiles) -> jax.Array:
    """Each token's sum [N, width] over its slots [tiles, size, width]."""
    return _add_rows(y, tiles.slot, tiles.pair // tiles.slot.shape[1])


def _summed_rows(y: jax.Array, readers: jax.Array) -> jax.Array:
    return rows_at(jax.lax.collapse(y, 0, 2), readers).sum(1)


# Each of these two is the other's transpose. So a gradient is a gather too, and adds in a fixed order.
_take = jax.custom_vjp(lambda x, index, readers: rows_at(x, index))
_take.defvjp(
    lambda x, index, readers: (rows_at(x, index), readers),
    lambda readers, d_y: (_summed_rows(d_y, readers), None, None),
)
_add_rows = jax.custom_vjp(lambda y, readers, index: _summed_rows(y, readers))
_add_rows.defvjp(
    lambda y, readers, index: (_summed_rows(y, readers), index), lambda index, d_x: (rows_at(d_x, index), None, None)
)


def _over_tiles(
    at_once: int, dtype: Any, matrices: Weight, x: jax.Array, chosen: jax.Array, span: Span, *, backward: bool
) -> jax.Array:
    at_once = -(-len(x) // -(-len(x) // at_once))  # Equal trips, so that the last overlaps little.

    def product(tile: jax.Array, number: jax.Array) -> jax.Array:
        own = take_layers(matrices, number)
        return matmul(tile, dense(own, x.dtype) if backward else dense(own, x.dtype).T, dtype)

    def fill(n: jax.Array, y: jax.Array) -> jax.Array:
        # The last few tiles may reach back into those before, which are then written twice with the same values.
        own, numbers = (jax.lax.dynamic_slice_in_dim(each, n * at_once, at_once) for each in (x, chosen))
        found = product(own[0], numbers[0])[None] if at_once == 1 else jax.vmap(product)(own, numbers)
        return jax.lax.dynamic_update_slice_in_dim(y, found, n * at_once, 0)

    empty = jnp.zeros((*x.shape[:2], matrices.shape[2 if backward else 1]), dtype)
    with jax.named_scope("expert_tiles"):
        return jax.lax.fori_loop(span[0] // at_once, -(-span[1] // at_once), fill, empty)


def tiled_linear(
    at_once: int, matrices: Weight, x: jax.Array, chosen: jax.Array, span: Span | None, out_dtype: Any = None
) -> jax.Array:
    """Tile `i` of x [tiles, size, in] through the frozen matrix `chosen[i]` of [count, out, in].

    If there is a `span`, the tiles outside it may be left as zeros.
    """
    return _tiled_linear(at_once, (x.dtype, out_dtype or x.dtype), matrices, x, chosen, span)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_linear(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


def _forward(at_once: int, dtypes: Any, matrices: Weight, x: jax.Array, chosen: jax.Array, span: Span | None) -> Any:
    y = _over_tiles(at_once, dtypes[1], matrices, x, chosen, span or (0, len(x)), backward=False)
    return y, (matrices, chosen, span)


def _backward(at_once: int, dtypes: Any, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    (matrices, chosen, span), d_y = saved, d_y.astype(dtypes[0])
    return (
        None,
        _over_tiles(at_once, d_y.dtype, matrices, d_y, chosen, span or (0, len(d_y)), backward=True),
        None,
        None,
    )


_tiled_linear.defvjp(_forward, _backward)
