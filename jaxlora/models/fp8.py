"""Matrices of 8-bit floats with a scale for each block, row or tensor, as in transformers and compressed-tensors.

The scales of activations are left unread: jaxlora computes with the expanded weights, in the model's own type.
"""

import math

import numpy as np

from jaxlora.errors import InputError
from jaxlora.kernels.quantize import Float8
from jaxlora.models.quantization import Block

CODES = "F8_E4M3"
OF_ACTIVATIONS = r".*[._]((activation|input|output|q|k|v|kv)_scale|qscale_act)"


def read_fp8(codes: np.ndarray, scales: np.ndarray, block: Block, name: str, *, transposed: bool = False) -> Float8:
    """The same codes [..., out, in] and scales as one matrix, with scales for each of its rows. Nothing is rounded."""
    if scales.dtype == np.uint8:  # 127 plus a power of two.
        scales = np.exp2(scales.astype(np.float32) - 127)
    *experts, _, _ = codes.shape
    if scales.size in (1, math.prod(experts)):
        scales = np.broadcast_to(scales.reshape(*(experts if scales.size > 1 else ()), 1, 1), (*experts, 1, 1))
    sizes = [_block_size(*each) for each in zip(codes.shape[-2:], scales.shape[-2:], block, strict=False)]
    if scales.ndim != codes.ndim or scales.shape[:-2] != codes.shape[:-2] or not all(sizes):
        raise InputError(
            f"{name} has shape {list(codes.shape)} and scales of shape {list(scales.shape)}, which are not those of "
            "the blocks in quantization_config. Copy or download it again."
        )
    if transposed:
        codes, scales, sizes = codes.mT, scales.mT, sizes[::-1]
    (rows, columns), own = codes.shape[-2:], math.gcd(codes.shape[-1], sizes[1])
    scales = scales.astype(np.float32)[..., np.arange(rows) // sizes[0], :][..., np.arange(0, columns, own) // sizes[1]]
    return Float8(codes.reshape(-1, columns), scales.reshape(-1, columns // own), np.dtype(np.float32))


def _block_size(length: int, count: int, stated: int | None) -> int:
    """Of `count` blocks along an axis, or 0 if there is none. Only the config can say that the last is cut short."""
    if stated and -(-length // stated) == count:
        return min(stated, length)
    return length // count if count and length % count == 0 else 0
