"""Products on the bf16 matrix units that Intel's recent server processors have, with float32 results.

A float32 is exactly the sum of three bf16 numbers, and the units add in float32. So weights held in 16 bits need no
widening, and nothing more is rounded. On other processors, three products are slower than one in float32.
"""

import functools
import os
from pathlib import Path
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.errors import check_choice
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight

_PIECES = 3
_FEW_ROWS = 32  # Up to this many, reading the weights is most of the cost, so the pieces share one product.
_MANY_ROWS = 128  # From this many, three products repay packing the weights three times.

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@functools.cache
def is_present() -> bool:
    """Whether Linux lists the units among the processor's flags."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "amx_bf16" in info.read_text()


def is_allowed() -> bool:
    setting = os.environ.get("JAXLORA_AMX") or "1"
    check_choice("JAXLORA_AMX", setting, ("0", "1"))
    return setting == "1"


@struct.dataclass
class Viewed(Bfloat16Weight):
    """With each matrix also as a bf16 array, in the same memory. XLA would copy it to slice or reinterpret it."""

    matrices: tuple[jax.Array, ...] = ()


def viewed(weight: Bfloat16Weight) -> Viewed:
    values = np.asarray(weight.bits).view(jnp.bfloat16).reshape(-1, *weight.shape[-2:])
    return Viewed(weight.bits, matrices=jax.device_put(tuple(values), may_alias=True))


def suits(weight: Bfloat16Weight, rows: int) -> bool:
    """With many rows, only a layer's matrix does: three sets of a head's logits would take too much memory."""
    return _is_read_in_place(weight, rows) or (weight.layer is not None and rows >= _MANY_ROWS)


def _is_read_in_place(weight: Bfloat16Weight, rows: int) -> TypeGuard[Viewed]:
    return isinstance(weight, Viewed) and rows <= _FEW_ROWS


def linear(x: jax.Array, weight: Bfloat16Weight) -> jax.Array:
    """Float32 x [..., in] through a weight [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    if _is_read_in_place(weight, len(rows)):
        y = _in_place(rows, weight)
    else:
        y = product(rows, weight.block_bits((0, 0), weight.shape), True)
    return y.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(rows: jax.Array, bits: jax.Array, transposed: bool) -> jax.Array:
    """Float32 rows times the frozen matrix with these bits, or times its transpose."""
    subscripts, matrix = "ri,oi->ro" if transposed else "ri,io->ro", bits.view(jnp.bfloat16)
    large, middle, small = (_einsum(subscripts, piece.view(jnp.bfloat16), matrix) for piece in _pieces(rows))
    return large + (middle + small)


product.defvjp(
    lambda rows, bits, transposed: (product(rows, bits, transposed), bits),
    lambda transposed, bits, dy: (product(dy, bits, not transposed), None),
)


@jax.custom_jvp
def _in_place(rows: jax.Array, weight: Viewed) -> jax.Array:
    # XLA repacks a product's second operand, so the weight goes first.
    branches = [functools.partial(_einsum, "oi,ri->or", matrix) for matrix in weight.matrices]
    layer = 0 if weight.layer is None else weight.layer
    y = jax.lax.switch(layer, branches, jnp.concatenate(_pieces(rows)).view(jnp.bfloat16))
    return jax.lax.optimization_barrier(y).reshape(len(y), _PIECES, -1).sum(1).T


# No derivative passes through the pieces' bits, so without a rule it would be zero.
_in_place.defjvps(lambda d_rows, _, rows, weight: d_rows @ weight.expand().T, None)


def _pieces(x: jax.Array) -> list[jax.Array]:
    """The bits of bf16 arrays that add up to x. Without the barrier, XLA would compute x again for each."""
    rest, pieces = jax.lax.optimization_barrier(x), []
    for _ in range(_PIECES):
        pieces.append((rest.view(jnp.uint32) >> 16).astype(jnp.uint16))
        rest -= Bfloat16Weight(pieces[-1]).expand()
    return pieces
