"""Decoding on the bf16 matrix units that Intel's recent server processors have, with float32 results.

A float32 is exactly the sum of three bf16 numbers, and the units add in float32. So weights held in 16 bits are read
where they lie, and nothing more is rounded. On other processors, three products are slower than widening the weights.
"""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.kernels.cpu.halved import Halved

MOST_ROWS = 32  # Beyond this, widening the weights costs less than the pieces do.
_PIECES = 3


@functools.cache
def is_present() -> bool:
    """By the processor's flags and not by a timing, so that every process on a machine gives the same bits."""
    info = Path("/proc/cpuinfo")
    return info.exists() and b"amx_bf16" in info.read_bytes()


@struct.dataclass
class Viewed(Halved):
    """With each matrix also as a bf16 array, in the same memory. XLA would copy it to slice or reinterpret it."""

    matrices: tuple[jax.Array, ...] = ()

    def at_layer(self, index: jax.Array | int) -> "Viewed":
        return dataclasses.replace(self, layer=index)


def viewed(weight: Halved) -> Viewed:
    values = np.asarray(weight.bits).view(jnp.bfloat16).reshape(-1, *weight.shape[-2:])
    return Viewed(weight.bits, matrices=jax.device_put(tuple(values), may_alias=True))


def linear(x: jax.Array, weight: Viewed) -> jax.Array:
    """A few float32 rows x [..., in] through a weight [out, in]."""
    rest, pieces = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])), []
    for _ in range(_PIECES):
        upper = (rest.view(jnp.uint32) >> 16).astype(jnp.uint16)
        pieces.append(upper)
        rest -= Halved(upper).expand()

    # XLA repacks a product's second operand, so the weight goes first.
    product = functools.partial(jnp.einsum, "oi,ri->or", preferred_element_type=jnp.float32)
    branches = [functools.partial(product, matrix) for matrix in weight.matrices]
    layer = 0 if weight.layer is None else weight.layer
    y = jax.lax.switch(layer, branches, jnp.concatenate(pieces).view(jnp.bfloat16))
    return jax.lax.optimization_barrier(y).reshape(len(y), _PIECES, -1).sum(1).T.reshape(*x.shape[:-1], -1)
