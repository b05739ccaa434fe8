"""Attention over packed rows, made of calls to a fused kernel that knows only a causal flag and a bias.

A row is cut into tiles. A causal call takes each tile against itself, with the mask as a bias, and for rows of one
tile that is all. In a longer row, each tile then meets the earlier tiles that it can see, and the results are merged
by their log-sum-exp. A pair that is wholly visible needs no bias, and a pair that is wholly hidden is skipped. So any
forest and any window work, and nothing grows with the square of the row's length.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.attention import over_pairs, put
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP

TILE = 4096  # The most slots in a tile. A larger one needs fewer merges, and a larger bias.
_FORWARD_TILES = (
    16  # The most in one call. The backward pass takes one, since its workspace is up to a gigabyte a tile.
)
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


def _on_diagonal(call: Callable[..., Any], most: int, mask: Mask, *arrays: jax.Array) -> Any:
    """Each tile against itself. If long rows have more than `most` tiles, they go one at a time, to save memory."""
    q, k, v, *more = arrays
    size = q.shape[1]
    if len(q) <= max(most, len(mask.end)):
        return call(q, k, v, _bias(mask.within_blocks(size), q), *more, causal=True)

    def one_tile(number: jax.Array) -> Any:
        row, place = jnp.divmod(number, len(q) // len(mask.end))
        bias = _bias(mask.row(row).between(place * size, size, place * size, size), q)
        results = call(*_tiles_at(number, q, k, v), bias, *_tiles_at(number, *more), causal=True)
        return tuple(each[0].astype(jnp.float32) for each in results)

    return jax.lax.map(one_tile, jnp.arange(len(q)))


def _over_earlier_tiles(step: Callable[..., Any], carry: Any, mask: Mask, q: jax.Array) -> Any:
    """Fold `step(carry, query tile, key tile, bias)` over the pairs off the diagonal in which something is visible."""
    size = q.shape[1]
    some, whole = mask.visible_blocks(size)
    with jax.named_scope("whole_tiles"):
        carry = over_pairs(lambda carry, i, j, _: step(carry, i, j, None), carry, mask, whole)
    with jax.named_scope("masked_tiles"):
        partly = jnp.tril(some & ~whole, -1)
        return over_pairs(lambda carry, i, j, visible: step(carry, i, j, _bias(visible, q)), carry, mask, partly)


def _tiles_at(index: jax.Array, *stacks: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(stack, index) for stack in stacks]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: FusedKernel, q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, mask: Mask) -> jax.Array:
    return _forward(kernel, q, k, v, sinks, mask)[0]


def _forward(kernel: FusedKernel, q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, mask: Mask) -> Any:
    def merge(carry: Any, i: jax.Array, j: jax.Array, bias: jax.Array | None) -> Any:
        out, log_total = carry
        (more,), (log_more,) = kernel.forward(*_tiles_at(i, q), *_tiles_at(j, k, v), bias, causal=False)
        log_both = jnp.logaddexp(log_total[i], log_more)
        share = jnp.exp(log_more - log_both).T[..., None]  # Exactly 0 for a query that sees nothing in this tile.
        return put(out, i, (1 - share) * out[i] + share * more), put(log_total, i, log_both)

    out, log_total = _on_diagonal(kernel.forward, _FORWARD_TILES, mask, q, k, v)
    if len(q) > len(mask.end):
        out, log_total = _over_earlier_tiles(merge, (out.astype(jnp.float32), log_total), mask, q)
    if sinks is not None:  # A sink is one more key, whose value is zero.
        out, log_total = out * jax.nn.sigmoid(log_total - sinks).mT[..., None], jnp.logaddexp(log_total, sinks)
    out, log_total = checkpoint_name((out.astype(q.dtype), log_total), KEEP)
    return out, (q, k, v, sinks, mask, out, log_total)


def _backward(kernel: FusedKernel, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    """Given the whole row's log-sum-exp and output, the kernel gives each pair's exact share of the gradients."""
    q, k, v, sinks, mask, out, log_total = saved

    def add(sums: Any, i: jax.Array, j: jax.Array, bias: jax.Array | None) -> Any:
        inputs = (*_tiles_at(i, q), *_tiles_at(j, k, v), bias, *_tiles_at(i, log_total, out, d_out))
        parts = kernel.backward(*inputs, causal=False)
        return tuple(
            put(total, at, total[at] + part[0]) for total, at, part in zip(sums, (i, j, j), parts, strict=True)
        )

    gradients = _on_diagonal(kernel.backward, 1, mask, q, k, v, log_total, out, d_out)
    if len(q) > len(mask.end):
        gradients = _over_earlier_tiles(add, gradients, mask, q)
    d_sinks = None
    if sinks is not None:
        mean = (d_out.astype(jnp.float32) * out).sum(-1).mT
        d_sinks = -(jnp.exp(sinks - log_total) * mean).sum(-1, keepdims=True)
    return (*(each.astype(q.dtype) for each in gradients), d_sinks, None)


_attend.defvjp(_forward, _backward)
