"""The matrix product that everything else is made of."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

KEEP = "keep"  # The checkpoint name of values that are dear to recompute in the backward pass.


def matmul(x: jax.Array, matrix: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] times a matrix [in, out], or times one for each row [R, in, out]."""
    rows = x.reshape(*matrix.shape[:-2], -1, x.shape[-1])
    if x.dtype == jnp.float16 and out_dtype == jnp.float32:
        return _widening(rows, matrix.astype(x.dtype)).reshape(*x.shape[:-1], -1)
    # A GPU would otherwise round float32 inputs to 10 bits.
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.matmul(rows, matrix.astype(x.dtype), precision=precision, preferred_element_type=out_dtype)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _widening(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """A float16 product with a float32 result. By JAX's own rule, the backward pass would multiply in float32."""
    return jnp.matmul(rows, matrix, preferred_element_type=jnp.float32)


_widening.defjvps(
    lambda d_rows, y, rows, matrix: (d_rows @ matrix).astype(y.dtype),
    lambda d_matrix, y, rows, matrix: (rows @ d_matrix).astype(y.dtype),
)
