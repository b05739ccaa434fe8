"""The key-value cache: read the prompts once, then one token a row at a time, or a few."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.device_memory import bytes_of
from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number
from jaxlora.kernels.compiling import KernelJit, is_outermost
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.models.config import ModelConfig
from jaxlora.models.decoder import check_length, check_model, check_tokens, logits_of, run_decoder
from jaxlora.models.layers import Attention, LatentAttention
from jaxlora.models.layers.layer import Room, Rows, Sharing, State
from jaxlora.models.layers.rings import ring_size
from jaxlora.models.model import Model
from jaxlora.models.prompts import PromptRows, padded
from jaxlora.models.serving import Weights, bind_rows, is_traced, lay_out, vocabulary_size

Adapters = Adapter | Sequence[Adapter | None] | None
_USUAL_ROOM = 256
# Of `reach_for`. The limit on a step matters for a few rows, and for experts, of which a token reads only some.
_EMPTY_SHARE, _LONGEST_STEP, _GRAIN = 0.055, 640, 32


@struct.dataclass
class KVCache:
    """What each row has read: keys and values, and the states of mixers that have none."""

    states: tuple[State, ...]  # One for each group of `cache_places` or, when the layers run unrolled, for each layer.
    lengths: jax.Array  # [R] int32
    capacity: int = struct.field(pytree_node=False)  # With `sharing`, after the prompt.
    sharing: Sharing | None = struct.field(pytree_node=False, default=None)
    starts: jax.Array | None = None  # [R] int32: with `sharing`, the prompts' lengths
    shifts: jax.Array | None = None  # As in `Rows`, for a model with RoPE on three axes.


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
    check_model(model)
    size = max(
        vocabulary_of(model, each) for each in (adapter if isinstance(adapter, list | tuple) else ()) or [adapter]
    )
    uneven = isinstance(token_ids, list | tuple) and all(np.ndim(row) == 1 for row in token_ids)
    if uneven and token_ids and not is_traced(token_ids):
        ids, lengths = pad_prompts(token_ids)
        tokens = check_tokens(size, ids)
    else:
        tokens = check_tokens(size, token_ids)
        if tokens.ndim not in (1, 2):
            raise InputError(f"token_ids has shape {tokens.shape}; give one prompt [T] or several [rows, T].")
        lengths = np.full(len(jnp.atleast_2d(tokens)), tokens.shape[-1], np.int32)
    longest = int(lengths.max())
    check_length(model, longest, "A prompt has")
    capacity = round_up(longest + _USUAL_ROOM) if capacity is None else capacity
    check_number("capacity", capacity, whole=True, least=longest)

    bound = bind_rows(model, adapter, len(lengths))
    weights = lay_out(model, bound)
    prompts = padded(jnp.atleast_2d(tokens), lengths)
    logits, states = read_prompts(model, bound, prompts)
    kv_cache = remember(weights, states, prompts, np.arange(len(lengths)), capacity)
    return logits[0] if tokens.ndim == 1 else logits, Cache(weights, kv_cache)


def decode_step(cache: Cache, token_ids: Any, *, donate: bool = False) -> tuple[jax.Array, Cache]:
    """Add one token to each row of a cache.

    On a CPU, steps inside your own jit are slower, because JAX takes compiler options only from the outermost one. If
    you do compile the loop there, call `prefill` outside it and pass the cache in, so that steps copy no weights.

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
    tokens = check_tokens(vocabulary_size(cache._weights.model, cache._weights.bound), token_ids)
    rows = len(cache.lengths)
    if tokens.ndim > 1 or tokens.size != rows:
        raise InputError(f"token_ids has shape {tokens.shape}; give one token for each of the cache's {rows} rows.")
    reach = None
    if not is_traced(cache.lengths):
        if cache.lengths.is_deleted():
            raise InputError("This cache was donated to an earlier decode_step. Use the cache that call returned.")
        longest = int(np.max(np.asarray(cache.lengths)))
        check_length(cache._weights.model, longest + 1, "This step would make")
        if longest >= cache.capacity:
            raise InputError(f"The cache is full at {cache.capacity} tokens. Call prefill with a larger capacity.")
        reach = reach_for(cache._weights.model, cache._kv_cache, longest + 1)
    weights = cache._weights if is_outermost() else cache._weights.without_options()
    step = _advance_in_place if donate else _advance
    logits, kv_cache = step(weights, cache._kv_cache, tokens.reshape(rows), reach)
    return logits if tokens.ndim else logits[0], Cache(cache._weights, kv_cache)


def round_up(size: int, least: int = 32) -> int:
    """The next of 32, 48, 64, 96, 128 and so on, so that few shapes are compiled."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(size, least) else power


def pad_prompts(prompts: Sequence[Any], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Token ids [R, T], padded on the right, and their lengths [R]."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    if not lengths.all():
        raise InputError(f"Prompt {lengths.argmin()} is empty; the model needs at least one token to continue.")
    width = width or round_up(int(lengths.max()))
    return np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts]), lengths


def _prompt_states(model: Model, rows: int, length: int) -> tuple[State, ...]:
    """Zeros for each stack to fill with what it remembers of prompts."""
    return tuple(
        tuple(
            jnp.zeros((len(stack.layers), *each.shape), each.dtype)
            for each in stack.block.prompt_state(rows, length, model.config.hidden_size, model.dtype)
        )
        for stack in model.config.stacks
    )


def cache_bytes(model: Model, rows: int, capacity: int, *, windowed: bool = True) -> int:
    """A layer with a window holds no more than that, except while prompts are read, which is not `windowed`."""

    def of_layer(block: Any, window: int | None) -> int:
        slots = ring_size(capacity, window if windowed else None)
        return bytes_of(block.prompt_state(rows, slots, model.config.hidden_size, model.dtype))

    return sum(map(of_layer, model.config.blocks, model.config.windows))


def reach_for(model: Model, kv_cache: KVCache, needed: int) -> int | None:
    """How many slots of each row a step should read, if the longest has `needed`. None is all of them.

    Each reach is a program to compile, so they are as far apart as they can be while the empty slots that are read
    stay small beside the weights and the filled ones.
    """
    mixers = [each.mixer for each in model.config.blocks if isinstance(each.mixer, Attention | LatentAttention)]
    if not (model.kernels.cache_by_slot and mixers):
        return None
    per_slot = sum(bytes_of(each.prompt_state(len(kv_cache.lengths), 1, 0, model.dtype)) for each in mixers)
    weights, reach = bytes_of(jax.tree.leaves(model)) / per_slot, 0
    while reach < needed:
        reach += max(1, int(min(_EMPTY_SHARE * (weights + reach), _LONGEST_STEP + reach / 4) / _GRAIN)) * _GRAIN
    return reach if reach < kv_cache.capacity else None


@KernelJit
def read_prompts(model: Model, bound: Any, prompts: PromptRows) -> tuple[jax.Array, Any]:
    """The logits after each prompt, and what the layers remember of the rows."""
    tokens, positions, end, row, slots, lengths = map(jnp.asarray, prompts[:-1])
    last_slots = slots[jnp.arange(len(row)), lengths - 1]
    filled = jnp.where(row == jnp.arange(len(tokens))[:, None], last_slots, 0).max(-1, keepdims=True)
    # Only rows with one prompt each have their parents followed.
    is_padding = (jnp.arange(end.shape[1]) > filled).ravel()
    rows = Rows(positions, end, lengths, slots - 1, is_padding=is_padding, images=prompts.images)
    states, seen, _ = run_decoder(model, bound, tokens, rows, _prompt_states(model, *tokens.shape))
    return logits_of(model, bound, states[row, last_slots][:, None])[:, 0], seen


def remember(
    weights: Weights, states: Any, prompts: PromptRows, sources: Any, capacity: int, sharing: Sharing | None = None
) -> KVCache:
    """A cache whose row `i` starts as prompt `sources[i]` of `read_prompts`."""
    config, by_slot = weights.model.config, weights.kernels.cache_by_slot
    return _remember(states, prompts, sources, capacity, config, bool(weights.layers), sharing, by_slot)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _remember(
    states: Any,
    prompts: PromptRows,
    sources: Any,
    capacity: int,
    config: ModelConfig,
    unrolled: bool,
    sharing: Sharing | None,
    by_slot: bool,
) -> KVCache:
    rows, slots, lengths = (jnp.asarray(x)[sources] for x in (prompts.row, prompts.slots, prompts.lengths))
    groups: dict[int, list[int]] = {}
    for layer, (group, _) in enumerate(config.cache_places):
        groups.setdefault(layer if unrolled else group, []).append(layer)

    def of_group(layers: list[int]) -> State:
        state, indices = states[config.places[layers[0]][0]], np.array([config.places[layer][1] for layer in layers])
        state = tuple((x if len(x) == len(indices) else x[indices])[:, rows] for x in state)
        room = Room(slots, lengths, capacity, sharing, config.windows[layers[0]], by_slot)
        return config.blocks[layers[0]].mixer.to_cache(state, room)

    shifts = jnp.zeros_like(lengths) if config.vision and config.vision.rope_axes else None
    if shifts is not None and prompts.images:  # A prompt ends in text, which has one position on all three axes.
        shifts = lengths - 1 - jnp.asarray(prompts.images.positions)[rows, slots[jnp.arange(len(rows)), lengths - 1], 0]
    own = tuple(map(of_group, groups.values()))
    return KVCache(own, lengths, capacity, sharing, lengths if sharing else None, shifts)


def empty_cache(weights: Weights, rows: int, capacity: int, sharing: Sharing | None) -> KVCache:
    nothing, sources = padded(np.zeros((1, 1), np.int32), np.zeros(1, np.int32)), np.zeros(rows, np.int32)
    like = jax.eval_shape(
        lambda: remember(weights, _prompt_states(weights.model, 1, 1), nothing, sources, capacity, sharing)
    )
    return jax.tree.map(jnp.zeros_like, like)


def replace_rows(weights: Weights, kv_cache: KVCache, states: Any, prompts: PromptRows, sources: jax.Array) -> KVCache:
    """`kv_cache` with row `i` started afresh as prompt `sources[i]` of `read_prompts`, unless that is -1.

    The rest of the cache is not touched. What an earlier answer left in a row lies past its length, and is not seen.
    """
    rows = jnp.flatnonzero(sources >= 0, size=len(sources))
    written = 1 if kv_cache.sharing else min(kv_cache.capacity, prompts.slots.shape[1])
    if weights.kernels.cache_by_slot:  # One layer's slots then lie between those of the others.
        written = kv_cache.capacity

    def replace(n: jax.Array, old: KVCache) -> KVCache:
        def put(new: jax.Array, into: jax.Array) -> jax.Array:
            axis = int(into.ndim > 1)  # That of the rows, their heads or their prompts' heads.
            place = rows[n] * (into.shape[axis] // new.shape[axis]) // len(sources)
            return jax.lax.dynamic_update_slice_in_dim(into, new, place * new.shape[axis], axis)

        fresh = remember(weights, states, prompts, sources[rows[n], None], written, old.sharing)
        return jax.tree.map(put, dataclasses.replace(fresh, capacity=old.capacity), old)

    return jax.lax.fori_loop(0, (sources >= 0).sum(), replace, kv_cache)


def advance(
    weights: Weights, kv_cache: KVCache, tokens: jax.Array, reach: int | None = None, going: jax.Array | None = None
) -> tuple[jax.Array, KVCache]:
    """The logits [R, vocabulary] after one more token [R] in each row, which must then hold no more than `reach`."""
    model, bound, positions = weights.model, weights.bound, kv_cache.lengths[:, None]
    rows = Rows(positions, starts=kv_cache.starts, reach=reach, shifts=kv_cache.shifts, going=going)
    states, cache, _ = run_decoder(model, bound, tokens[:, None], rows, kv_cache.states, unrolled=weights.layers)
    slots = positions if kv_cache.starts is None else positions - kv_cache.starts[:, None]
    logits = jnp.where(slots < kv_cache.capacity, logits_of(model, bound, states)[:, 0], jnp.nan)
    return logits, dataclasses.replace(kv_cache, states=cache, lengths=kv_cache.lengths + 1)


def room_for_several(config: ModelConfig, capacity: int) -> int:
    """How many slots of a row `extend` can fill. It is 0 where a layer's state cannot take tokens back."""
    if any(not isinstance(each.mixer, Attention) or each.mixer.indexer or each.ngrams for each in config.blocks):
        return 0
    return min(ring_size(capacity, window) for window in config.windows)


def extend(
    weights: Weights, kv_cache: KVCache, tokens: jax.Array, reach: int | None = None
) -> tuple[jax.Array, KVCache]:
    """The final hidden states [R, K, hidden] of K more tokens in each row, and a cache that has their keys and values.

    Its lengths are as they were, for the caller to add as many tokens as it keeps. Those must lie within `reach` and
    `room_for_several`.
    """
    positions = kv_cache.lengths[:, None] + jnp.arange(tokens.shape[1])
    # A position without an embedding would leave NaN in the cache, which even a weight of zero passes on.
    positions = jnp.minimum(positions, limit - 1) if (limit := weights.model.config.position_limit) else positions
    rows = Rows(positions, starts=kv_cache.starts, reach=reach, shifts=kv_cache.shifts)
    states, cache, _ = run_decoder(weights.model, weights.bound, tokens, rows, kv_cache.states, unrolled=weights.layers)
    return states, dataclasses.replace(kv_cache, states=cache)


def extend_rows(weights: Weights, kv_cache: KVCache, rows: jax.Array, tokens: jax.Array, counts: jax.Array) -> KVCache:
    """`kv_cache` with the first `counts` [G] of tokens [G, K] added to these `rows`, which differ.

    The other rows are not computed. One whose count is 0 stays as it was.
    """
    total = len(kv_cache.lengths)

    def part(x: jax.Array, row: jax.Array, together: int = 1) -> tuple[jax.Array, int, int]:
        """The start, size and axis of a row's heads in an array of which each part serves so many rows `together`."""
        size = x.shape[1] * together // total
        return row // together * size, size, 1

    def taken(number: int, x: jax.Array) -> jax.Array:
        together = kv_cache.sharing.rows if kv_cache.sharing and number > 1 else 1  # See `to_rings`.
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x, *part(x, row, together)) for row in rows], 1)

    def put(x: jax.Array, new: jax.Array) -> jax.Array:
        for row, own in zip(rows, jnp.split(new, len(rows), 1), strict=True):
            x = jax.lax.dynamic_update_slice_in_dim(x, own, part(x, row)[0], 1)
        return x

    few = jax.tree.map(lambda x: x[rows], dataclasses.replace(kv_cache, states=()))
    few = dataclasses.replace(few, states=tuple(tuple(map(taken, range(4), state)) for state in kv_cache.states))
    pairs = zip(kv_cache.states, extend(weights, few, tokens)[1].states, strict=True)
    states = tuple((*map(put, old[:2], new), *old[2:]) for old, new in pairs)
    return dataclasses.replace(kv_cache, states=states, lengths=kv_cache.lengths.at[rows].add(counts))


_advance = KernelJit(advance, static_argnums=3)
_advance_in_place = KernelJit(advance, static_argnums=3, donate_argnums=1)
