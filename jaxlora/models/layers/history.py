"""The values of the few tokens before each one, in its own sequence."""

import jax
import jax.numpy as jnp

from jaxlora.models.layers.layer import Layer


def history_of(layer: Layer, x: jax.Array, count: int, state: int) -> list[jax.Array]:
    """x [R x T, width], then that of each token's parent, and so on for `count` ancestors. Before the first, zeros.

    In a cache, the layer's array number `state` [R, count, width] holds the latest of them.
    """
    rows, history = layer.rows, [x]
    first = jnp.arange(0, len(x), rows.positions.shape[1])
    if rows.is_decoding:
        history += jnp.unstack(layer.remembered(state), axis=1)
    elif rows.sequences == 1:
        positions = rows.positions.reshape(-1, 1)
        shifted = ((age, jnp.pad(x, ((age, 0), (0, 0)))[:-age]) for age in range(1, count + 1))
        history += [jnp.where(positions >= age, earlier, 0) for age, earlier in shifted]
    else:
        assert rows.parents is not None
        slots = parents = jnp.where(rows.parents < 0, len(x), rows.parents + first[:, None]).ravel()
        for _ in range(count):
            history.append(x.at[slots].get(mode="fill", fill_value=0))
            slots = parents.at[slots].get(mode="fill", fill_value=len(x))
    if layer.cache:
        latest = history if rows.lengths is None else [each[first + rows.lengths - 1] for each in history]
        layer.remember(state, jnp.stack(latest, 1)[:, :-1])
    return history
