"""Matrices that bitsandbytes quantised to NF4 or int8.

In int8, each row has its largest magnitude beside it. For NF4, the flattened matrix is cut into blocks, and neighbours
share a byte, the first in the high bits. With double quantisation, the blocks' scales are themselves bytes into a
table, with a scale for each run of them and one offset.
"""

import json
import math
from collections.abc import Container, Mapping

import numpy as np

from jaxlora.errors import InputError
from jaxlora.kernels.quantize import NF4_LEVELS, Quantized, pack_nf4, quantized_outline

STATE = ".quant_state.bitsandbytes__nf4"
PEAKS, LAYOUT = "SCB", "weight_format"  # Those of int8, which lie beside the weight.
_NESTED = (".nested_absmax", ".nested_quant_map")


def suffixes(key: str, present: Container[str]) -> dict[str, None]:
    """What follows `key` in the names of the tensors that make up one matrix."""
    nested = _NESTED if any(key + suffix in present for suffix in _NESTED) else ()
    return dict.fromkeys(("", STATE, ".absmax", ".quant_map", *nested))


def read_nf4(tensors: Mapping[str, np.ndarray], name: str) -> Quantized:
    """The same codes and scales in jaxlora's layout. Nothing is rounded again."""
    try:
        state = json.loads(tensors[STATE].tobytes())
        shape, block, scales = tuple(state["shape"]), state["blocksize"], tensors[".absmax"]
        if "nested_blocksize" in state:
            runs = np.arange(len(scales)) // state["nested_blocksize"]
            scales = tensors[".nested_quant_map"][scales] * tensors[".nested_absmax"][runs] + state["nested_offset"]
        packed = tensors[""].ravel().view(np.uint8)  # It may be stored as floats, for FSDP.
        if not np.allclose(tensors[".quant_map"], NF4_LEVELS, atol=1e-6) or 2 * len(packed) != math.prod(shape):
            raise ValueError("its levels or its size are not those of NF4")
        # Each of our blocks lies within a row and within one of theirs.
        own = math.gcd(block, shape[1] // quantized_outline(shape, "nf4", scales.dtype).scales.shape[1])
        indices = np.stack([packed >> 4, packed & 15], -1).reshape(shape[0], -1, own)
        scales = np.repeat(scales.astype(np.float32), block // own)[: indices.size // own].reshape(indices.shape[:2])
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a whole NF4 matrix of bitsandbytes ({error}). Copy or download it again."
        ) from error
    return Quantized(pack_nf4(indices).reshape(shape[0], -1), scales, np.dtype(np.float32))


def read_int8(tensors: Mapping[str, np.ndarray], name: str) -> Quantized:
    codes, peaks = tensors[""], tensors[PEAKS]
    if peaks.shape != codes.shape[:1] or np.any(tensors.get(LAYOUT, 0)):
        raise InputError(
            f"{name} is not an int8 matrix of bitsandbytes that lies row by row, with a scale for each. "
            "Load the unquantised model with quantize='int8'."
        )
    return Quantized(codes, peaks.astype(np.float32)[:, None] / np.float32(127), np.dtype(np.float32))
