"""From logits to tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError, check_number


class Sampling(NamedTuple):
    """Arrays rather than constants, so that one compiled loop serves every setting."""

    temperature: np.float32  # 0 is greedy.
    top_k: np.float32  # Infinite when off.
    top_p: np.float32


def sampling(temperature: float, top_k: int | None, top_p: float | None) -> Sampling:
    check_number("temperature", temperature, least=0)
    if top_k is not None:
        check_number("top_k", top_k, whole=True, least=1)
    if top_p is not None:
        check_number("top_p", top_p, above=0, most=1)
    if not temperature and (top_k, top_p) != (None, None):
        raise InputError("top_k and top_p do nothing at temperature 0, which is greedy. Set a temperature such as 0.8.")
    return Sampling(np.float32(temperature), np.float32(top_k or np.inf), np.float32(top_p or 1))


def pick(logits: jax.Array, keys: jax.Array, settings: Sampling) -> jax.Array:
    """A token [R] for each row of logits [R, vocabulary], drawn with that row's key."""

    def draw() -> jax.Array:
        return jax.vmap(jax.random.categorical)(keys, filtered(logits, settings))

    return jax.lax.cond(settings.temperature > 0, draw, lambda: logits.argmax(-1)).astype(jnp.int32)


def filtered(logits: jax.Array, settings: Sampling) -> jax.Array:
    """Logits after temperature, top-k and top-p, in that order. Tokens that tie with the last one kept stay too."""
    scaled = (logits - logits.max(-1, keepdims=True)) / settings.temperature
    odds = jnp.exp(scaled)
    odds = _likeliest(odds, jnp.ones_like(odds), settings.top_k, settings.top_k < logits.shape[-1])
    odds = _likeliest(odds, odds, settings.top_p * odds.sum(-1, keepdims=True), settings.top_p < 1)
    return jnp.where(odds > 0, scaled, -jnp.inf)


def _likeliest(
    odds: jax.Array, weights: jax.Array, needed: jax.typing.ArrayLike, on: jax.typing.ArrayLike
) -> jax.Array:
    """`odds`, zeroed but for the fewest of the largest whose `weights` add up to `needed`."""
    # Floats from 0 to 1 are ordered as their 30 low bits are, so the threshold is found exactly, a bit at a time.
    # Sorting a vocabulary instead would cost a CPU more than the model does.
    ranks = jax.lax.bitcast_convert_type(odds, jnp.int32)

    def try_bit(bit: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | 1 << 29 - bit
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= needed, higher, threshold)

    threshold = jax.lax.fori_loop(0, jnp.where(on, 30, 0), try_bit, jnp.zeros((len(odds), 1), jnp.int32))
    return jnp.where(ranks >= jnp.minimum(threshold, ranks.max(-1, keepdims=True)), odds, 0)
