"""Reading the arrays that callers hand in: NumPy, JAX, torch, nested lists or random keys."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError


def numeric(value: Any, name: str) -> np.ndarray:
    """`value` as a NumPy array of real numbers. It may share memory with `value`."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} is being traced, and its values are needed. Make this call outside jit and grad.")
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Fill them in or leave them out.")
    try:
        if hasattr(value, "detach"):  # A torch tensor, which may track gradients or have a dtype that NumPy lacks.
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}).") from error
    if array.dtype.kind not in "fiub" and not jnp.issubdtype(array.dtype, jnp.floating):  # bfloat16 has no kind.
        raise InputError(f"{name} must be numeric, not a {type(value).__name__} of dtype {array.dtype}.")
    return array


def float32(value: Any, name: str) -> np.ndarray:
    """`numeric`, rounded to float32. What is too large for that becomes infinite."""
    array = numeric(value, name)
    if array.dtype == np.float32:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def check_finite(array: np.ndarray, name: str) -> None:
    finite = np.isfinite(array)
    if not finite.all():
        place = str(np.argwhere(~finite)[0].tolist()) if array.ndim else ""
        raise InputError(f"{name}{place} is {array[~finite][0]}; it must be finite.")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An unfilled array on a 64-byte boundary, which JAX on a CPU adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_bits(leaf: Any) -> Any:
    """A random key as a plain array, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


class Pooled(np.ndarray):
    """What `embed` gives. The type stays with its rows, so a value function can note their `pooling`."""

    pooling: ClassVar[str]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array.view(type(self))

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class MeanStates(Pooled):
    pooling = "mean"


class LastStates(Pooled):
    pooling = "last"
