"""The products of decoding, in which reading the weights and the cache is most of the cost.

XLA's matrix product needs its operands as whole float32 arrays, so it first copies them out of their stacks. A product
written as a multiplication and a sum becomes one loop that reads them where they lie, and widens them as it goes.
"""

import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlora.kernels.attention import product as product_in_float32
from jaxlora.kernels.cache_attention import Cached
from jaxlora.kernels.cpu import nf4
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from jaxlora.kernels.record import Options
from jaxlora.kernels.weights import Compact, Weight, dense, rows_of

FEW_ROWS, FORWARD_ROWS = 16, 64  # The most rows for `linear`: in any program, and in one that takes no gradient.
SUMMED_ROWS = 2  # For more rows than this, a matrix product is faster than a loop.
_CACHED = 2**21  # Weights to widen at a time, so that the product finds them in the cache.
_SLOTS = 64  # Those of a cache that are read at a time.
# Without these, XLA writes out every term of a sum before it adds them up, or hands the sum to YNNPACK, which in
# jaxlib 0.10.2 gets some shapes wrong.
_FUSED_SUMS: Options = (
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
    ("xla_disable_hlo_passes", "tree_reduction_rewriter,cse_barrier_expander"),
)


@functools.cache
def fused_sums() -> Options:
    """The options that make XLA fuse sums, or none if this version of it does not know them."""
    try:
        jax.jit(jnp.negative, compiler_options=dict(_FUSED_SUMS)).lower(0.0).compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return ()
    return _FUSED_SUMS


def linear(
    x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None, *, summed: bool = False, by_halves: bool = False
) -> jax.Array:
    """A few rows x [..., in] through a weight [out, in].

    `summed` is for float32, in a program with `fused_sums`. `by_halves` is for nf4, where no gradient is taken.
    """
    settled = jax.lax.optimization_barrier if summed else lambda rows: rows
    rows = settled(x.reshape(-1, x.shape[-1]))
    parts = settled(nf4.halves_of_inputs(rows, weight)) if by_halves else [rows]
    most = -(-_CACHED // x.shape[-1])

    def product(matrices: list[jax.Array], scales: jax.Array | None = None) -> jax.Array:
        """For a weight whose columns are cut up as the `parts` of the rows are."""
        if summed:
            terms = _total(each.astype(x.dtype)[:, None] * part for each, part in zip(matrices, parts, strict=True))
            return (terms if scales is None else terms * scales[:, None]).sum(-1)
        matrices = [(each if scales is None else each * scales).astype(x.dtype) for each in matrices]
        if isinstance(weight, Compact) and weight.shape[0] <= most:
            matrices = [_after(rows, each) for each in matrices]
        sums = _total(product_in_float32("oi,ri->or", *pair) for pair in zip(matrices, parts, strict=True))
        return sums.astype(out_dtype or x.dtype)

    def of_block(start: jax.Array | int, count: int) -> jax.Array:
        if isinstance(weight, Bfloat16Weight):
            return product([weight.block((start, 0), (count, x.shape[-1]))])
        block = rows_of(weight, start, count)
        return product(*nf4.halves(block)) if by_halves else product([dense(block, weight.dtype)])

    y = _in_blocks(of_block, weight.shape[0], most) if isinstance(weight, Compact) else product([jnp.asarray(weight)])
    # XLA repacks a product's second operand, so the weight goes first. The barrier stops it from swapping them.
    return jax.lax.optimization_barrier(y).T.reshape(*x.shape[:-1], -1)


def _after(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`matrix` plus a zero that waits for `rows`.

    XLA would otherwise expand all of a layer's weights at its start, and they would leave the cache before their use.
    """
    settled = jax.lax.optimization_barrier
    return matrix + settled(jnp.where(settled(False), jax.lax.stop_gradient(rows[0, 0]), 0))


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def _in_blocks(compute: Callable[[jax.Array | int, int], jax.Array], total: int, most: int) -> jax.Array:
    """`compute(0, total)`, put together from equal blocks of rows. The last block may overlap the one before."""
    if total <= most:
        return compute(0, total)
    blocks = -(-total // most)
    size = -(-total // blocks)

    def fill(n: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(n * size, total - size)
        return jax.lax.dynamic_update_slice_in_dim(y, jax.lax.optimization_barrier(compute(start, size)), start, 0)

    whole = jax.eval_shape(lambda: compute(0, total))
    return jax.lax.fori_loop(0, blocks, fill, jnp.zeros(whole.shape, whole.dtype))


def scores(q: jax.Array, cached: Cached) -> jax.Array:
    """As the portable form, for the filled part of a float32 cache. The other scores are zero."""

    def add(start: jax.Array, size: int, found: jax.Array) -> jax.Array:
        keys = _slots(cached.keys, cached.layer, 2, start, size)
        own = jax.lax.optimization_barrier(_by_head(q, keys, cached))
        return jax.lax.dynamic_update_slice_in_dim(found, own, start, 2)

    return _over_filled(add, cached, jnp.zeros((*q.shape[:2], cached.visible.shape[-1]), q.dtype))


def weighted_values(weights: jax.Array, cached: Cached) -> jax.Array:
    """As the portable form, for the filled part of a float32 cache."""

    def add(start: jax.Array, size: int, total: jax.Array) -> jax.Array:
        own = jax.lax.dynamic_slice_in_dim(weights, start, size, 2)
        values = _slots(cached.values, cached.layer, 3, start, size)
        return total + _by_head(own, values, cached)

    return _over_filled(add, cached, jnp.zeros((*weights.shape[:2], cached.values.shape[2]), weights.dtype))


def _by_head(x: jax.Array, block: jax.Array, cached: Cached) -> jax.Array:
    """x [N, group, n] times a block [N, m, n] of the cache. For several tokens a row, a matrix product is faster."""
    if cached.visible.shape[1] > 1:
        return product_in_float32("hgn,hmn->hgm", x, block)
    return (x[:, :, None] * block[:, None]).sum(-1)


def _over_filled(step: Callable[[jax.Array, int, jax.Array], jax.Array], cached: Cached, start: jax.Array) -> jax.Array:
    capacity = cached.visible.shape[-1]
    size = capacity if capacity % (_SLOTS // 2) else math.gcd(capacity, _SLOTS)
    blocks = -(-jnp.minimum(cached.filled, capacity) // size)
    return jax.lax.fori_loop(0, blocks, lambda n, carry: step(n * size, size, carry), start)


def _slots(stack: jax.Array, layer: jax.Array | int, axis: int, start: jax.Array, size: int) -> jax.Array:
    """Some slots of one layer. With two slices, XLA would copy the layer out before the loop."""
    corner, shape = [layer, 0, 0, 0], [1, *stack.shape[1:]]
    corner[axis], shape[axis] = start, size
    return jax.lax.dynamic_slice(stack, [jnp.asarray(index, jnp.int32) for index in corner], shape)[0]
