"""How attention, decoding, a frozen product and the head are computed on each kind of device.

`record.py` is the portable reference, which runs anywhere. `cpu/` and `gpu/` hold every platform trick.
"""

from typing import Any

import jax

from jaxlora.kernels.cpu import CpuKernels
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.kernels.record import Heads, Kernels

__all__ = ["Heads", "Kernels", "default_device", "kernels_for"]


def kernels_for(device: Any) -> type[Kernels]:
    """The kind of record that suits `device`, which may also be one that is only described to the compiler."""
    return {"cpu": CpuKernels, "gpu": GpuKernels}.get(device.platform, Kernels)


def default_device() -> Any:
    """Where a new array goes, which `jax.default_device` may have changed."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
