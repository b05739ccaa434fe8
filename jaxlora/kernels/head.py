"""Labels' log-probabilities under a frozen head, without ever holding all the logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.attention import cap_slope, capped, put
from jaxlora.kernels.mask import MASK_VALUE
from jaxlora.kernels.matmul import matmul
from jaxlora.kernels.weights import Weight, slice_rows, take_rows

Times = Callable[[jax.Array, bool], jax.Array]  # x times a matrix or, if true, times its transpose, in float32.
Multiplier = Callable[[Weight, jax.Array, int], Times]  # For the rows of a weight from a start, so many of them.


def times_rows(weight: Weight, start: jax.Array, count: int) -> Times:
    rows = slice_rows(weight, start, count)

    def times(x: jax.Array, transposed: bool) -> jax.Array:
        return matmul(x, rows.T, jnp.float32) if transposed else matmul(x.astype(rows.dtype), rows, jnp.float32)

    return times


def _even_block(vocabulary: int, most: int) -> int:
    """A block of at most `most` entries, such that the last one overlaps the one before by little."""
    blocks = -(-vocabulary // most)
    return min(-(-vocabulary // (blocks * 128)) * 128, most, vocabulary)


def _over_vocabulary(
    multiplier: Multiplier,
    block: int,
    softcap: float | None,
    weight: Weight,
    states: jax.Array,
    labels: jax.Array,
    chunks: jax.Array,
    left_out: jax.Array | None,
    *,
    with_grads: bool,
) -> tuple[jax.Array, Any]:
    """Log-probabilities by a running softmax over blocks of the vocabulary, each block read once for all chunks.

    `with_grads` adds each label's gradient with respect to its state, taken while the logits are at hand.
    """
    vocabulary = weight.shape[0]
    block = _even_block(vocabulary, block)

    def over_chunks(b: jax.Array, sums: Any) -> Any:
        start = jnp.minimum(b * block, vocabulary - block)
        times = multiplier(weight, start, block)

        def add(n: jax.Array, sums: Any) -> Any:
            running_max, total, expected = sums
            logits = capped(times(states[n], True), softcap)
            if vocabulary % block:  # The last block reaches back into the one before.
                logits = jnp.where(start + jnp.arange(block) >= b * block, logits, MASK_VALUE)
            if left_out is not None:
                logits = jnp.where(jax.lax.dynamic_slice_in_dim(left_out, start, block), MASK_VALUE, logits)
            new_max = jnp.maximum(running_max[n], logits.max(-1, keepdims=True))
            rescale, shares = jnp.exp(running_max[n] - new_max), jnp.exp(logits - new_max)
            if with_grads:
                d_logits = shares if softcap is None else shares * cap_slope(logits, softcap)
                expected = put(expected, n, expected[n] * rescale + times(d_logits, False))
            total = put(total, n, total[n] * rescale + shares.sum(-1, keepdims=True))
            return put(running_max, n, new_max), total, expected

        with jax.named_scope("label_chunks"):
            return jax.lax.fori_loop(0, chunks, add, sums)

    ones = jnp.ones((*labels.shape, 1), jnp.float32)  # The first block scales this to 0; skipped chunks keep it.
    empty = (ones * MASK_VALUE, ones, jnp.zeros(states.shape, jnp.float32) if with_grads else None)
    largest, total, expected = jax.lax.fori_loop(0, -(-vocabulary // block), over_chunks, empty)
    wanted = take_rows(weight, labels).astype(jnp.float32)
    own_logits = capped((wanted * states).sum(-1), softcap)
    logprobs = own_logits - largest[..., 0] - jnp.log(total[..., 0])
    if softcap is not None:
        wanted *= cap_slope(own_logits, softcap)[..., None]
    return logprobs, (wanted - expected / total).astype(states.dtype) if with_grads else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def label_logprobs(
    multiplier: Multiplier,
    block: int,
    softcap: float | None,
    weight: Weight,
    states: jax.Array,
    labels: jax.Array,
    chunks: jax.Array,
    left_out: jax.Array | None,
) -> jax.Array:
    """[N, size] for states [N, size, hidden], of which the first `chunks` count, in blocks of the vocabulary.

    The tokens that are `left_out` [vocabulary] add nothing to the softmax's denominator.
    """
    return _over_vocabulary(multiplier, block, softcap, weight, states, labels, chunks, left_out, with_grads=False)[0]


def _backward(*arguments: Any) -> tuple[Any, ...]:
    *_, input_grads, d_logprobs = arguments
    return None, (input_grads * d_logprobs[..., None]).astype(input_grads.dtype), None, None, None


label_logprobs.defvjp(functools.partial(_over_vocabulary, with_grads=True), _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def logits(multiplier: Multiplier, block: int, weight: Weight, states: jax.Array) -> jax.Array:
    """Float32 logits [size, vocabulary] of states [size, hidden]. The weight is read a block at a time."""
    vocabulary = weight.shape[0]
    block = _even_block(vocabulary, block)

    def write(b: jax.Array, found: jax.Array) -> jax.Array:
        start = jnp.minimum(b * block, vocabulary - block)
        return jax.lax.dynamic_update_slice_in_dim(found, multiplier(weight, start, block)(states, True), start, 1)

    return jax.lax.fori_loop(0, -(-vocabulary // block), write, jnp.zeros((len(states), vocabulary), jnp.float32))


def _logits_backward(multiplier: Multiplier, block: int, saved: Any, d_logits: jax.Array) -> tuple[None, jax.Array]:
    (weight, states), vocabulary = saved, d_logits.shape[1]
    block = _even_block(vocabulary, block)

    def add(b: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(b * block, vocabulary - block)
        own = jax.lax.dynamic_slice_in_dim(d_logits, start, block, 1)
        return total + multiplier(weight, start, block)(
            jnp.where(start + jnp.arange(block) >= b * block, own, 0), False
        )

    total = jax.lax.fori_loop(0, -(-vocabulary // block), add, jnp.zeros(states.shape, jnp.float32))
    return None, total.astype(states.dtype)


logits.defvjp(lambda *arguments: (logits(*arguments), arguments[2:]), _logits_backward)
