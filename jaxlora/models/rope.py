"""Rotary position embeddings."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError, check_choice, check_number

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_OPTIONAL = (
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
)


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians a position, for each pair of a head's features.
    gain: float = 1.0

    def tables(self, positions: jax.Array) -> jax.Array:
        """Cosines and sines [2, R, T, 1, head / 2]. Float32, since bf16 cannot tell late positions apart."""
        angles = positions[..., None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.gain


def rotate(x: jax.Array, tables: jax.Array) -> jax.Array:
    """Turn x [R, T, heads, head]; feature `i` pairs with feature `i + head / 2`."""
    cos, sin = tables
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def read_rope(values: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """The rotation that a config's `rope_parameters` describe."""
    kind = values.get("rope_type", values.get("type", "default"))
    check_choice("rope_type", kind, _NEEDS)
    if values.get("partial_rotary_factor") not in (None, 1):
        raise InputError("partial_rotary_factor is not supported: every feature of a head must be rotated.")
    check_number("rope_theta", values.get("rope_theta"), above=1)
    for field in (*_NEEDS[kind], *filter(values.get, _OPTIONAL)):
        check_number(field, values.get(field), above=0)
    check_choice("truncate", values.get("truncate", True), (False, True))
    # Rounded as transformers rounds them, because late positions magnify the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / (values["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    trained = values.get("original_max_position_embeddings") or max_positions
    factor = 1.0 if kind == "default" else values.get("factor") or max_positions / trained
    # Each kind slows some share of each frequency by `factor`.
    slowed: Any = 1.0
    gain = 1.0
    if kind == "llama3":
        low, high = values["low_freq_factor"], values["high_freq_factor"]
        check_number("high_freq_factor", high, least=low)
        slowed = np.interp(trained * plain / (2 * math.pi), [low, high], [1, 0])
    elif kind == "yarn":
        slowed, gain = _yarn_ramp(values, head_dim, trained), _yarn_gain(values, factor)
    return Rope(tuple((plain / factor * slowed + plain * (1 - slowed)).tolist()), gain)


def _yarn_ramp(values: Mapping[str, Any], head_dim: int, trained: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(trained / (2 * math.pi * times), values["rope_theta"])

    start, stop = pair_that_turns(values.get("beta_fast") or 32), pair_that_turns(values.get("beta_slow") or 1)
    if values.get("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - start) / (stop - start or 1e-3), 0, 1)


def _yarn_gain(values: Mapping[str, Any], factor: float) -> float:
    if values.get("attention_factor") is not None:
        return values["attention_factor"]
    growth = 0.1 * math.log(max(factor, 1))
    if values.get("mscale") and values.get("mscale_all_dim"):
        return (1 + growth * values["mscale"]) / (1 + growth * values["mscale_all_dim"])
    return 1 + growth
