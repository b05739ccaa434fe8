"""Products that leave out the padding at the end of a row.

Another row length is another whole program to compile, but a product of another size takes almost no compiling. So each
product is there in several sizes, and the least that covers the tokens is run.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlora.kernels.record import Kernels
from jaxlora.kernels.weights import Compact, Weight

_SIZES, _GRAIN = 8, 32  # There are at most so many sizes. All but the last are multiples of so many slots.
_NARROWEST = 128  # With fewer inputs or outputs, copying the filled slots costs more than the padding does.


def pays(x: jax.Array, weight: Weight) -> bool:
    return x.ndim == len(weight.shape) == 2 and len(x) > 2 * _GRAIN and min(weight.shape) >= _NARROWEST


# Under vmap, a number for each element would make all the sizes run, so they share the largest.
_shared = jax.custom_batching.custom_vmap(lambda filled: filled)
_shared.def_vmap(lambda _, is_batched, filled: (_shared(filled.max() if is_batched[0] else filled), False))


def _on_filled(function: Callable[[jax.Array], jax.Array], x: jax.Array, filled: jax.Array) -> jax.Array:
    """`function` of at least the first `filled` slots of x, and then zeros."""
    step = -(-len(x) // (_SIZES * _GRAIN)) * _GRAIN

    def of_size(size: int, x: jax.Array) -> jax.Array:
        y = function(x[:size])
        return jax.lax.pad(y, jnp.zeros((), y.dtype), [(0, len(x) - len(y), 0), (0, 0, 0)])

    sizes = range(step, len(x) + step, step)
    return jax.lax.switch((_shared(filled) - 1) // step, [functools.partial(of_size, size) for size in sizes], x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _product(kernels: Kernels, out_dtype: Any, x: jax.Array, weight: Weight, filled: jax.Array) -> jax.Array:
    return _on_filled(lambda rows: kernels.linear(rows, weight, out_dtype), x, filled)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _product_back(
    kernels: Kernels, out_dtype: Any, dtype: Any, d_y: jax.Array, weight: Weight, filled: jax.Array
) -> jax.Array:
    def back(d_rows: jax.Array) -> jax.Array:
        anywhere = jnp.zeros((len(d_rows), weight.shape[1]), dtype)
        return jax.vjp(lambda rows: kernels.linear(rows, weight, out_dtype), anywhere)[1](d_rows)[0]

    return _on_filled(back, d_y, filled)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def linear(kernels: Kernels, out_dtype: Any, x: jax.Array, weight: Weight, filled: jax.Array) -> jax.Array:
    """As `Kernels.linear_of_filled`. By JAX's own rule, each branch would save a copy of the expanded weight."""
    return _product(kernels, out_dtype, x, weight, filled)


def _forward(kernels: Kernels, out_dtype: Any, *inputs: Any) -> tuple[jax.Array, Any]:
    """Only a trained weight's gradient needs x. For a frozen one, none of its slots is saved."""
    x, weight, filled = custom_vjp_primal_tree_values(inputs)
    is_trained = not isinstance(weight, Compact) and inputs[1].perturbed
    return _product(kernels, out_dtype, x, weight, filled), (x if is_trained else x[:0], weight, filled)


def _backward(kernels: Kernels, out_dtype: Any, saved: Any, d_y: Any) -> tuple[Any, ...]:
    if isinstance(d_y, SymbolicZero):
        return None, None, None
    x, weight, filled = saved
    d_weight = jax.vjp(lambda own: kernels.linear(x, own, out_dtype), weight)[1](d_y)[0] if len(x) else None
    return _product_back(kernels, out_dtype, x.dtype, d_y, weight, filled), d_weight, None


linear.defvjp(_forward, _backward, symbolic_zeros=True)
