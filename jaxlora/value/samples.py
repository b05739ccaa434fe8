"""Checking what callers hand in, finding the device that it lies on, and pooling a sample to one vector."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.arrays import check_finite, float32, numeric
from jaxlora.errors import InputError
from jaxlora.value.config import ValueConfig

_LARGEST = 1e12  # Squared norms of anything smaller fit float32 at every plausible width.


def host_array(value: Any, name: str) -> np.ndarray:
    """A finite float32 copy of a NumPy, JAX or torch array, or of nested lists."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} is being traced. Inside jit or grad, use jaxlora.value.score(function.state, x).")
    array = float32(value, name).copy()
    if not np.abs(array).max(initial=0) <= _LARGEST:  # NaN fails this too.
        check_finite(array, name)
        raise InputError(f"{name} holds values beyond {_LARGEST:g}, which would overflow. Scale it down.")
    return array


def host_mask(mask: Any) -> np.ndarray | None:
    if mask is None:
        return None
    weights = host_array(mask, "mask")
    if (weights < 0).any() or not weights.any():
        raise InputError("mask must keep at least one token and hold nothing negative: use 1 to keep and 0 to skip.")
    return weights


def host_reward(reward: Any, name: str) -> float:
    if type(reward) is float and math.isfinite(reward):  # The whole buffer comes through here at every rating.
        return reward
    array = numeric(reward, name)
    check_finite(array, name)
    if array.size != 1:
        raise InputError(f"{name} has shape {list(array.shape)}; it must be one number.")
    return float(array.item())


def host_features(config: ValueConfig, sample: Any, mask: Any = None, name: str = "sample") -> np.ndarray:
    """A checked sample, pooled to float32 [hidden_dim] by NumPy, so that a new length compiles nothing."""
    return pool(config, host_array(sample, name), host_mask(mask), name=name, xp=np)


def pool(config: ValueConfig, sample: Any, mask: Any = None, *, name: str = "sample", xp: ModuleType = jnp) -> Any:
    """`sample` as a float32 vector [hidden_dim]. Linear, and so differentiable, in `sample`."""
    sample = xp.asarray(sample, np.float32)
    width = config.hidden_dim
    if sample.ndim == 0 or sample.size == 0:
        raise InputError(f"{name} has shape {list(sample.shape)}; it must be an array with something in it.")
    if sample.shape == (width,) and mask is None:
        return sample
    if config.pooling == "adaptive":
        if mask is not None:
            raise InputError("A latent takes no mask. Crop it instead.")
        return _pool_adaptively(sample.reshape(-1), width, xp)
    if sample.shape[-1] != width or sample.shape[:-2] not in [(), (1,)]:
        raise InputError(f"{name} has shape {list(sample.shape)}; give [{width}], [T, {width}] or [1, T, {width}].")
    tokens = sample.reshape(-1, width)
    if mask is None:
        return tokens.mean(0)
    mask = xp.asarray(mask, np.float32)
    if mask.shape not in [(len(tokens),), (1, len(tokens))]:
        raise InputError(f"mask has shape {list(mask.shape)}; give one value for each of {len(tokens)} tokens.")
    weights = mask.reshape(-1, 1)
    return (xp.where(weights != 0, tokens, 0) * weights).sum(0) / weights.sum()


def _pool_adaptively(flat: Any, width: int, xp: ModuleType) -> Any:
    """Means over `width` windows that cover `flat`: the windows of torch's adaptive_avg_pool1d."""
    edges = np.arange(width + 1, dtype=np.int64) * flat.size
    starts, ends = edges[:-1] // width, -(-edges[1:] // width)
    index = xp.asarray(starts)[:, None] + xp.arange(int((ends - starts).max()))
    inside = xp.where(index < ends[:, None], flat[xp.minimum(index, flat.size - 1)], 0)
    return inside.sum(1) / (ends - starts).astype(np.float32)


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
