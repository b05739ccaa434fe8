"""Experts on a CPU. One loop takes each tile through its expert's whole MLP, while the tile is in the cache.

The loop reads an expert's adapter where it lies, and stops after the last tile that holds a token.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.attention import put
from jaxlora.kernels.experts import Halves, Tiles
from jaxlora.kernels.indices import rows_at
from jaxlora.kernels.record import Kernels


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def tile_by_tile(kernels: Kernels, halves: Halves, frozen: Any, inputs: Any, tiles: Tiles) -> jax.Array:
    """What the tiles add to each token. `inputs` are arrays [groups, ...], the tokens [N, width] and shares [N, k]."""
    return _over_tiles(kernels, halves, frozen, inputs, tiles, keep=False)[0]


def _tile(inputs: Any, tiles: Tiles, number: Any) -> tuple[jax.Array, Any, Any]:
    """A tile's group, its places in the `inputs`, and its part of them."""
    (own, x, shares), group, pairs = inputs, jnp.asarray(tiles.group)[number], tiles.pair[number]
    places = jax.tree.map(lambda each: group % len(each), own), pairs // shares.shape[1], pairs
    own = jax.tree.map(lambda each, place: each[place], own, places[0])
    return group, places, (own, rows_at(x, places[1]), rows_at(shares.reshape(-1, 1), pairs))


def _add_rows(total: jax.Array, places: jax.Array, rows: jax.Array) -> jax.Array:
    return total.at[places].add(rows, mode="drop", wrap_negative_indices=False)


def _over_tiles(kernels: Kernels, halves: Halves, frozen: Any, inputs: Any, tiles: Tiles, *, keep: bool) -> Any:
    def through(number: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        group, places, (own, x, shares) = _tile(inputs, tiles, number)
        h = halves.first(kernels, frozen, group, own, x)
        return places[1], h, halves.second(kernels, frozen, group, own, h, shares)

    def add(number: jax.Array, carry: Any) -> Any:
        tokens, h, y = through(number)
        return _add_rows(carry[0], tokens, y.astype(jnp.float32)), put(carry[1], number, h) if keep else None

    _, h, y = jax.eval_shape(through, 0)
    kept = jnp.zeros((len(tiles.pair), *h.shape), h.dtype) if keep else None
    with jax.named_scope("expert_tiles"):
        total, kept = jax.lax.fori_loop(0, tiles.used, add, (jnp.zeros(inputs[1].shape, jnp.float32), kept))
    return total.astype(y.dtype), kept


def _forward(kernels: Kernels, halves: Halves, *arguments: Any) -> tuple[jax.Array, Any]:
    y, kept = _over_tiles(kernels, halves, *arguments, keep=True)
    return y, (*arguments, kernels.keep(kept))


def _backward(_: Kernels, halves: Halves, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    """Nothing reads the halves' results here, so their frozen products are not computed again."""
    frozen, inputs, tiles, kept = saved

    def add(number: jax.Array, totals: Any) -> Any:
        group, places, (own, x, shares) = _tile(inputs, tiles, number)
        first, second = (functools.partial(half, Kernels(), frozen, group) for half in halves)

        def both(own: Any, x: jax.Array, shares: jax.Array) -> jax.Array:
            return second(own, _as_kept(first(own, x), kept[number]), shares)

        d_own, d_x, d_shares = jax.vjp(both, own, x, shares)[1](rows_at(d_y, places[1]))
        d_own = jax.tree.map(lambda total, at, own: put(total, at, total[at] + own), totals[0], places[0], d_own)
        return (
            d_own,
            _add_rows(totals[1], places[1], d_x.astype(jnp.float32)),
            _add_rows(totals[2], places[2], d_shares),
        )

    own, x, shares = inputs
    zeros = jax.tree.map(jnp.zeros_like, own), jnp.zeros(x.shape, jnp.float32), jnp.zeros_like(shares.reshape(-1, 1))
    with jax.named_scope("expert_tiles"):
        d_own, d_x, d_shares = jax.lax.fori_loop(0, tiles.used, add, zeros)
    return None, (d_own, d_x.astype(x.dtype), d_shares.reshape(shares.shape)), None


tile_by_tile.defvjp(_forward, _backward)

# The value that was kept, with the gradient of the computation that gave it.
_as_kept = jax.custom_jvp(lambda computed, kept: kept)
_as_kept.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
