"""The values of the few tokens before each one, in its own sequence."""

import jax
import jax.numpy as jnp

from jaxlora.kernels.forest import of_ancestors
from jaxlora.models.layers.layer import Layer


def history_of(layer: Layer, x: jax.Array, count: int, state: int) -> list[jax.Array]:
    """x [R x T, width], then that of each token's parent, and so on for `count` ancestors. Before the first, zeros.

    In a cache, the layer's array number `state` [R, count, width] holds the latest of them.
    """
    rows, history = layer.rows, [x]
    first = jnp.arange(0, len(x), rows.positions.shape[1])
    if rows.is_decoding:
        history += jnp.unstack(layer.remembered(state), axis=1)
    else:
        assert rows.parents is not None
        history += [each.reshape(x.shape) for each in of_ancestors(rows.split(x), rows.parents, count, rows.sequences)]
    if layer.cache:
        latest = history if rows.lengths is None else [each[first + rows.lengths - 1] for each in history]
        layer.remember(state, jnp.stack(latest, 1)[:, :-1])
    return history
