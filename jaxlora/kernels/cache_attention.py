"""Portable attention of a few new tokens a row to the keys and values in a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.kernels.attention import capped, product
from jaxlora.kernels.mask import MASK_VALUE


class Cached(NamedTuple):
    """One layer's part of a cache, for N heads of keys.

    A layer's slots are cut into `blocks`. With one block, each head's slots lie together. With a block for each slot,
    the first slots of all the heads lie together, so that a matrix product can read those alone and in place.
    """

    keys: jax.Array  # [layers x blocks, N, slots in a block, d]
    values: jax.Array  # [layers x blocks, N, d, slots in a block]
    layer: Any
    visible: jax.Array  # [N, new tokens, the slots of the blocks that are to be read]
    filled: Any  # No slot from this one on is visible.
    blocks: int = 1

    def read(self, stack: jax.Array) -> jax.Array:
        """The blocks of the keys or the values that are to be read."""
        count = self.visible.shape[-1] // self.keys.shape[2]
        return jax.lax.dynamic_slice_in_dim(stack, self.layer * self.blocks, count)


Product = Callable[[jax.Array, Cached], jax.Array]


def scores(q: jax.Array, cached: Cached) -> jax.Array:
    """Float32 [N, group, slots] for queries [N, group, d].

    In latent attention, the values are also the rest of the keys, and the queries are that much wider.
    """
    keys, width = cached.read(cached.keys), cached.keys.shape[-1]
    q, rest = (q, None) if q.shape[-1] == width else jnp.split(q, [width], -1)
    found = product("ngd,snd->ngs", q, keys[:, :, 0]) if cached.blocks > 1 else product("ngd,nsd->ngs", q, keys[0])
    if rest is None:
        return found
    values = cached.read(cached.values)
    if cached.blocks > 1:
        return found + product("ngd,snd->ngs", rest, values[..., 0])
    return found + product("ngd,nds->ngs", rest, values[0])


def weighted_values(weights: jax.Array, cached: Cached) -> jax.Array:
    """Float32 [N, group, d] for weights [N, group, slots]."""
    values = cached.read(cached.values)
    if cached.blocks > 1:
        return product("ngs,snd->ngd", weights, values[..., 0])
    return product("ngs,nds->ngd", weights, values[0])


def attend(
    q: jax.Array,
    own: Cached,
    prompts: Cached | None,
    sinks: jax.Array | None,
    softcap: float | None,
    products: tuple[Product, Product] = (scores, weighted_values),
) -> jax.Array:
    """Queries [R, key heads, group, d] against each row's `own` keys and values, by these two `products`.

    With several new tokens a row, a group has the queries of all of them, with the tokens innermost.
    With `prompts`, the rows come in runs with one prompt, whose keys and values are read once for the run.
    """
    rows, heads, group, width = q.shape
    runs = 1 if prompts is None else prompts.keys.shape[1] // heads

    def by_prompt(x: jax.Array) -> jax.Array:
        return x.reshape(runs, rows // runs, heads, -1).swapaxes(1, 2).reshape(runs * heads, rows // runs * group, -1)

    def by_row(x: jax.Array) -> jax.Array:
        return x.reshape(runs, heads, rows // runs, -1).swapaxes(1, 2).reshape(rows * heads, group, -1)

    def masked(found: jax.Array, cached: Cached) -> jax.Array:
        tokens = cached.visible.shape[1]
        visible = cached.visible if tokens == 1 else jnp.tile(cached.visible, (1, group // tokens, 1))
        return jnp.where(visible, capped(found, softcap), MASK_VALUE)

    parts = [masked(products[0](q.reshape(-1, group, width), own), own)]
    if prompts is not None:
        parts.append(masked(by_row(scores(by_prompt(q), prompts)), prompts))
    weights = jax.nn.softmax(jnp.concatenate(parts if sinks is None else [*parts, sinks[..., None]], -1))
    weights, capacity = weights.astype(q.dtype), own.visible.shape[-1]
    out = products[1](weights[..., :capacity], own)
    if prompts is not None:
        out += by_row(weighted_values(by_prompt(weights[..., capacity : capacity + parts[1].shape[-1]]), prompts))
    return out.astype(q.dtype)
