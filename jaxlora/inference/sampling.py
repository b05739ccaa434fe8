"""From logits to tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.errors import InputError, check_number
from jaxlora.kernels.indices import first_largest

_BLOCK = 256


@struct.dataclass
class Sampling:
    """Arrays rather than constants, so that one compiled loop serves every setting."""

    temperature: np.float32  # 0 is greedy.
    top_k: np.float32  # Infinite when off.
    top_p: np.float32
    min_p: np.float32  # 0 when off.
    repetition_penalty: np.float32  # 1 when off.
    # If it is set, the program is compiled for the use of just these of "temperature", "top_k" and "top_p".
    used: frozenset[str] | None = struct.field(pytree_node=False, default=None)

    def compiled_in(self) -> "Sampling":
        """For a device that would stop the host to ask which settings are on. Their values remain free."""
        is_on = {"temperature": self.temperature > 0, "top_k": self.top_k < np.inf, "top_p": self.top_p < 1}
        return dataclasses.replace(self, used=frozenset(name for name, on in is_on.items() if on))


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
    return Sampling(*np.array([temperature, top_k or np.inf, top_p or 1, min_p or 0, repetition_penalty], np.float32))


def penalised(logits: jax.Array, seen: jax.Array, settings: Sampling) -> jax.Array:
    """Logits with the repetition penalty of transformers on the tokens that each row has `seen`."""
    penalty = settings.repetition_penalty
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def pick(logits: jax.Array, keys: jax.Array, settings: Sampling) -> jax.Array:
    """A token [R] for each row of logits [R, vocabulary], drawn with that row's key."""

    def draw() -> jax.Array:
        return jax.vmap(jax.random.categorical)(keys, filtered(logits, settings))

    if settings.used is not None:
        return (draw() if "temperature" in settings.used else logits.argmax(-1)).astype(jnp.int32)
    return jax.lax.cond(settings.temperature > 0, draw, lambda: first_largest(logits)).astype(jnp.int32)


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
    kept, used = odds, settings.used
    if used is None or "top_k" in used:
        kept = _likeliest(kept, jnp.ones_like(odds), settings.top_k, None if used else settings.top_k < odds.shape[-1])
    if used is None or "top_p" in used:
        kept = _likeliest(
            kept, kept, settings.top_p * kept.sum(-1, keepdims=True), None if used else settings.top_p < 1
        )
    return jnp.where(odds >= settings.min_p, kept, 0)


def _likeliest(
    odds: jax.Array, weights: jax.Array, needed: jax.typing.ArrayLike, on: jax.typing.ArrayLike | None
) -> jax.Array:
    """`odds`, zeroed but for the fewest of the largest whose `weights` add up to `needed`. `on` is None if known."""
    # Floats from 0 to 1 are ordered as their 30 low bits are, so the threshold is found exactly, a digit at a time.
    # Sorting a vocabulary instead would cost a CPU more than the model does. An accelerator can afford wide digits.
    bits = 5 if on is None else 1

    def try_digit(number: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | jnp.arange(1, 2**bits, dtype=jnp.int32) << 30 - bits * (number + 1)
        sums = jnp.where(odds[:, None].view(jnp.int32) >= higher[..., None], weights[:, None], 0).sum(-1)
        return jnp.where(sums >= needed, higher, threshold).max(-1, keepdims=True).astype(jnp.int32)

    digits = 30 // bits if on is None else jnp.where(on, 30, 0)
    threshold = jax.lax.fori_loop(0, digits, try_digit, jnp.zeros((len(odds), 1), jnp.int32))
    ranks = odds.view(jnp.int32)
    return jnp.where(ranks >= jnp.minimum(threshold, ranks.max(-1, keepdims=True)), odds, 0)
