"""Qwen4's embeddings of hashed n-grams."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels.scopes import stage
from jaxlora.lora.apply import look_up, spread
from jaxlora.lora.sites import Site
from jaxlora.models.layers.history import history_of
from jaxlora.models.layers.layer import Layer, Norm

TABLE = "ple.ple_embedding.ngram_embedding"
LARGEST = 2**27  # Token ids and primes must be less than this, for `hashed`.
_TOKENS, _VALUES = -2, -1  # Its arrays in the layer's state.


def hashed(tokens: jax.Array, multipliers: tuple[int, ...], primes: tuple[int, ...]) -> jax.Array:
    """[N, primes] for tokens [N, longest]. Equal runs of the primes are for the first two tokens, three, and so on.

    A hash is the exclusive or of each token times its multiplier, modulo a prime. The products are signed 64-bit
    integers, which JAX lacks by default, so they are worked out in hexadecimal digits.
    """
    carry, digits = jnp.zeros_like(tokens), []
    for place in range(16):
        carry += tokens * np.array([each >> 4 * place & 15 for each in multipliers], np.int32)
        digits.append(carry & 15)
        carry >>= 4
    mixed = jnp.stack([*itertools.accumulate(jnp.unstack(jnp.stack(digits), axis=-1), jnp.bitwise_xor)][1:], -1)
    moduli = np.array(primes, np.int32).reshape(1, mixed.shape[-1], -1)
    highest, *lower = jnp.unstack(mixed[::-1, ..., None])
    remainder = ((highest ^ 8) - 8) % moduli
    for digit in lower:
        remainder = jax.lax.rem(remainder * 16 + digit, moduli)
    return remainder.reshape(len(tokens), -1)


@dataclasses.dataclass(frozen=True)
class Ngrams:
    """The n-grams that end at a token are looked up, gated by each residual stream, convolved, and added to it.

    Each length from 2 up has the same number of heads. A head has a prime number of the table's rows.
    """

    multipliers: tuple[int, ...]  # For the token itself, its parent, and so on.
    primes: tuple[int, ...]
    rows: int  # Of the table, with its padding.
    size: int  # Of all the heads' vectors together.
    taps: int
    boundary: int  # No n-gram reaches back past this token, which also stands for those that are missing.
    norm: Norm  # With a group for each stream.

    @property
    def offsets(self) -> tuple[int, ...]:
        """Each head's first row."""
        return (0, *itertools.accumulate(self.primes[:-1]))

    @property
    def _reach(self) -> int:
        """The convolution's taps are as far apart as the longest n-gram is long."""
        return (self.taps - 1) * len(self.multipliers)

    def table(self, prefix: str, shards: int) -> Site:
        """It is a site of the model, and of no stack, so that it is never sliced or copied."""
        pieces = tuple(f"shard_{number}" for number in range(shards))
        return Site(prefix + TABLE, "embedding", (self.rows, self.size // len(self.primes)), pieces=pieces)

    def sites(self, width: int) -> list[Site]:
        wide = self.norm.groups * width
        return [
            Site("ple.key_proj", "linear", (wide, self.size)),
            Site("ple.value_proj", "linear", (width, self.size)),
            *(self.norm.site(f"ple.norm_{name}", wide) for name in ("key", "query", "conv")),
            Site("ple.conv1d", "convolution", (wide, 1, self.taps)),
        ]

    def prompt_state(self, rows: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((rows, len(self.multipliers) - 1, 1), jnp.int32),
            jax.ShapeDtypeStruct((rows, self._reach, self.norm.groups * width), dtype),
        ]

    @stage("ngrams")
    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        """What is added to the streams x [R x T, streams x width]."""

        def normed(name: str, h: jax.Array) -> jax.Array:
            return self.norm(layer.modules[f"ple.norm_{name}"], h)

        ids = self._ids(layer).reshape(len(layer.rows.positions), -1)
        found = layer.kernels.keep(look_up(layer.modules[TABLE], ids, layer.dtype).reshape(len(x), -1))
        keys, values = layer.kernels.keep(layer.linears(("ple.key_proj", "ple.value_proj"), found))
        scores = normed("key", keys).astype(jnp.float32) * normed("query", x)
        scores = scores.reshape(len(x), self.norm.groups, -1).sum(-1, keepdims=True) * values.shape[-1] ** -0.5
        gates = jax.nn.sigmoid(jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), 1e-6)))
        gated = (gates * values[:, None]).reshape(x.shape)
        history = history_of(layer, normed("conv", gated).astype(layer.dtype), self._reach, _VALUES)
        weights = layer.modules["ple.conv1d"]["weight"][..., 0, :].astype(jnp.float32)
        taps = enumerate(history[:: len(self.multipliers)])
        return (gated + jax.nn.silu(sum(h * spread(weights[..., -1 - n], x) for n, h in taps))).astype(x.dtype)

    def _ids(self, layer: Layer) -> jax.Array:
        """[R x T, heads]: rows of the table."""
        assert layer.tokens is not None
        longest = len(self.multipliers)
        # One is added to each id, so that zero means that there is no such ancestor.
        own, *earlier = history_of(layer, layer.tokens.reshape(-1, 1).astype(jnp.int32) + 1, longest - 1, _TOKENS)
        tokens, is_cut = [own - 1], jnp.zeros(own.shape, bool)
        for each in earlier:
            is_cut |= (each == 0) | (each == self.boundary + 1)
            tokens.append(jnp.where(is_cut, self.boundary, each - 1))
        return hashed(jnp.concatenate(tokens, -1), self.multipliers, self.primes) + np.array(self.offsets, np.int32)
