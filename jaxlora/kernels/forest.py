"""The links of rows that are forests, worked out from each slot's position in its sequence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.indices import indices_of, rows_at
from jaxlora.kernels.matmul import KEEP, matmul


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


class _Ancestors(NamedTuple):
    """For the T slots of a row, the ancestors that are a certain number of links up."""

    slots: jax.Array  # [T]: 0 where there is none.
    exists: jax.Array  # [T, 1]: 1 or 0.
    is_near: jax.Array  # [T, 1]: whether it lies as many slots back as it is links up.
    far: jax.Array  # The slots whose ancestor lies further back, and then T.


def of_ancestors(x: jax.Array, parents: jax.Array, count: int, sequences: int) -> list[jax.Array]:
    """x [R, T, width] at each slot's parent, at its grandparent, and so on `count` times, with zeros above a root.

    The gradient needs no scatter, which is very slow on a GPU when it must add in a fixed order. An ancestor n links
    up lies n slots back, so that is a shift, except from the first n slots of a branch. Those few are summed apart.
    """

    def in_row(x: jax.Array, parents: jax.Array) -> list[jax.Array]:
        slots, above, ancestors, reached = jnp.arange(len(x)), parents, [], []
        for age in range(1, count + 1):
            exists, is_near = above >= 0, above == slots - age
            far = indices_of(exists & ~is_near, min(age * sequences, len(x)), fill=len(x))
            ancestors.append(_Ancestors(jnp.maximum(above, 0), exists[:, None].astype(x.dtype), is_near[:, None], far))
            reached.append(rows_at(above, far, -1))
            above = jnp.where(exists, parents[above], -1)
        sums = None
        if sequences > 1 and count:
            ends = jnp.concatenate(reached)
            is_end = slots[:, None] == ends
            sums = (ends[:, None] == ends).astype(x.dtype), jnp.where(is_end.any(1), is_end.argmax(1), len(ends))
        # All layers have the same links. Marked as kept, they are worked out once, before the loop over the layers.
        return _gather(x, *checkpoint_name((ancestors, sums), KEEP))

    return jax.vmap(in_row)(x, parents)


@jax.custom_vjp
def _gather(x: jax.Array, ancestors: list[_Ancestors], sums: Any) -> list[jax.Array]:
    return [x.at[each.slots].get(wrap_negative_indices=False) * each.exists for each in ancestors]


def _gather_backward(saved: Any, d_results: list[jax.Array]) -> tuple[Any, ...]:
    ancestors, sums = saved
    both = list(zip(ancestors, d_results, strict=True))
    parts = [
        jnp.pad(jnp.where(own.is_near, d_y, 0), ((0, age), (0, 0)))[age:] for age, (own, d_y) in enumerate(both, 1)
    ]
    if sums:
        same_end, places = sums
        parts.append(rows_at(matmul(same_end, jnp.concatenate([rows_at(d_y, own.far) for own, d_y in both])), places))
    return sum(parts) if parts else None, None, None


_gather.defvjp(lambda x, *links: (_gather(x, *links), links), _gather_backward)
