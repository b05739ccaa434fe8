"""A layer's keys and values in a cache. Each is a ring no longer than the window.

Position `p` lies in slot `p` modulo the ring's length.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels.cache_attention import Cached
from jaxlora.kernels.mask import Chosen
from jaxlora.models.layers.layer import Layer, Room, State


def ring_size(capacity: int, window: int | None) -> int:
    """The slots in a layer's cache."""
    return min(capacity, window or capacity)


def _positions_in_ring(count: int, size: int, held: jax.Array) -> jax.Array:
    """The position in each of a ring's first `count` slots after it has taken `held`. An empty one's is negative."""
    places = jnp.arange(count) + (held - 1) // size * size
    return jnp.where(places < held, places, places - size)


def remember_prompts(layer: Layer, k: jax.Array, v: jax.Array) -> None:
    """If the rows are prompts, leave their keys and values [R, T, heads, width] as the layer's first two arrays."""
    if layer.rows.lengths is not None:
        layer.remember(0, k.swapaxes(1, 2))
        layer.remember(1, v.swapaxes(1, 2))


def to_rings(state: State, room: Room) -> State:
    """Keys and values as in `Cached`. With `sharing`, these two start after the prompt, and two more hold prompts."""

    def both(step: int, capacity: int, *, is_empty: bool = False) -> State:
        size = ring_size(capacity, room.window)
        count = 0 if is_empty else min(size, room.slots.shape[1])
        held = jnp.maximum(_positions_in_ring(count, size, room.lengths[::step, None]), 0)
        where = jnp.take_along_axis(room.slots[::step], held, 1, mode="clip")[None, :, None, :, None]

        def arranged(x: jax.Array) -> jax.Array:
            x = jax.lax.collapse(jnp.take_along_axis(x[:, ::step], where, 3, mode="clip"), 1, 3)
            x = jnp.pad(x, [(0, 0), (0, 0), (0, size - count), (0, 0)])
            return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)[:, :, None] if room.by_slot else x

        return arranged(state[0]), arranged(state[1]).mT

    if not state or room.sharing is None:
        return state and both(1, room.capacity)
    return *both(1, room.capacity, is_empty=True), *both(room.sharing.rows, room.sharing.width)


def read_rings(
    layer: Layer, place: tuple[int, Any], count: int, own: State, chosen: Chosen | None = None
) -> tuple[Cached, Cached | None]:
    """The rows' and the shared prompts' rings at `place`, with `count` heads, after adding the new tokens' `own`.

    Several tokens a row do not go round a ring, where they would replace keys that the first of them still sees.
    Those past its end are left out.
    """
    rows, (group, index), width = layer.rows, place, layer.rows.positions.shape[1]
    positions = jnp.repeat(rows.positions[:, 0], count)
    slots = positions if rows.starts is None else positions - jnp.repeat(rows.starts, count)
    heads, layers = jnp.arange(len(positions)), sum(each[0] == group for each in layer.places)
    later = np.arange(width, dtype=np.int32)[:, None]
    if own:
        blocks, size = len(layer.cache[group][0]) // layers, layer.cache[group][0].shape[2]
        if width == 1:
            block, slot = jnp.divmod(slots % (blocks * size), size)
            own = tuple(x.reshape(len(heads), -1) for x in own)
        else:
            block, slot = jnp.divmod(slots + later, size)
            block = jnp.where(block < blocks, block, block + layers * blocks)
            own = tuple(rows.split(x).swapaxes(0, 1).reshape(width, len(heads), -1) for x in own)
        layer.remember(0, own[0], index * blocks + block, heads, slot)
        layer.remember(1, own[1], index * blocks + block, heads, slice(None), slot)
    stacks = layer.cache[group]

    def cached(keys: jax.Array, values: jax.Array, latest: jax.Array, held: jax.Array, reach: Any = None) -> Cached:
        blocks, size = len(keys) // layers, keys.shape[2]
        read = min(blocks, -(-reach // size)) * size if reach else blocks * size
        places = _positions_in_ring(read, blocks * size, held[:, None, None])
        visible = places >= 0
        if width > 1:
            visible &= places <= latest[:, None, None] + later
            places = places - later
        if layer.window is not None:
            visible &= latest[:, None, None] - places < layer.window
        if chosen is not None:
            in_sequence = jnp.maximum(places, 0) + (positions - latest)[:, None, None]
            visible &= jnp.repeat(chosen.includes(in_sequence[::count, 0]), count, 0)
        return Cached(keys, values, index, visible, held.max(), blocks)

    held = slots + 1 if width == 1 else jnp.minimum(slots + width, len(stacks[0]) // layers * stacks[0].shape[2])
    return (
        cached(stacks[0], stacks[1], slots, held, rows.reach),
        None if rows.starts is None else cached(stacks[2], stacks[3], positions, positions - slots),
    )
