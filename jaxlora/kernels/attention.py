"""Portable attention. Packed rows go a pair of blocks at a time, and pairs in which nothing is visible are skipped.

Memory is linear in the row's length. The loops' lengths depend on the data, and an accelerator stops the host at each
trip of such a loop. So there the pairs go in rounds of a fixed length, and a row of the usual length is one round.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.indices import indices_of
from jaxlora.kernels.mask import MASK_VALUE, Mask
from jaxlora.kernels.matmul import KEEP

_ROUND = 36  # The most pairs in a round: those of a row of eight blocks.


def capped(scores: jax.Array, softcap: float | None) -> jax.Array:
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


def cap_slope(capped_scores: jax.Array, softcap: float) -> jax.Array:
    """The derivative of `capped`, from its result. It is zero for a score that was then masked."""
    return 1 - jnp.maximum(capped_scores / softcap, -1) ** 2


def attend_in_blocks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    sinks: jax.Array | None = None,
    softcap: float | None = None,
    *,
    block: int,
    in_rounds: bool = False,
) -> jax.Array:
    """Scaled queries [R, T, heads, d] against keys and values [R, T, key heads, d]."""
    rows, length, heads, width = q.shape
    key_heads = k.shape[2]
    size = min(block, length)
    extra = -length % size
    per_row = (length + extra) // size

    def split(x: jax.Array) -> jax.Array:
        """[blocks, key heads, group x size, d]: the queries that share a key head go through one product."""
        x = jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))).reshape(rows * per_row, size, -1, width)
        return x.swapaxes(1, 2).reshape(rows * per_row, key_heads, -1, width)

    if sinks is not None:
        sinks = jnp.repeat(jnp.repeat(sinks, size, 1), per_row, 0).reshape(rows * per_row, key_heads, -1, 1)
    out = _attend(split(q), split(k), split(v), sinks, mask.padded(extra), size, in_rounds, softcap)
    out = out.reshape(rows * per_row, heads, size, width).swapaxes(1, 2)
    return out.reshape(rows, -1, heads, width)[:, :length]


def over_pairs(step: Callable[..., Any], start: Any, mask: Mask, chosen: jax.Array, in_rounds: bool = False) -> Any:
    """Fold `step(carry, query block, key block, visible [size, size])` over the `chosen` [R, blocks, blocks] pairs.

    The last round is filled up with pairs in which nothing is visible.
    """
    rows, per_row, _ = chosen.shape
    size, in_row = mask.end.shape[1] // per_row, per_row * (per_row + 1) // 2 if mask.reach is None else per_row**2
    at_once = min(in_row, _ROUND) if in_rounds else 1
    most_rounds, count = -(-rows * in_row // at_once), chosen.sum()
    pairs = indices_of(chosen, most_rounds * at_once)

    def one_pair(n: jax.Array, carry: Any) -> Any:
        query, key = jnp.divmod(pairs[n], per_row)
        row = query // per_row
        visible = mask.row(row).between(query % per_row * size, size, key * size, size)
        return step(carry, query, row * per_row + key, visible & (n < count) if in_rounds else visible)

    def one_round(number: jax.Array, carry: Any) -> Any:
        return jax.lax.fori_loop(0, at_once, lambda n, carry: one_pair(number * at_once + n, carry), carry)

    if not in_rounds:
        return jax.lax.fori_loop(0, count, one_pair, start)
    with jax.named_scope("pair_rounds"):
        return jax.lax.fori_loop(
            0, most_rounds if 1 in (most_rounds, in_row) else -(-count // at_once), one_round, start
        )


def product(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = "highest" if b.dtype == jnp.float32 else None
    return jnp.einsum(equation, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array, softcap: float | None) -> jax.Array:
    scores = capped(product("hqd,hkd->hqk", q, k), softcap)
    return jnp.where(jnp.tile(visible, (q.shape[1] // len(visible), 1)), scores, MASK_VALUE)


def put(stack: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, value, index, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def _attend(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, mask: Mask, size: int, in_rounds: bool, softcap: Any
) -> Any:
    def step(carry: Any, i: jax.Array, j: jax.Array, visible: jax.Array) -> Any:
        out, running_max, total = carry
        scores = _scores(q[i], k[j], visible, softcap)
        new_max = jnp.maximum(running_max[i], scores.max(-1, keepdims=True))
        # What a query gathered while it saw nothing fades to zero at its first real score.
        rescale, weights = jnp.exp(running_max[i] - new_max), jnp.exp(scores - new_max)
        return (
            put(out, i, out[i] * rescale + product("hqk,hkd->hqd", weights, v[j])),
            put(running_max, i, new_max),
            put(total, i, total[i] * rescale + weights.sum(-1, keepdims=True)),
        )

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    softmax = (column + MASK_VALUE, column) if sinks is None else (sinks, column + 1)
    start = (jnp.zeros(q.shape, jnp.float32), *softmax)
    out, running_max, total = over_pairs(step, start, mask, mask.visible_blocks(size)[0], in_rounds)
    out, log_total = checkpoint_name(((out / total).astype(q.dtype), running_max + jnp.log(total)), KEEP)
    return out, (q, k, v, sinks, mask, out, log_total)


def _backward(size: int, in_rounds: bool, softcap: float | None, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, sinks, mask, out, log_total = saved
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def step(carry: Any, i: jax.Array, j: jax.Array, visible: jax.Array) -> Any:
        dq, dk, dv = carry
        scores = _scores(q[i], k[j], visible, softcap)
        weights = jnp.exp(scores - log_total[i])
        d_scores = weights * (product("hqd,hkd->hqk", d_out[i], v[j]) - mean[i])
        if softcap is not None:
            d_scores *= cap_slope(scores, softcap)
        return (
            put(dq, i, dq[i] + product("hqk,hkd->hqd", d_scores, k[j])),
            put(dk, j, dk[j] + product("hqk,hqd->hkd", d_scores, q[i])),
            put(dv, j, dv[j] + product("hqk,hqd->hkd", weights, d_out[i])),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
    gradients = over_pairs(step, zeros, mask, mask.visible_blocks(size)[0], in_rounds)
    d_sinks = None if sinks is None else -jnp.exp(sinks - log_total) * mean
    return (*(gradient.astype(q.dtype) for gradient in gradients), d_sinks, None)


_attend.defvjp(_forward, _backward)
