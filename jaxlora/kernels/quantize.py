"""Frozen weights in 8 or 4 bits, in blocks that share a scale."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.errors import InputError
from jaxlora.kernels.weights import Compact, Reader
from jaxlora.storage.stored_names import stored_as

SCHEMES = ("nf4", "int8")
_BLOCK = 64
_CHUNK = 2**18  # Weights that one thread quantises at a time, so that its many passes stay in the cache.


def _normal_levels() -> np.ndarray:
    """NF4's 16 values: evenly spaced normal quantiles, 7 below zero and 8 above, scaled to [-1, 1]."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, outermost, n + 1)[1:]] for n in (7, 8))
    levels = np.array([*(-np.array(below[::-1])), 0.0, *above])
    return (levels / levels[-1]).astype(np.float32)


NF4_LEVELS = _normal_levels()
_FP4_LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
MXFP4_BLOCK = 32
_NF4_BOUNDARIES = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2


@stored_as(codes="codes", scales="scales")
@struct.dataclass
class Quantized(Compact):
    """Stands for an array [..., out, in] of `dtype`."""

    # int8 [..., out, in], or uint8 [..., out, in / 2] with a block's two halves in the low and the high bits.
    codes: jax.Array | np.ndarray
    scales: jax.Array | np.ndarray  # float32 [..., out, blocks]
    dtype: np.dtype = struct.field(pytree_node=False)

    @property
    def scheme(self) -> str:
        return "int8" if self.codes.dtype == np.int8 else "nf4"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (1 if self.scheme in ("int8", "fp8") else 2))

    def expand(self) -> jax.Array:
        codes = jnp.reshape(self.codes, (*self.scales.shape, -1))
        if self.scheme == "int8":
            values = codes.astype(jnp.float32)
        else:
            indices = jnp.concatenate([codes & 15, codes >> 4], -1)
            values = jnp.asarray(NF4_LEVELS).at[indices].get(mode="promise_in_bounds")
        return (values * self.scales[..., None]).reshape(self.shape)

    def stored_pieces(self, read: Reader) -> Iterator[np.ndarray]:
        yield from read(self.codes)
        yield from read(self.scales)


@stored_as(codes="codes", scales="scales")
@struct.dataclass
class Mxfp4(Quantized):
    """The four-bit floats that gpt-oss is published in, held as they lie in its files.

    Neighbours share a byte, the first in the low bits. `scales` are uint8: 127 plus each block's power of two.
    """

    @property
    def scheme(self) -> str:
        return "mxfp4"

    def expand(self) -> jax.Array:
        codes = jnp.reshape(self.codes, (*self.scales.shape, -1))
        values = jnp.asarray(_FP4_LEVELS).at[jnp.stack([codes & 15, codes >> 4], -1)].get(mode="promise_in_bounds")
        scales = jax.lax.bitcast_convert_type(self.scales.astype(jnp.uint32) << 23, jnp.float32)
        return (values * scales[..., None, None]).reshape(self.shape)


@stored_as(codes="codes", scales="scales")
@struct.dataclass
class Float8(Quantized):
    """Floats with four bits of exponent and three of mantissa. `codes` are their bits, as uint8."""

    @property
    def scheme(self) -> str:
        return "fp8"

    def expand(self) -> jax.Array:
        codes = jnp.reshape(self.codes, (*self.scales.shape, -1))
        values = jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        return (values * self.scales[..., None]).reshape(self.shape)


def pack_nf4(indices: np.ndarray) -> np.ndarray:
    """The codes of blocks [..., block] of indices into `NF4_LEVELS`."""
    low, high = np.split(indices, 2, axis=-1)
    return low | high << 4


def quantized_outline(shape: tuple[int, ...], scheme: str, dtype: np.dtype, block: int = _BLOCK) -> Quantized:
    """The shapes and types that an array [..., out, in] has once it is quantised."""
    *rows, width = shape
    if scheme == "mxfp4":
        arrays = (jax.ShapeDtypeStruct((*rows, width // count), np.uint8) for count in (2, MXFP4_BLOCK))
        return Mxfp4(*arrays, dtype=dtype)  # type: ignore[arg-type, misc]
    if scheme == "nf4" and width % 2:
        raise InputError(f"nf4 needs matrices of even width, and this model has one of width {width}. Use int8.")
    codes = ((*rows, width // 2), np.uint8) if scheme == "nf4" else (shape, np.uint8 if scheme == "fp8" else np.int8)
    scales = ((*rows, width // math.gcd(width, block)), np.float32)
    kind = Float8 if scheme == "fp8" else Quantized
    return kind(jax.ShapeDtypeStruct(*codes), jax.ShapeDtypeStruct(*scales), dtype)  # type: ignore[arg-type]


def quantize(weight: np.ndarray, scheme: str, dtype: np.dtype) -> Quantized:
    """Quantise one matrix [out, in] on all the host's cores.

    A GPU's division is not exactly rounded. Its codes could differ, and a run could then not resume on another device.
    """
    result = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), quantized_outline(weight.shape, scheme, dtype))
    count = max(1, _CHUNK // weight.shape[1])

    def fill(start: int) -> None:
        rows = slice(start, start + count)
        blocks = weight[rows].astype(np.float32).reshape(*result.scales[rows].shape, -1)
        codes, result.scales[rows] = _quantize_blocks(blocks, scheme)
        result.codes[rows] = codes.reshape(len(codes), -1)

    with ThreadPoolExecutor(os.cpu_count(), "jaxlora-quantize") as threads:
        list(threads.map(fill, range(0, len(weight), count)))
    return result


def _quantize_blocks(blocks: np.ndarray, scheme: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of float32 blocks [..., block], which are overwritten."""
    # Floats without their sign are ordered as their bits are, and NumPy finds the largest integer faster.
    peak = (blocks.view(np.int32) & np.int32(2**31 - 1)).max(-1).view(np.float32)
    blocks /= np.where(peak > 0, peak, 1)[..., None]
    if scheme == "int8":
        return np.rint(blocks * 127).astype(np.int8), peak / np.float32(127)
    nearest = np.zeros(blocks.shape, np.uint8)
    for boundary in _NF4_BOUNDARIES:
        nearest += (blocks > boundary).view(np.uint8)
    return pack_nf4(nearest), peak
