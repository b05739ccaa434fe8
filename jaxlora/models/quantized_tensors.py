"""The tensors that make up one quantised matrix in a checkpoint's files."""

from collections.abc import Container, Mapping

import numpy as np

from jaxlora.kernels.quantize import Quantized
from jaxlora.models import bitsandbytes, fp8
from jaxlora.models.quantization import Quantization

SCALES = "scales"
# The types that each scheme's tensors may have, by their roles.
TYPES: dict[str, dict[str, tuple[str, ...]]] = {
    "nf4": {},
    "int8": {"": ("I8",)},
    "fp8": {"": (fp8.CODES,), SCALES: ("F32", "BF16", "F16", "U8", "F8_E8M0")},
}


def names_of(key: str, present: Container[str], stored: Quantization | None) -> dict[str, str]:
    """If the matrix `key` is quantised, the names of its tensors by their roles. The role of its codes is ""."""
    scheme, module = stored and stored.scheme, key.removesuffix("weight")
    if scheme == "nf4" and key + bitsandbytes.STATE in present:
        return {suffix: key + suffix for suffix in bitsandbytes.suffixes(key, present)}
    if scheme == "int8" and module + bitsandbytes.PEAKS in present and module != key:
        beside = (bitsandbytes.PEAKS, bitsandbytes.LAYOUT)
        return {"": key} | {role: module + role for role in beside if module + role in present}
    # Whatever its name says, each of these multiplies the codes.
    scales = (f"{key}_scale_inv", f"{key}_scale", f"{module}qscale_weight") if scheme == "fp8" else ()
    return next(({"": key, SCALES: name} for name in scales if name in present), {})


def read_matrix(
    tensors: Mapping[str, np.ndarray], stored: Quantization, name: str, *, transposed: bool = False
) -> Quantized:
    """From its tensors by their roles. bitsandbytes holds every matrix as [out, in], even a `transposed` one."""
    if stored.scheme == "fp8":
        return fp8.read_fp8(tensors[""], tensors[SCALES], stored.block, name, transposed=transposed)
    return (bitsandbytes.read_nf4 if stored.scheme == "nf4" else bitsandbytes.read_int8)(tensors, name)
