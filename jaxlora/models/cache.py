"""The key-value cache: read the prompts once, then one token a row at a time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number
from jaxlora.kernels.compiling import KernelJit
from jaxlora.kernels.mask import Mask
from jaxlora.lora.adapter import Adapter
from jaxlora.models.decoder import check_tokens, logits_of, run_decoder
from jaxlora.models.model import Model
from jaxlora.models.serving import Weights, bind_rows, is_traced, lay_out

Adapters = Adapter | Sequence[Adapter | None] | None
_USUAL_ROOM = 256


@struct.dataclass
class KVCache:
    """What each row has read. Slot `i` holds position `i`; slots from a row's length on hold nothing of use."""

    # One array for all layers or, when they run unrolled, one for each. Each lies as its product reads it fastest.
    keys: tuple[jax.Array, ...]  # [layers, R x key heads, head, capacity]
    values: tuple[jax.Array, ...]  # [layers, R x key heads, capacity, head]
    lengths: jax.Array  # [R] int32

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[-1]


@struct.dataclass(repr=False)
class Cache(Summarised):
    """A pytree of the keys and values so far, which also refers to the model and adapter that made them."""

    _weights: Weights
    _kv_cache: KVCache

    @property
    def lengths(self) -> jax.Array:
        """[rows]: how many tokens each row holds."""
        return self._kv_cache.lengths

    @property
    def capacity(self) -> int:
        """How many tokens a row can hold."""
        return self._kv_cache.capacity

    def _summary(self) -> Mapping[str, object]:
        return {"rows": len(self.lengths), "longest": self.lengths.max(), "capacity": self.capacity}


def prefill(
    model: Model, token_ids: Any, *, adapter: Adapters = None, capacity: int | None = None
) -> tuple[jax.Array, Cache]:
    """Read prompts, to start a decoding loop of your own.

    Args:
        model: From `load_model`.
        token_ids: An array [rows, T], a list of prompts of any lengths, or one prompt [T].
        adapter: One adapter, or a list with an adapter or None for each row.
        capacity: How many tokens a row can hold, its prompt included. The default leaves room for at least 256 more.

    Returns:
        The float32 logits [rows, vocabulary] that follow each prompt, and a cache for `decode_step`. For one prompt
        [T], the logits are [vocabulary].

    Example:
        >>> logits, cache = jl.prefill(model, [[1, 5, 9], [1, 7]], adapter=adapter, capacity=64)
    """
    uneven = isinstance(token_ids, list | tuple) and all(np.ndim(row) == 1 for row in token_ids)
    if uneven and token_ids and not is_traced(token_ids):
        tokens, lengths = pad_prompts(model, token_ids)
    else:
        tokens = check_tokens(model, token_ids)
        if tokens.ndim not in (1, 2):
            raise InputError(f"token_ids has shape {tokens.shape}; give one prompt [T] or several [rows, T].")
        lengths = np.full(len(jnp.atleast_2d(tokens)), tokens.shape[-1], np.int32)
    longest = int(lengths.max())
    capacity = round_up(longest + _USUAL_ROOM) if capacity is None else capacity
    check_number("capacity", capacity, whole=True, least=longest)

    bound = bind_rows(model, adapter, len(lengths))
    weights = lay_out(model, bound)
    logits, keys, values = read_prompts(model, bound, jnp.atleast_2d(tokens), lengths)
    kv_cache = remember(weights, keys, values, lengths, np.arange(len(lengths)), capacity)
    return logits[0] if tokens.ndim == 1 else logits, Cache(weights, kv_cache)


def decode_step(cache: Cache, token_ids: Any, *, donate: bool = False) -> tuple[jax.Array, Cache]:
    """Add one token to each row of a cache.

    Args:
        cache: From `prefill` or an earlier step. A full cache is an error; under jit, where nothing can be raised, it
            gives NaN logits.
        token_ids: One token for each row, [rows]. For a cache of one row it may be a scalar.
        donate: Reuse the memory of `cache`, after which it cannot be used. Otherwise it stays valid, so a search can
            branch from it, at the price of a copy. Inside a compiled loop nothing is copied either way.

    Returns:
        The logits [rows, vocabulary] that follow the tokens, or [vocabulary] for a scalar, and a new cache.

    Example:
        >>> logits, cache = jl.decode_step(cache, logits.argmax(-1), donate=True)
    """
    if not isinstance(cache, Cache):
        raise InputError(f"Expected a cache from prefill, not a {type(cache).__name__}.")
    tokens = check_tokens(cache._weights.model, token_ids)
    rows = len(cache.lengths)
    if tokens.ndim > 1 or tokens.size != rows:
        raise InputError(f"token_ids has shape {tokens.shape}; give one token for each of the cache's {rows} rows.")
    if not is_traced(cache.lengths):
        if cache.lengths.is_deleted():
            raise InputError("This cache was donated to an earlier decode_step. Use the cache that call returned.")
        if np.max(np.asarray(cache.lengths)) >= cache.capacity:
            raise InputError(f"The cache is full at {cache.capacity} tokens. Call prefill with a larger capacity.")
    logits, kv_cache = (_advance_in_place if donate else _advance)(
        cache._weights, cache._kv_cache, tokens.reshape(rows)
    )
    return logits if tokens.ndim else logits[0], Cache(cache._weights, kv_cache)


def round_up(size: int, least: int = 32) -> int:
    """The next of 32, 48, 64, 96, 128 and so on, so that few shapes are compiled."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(size, least) else power


def pad_prompts(model: Model, prompts: Sequence[Any]) -> tuple[jax.Array, np.ndarray]:
    """Checked token ids [R, T], padded on the right, and their lengths [R]."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    if not lengths.all():
        raise InputError(f"Prompt {lengths.argmin()} is empty; the model needs at least one token to continue.")
    width = round_up(int(lengths.max()))
    return check_tokens(model, [np.pad(prompt, (0, width - len(prompt))) for prompt in prompts]), lengths


@KernelJit
def read_prompts(model: Model, bound: Any, tokens: jax.Array, lengths: jax.Array) -> tuple[jax.Array, ...]:
    """The logits after each prompt, and keys and values [layers, R, key heads, T, head]."""
    config, (rows, width) = model.config, tokens.shape
    positions = jnp.broadcast_to(jnp.arange(width), tokens.shape)
    end = jnp.maximum(lengths[:, None], positions + 1)

    def attend(seen: Any, layer: Any, q: jax.Array, k: jax.Array, v: jax.Array, window: Any) -> tuple[jax.Array, Any]:
        seen = tuple(stack.at[layer].set(new.swapaxes(1, 2)) for stack, new in zip(seen, (k, v), strict=True))
        return model.kernels.attend(q, k, v, Mask(end, positions, window)), seen

    empty = jnp.zeros((config.num_hidden_layers, rows, config.num_key_value_heads, width, config.head_dim), model.dtype)
    states, seen = run_decoder(model, bound, tokens, positions, attend, (empty, empty))
    last = jnp.take_along_axis(states, lengths[:, None, None] - 1, axis=1)
    return logits_of(model, bound, last)[:, 0], *seen


def remember(weights: Weights, keys: jax.Array, values: jax.Array, lengths: Any, rows: Any, capacity: int) -> KVCache:
    """A cache whose row `i` starts as prompt `rows[i]` of `read_prompts`."""
    return _remember(keys, values, lengths, rows, capacity, len(weights.layers) or 1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _remember(keys: jax.Array, values: jax.Array, lengths: Any, rows: Any, capacity: int, groups: int) -> KVCache:
    def widen(stack: jax.Array, axis: int) -> tuple[jax.Array, ...]:
        chosen = jax.lax.collapse(stack[:, rows], 1, 3)
        room = [(0, capacity - size if n == axis else 0, 0) for n, size in enumerate(chosen.shape)]
        return tuple(jax.lax.pad(group, jnp.zeros((), stack.dtype), room) for group in jnp.split(chosen, groups))

    return KVCache(widen(keys.mT, 3), widen(values, 2), lengths[rows])


def advance(weights: Weights, kv_cache: KVCache, tokens: jax.Array) -> tuple[jax.Array, KVCache]:
    """The logits [R, vocabulary] after one more token [R] in each row."""
    config, positions = weights.model.config, kv_cache.lengths
    slots = jnp.repeat(positions, config.num_key_value_heads)
    heads, age = jnp.arange(len(slots)), slots[:, None, None] - jnp.arange(kv_cache.capacity)

    def attend(held: KVCache, layer: Any, q: jax.Array, k: jax.Array, v: jax.Array, window: Any) -> tuple[Any, KVCache]:
        group, index = (layer, 0) if weights.layers else (0, layer)
        keys, values = list(held.keys), list(held.values)
        keys[group] = keys[group].at[index, heads, :, slots].set(k.reshape(len(heads), -1), unique_indices=True)
        values[group] = values[group].at[index, heads, slots].set(v.reshape(len(heads), -1), unique_indices=True)
        visible = age >= 0 if window is None else (age >= 0) & (age < window)
        grouped = q.reshape(len(heads), -1, config.head_dim)
        out = weights.kernels.attend_to_cache(grouped, keys[group][index], values[group][index], visible)
        return out.reshape(q.shape), KVCache(tuple(keys), tuple(values), positions)

    model, bound, layers = weights.model, weights.bound, weights.layers or None
    states, kv_cache = run_decoder(model, bound, tokens[:, None], positions[:, None], attend, kv_cache, layers=layers)
    logits = jnp.where(positions[:, None] < kv_cache.capacity, logits_of(model, bound, states)[:, 0], jnp.nan)
    return logits, dataclasses.replace(kv_cache, lengths=positions + 1)


_advance = KernelJit(advance)
_advance_in_place = KernelJit(advance, donate_argnums=1)
