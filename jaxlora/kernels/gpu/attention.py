"""Attention over packed rows, made of calls to a fused kernel that knows only a causal flag and a bias.

A row is cut into tiles. A causal call takes each tile against itself, with the mask as a bias, and for rows of one
tile that is all. A longer row goes a tile at a time. Each then meets the earlier tiles that it can see, and the
results are merged by their log-sum-exp. A pair that is wholly visible needs no bias, and a pair that is wholly hidden
is skipped. So any forest and any window work, and nothing grows with the square of the row's length. Where the
tokens of an image see each other, no call is causal, and a tile may also meet later ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.attention import put
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP

TILE = 4096  # The most slots in a tile. A larger one needs fewer merges, and a larger bias.
# With a bias and a length of 64 modulo 128, cuDNN's backward pass gives NaN where a log-sum-exp is below -88.7.
_GRAIN = 128
# cuDNN scales scores in a way that rounds, and overflows, when a whole row is hidden by any other kind of number.
_HIDING_BIAS = -(2.0**41)  # A power of two, and far below any real score.


class FusedKernel(NamedTuple):
    """Flash attention on q [N, T, heads, d], k and v [N, T, key heads, d], and a bias [N, 1, T, T] or None."""

    # (q, k, v, bias, causal=) -> the output, and each query's float32 log-sum-exp [N, heads, T].
    forward: Callable[..., tuple[jax.Array, jax.Array]]
    # (q, k, v, bias, log-sum-exp, output, its gradient, causal=) -> the gradients of q, k and v.
    backward: Callable[..., tuple[jax.Array, jax.Array, jax.Array]]


def tiling(length: int, tile: int = TILE) -> tuple[int, int]:
    """How many tiles a row is cut into, and their size."""
    count = -(-length // tile)
    return count, -(-length // (count * _GRAIN)) * _GRAIN


def attend_in_tiles(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: Any = None, *, kernel: FusedKernel, tile: int = TILE
) -> jax.Array:
    """Scaled queries [R, T, heads, d] against keys and values [R, T, key heads, d]."""
    rows, length = q.shape[:2]
    per_row, size = tiling(length, tile)
    extra = per_row * size - length
    tiles = (jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))).reshape(-1, size, *x.shape[2:]) for x in (q, k, v))
    sinks = None if sinks is None else jnp.repeat(sinks, per_row, 0)[..., None]
    return _attend(kernel, *tiles, sinks, mask.padded(extra)).reshape(rows, -1, *q.shape[2:])[:, :length]


def _bias(visible: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(visible, 0, _HIDING_BIAS).astype(like.dtype).reshape(-1, 1, *visible.shape[-2:])


def _bias_between(mask: Mask, q: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    """That of two tiles of one row, which are numbered through all the rows."""
    size, per_row = q.shape[1], len(q) // len(mask.end)
    return _bias(mask.row(query // per_row).between(query % per_row * size, size, key % per_row * size, size), q)


def _over_other_tiles(step: Callable[..., Any], carry: Any, mask: Mask, q: jax.Array, query: jax.Array) -> Any:
    """Fold `step(carry, key tile, bias)` over the other tiles of which the tile `query` sees something."""
    some, whole = mask.visible_blocks(q.shape[1])
    per_row = some.shape[1]

    def over(carry: Any, pairs: jax.Array, bias: Callable[[jax.Array], jax.Array | None]) -> Any:
        chosen = pairs.reshape(-1, per_row)[query]
        keys = query // per_row * per_row + jnp.flatnonzero(chosen, size=per_row)
        return jax.lax.fori_loop(0, chosen.sum(), lambda n, carry: step(carry, keys[n], bias(keys[n])), carry)

    with jax.named_scope("whole_tiles"):
        carry = over(carry, whole, lambda key: None)
    with jax.named_scope("masked_tiles"):
        return over(
            carry, some & ~whole & ~jnp.eye(per_row, dtype=bool), functools.partial(_bias_between, mask, q, query)
        )


def _tiles_at(index: jax.Array, *stacks: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(stack, index) for stack in stacks]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: FusedKernel, q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, mask: Mask) -> jax.Array:
    return _forward(kernel, q, k, v, sinks, mask)[0]


def _forward(kernel: FusedKernel, q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, mask: Mask) -> Any:
    def one_tile(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        (own,) = _tiles_at(i, q)

        def merge(carry: Any, j: jax.Array, bias: jax.Array | None) -> Any:
            (out, log_total), (more, log_more) = carry, kernel.forward(own, *_tiles_at(j, k, v), bias, causal=False)
            log_both = jnp.logaddexp(log_total, log_more)
            share = jnp.exp(log_more - log_both).mT[..., None]  # Exactly 0 for a query that sees nothing in this tile.
            return (1 - share) * out + share * more, log_both

        out, log_total = kernel.forward(
            own, *_tiles_at(i, k, v), _bias_between(mask, q, i, i), causal=mask.reach is None
        )
        out, log_total = _over_other_tiles(merge, (out.astype(jnp.float32), log_total), mask, q, i)
        return out[0].astype(q.dtype), log_total[0]

    if len(q) == len(mask.end):
        out, log_total = kernel.forward(q, k, v, _bias(mask.within_blocks(q.shape[1]), q), causal=mask.reach is None)
    else:
        out, log_total = jax.lax.map(one_tile, jnp.arange(len(q)))
    if sinks is not None:  # A sink is one more key, whose value is zero.
        out, log_total = out * jax.nn.sigmoid(log_total - sinks).mT[..., None], jnp.logaddexp(log_total, sinks)
    out, log_total = checkpoint_name((out.astype(q.dtype), log_total), KEEP)
    return out, (q, k, v, sinks, mask, out, log_total)


def _backward(kernel: FusedKernel, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    """Given the whole row's log-sum-exp and output, the kernel gives each pair's exact share of the gradients."""
    q, k, v, sinks, mask, out, log_total = saved

    def one_tile(sums: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        own, *results = _tiles_at(i, q, log_total, out, d_out)

        def add(carry: Any, j: jax.Array, bias: jax.Array | None, causal: bool = False) -> Any:
            d_q, *d_keys = kernel.backward(own, *_tiles_at(j, k, v), bias, *results, causal=causal)
            sums = [put(total, j, total[j] + part[0]) for total, part in zip(carry[0], d_keys, strict=True)]
            return sums, carry[1] + d_q[0]

        carry = add(
            (sums, jnp.zeros(q.shape[1:], jnp.float32)), i, _bias_between(mask, q, i, i), causal=mask.reach is None
        )
        sums, d_q = _over_other_tiles(add, carry, mask, q, i)
        return sums, d_q.astype(q.dtype)

    if len(q) == len(mask.end):
        bias = _bias(mask.within_blocks(q.shape[1]), q)
        gradients = kernel.backward(q, k, v, bias, log_total, out, d_out, causal=mask.reach is None)
    else:
        (d_k, d_v), d_q = jax.lax.scan(one_tile, [jnp.zeros(k.shape, jnp.float32)] * 2, jnp.arange(len(q)))
        gradients = d_q, d_k, d_v
    d_sinks = None
    if sinks is not None:
        mean = (d_out.astype(jnp.float32) * out).sum(-1).mT
        d_sinks = -(jnp.exp(sinks - log_total) * mean).sum(-1, keepdims=True)
    return (*(each.astype(q.dtype) for each in gradients), d_sinks, None)


_attend.defvjp(_forward, _backward)
