"""How much memory a device has, and what to say when it runs out. It imports no JAX."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxlora.errors import JaxloraError, first_line

# The rest of the card is for CUDA's context, NCCL's buffers and the kernels themselves.
COMMAND_MEMORY_SHARE = 0.92
ADAPTER_COPIES = 5  # Training holds the adapter, Adam's two moments, a micro-batch's gradient and the running sum.
SHARDING_ADVICE = "divide the model among several devices (--shard, or load_model's shard=True)"

SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses to start with both.
_PINNED_VARIABLE, _PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64  # With JAX's default.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MIB, _GIB = 2**20, 2**30


def is_described(device: Any) -> bool:
    """Whether `device` is only a description for the compiler, and can run nothing."""
    return device.client.runtime_type == "compile_only_runtime"


def memory_limit(device: Any) -> float:
    """The bytes that JAX may use on `device`. For a described card, those that the commands would give it."""
    if is_described(device):
        return COMMAND_MEMORY_SHARE * device.device_memory_bytes_limit
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit") or math.inf
    return host_limit()


def host_limit() -> float:
    """The memory of this machine or its container."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows does not say.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No container, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def pinned_advice(need: float) -> str | None:
    """What to set, if JAX would not pin so many bytes of the host's memory for a GPU."""
    setting = os.environ.get(_PINNED_VARIABLE, "")
    if need <= (int(setting) if setting.isdecimal() else _PINNED_GIB) * _GIB:
        return None
    return f"set {_PINNED_VARIABLE}={math.ceil(1.1 * need / _GIB)} before JAX starts"


def bytes_of(arrays: Iterable[Any]) -> int:
    """The room that arrays, or their outlines, take on one device. Python's numbers count for nothing."""

    def size(array: Any) -> int:
        sharding = getattr(array, "sharding", None)
        return math.prod(sharding.shard_shape(array.shape) if sharding else array.shape) * array.dtype.itemsize

    return sum(size(array) for array in arrays if hasattr(array, "dtype"))


def spelt_size(count: float) -> str:
    return f"{count / _GIB:,.1f} GiB" if count >= _GIB else f"{count / _MIB:.1f} MiB"


def to_fit(advice: Iterable[str], device: Any) -> str:
    """A sentence of remedies. The library leaves JAX's share of a GPU alone, so raising it is one of them."""
    remedies = list(advice)
    if device.platform == "gpu" and not is_described(device) and not any(map(os.environ.get, SHARE_VARIABLES)):
        remedies.insert(0, f"set {SHARE_VARIABLES[0]}={COMMAND_MEMORY_SHARE} before JAX starts (its default is 0.75)")
    return f"To fit, {', or '.join(remedies)}."


def is_out_of_memory(error: BaseException) -> bool:
    """XLA reports it under several types of error, always with this status."""
    return isinstance(error, MemoryError) or (
        not isinstance(error, JaxloraError) and "RESOURCE_EXHAUSTED" in str(error)
    )


@contextlib.contextmanager
def advising(stage: str, device: Any, *advice: str) -> Iterator[None]:
    """If memory runs out within the block, raise an error that says at which stage, and what to change."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise JaxloraError(f"Memory ran out while {stage} ({first_line(error)}). {to_fit(advice, device)}") from error
