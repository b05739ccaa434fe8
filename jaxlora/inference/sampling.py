"""From logits to tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError, check_number

_BLOCK = 256


class Sampling(NamedTuple):
    """Arrays rather than constants, so that one compiled loop serves every setting."""

    temperature: np.float32  # 0 is greedy.
    top_k: np.float32  # Infinite when off.
    top_p: np.float32
    min_p: np.float32  # 0 when off.
    repetition_penalty: np.float32  # 1 when off.


def sampling(
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
) -> Sampling:
    check_number("temperature", temperature, least=0)
    if top_k is not None:
        check_number("top_k", top_k, whole=True, least=1)
    if top_p is not None:
        check_number("top_p", top_p, above=0, most=1)
    if min_p is not None:
        check_number("min_p", min_p, least=0, most=1)
    check_number("repetition_penalty", repetition_penalty, least=0.01, most=100)
    if not temperature and (top_k, top_p, min_p) != (None, None, None):
        raise InputError(
            "top_k, top_p and min_p do nothing at temperature 0, which is greedy. Set a temperature such as 0.8."
        )
    return Sampling(*map(np.float32, (temperature, top_k or np.inf, top_p or 1, min_p or 0, repetition_penalty)))


def penalised(logits: jax.Array, seen: jax.Array, settings: Sampling) -> jax.Array:
    """Logits with the repetition penalty of transformers on the tokens that each row has `seen`."""
    penalty = settings.repetition_penalty
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def pick(logits: jax.Array, keys: jax.Array, settings: Sampling) -> jax.Array:
    """A token [R] for each row of logits [R, vocabulary], drawn with that row's key."""

    def draw() -> jax.Array:
        return jax.vmap(jax.random.categorical)(keys, filtered(logits, settings))

    return jax.lax.cond(settings.temperature > 0, draw, lambda: logits.argmax(-1)).astype(jnp.int32)


def pick_and_score(logits: jax.Array, keys: jax.Array, settings: Sampling) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A drawn token for each row, with its log-probability and the entropy, both at the temperature but unfiltered.

    It draws a block of the vocabulary and then a token in it, which takes a hundredth of the random numbers.
    """
    scaled = (logits - logits.max(-1, keepdims=True)) / settings.temperature
    odds = jnp.exp(scaled)
    total = odds.sum(-1)
    blocks = jnp.pad(_kept_odds(odds, settings), ((0, 0), (0, -odds.shape[1] % _BLOCK))).reshape(len(odds), -1, _BLOCK)

    def draw(key: jax.Array, blocks: jax.Array) -> jax.Array:
        outer, inner = jax.random.split(key)
        block = jax.random.categorical(outer, jnp.log(blocks.sum(-1)))
        return block * _BLOCK + jax.random.categorical(inner, jnp.log(blocks[block]))

    tokens = jax.vmap(draw)(keys, blocks).astype(jnp.int32)
    logprobs = jnp.take_along_axis(scaled, tokens[:, None], -1)[:, 0] - jnp.log(total)
    return tokens, logprobs, jnp.log(total) - (odds * scaled).sum(-1) / total


def filtered(logits: jax.Array, settings: Sampling) -> jax.Array:
    """Logits after temperature, top-k, top-p and min-p, in that order. Ties with the last token kept stay too."""
    scaled = (logits - logits.max(-1, keepdims=True)) / settings.temperature
    return jnp.where(_kept_odds(jnp.exp(scaled), settings) > 0, scaled, -jnp.inf)


def _kept_odds(odds: jax.Array, settings: Sampling) -> jax.Array:
    kept = _likeliest(odds, jnp.ones_like(odds), settings.top_k, settings.top_k < odds.shape[-1])
    kept = _likeliest(kept, kept, settings.top_p * kept.sum(-1, keepdims=True), settings.top_p < 1)
    return jnp.where(odds >= settings.min_p, kept, 0)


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
