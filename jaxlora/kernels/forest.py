"""The links of rows that are forests, worked out from each slot's position in its sequence."""

import jax
import jax.numpy as jnp


def parents_of(positions: jax.Array) -> jax.Array:
    """[R, T]: the slot of the token before each one in its sequence, or -1 for a first token.

    A first child follows its parent. A later child has the parent of the last slot before it with the same position.
    """

    def in_row(own: jax.Array) -> jax.Array:
        order = jnp.argsort(own, stable=True)
        is_first_child = (jnp.roll(own, 1) + 1 == own)[order]
        found = order[jax.lax.cummax(jnp.where(is_first_child, jnp.arange(len(own)), 0))] - 1
        return jnp.where(own > 0, jnp.zeros_like(found).at[order].set(found, unique_indices=True), -1)

    return jax.vmap(in_row)(positions)


def tree_depths(positions: jax.Array) -> jax.Array:
    """[R, T]: for each slot, the last position in its tree."""

    def in_row(own: jax.Array) -> jax.Array:
        trees = jnp.cumsum(own == 0) - 1
        return jax.ops.segment_max(own, trees, len(own), indices_are_sorted=True)[trees]

    return jax.vmap(in_row)(positions)
