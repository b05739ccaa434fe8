"""Choosing where a value function trains."""

from collections.abc import Sequence
from typing import Any


def choose_device(samples: Sequence[Any], devices: Sequence[Any]) -> Any:
    """Of `devices`: the accelerator that holds one of the samples, or else the first accelerator, or else the CPU."""
    accelerators = [device for device in devices if device.platform != "cpu"]
    holding = (device for sample in samples for device in accelerators if _holds(device, sample))
    return next(holding, (accelerators or devices)[0])


def _holds(device: Any, sample: Any) -> bool:
    if not hasattr(sample, "__array__"):  # Models and wrappers have a `device` too.
        return False
    if hasattr(sample, "devices"):
        return device in sample.devices()
    place: Any = getattr(sample, "device", None)  # torch's kind of device, or NumPy's string.
    return getattr(place, "type", None) == "cuda" and place.index == device.local_hardware_id
