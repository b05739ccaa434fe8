"""Frozen weights in fewer bits: 16 with nothing lost, or 8 or 4 in blocks that share a scale."""

import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from jaxlora.errors import InputError
from jaxlora.stored_names import stored_as

SCHEMES = ("nf4", "int8")
_BLOCK = 64


def _normal_levels() -> np.ndarray:
    """NF4's 16 values: evenly spaced normal quantiles, 7 below zero and 8 above, scaled to [-1, 1]."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, outermost, n + 1)[1:]] for n in (7, 8))
    levels = np.array([*(-np.array(below[::-1])), 0.0, *above])
    return (levels / levels[-1]).astype(np.float32)


NF4_LEVELS = _normal_levels()


@struct.dataclass
class Halved:
    """Stands for a float32 array whose values all fit bfloat16, as those of most published models do.

    The bits are held as integers, because XLA on a CPU is some ten times slower to slice and widen a bfloat16 array.
    """

    bits: jax.Array | np.ndarray  # uint16: the upper half of each value
    layer: jax.Array | None = None  # If set, it stands for this one of a stack, which is read where it lies.

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape if self.layer is None else self.bits.shape[1:]

    def block(self, start: tuple[jax.Array | int, ...], shape: tuple[int, ...]) -> jax.Array:
        """The float32 values in a block of `shape` whose first index is `start`."""
        if self.bits.dtype != np.uint16:
            raise InputError(
                "This model's weights are packed in 16 bits, and cannot be cast or computed on leaf by leaf. "
                "For another type, give load_model a dtype."
            )
        layer = () if self.layer is None else (self.layer,)
        corner = [jnp.asarray(index, jnp.int32) for index in (*layer, *start)]
        bits = jax.lax.dynamic_slice(self.bits, corner, (1,) * len(layer) + shape).reshape(shape)
        return jax.lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.bits).view(jnp.bfloat16).astype(dtype or self.dtype)


@stored_as(codes="codes", scales="scales")
@struct.dataclass
class Quantized:
    """Stands for an array [..., out, in]."""

    # int8 [..., out, in], or uint8 [..., out, in / 2] with a block's two halves in the low and the high bits.
    codes: jax.Array | np.ndarray
    scales: jax.Array | np.ndarray  # float32 [..., out, blocks]
    dtype: np.dtype = struct.field(pytree_node=False)  # Of the array it stands for.

    @property
    def scheme(self) -> str:
        return "int8" if self.codes.dtype == np.int8 else "nf4"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.scheme == "nf4" else 1))


def quantize(weight: np.ndarray, scheme: str, dtype: np.dtype) -> Quantized:
    """Quantise one matrix [out, in] on the host."""
    rows, width = weight.shape
    if scheme == "nf4" and width % 2:
        raise InputError(f"nf4 needs matrices of even width, and this model has one of width {width}. Use int8.")
    blocks = weight.astype(np.float32).reshape(rows, -1, math.gcd(width, _BLOCK))
    peak = np.abs(blocks).max(-1)
    unit = blocks / np.where(peak > 0, peak, 1)[..., None]
    if scheme == "int8":
        return Quantized(np.rint(unit * 127).astype(np.int8).reshape(rows, -1), peak / np.float32(127), dtype)
    nearest = np.zeros(unit.shape, np.uint8)
    for boundary in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:
        nearest += unit > boundary
    low, high = np.split(nearest, 2, axis=-1)
    return Quantized((low | high << 4).reshape(rows, -1), peak, dtype)


Weight = jax.Array | Halved | Quantized


def some_rows(weight: Weight, start: jax.Array | int, count: int) -> jax.Array:
    """Rows of a matrix, as an ordinary array."""
    return dense(jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, count), weight), weight.dtype)


def dense(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """`weight` as an ordinary array of `dtype`."""
    if isinstance(weight, Halved):
        return weight.block((0,) * len(weight.shape), weight.shape).astype(dtype)
    if not isinstance(weight, Quantized):
        return weight.astype(dtype)
    codes = jnp.reshape(weight.codes, (*weight.scales.shape, -1))
    if weight.scheme == "int8":
        values = codes.astype(jnp.float32)
    else:
        values = jnp.asarray(NF4_LEVELS).at[jnp.concatenate([codes & 15, codes >> 4], -1)].get(mode="promise_in_bounds")
    return (values * weight.scales[..., None]).reshape(weight.shape).astype(dtype)
