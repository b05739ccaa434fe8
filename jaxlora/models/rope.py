"""Rotary position embeddings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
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
    "longrope": ("original_max_position_embeddings",),
    "proportional": (),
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
    # Long RoPE: a sequence of more than `long_after` tokens has other frequencies, from its first token on.
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None

    def still(self) -> "Rope":
        """One of the same size that turns nothing."""
        return Rope((0.0,) * len(self.frequencies))

    def tables(
        self, positions: jax.Array, last_positions: jax.Array | None = None, axes: Sequence[int] | None = None
    ) -> jax.Array:
        """Cosines and sines [2, ..., 1, pairs]. Float32, since bf16 cannot tell late positions apart.

        With `axes`, each position is a time, a row and a column [..., 3], and each pair turns with one of them.
        """
        frequencies: Any = np.array(self.frequencies, np.float32)
        if self.long_after is not None:
            is_long = (positions if last_positions is None else last_positions)[..., None, None] >= self.long_after
            frequencies = jnp.where(is_long, np.array(self.long_frequencies, np.float32), frequencies)
        own = positions[..., None] if axes is None else positions[..., np.array(axes)]
        angles = own[..., None, :].astype(jnp.float32) * frequencies
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.gain


def rotate(x: jax.Array, tables: jax.Array | None, scale: Any = 1.0) -> jax.Array:
    """Turn and scale x [..., heads, head]. Feature `i` pairs with `i + pairs`, and any after those are not turned."""
    if tables is None:
        return (x * scale).astype(x.dtype)
    cos, sin = tables * scale
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*parts, rest * scale] if rest.size else parts, axis=-1).astype(x.dtype)


def read_rope(values: Mapping[str, Any], head_dim: int, max_positions: int, *, partial: bool = False) -> Rope:
    """The rotation that a config's `rope_parameters` describe. With `partial`, it may turn only part of a head."""
    kind = values.get("rope_type", values.get("type", "default"))
    check_choice("rope_type", kind, _NEEDS)
    share = 1 if values.get("partial_rotary_factor") is None else values["partial_rotary_factor"]
    check_number("partial_rotary_factor", share, above=0)
    if share > 1 or (share < 1 and not partial and kind != "proportional"):
        raise InputError(f"partial_rotary_factor is {share}, but in this family every feature of a head is rotated.")
    if kind != "proportional":
        head_dim = int(head_dim * share)
    if head_dim % 2 or not head_dim:
        raise InputError(f"head_dim times partial_rotary_factor is {head_dim}, but RoPE needs an even number.")
    check_number("rope_theta", values.get("rope_theta"), above=1)
    for field in (*_NEEDS[kind], *filter(values.get, _OPTIONAL)):
        check_number(field, values.get(field), above=0)
    check_choice("truncate", values.get("truncate", True), (False, True))
    # Rounded as transformers rounds them, because late positions magnify the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / (values["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    trained = values.get("original_max_position_embeddings") or max_positions
    factor = 1.0 if kind == "default" else values.get("factor") or max_positions / trained
    if kind == "longrope":
        return _long_rope(values, plain, trained, factor)
    if kind == "proportional":
        turned = np.arange(len(plain)) < share * head_dim // 2
        return Rope(tuple((plain * turned / (values.get("factor") or 1)).tolist()))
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


def _long_rope(values: Mapping[str, Any], plain: np.ndarray, trained: int, factor: float) -> Rope:
    def slowed(field: str) -> tuple[float, ...]:
        factors = values.get(field)
        if not isinstance(factors, list) or len(factors) != len(plain):
            raise InputError(f"{field} must list {len(plain)} numbers, one for each pair of rotated features.")
        for each in factors:
            check_number(f"an entry of {field}", each, above=0)
        return tuple((plain / np.array(factors, np.float32)).tolist())

    gain = values.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    return Rope(slowed("short_factor"), gain, slowed("long_factor"), trained)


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
