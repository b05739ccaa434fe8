"""Experts on a GPU, where copying an expert's weights or waiting for a loop's length costs more than some idle slots.

The first round is one batched product with all of a layer's experts, which cuBLAS reads where they lie. Each has room
for half as many pairs again as an even routing would give it. The pairs that do not fit go in at most two further
rounds, each of which copies out the weights of some of the experts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.experts import Routing, Through, Tiles

_LEAST_ROOM, _GRAIN = 24, 16


def round_shapes(tokens: int, chosen: int, count: int) -> tuple[int, int]:
    """The slots in a tile, and the tiles in a further round, two of which hold what any routing leaves over."""
    room = max(_LEAST_ROOM, -(-3 * tokens * chosen // (2 * count * _GRAIN)) * _GRAIN)
    size = min(room, tokens)
    return size, max(1, -(-((tokens * chosen - 1) // size) // 2))


def pair_by_pair(groups: jax.Array, count: int) -> Tiles:
    """A tile of one slot for each pair, for when there are so few that most experts have none."""
    pairs = jnp.arange(groups.size, dtype=jnp.int32)
    return Tiles(pairs.reshape(groups.shape), pairs[:, None], jnp.minimum(groups.ravel(), count - 1), None)


def in_rounds(through: Through, frozen: Any, inputs: Any, groups: jax.Array, count: int) -> jax.Array:
    """The sum of `through` over rounds that hold all the pairs of `groups` [N, k]."""
    routing, shapes = Routing.of(groups, count), round_shapes(len(groups), groups.shape[1], count)
    y = through(frozen, inputs, routing.first_tiles(shapes[0]))
    return y if shapes[0] == len(groups) else _add_further_rounds(through, shapes, y, frozen, inputs, routing)


def _over_rounds(add: Any, start: Any, routing: Routing, shapes: tuple[int, int]) -> Any:
    size, at_once = shapes

    def one(number: jax.Array, total: Any) -> Any:
        found = add(routing.tiles(size, at_once, number * at_once, skip=size)._replace(used=None))
        return jax.tree.map(jnp.add, total, found)

    with jax.named_scope("expert_rounds"):
        return jax.lax.fori_loop(0, -(-routing.tiles_needed(size, skip=size).sum() // at_once), one, start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _add_further_rounds(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


def _forward(through: Through, shapes: tuple[int, int], y: jax.Array, *saved: Any) -> tuple[jax.Array, Any]:
    frozen, inputs, routing = saved
    return _over_rounds(functools.partial(through, frozen, inputs), y, routing, shapes), saved


def _backward(through: Through, shapes: tuple[int, int], saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    """A loop of unknown length can keep nothing, so each round is computed again."""
    frozen, inputs, routing = saved

    def gradients(tiles: Tiles) -> Any:
        return jax.vjp(lambda own: through(frozen, own, tiles), inputs)[1](d_y)[0]

    return d_y, None, _over_rounds(gradients, jax.tree.map(jnp.zeros_like, inputs), routing, shapes), None


_add_further_rounds.defvjp(_forward, _backward)
