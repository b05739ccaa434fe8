"""Expanding nf4 weights with selections, which a CPU does for many values at once. A table is read one at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.quantize import NF4_LEVELS, Quantized
from jaxlora.kernels.weights import Weight


def is_nf4(weight: Weight) -> bool:
    return isinstance(weight, Quantized) and weight.scheme == "nf4"


def halves(weight: Quantized) -> tuple[list[jax.Array], jax.Array]:
    """The levels of the blocks' first halves and of their second halves, and the scales of both: all [out, in / 2]."""
    codes = jnp.asarray(weight.codes, jnp.int32)
    scales = jnp.repeat(weight.scales, codes.shape[-1] // weight.scales.shape[-1], -1)
    return [_levels(codes, lowest_bit) for lowest_bit in (0, 4)], scales


def halves_of_inputs(x: jax.Array, weight: Any) -> list[jax.Array]:
    """The columns of x [rows, in] that go with each of the weight's `halves`."""
    blocks = x.reshape(len(x), weight.scales.shape[-1], 2, -1)
    return [half.reshape(len(x), -1) for half in jnp.unstack(blocks, axis=2)]


def _levels(codes: jax.Array, lowest_bit: int) -> jax.Array:
    """Each of the four bits in turn rules out half of the levels."""
    left = list(NF4_LEVELS)
    for bit in range(lowest_bit, lowest_bit + 4):
        is_set = codes & 1 << bit != 0
        left = [jnp.where(is_set, odd, even) for even, odd in zip(left[::2], left[1::2], strict=True)]
    return left[0]
