"""Float32 weights held in 16 bits, with nothing lost."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from jaxlora.errors import InputError
from jaxlora.kernels.weights import Compact, Reader

_WIDENED_AT_ONCE = 2**20


@struct.dataclass
class Bfloat16Weight(Compact):
    """Stands for a float32 array whose values all fit bfloat16, as those of most published models do.

    The bits are held as integers, because XLA on a CPU is some ten times slower to slice and widen a bfloat16 array.
    """

    lossless: ClassVar[bool] = True

    bits: jax.Array | np.ndarray  # uint16: the upper half of each value
    layer: jax.Array | int | None = None  # If set, it stands for this one of a stack, which is read where it lies.

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape if self.layer is None else self.bits.shape[1:]

    def block(self, start: tuple[jax.Array | int, ...], shape: tuple[int, ...]) -> jax.Array:
        """The float32 values in a block of `shape` whose first index is `start`."""
        return jax.lax.bitcast_convert_type(self.block_bits(start, shape).astype(jnp.uint32) << 16, jnp.float32)

    def block_bits(self, start: tuple[jax.Array | int, ...], shape: tuple[int, ...]) -> jax.Array:
        if self.bits.dtype != np.uint16:
            raise InputError(
                "This model's weights are packed in 16 bits, and cannot be cast or computed on leaf by leaf. "
                "For another type, give load_model a dtype."
            )
        layer = () if self.layer is None else (self.layer,)
        corner = [jnp.asarray(index, jnp.int32) for index in (*layer, *start)]
        return jax.lax.dynamic_slice(self.bits, corner, (1,) * len(layer) + shape).reshape(shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.bits).view(jnp.bfloat16).astype(dtype or self.dtype)

    def expand(self) -> jax.Array:
        return self.block((0,) * len(self.shape), self.shape)

    def at_layer(self, index: jax.Array | int) -> Self:
        return dataclasses.replace(self, layer=index)

    def stored_pieces(self, read: Reader) -> Iterator[np.ndarray]:
        for bits in map(np.ravel, read(self.bits)):
            for start in range(0, bits.size, _WIDENED_AT_ONCE):
                yield np.asarray(Bfloat16Weight(bits[start : start + _WIDENED_AT_ONCE]))
