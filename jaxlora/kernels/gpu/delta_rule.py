"""The gated delta rule of `kernels/delta_rule.py` with no wait for the host, and with products in the model's own type.

A chunk's spine is the path to its last slot that is not padding. Every parent of a later chunk's slot lies on a spine,
so the state that enters one spine is an affine function of the state that entered an earlier one. A loop of fixed
length applies these functions, with small products, and all else is batched over the chunks.

The other branches that enter a chunk have their parents on earlier spines, and read those as attention reads keys. They
go in one batch, with an entry for each pair of a chunk and an earlier one that holds such parents. A row has fewer of
these than it has sequences. Since slots are in depth-first order the pairs never cross, so there are also fewer than
two for each chunk.

All this solves one linear system. The backward pass solves its transpose, and does not retrace the forward steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.delta_rule import Links, join_chunks, repeat_heads, split_into_chunks, states_after
from jaxlora.kernels.gpu.recurrence import along_trees, along_trees_transposed, pick, product, spread_back
from jaxlora.kernels.matmul import KEEP

_once = jax.lax.optimization_barrier  # XLA writes such a value once, and does not work it out again for each user.


class _Routes(NamedTuple):
    """How states reach the slots of one row, which has N chunks of C slots and room for P pairs.

    An axis of 2C has a chunk's slots twice: as their keys read, and as their queries do.
    """

    sees: jax.Array  # [N, 2C, C]: the slots of its own chunk whose u each one reads.
    shares: jax.Array  # [N, 2C]: whether it starts from the same state as its chunk's spine.
    source: jax.Array  # [N]: the chunk of each spine's parent. If it has none, that is chunk 0, whose S is zero.
    parent: jax.Array  # [N, C]: that parent, one-hot.
    path: jax.Array  # [N, C]: that parent and its ancestors.
    pair: jax.Array  # [N, C]: the pair that serves each slot, or P.
    pair_target: jax.Array  # [P]
    pair_source: jax.Array  # [P]
    serves: jax.Array  # [P, 2C]: the slots of its target that a pair serves.
    pair_parent: jax.Array  # [P, 2C, C]: as `parent`, for each of those.
    pair_path: jax.Array  # [P, 2C, C]


class _System(NamedTuple):
    """The equations for u, for the outputs, and for the states S that enter the spines. A semicolon stacks rows:

    S = decay S[source] + keys.T u[source]
    [u - values; outputs] = own [S; u] + pairs [S; u][pair_source], where each pair adds to its target.
    """

    decay: jax.Array  # [N, heads]
    keys: jax.Array  # [N, heads, C, key]
    values: jax.Array  # [N, heads, C, value]
    own: jax.Array  # [N, heads, 2C, key + C]
    pairs: jax.Array  # [P, heads, 2C, key + C]

    def blocks(self) -> list[jax.Array]:
        """The blocks of `own`: what u reads of S and of u, and then what the outputs read of them."""
        halves = jnp.split(self.own, [self.keys.shape[-1]], -1)
        size = self.keys.shape[-2]
        return [half[..., rows, :] for rows in (slice(size), slice(size, None)) for half in halves]


def all_at_once(
    inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, last: Any, *, chunk: int, sequences: int
) -> tuple[jax.Array, jax.Array | None]:
    """As `in_chunks`, for rows that hold at most so many `sequences`. The outputs of padding mean nothing."""

    def in_row(*row: Any) -> tuple[jax.Array, jax.Array | None]:
        inputs, parents, end, last = jax.tree.map(lambda x: x[None], row)
        (q, k, v, gates, b), links = split_into_chunks(inputs, parents, end, chunk)
        # All layers have the same routes. Marked as kept, they are worked out once, before the loop over the layers.
        routes, sees = checkpoint_name((_routes(links, sequences), links.sees), KEEP)
        g = (gates[..., None, :] * sees[:, None]).sum(-1)  # The sum along the path within the chunk.
        out, solved = _solve((_once(jnp.concatenate([k, q], -2)), v, g, b), routes)
        states, u = jnp.split(solved, [k.shape[-1]], -2)
        state = None if last is None else states_after(last, states, repeat_heads(k, v), g, u, links)[0]
        return join_chunks(out, parents.shape)[0], state

    return jax.vmap(in_row)(inputs, parents, end, last)


def _routes(links: Links, sequences: int) -> _Routes:
    count, size, _ = links.sees.shape
    # For each slot, the nearest ancestor in an earlier chunk, or -1.
    entries = jnp.take_along_axis(links.parents.reshape(count, size), links.sees.argmax(-1), -1)
    is_linked = (links.parents >= 0) | (jnp.roll(links.parents, -1) == jnp.arange(count * size))
    spines = entries[jnp.arange(count), jnp.where(is_linked.reshape(count, size), jnp.arange(size), 0).max(-1)]
    shares, pairs = entries == spines[:, None], max(min(sequences - 1, 2 * count - 3), 0)

    sources = jnp.where(shares, -1, entries) // size
    is_first = (sources >= 0) & (sources != jnp.pad(sources[:, :-1], ((0, 0), (1, 0)), constant_values=-1))
    pair = jnp.where(sources >= 0, jnp.cumsum(is_first).reshape(count, size) - 1, pairs)
    firsts = jnp.flatnonzero(is_first, size=pairs)
    target, source = firsts // size, jnp.maximum(sources.ravel()[firsts], 0)
    served = jnp.tile(jnp.where(pair[target] == jnp.arange(pairs)[:, None], entries[target], -1), 2)

    def ancestry(slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        exists = slots[..., None] >= 0
        return exists & (slots[..., None] % size == jnp.arange(size)), exists & links.sees.reshape(-1, size)[slots]

    own = jnp.concatenate([jnp.tril(links.sees, -1), links.sees], 1), jnp.tile(shares, 2)
    of_spines = jnp.maximum(spines, 0) // size, *ancestry(spines)
    return _Routes(*own, *of_spines, pair, target, source, served >= 0, *ancestry(served))


def _system(routes: _Routes, readers: jax.Array, v: jax.Array, g: jax.Array, b: jax.Array) -> _System:
    """`readers` has each chunk's keys above its queries."""

    def wide(x: jax.Array) -> jax.Array:
        return repeat_heads(x, v).astype(jnp.float32)

    def decays(to: jax.Array, since: jax.Array, paths: jax.Array) -> jax.Array:
        # With `where`, its constant would be made once at full size, and then read by every layer.
        return jnp.exp((to[..., None] - since[..., None, :]) * paths[:, None]) * paths[:, None]

    def rows(readers: jax.Array, to: jax.Array, enters: jax.Array, keys: jax.Array, since: Any, paths: Any) -> Any:
        """How slots read a chunk's S and u. `to` and `since` are sums of gates from where that S enters."""
        of_state = wide(readers) * (jnp.exp(to) * enters[:, None])[..., None]
        of_u = wide(product(readers, keys.mT)) * decays(to, since, paths)
        return jnp.concatenate([(x * signs).astype(v.dtype) for x in (of_state, of_u)], -1)

    count, _, size = g.shape
    k, signs = readers[..., :size, :], np.repeat(np.array([[-1], [1]], np.float32), size, 0)
    # With b in the exponent, the backward pass sums each row once, for both b and g.
    to = jnp.concatenate([g + jnp.log(jnp.maximum(b, 1e-30)), g], -1)

    sources = jnp.concatenate([jnp.arange(count), routes.source, routes.pair_source])
    own_k, spine_k, pair_k = jnp.split(pick(k, sources), [count, 2 * count])
    spine_g, pair_g = jnp.split(pick(g, sources[count:]), [count])
    own = rows(readers, to, routes.shares, own_k, g, routes.sees)

    at_parent = (spine_g * routes.parent[:, None]).sum(-1, keepdims=True)
    keys = wide(spine_k) * decays(at_parent, spine_g, routes.path[:, None]).mT

    to = pick(to, routes.pair_target) + (pair_g[..., None, :] * routes.pair_parent[:, None]).sum(-1)
    pairs = rows(pick(readers, routes.pair_target), to, routes.serves, pair_k, pair_g, routes.pair_path)
    return _System(jnp.exp(at_parent[..., 0]), keys.astype(v.dtype), (b[..., None] * v).astype(v.dtype), own, pairs)


def _add_products(total: jax.Array, *factors: tuple[jax.Array, jax.Array]) -> jax.Array:
    """cuBLAS adds each product as it writes it. Without the barriers, XLA regroups the sum and needs another pass."""
    for a, b in factors:
        total = _once(total + product(a, b))
    return total


@jax.custom_vjp
def _solve(inputs: tuple[jax.Array, ...], routes: _Routes) -> tuple[jax.Array, jax.Array]:
    """The outputs and [S; u]."""
    return _forward(inputs, routes)[0]


def _forward(inputs: tuple[jax.Array, ...], routes: _Routes) -> tuple[Any, Any]:
    system = _system(routes, *inputs)
    k_reads, lower, q_reads, scores = system.blocks()
    dtype, (size, width) = system.keys.dtype, system.keys.shape[-2:]
    # This is the inverse of I - `lower`. cuBLAS holds matrices by columns, so it is given their transposes.
    identity, lower = jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), lower.shape), lower.astype(jnp.float32)
    inverse = jax.lax.linalg.triangular_solve(-lower.mT, identity, left_side=True, unit_diagonal=True)
    inverse = _once(inverse.mT.astype(dtype).ravel()).reshape(lower.shape)  # Flat, it can have only one layout.
    reads, alone = _once((product(inverse, k_reads), product(inverse, system.values)))
    maps, offsets = (product(system.keys.mT, pick(x, routes.source)) for x in (reads, alone))
    maps = (maps + system.decay[..., None, None] * jnp.eye(width, dtype=jnp.float32)).astype(dtype)
    states = along_trees(maps, offsets, routes.source)
    u, to_out = alone + product(reads, states), jnp.zeros((), dtype)
    if len(system.pairs):
        rows = product(system.pairs, jnp.concatenate([pick(x, routes.pair_source) for x in (states, u)], -2))
        to_u, to_out = (
            rows.at[routes.pair, :, first + jnp.arange(size)].get(mode="fill", fill_value=0).swapaxes(1, 2)
            for first in (0, size)
        )
        u += product(inverse, to_u)
    out = _add_products(to_out, (q_reads, states), (scores, u))
    kept = out, jnp.concatenate([states, u], -2), inverse, _once(maps)
    out, solved, inverse, maps = checkpoint_name(kept, KEEP)
    return (out, solved), (inputs, routes, solved, inverse, maps)


def _backward(saved: Any, d_results: Any) -> tuple[Any, None]:
    (inputs, routes, solved, inverse, maps), (d_out, d_solved) = saved, d_results
    system, to_inputs = jax.vjp(lambda own: _system(routes, *own), inputs)
    (k_reads, _, q_reads, scores), (count, *_, width) = system.blocks(), system.keys.shape
    d_states, d_u = jnp.split(d_solved, [width], -2)
    d_u += product(scores.mT, d_out)
    d_pairs = system.pairs
    if len(system.pairs):  # No later chunk reads the slots that the pairs serve, so their `d_u` is complete.
        d_rows = jnp.concatenate([pick(x, routes.pair_target) for x in (product(inverse.mT, d_u), d_out)], -2)
        d_pairs = product(d_rows, pick(solved, routes.pair_source).mT)
        to_states, to_u = jnp.split(product(system.pairs.mT, d_rows), [width], -2)
        d_states += spread_back(to_states, routes.pair_source, count)
        d_u += spread_back(to_u, routes.pair_source, count)
    d_values = product(inverse.mT, d_u)
    d_states = _add_products(d_states, (q_reads.mT, d_out), (k_reads.mT, d_values))
    d_states = along_trees_transposed(maps, d_states, routes.source)
    d_values += product(inverse.mT, spread_back(product(system.keys, d_states), routes.source, count))
    states_before, u_before = (pick(x, routes.source) for x in jnp.split(solved, [width], -2))
    d_decay, d_keys = (d_states.astype(jnp.float32) * states_before).sum((-2, -1)), product(u_before, d_states.mT)
    d_own = product(jnp.concatenate([d_values, d_out], -2), solved.mT)
    return to_inputs(_System(d_decay, d_keys, d_values, d_own, d_pairs))[0], None


_solve.defvjp(_forward, _backward)
