"""Products of a few rows with a weight, as in decoding, where reading the weight is the whole cost."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlora.kernels.cpu.halved import Halved
from jaxlora.kernels.weights import Weight, dense

FEW_ROWS = 16
_CACHED = 2**21  # Weights to widen at a time, so that the product finds them in the cache.
_LANES, _TERMS = 8, 16  # The fastest found, on jax 0.10 and 0.12 alike.


def linear(x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] through a weight [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(weight, Halved):
        y = _one_through_halved(rows[0], weight) if len(rows) == 1 else _few_through_halved(rows, weight)
    elif len(rows) == 1 or weight.shape[0] <= FEW_ROWS:
        y = _row_products(rows, dense(weight, x.dtype), out_dtype)
    else:
        y = _swapped(_row_products(dense(weight, x.dtype), rows, out_dtype))
    return y.reshape(*x.shape[:-1], -1)


def _row_products(a: jax.Array, b: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum("ai,bi->ab", a, b, precision="highest", preferred_element_type=out_dtype)


def _swapped(y: jax.Array) -> jax.Array:
    """XLA repacks a product's second operand, so the weight goes first. The barrier stops it from swapping them."""
    return jax.lax.optimization_barrier(y).T


def _one_through_halved(x: jax.Array, weight: Halved) -> jax.Array:
    """Each weight is widened as it is read, so half as many bytes come from memory.

    XLA does that only in elementwise arithmetic. So runs of neighbouring vectors are multiplied and added term by term,
    which leaves a product with ones to finish a small part of the sum.
    """
    outputs, inputs = weight.shape
    lanes = math.gcd(inputs, _LANES)
    run = lanes * max(terms for terms in range(1, _TERMS + 1) if inputs // lanes % terms == 0)
    runs = Halved(weight.bits.reshape(*weight.bits.shape[:-1], -1, run), weight.layer)
    x = x.reshape(-1, run)

    def product(start: jax.Array | int, count: int) -> jax.Array:
        terms = (runs.block((start, 0, n), (count, len(x), lanes)) * x[:, n : n + lanes] for n in range(0, run, lanes))
        sums = functools.reduce(jnp.add, terms).reshape(count, -1)
        return sums @ jnp.ones(sums.shape[1], sums.dtype)

    # Always a loop, or XLA would compute x afresh for each output, and widen the whole head before the first token.
    return _in_blocks(product, outputs, min(-(-outputs // 2), -(-2 * _CACHED // inputs)))


def _few_through_halved(rows: jax.Array, weight: Halved) -> jax.Array:
    outputs, inputs = weight.shape

    def product(start: jax.Array | int, count: int) -> jax.Array:
        return _row_products(weight.block((start, 0), (count, inputs)), rows)

    return _swapped(_in_blocks(product, outputs, -(-_CACHED // inputs)))


def _in_blocks(compute: Callable[[jax.Array | int, int], jax.Array], total: int, size: int) -> jax.Array:
    """`compute(0, total)`, put together from `size` rows at a time. The last block may overlap the one before."""
    if total <= size:
        return compute(0, total)

    def fill(n: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(n * size, total - size)
        return jax.lax.dynamic_update_slice_in_dim(y, compute(start, size), start, 0)

    whole = jax.eval_shape(lambda: compute(0, total))
    return jax.lax.fori_loop(0, -(-total // size), fill, jnp.zeros(whole.shape, whole.dtype))
