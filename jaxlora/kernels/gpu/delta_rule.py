"""The gated delta rule of `kernels/delta_rule.py` with no wait for the host, and with products in the model's own type.

A chunk's spine is the path to its last slot that is not padding. Every parent of a later chunk's slot lies on a spine,
so the state that enters one spine is an affine function of the state that entered an earlier one. A loop of fixed
length applies these functions, with one small product for each chunk, and all else is batched over the chunks.

The other branches that enter a chunk have their parents on earlier spines, and read those as attention reads keys. They
go in one batch, with an entry for each pair of a chunk and an earlier one that holds such parents. A row has fewer of
these than it has sequences. Since slots are in depth-first order the pairs never cross, so there are also fewer than
two for each chunk.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlora.kernels.delta_rule import Links, join_chunks, split_into_chunks, states_after
from jaxlora.kernels.gpu.recurrence import along_rows, along_trees, pick, product, spread_back
from jaxlora.kernels.matmul import KEEP


class _Chunks(NamedTuple):
    """Arrays [N, heads, C, ...]. If the state S enters a slot's branch, its u is `alone` - `reads` S."""

    k: jax.Array
    g: jax.Array  # The sum of the gates along the path within the chunk.
    reads: jax.Array
    alone: jax.Array

    def state_maps(self, places: jax.Array, paths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(M, B), such that the state after the slot `places` [N] is M S + B. Its ancestors are `paths` [N, C]."""
        own = jnp.where(jnp.arange(paths.shape[1]) == places[:, None, None], self.g, 0).sum(-1, keepdims=True)
        keys = (self.k * jnp.exp(jnp.where(paths[:, None], own - self.g, -jnp.inf))[..., None]).astype(self.k.dtype)
        maps = jnp.exp(own)[..., None] * jnp.eye(keys.shape[-1], dtype=own.dtype) - product(keys.mT, self.reads)
        return maps.astype(keys.dtype), product(keys.mT, self.alone)


def all_at_once(
    inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, last: Any, *, chunk: int, sequences: int
) -> tuple[jax.Array, jax.Array | None]:
    """As `in_chunks`, for rows that hold at most so many `sequences`. The outputs of padding mean nothing."""
    (q, k, v, gates, b), links = split_into_chunks(inputs, parents, end, chunk)
    dtype, rows, (count, size, _) = v.dtype, len(parents), links.sees.shape
    g = _path_sums(links.sees, gates)
    decay = jnp.exp(jnp.where(links.sees[:, None], g[..., None] - g[..., None, :], -jnp.inf))
    decayed, lower = jnp.exp(g)[..., None], jnp.tril(b[..., None] * product(k, k.mT) * decay, -1)
    inverse = checkpoint_name(_unit_inverse(jax.lax.stop_gradient(lower)).astype(dtype), KEEP)
    solved = (_solve(inverse, lower.astype(dtype), (b[..., None] * x).astype(dtype)) for x in (k * decayed, v))
    chunks, decayed_q = _Chunks(k, g, *solved), (q * decayed).astype(dtype)

    if sequences == 1:  # Each chunk goes on from the last slot of the one before.
        kept = along_rows(rows, *chunks.state_maps(jnp.full(count, size - 1), links.sees[:, -1]))
        u, out = chunks.alone - product(chunks.reads, kept), product(decayed_q, kept)
    else:
        entries, spines = _entries(links)
        source, place = jnp.divmod(spines, size)
        before = _Chunks(*(pick(x, source) for x in chunks))
        kept = along_trees(rows, *before.state_maps(place, links.sees[source, place]), source)
        shares = entries == spines[:, None]
        taken, out = (jnp.where(shares[:, None, :, None], product(x, kept), 0) for x in (chunks.reads, decayed_q))
        u = chunks.alone - taken
        if (pairs := rows * min(sequences - 1, 2 * count // rows - 3)) > 0:
            earlier, others = (kept, k, u, gates, g), jnp.where(shares, -1, entries)
            taken, added = _read_earlier_spines((chunks.reads, decayed_q), earlier, links, others, pairs)
            u, out = u - taken, out + added
    out = out + product((product(q, k.mT) * decay).astype(dtype), u)
    return join_chunks(out, parents.shape), None if last is None else states_after(last, kept, k, g, u, links)


def _path_sums(paths: jax.Array, gates: jax.Array) -> jax.Array:
    """[N, heads, C]: the sum of `gates` [N, heads, C] over each of the `paths` [N, C, C]."""
    return jnp.where(paths[:, None], gates[..., None, :], 0).sum(-1)


def _unit_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of I + `lower`, in float32. cuBLAS holds matrices by columns, so it is given their transposes."""
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.lax.linalg.triangular_solve(lower.mT, identity, left_side=True, unit_diagonal=True).mT


@jax.custom_jvp
def _solve(inverse: jax.Array, lower: jax.Array, x: jax.Array) -> jax.Array:
    """The solution y of (I + `lower`) y = x, given the `inverse` of that matrix."""
    return product(inverse, x)


@_solve.defjvp
def _solve_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = _solve(*primals)
    return y, product(primals[0], tangents[2] - product(tangents[1], y))


def _entries(links: Links) -> tuple[jax.Array, jax.Array]:
    """The nearest ancestor in an earlier chunk, or -1: of each slot [N, C], and of each chunk's spine [N]."""
    count, size, _ = links.sees.shape
    entries = jnp.take_along_axis(links.parents.reshape(count, size), links.sees.argmax(-1), -1)
    is_linked = (links.parents >= 0) | (jnp.roll(links.parents, -1) == jnp.arange(count * size))
    ends = jnp.where(is_linked.reshape(count, size), jnp.arange(size), 0).max(-1)
    return entries, entries[jnp.arange(count), ends]


def _read_earlier_spines(readers: Any, earlier: Any, links: Links, entries: jax.Array, pairs: int) -> list[jax.Array]:
    """Each of the `readers` [N, heads, C, key] times the state after the slot in `entries` [N, C], if not -1."""
    count, size = entries.shape
    sources, places = jnp.divmod(entries, size)
    before = jnp.pad(sources[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    firsts = jnp.flatnonzero((entries >= 0) & (sources != before), size=pairs, fill_value=-1)
    target, source = firsts // size, jnp.where(firsts < 0, -1, sources.ravel()[firsts])

    kept, k, u, gates, g = (pick(x, source) for x in earlier)
    is_member = (sources[target] == source[:, None]) & (source >= 0)[:, None]
    paths = links.sees[source[:, None], places[target]] & is_member[..., None]
    at_parent = _path_sums(paths, gates)[..., None]
    weights = jnp.exp(jnp.where(paths[:, None], at_parent - g[..., None, :], -jnp.inf))
    decayed = jnp.where(is_member[:, None, :, None], jnp.exp(at_parent), 0)

    def read(reader: jax.Array) -> jax.Array:
        own = pick(reader, target)
        found = product((own * decayed).astype(u.dtype), kept)
        return spread_back(found + product((product(own, k.mT) * weights).astype(u.dtype), u), target, count)

    return [read(reader) for reader in readers]
