"""Products that leave out the padding at the end of a row.

Another row length is another whole program to compile, but a product of another size takes almost no compiling. So each
product is there in several sizes, and the least that covers the tokens is run.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.record import Kernels
from jaxlora.kernels.weights import Compact, Weight

_SIZES, _GRAIN = 8, 32  # There are at most so many sizes. All but the last are multiples of so many slots.
_NARROWEST = 128  # With fewer inputs or outputs, copying the filled slots costs more than the padding does.


def pays(x: jax.Array, weight: Weight) -> bool:
    return x.ndim == len(weight.shape) == 2 and len(x) > 2 * _GRAIN and min(weight.shape) >= _NARROWEST


def _on_filled(function: Callable[[jax.Array], jax.Array], x: jax.Array, filled: jax.Array) -> jax.Array:
    """`function` of at least the first `filled` slots of x, and then zeros."""
    step = -(-len(x) // (_SIZES * _GRAIN)) * _GRAIN

    def of_size(size: int, x: jax.Array) -> jax.Array:
        y = function(x[:size])
        return jax.lax.pad(y, jnp.zeros((), y.dtype), [(0, len(x) - len(y), 0), (0, 0, 0)])

    sizes = range(step, len(x) + step, step)
    return jax.lax.switch((filled - 1) // step, [functools.partial(of_size, size) for size in sizes], x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def linear(kernels: Kernels, out_dtype: Any, x: jax.Array, weight: Weight, filled: jax.Array) -> jax.Array:
    """As `Kernels.linear_of_filled`. By JAX's own rule, each branch would save a copy of the expanded weight."""
    return _on_filled(lambda rows: kernels.linear(rows, weight, out_dtype), x, filled)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(kernels: Kernels, out_dtype: Any, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    x, weight, filled = saved

    def back(d_rows: jax.Array) -> jax.Array:
        anywhere = jnp.zeros((len(d_rows), x.shape[1]), x.dtype)
        return jax.vjp(lambda rows: kernels.linear(rows, weight, out_dtype), anywhere)[1](d_rows)[0]

    # Unless the weight is trained, nothing reads its gradient, and the compiler drops it.
    d_weight = None
    if not isinstance(weight, Compact):
        (d_weight,) = jax.vjp(lambda own: kernels.linear(x, own, out_dtype), weight)[1](d_y)
    return _on_filled(back, d_y, filled), d_weight, None


linear.defvjp(lambda kernels, out_dtype, *inputs: (linear(kernels, out_dtype, *inputs), inputs), _backward)
