"""Collectives over a named axis, for use inside a mapped function. Each takes any pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

AXIS = "devices"
METHODS = ("xla", "ring", "ordered")
OPS = ("sum", "mean", "max", "min")

_PAIRWISE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
_XLA = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}


def all_reduce(tree: Any, op: str = "sum", method: str = "xla", axis_name: str = AXIS) -> Any:
    if op == "mean":
        return jax.tree.map(lambda x: x / lax.axis_size(axis_name), all_reduce(tree, "sum", method, axis_name))
    if method == "xla":
        return _XLA[op](tree, axis_name)
    reduce = _ring if method == "ring" else _ordered
    return _fused(lambda vector: reduce(vector, _PAIRWISE[op], axis_name), tree)


def all_gather(tree: Any, axis_name: str = AXIS) -> Any:
    """Every rank's leaves, stacked in rank order on a new first axis."""
    # XLA refuses to gather an empty array.
    return jax.tree.map(
        lambda x: lax.all_gather(x, axis_name) if x.size else jnp.zeros((lax.axis_size(axis_name), *x.shape), x.dtype),
        tree,
    )


def broadcast(tree: Any, root: int = 0, axis_name: str = AXIS) -> Any:
    """The leaves of rank `root`, bit for bit. The number of ranks that hold them doubles each round."""
    size = lax.axis_size(axis_name)
    distance = (lax.axis_index(axis_name) - root) % size

    def spread(vector: jax.Array) -> jax.Array:
        for holders in (1 << power for power in range((size - 1).bit_length())):
            pairs = [((root + i) % size, (root + i + holders) % size) for i in range(min(holders, size - holders))]
            vector = jnp.where(distance < holders, vector, lax.ppermute(vector, axis_name, pairs))
        return vector

    return _fused(spread, tree)


def _ring(vector: jax.Array, combine: Callable[..., jax.Array], axis_name: str) -> jax.Array:
    """Reduce-scatter, then all-gather: 2(N - 1) hops to the next rank, each carrying 1/N of the vector."""
    size, rank = lax.axis_size(axis_name), lax.axis_index(axis_name)
    onward = [(i, (i + 1) % size) for i in range(size)]
    chunks = jnp.pad(vector, (0, -vector.size % size)).reshape(size, -1)
    carried = chunks[rank]
    for hop in range(1, size):
        carried = combine(lax.ppermute(carried, axis_name, onward), chunks[(rank - hop) % size])
    result = jnp.zeros_like(chunks).at[(rank + 1) % size].set(carried)
    for hop in range(1, size):
        carried = lax.ppermute(carried, axis_name, onward)
        result = result.at[(rank + 1 - hop) % size].set(carried)
    return result.reshape(-1)[: vector.size]


def _ordered(vector: jax.Array, combine: Callable[..., jax.Array], axis_name: str) -> jax.Array:
    """Gather, then combine in rank order, so that the rounding is that of a plain loop."""
    first, *others = lax.all_gather(vector, axis_name)
    for other in others:
        first = combine(first, other)
    return first


def _fused(exchange: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    """Send all the leaves of one dtype as one vector, since each message has a fixed cost."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves if leaf.size):
        members = [i for i, leaf in enumerate(leaves) if leaf.dtype == dtype]
        vector = exchange(jnp.concatenate([leaves[i].reshape(-1) for i in members]))
        for i, part in zip(members, lax.split(vector, [leaves[i].size for i in members]), strict=True):
            leaves[i] = part.reshape(leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)
