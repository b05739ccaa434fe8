"""The matrix product that everything else is made of."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

KEEP = "keep"  # The checkpoint name of values that are dear to recompute in the backward pass.


def matmul(x: jax.Array, matrix: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] times a matrix [in, out], or times one for each row [R, in, out]."""
    rows = x.reshape(*matrix.shape[:-2], -1, x.shape[-1])
    # A GPU would otherwise round float32 inputs to 10 bits.
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.matmul(rows, matrix.astype(x.dtype), precision=precision, preferred_element_type=out_dtype)
    return y.reshape(*x.shape[:-1], -1)
