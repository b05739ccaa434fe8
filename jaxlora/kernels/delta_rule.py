"""The gated delta rule, in chunks, on rows that are forests.

A token with the key k, the value v, the gate g and the strength b takes the state S [key, value] of its parent, or
zeros if it has none, and makes

    u = b (v - exp(g) k S),    S' = exp(g) S + outer(k, u),    output = q S'.

Within a chunk this is a triangular system over each token's ancestors, and all chunks are solved at once, as if they
started from zeros. What is left is linear in the state that enters a chunk, and a loop adds it. A chunk may be entered
several times, once for each branch whose parent lies before it. Slots are in depth-first order, so that parent is an
ancestor of the last slot of its own chunk, and one kept state for each chunk is enough to work out any parent's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels.attention import put
from jaxlora.kernels.indices import indices_of
from jaxlora.kernels.mask import Mask


class Links(NamedTuple):
    """A forest cut into N chunks of C slots. Slots are numbered through all the chunks."""

    parents: jax.Array  # [N x C]: -1 for a root.
    sees: jax.Array  # [N, C, C]: whether the second slot is the first, or an ancestor of it.

    def entries(self) -> tuple[jax.Array, jax.Array]:
        """The slots whose parent is in an earlier chunk, in order, and how many there are."""
        size = self.sees.shape[-1]
        enters = (self.parents >= 0) & (self.parents < jnp.arange(len(self.parents)) // size * size)
        return indices_of(enters, len(enters)), enters.sum()


def repeat_heads(x: jax.Array, v: jax.Array) -> jax.Array:
    """Queries or keys [N, key heads, ...], with each head repeated for the heads of values `v` that share it."""
    return jnp.repeat(x, v.shape[1] // x.shape[1], 1)


def step(state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, b: jax.Array) -> Any:
    """One token for each of R rows: its output [R, heads, value] and the next state [R, heads, key, value]."""
    q, k, state = repeat_heads(q, v), repeat_heads(k, v), state * jnp.exp(g)[..., None, None]
    u = b[..., None] * (v - (k[..., None] * state).sum(-2))
    state = state + k[..., None] * u[..., None, :]
    return (q[..., None] * state).sum(-2), state


def split_into_chunks(
    inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, chunk: int
) -> tuple[list[jax.Array], Links]:
    """Arrays [R, T, heads, ...] as [N, heads, C, ...], and the links between their slots."""
    rows, length = parents.shape
    size = min(chunk, 1 << (length - 1).bit_length())
    extra = -length % size
    first = jnp.arange(rows) * (length + extra)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(-1, size, *x.shape[2:]).swapaxes(1, 2)

    # The slots that fill out the last chunk go on from the row's last slot. They change no state.
    end = jnp.pad(jnp.where(end == length, length + extra, end), ((0, 0), (0, extra)), constant_values=length + extra)
    numbered = jnp.pad(jnp.where(parents < 0, -1, parents + first[:, None]), ((0, 0), (0, extra)), constant_values=-1)
    return list(map(split, inputs)), Links(numbered.ravel(), Mask(end, end).within_blocks(size))


def join_chunks(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[N, heads, C, width] as [R, T, heads, width], for the `shape` (R, T)."""
    return x.swapaxes(1, 2).reshape(shape[0], -1, x.shape[1], x.shape[3])[:, : shape[1]]


def states_after(last: jax.Array, kept: jax.Array, k: jax.Array, g: jax.Array, u: jax.Array, links: Links) -> jax.Array:
    """The float32 state after the slot `last` [R] of each row, which is one sequence."""
    chunks, places = jnp.divmod(jnp.arange(len(last)) * (len(links.parents) // len(last)) + last, links.sees.shape[-1])
    kept, k, g, u = (x[chunks].astype(jnp.float32) for x in (kept, k, g, u))
    return jax.vmap(_state_at)(kept, k, g, u, links.sees[chunks], places)


def in_chunks(
    inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, last: jax.Array | None, *, chunk: int
) -> tuple[jax.Array, jax.Array | None]:
    """The outputs [R, T, heads, value] for q, k, v [R, T, heads, width] and float32 g, b [R, T, heads].

    q and k may have fewer heads than v. If each row is one sequence, `last` [R] may name a slot in each, whose state is
    then returned too.
    """
    (q, k, v, g, b), links = split_into_chunks(tuple(x.astype(jnp.float32) for x in inputs), parents, end, chunk)
    q, k, sees = repeat_heads(q, v), repeat_heads(k, v), links.sees[:, None]
    g = jnp.where(sees, g[..., None, :], 0).sum(-1)  # From here on, the sum along the path within the chunk.
    decay = jnp.exp(jnp.where(sees, g[..., None] - g[..., None, :], -jnp.inf))
    solve = _unit_inverse(jnp.tril(b[..., None] * _product(k, k.mT) * decay, -1)) * b[..., None, :]
    decayed = jnp.exp(g)[..., None]
    # Each of these has two halves: one for u, and one for the output.
    readers = jnp.concatenate([-_product(solve, k * decayed), q * decayed], -2)
    sums = jnp.concatenate([_product(solve, v), jnp.zeros_like(v)], -2)
    sums, kept = _add_entering_states(sums, readers, k, g, links)
    u, out = jnp.split(sums, 2, -2)
    out = out + _product(_product(q, k.mT) * decay, u)
    return join_chunks(out, parents.shape), None if last is None else states_after(last, kept, k, g, u, links)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def _unit_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of I + `lower`, which is zero from its diagonal up. Blocks on the diagonal double in size."""
    slots = np.arange(lower.shape[-1])  # On a CPU, a kernel that works out such a mask takes seconds to compile.
    apart = slots[:, None] ^ slots  # Its highest bit is the size of the two blocks that an entry joins.
    inverse = np.eye(len(slots), dtype=np.float32) - lower * (apart == 1)
    for level in range(1, (len(slots) - 1).bit_length()):
        inverse = inverse - _product(_product(inverse, lower * (apart >> level == 1)), inverse)
    return inverse


@_unit_inverse.defjvp
def _unit_inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -_product(_product(inverse, tangents[0]), inverse)


def _state_at(kept: jax.Array, k: jax.Array, g: jax.Array, u: jax.Array, sees: jax.Array, place: jax.Array) -> Any:
    """The state after a slot on the path to a chunk's last slot. `kept` is the state that enters that path."""
    own = g[:, place, None]
    weights = jnp.exp(jnp.where(sees[place], own - g, -jnp.inf))
    return jnp.exp(own)[..., None] * kept + _product((k * weights[..., None]).mT, u)


def _entry(links: Links, slot: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    """For a branch that enters its chunk at `slot`: its parent's chunk, its own, and what the state adds to its own."""
    size = links.sees.shape[-1]
    (source, place), (target, top) = jnp.divmod(links.parents[slot], size), jnp.divmod(slot, size)
    below = links.sees[target, :, top]

    def added(kept: jax.Array, k: jax.Array, g: jax.Array, sums: jax.Array, readers: jax.Array) -> Any:
        state = _state_at(kept, k, g, sums[:, :size], links.sees[source], place)
        return jnp.where(jnp.tile(below, 2)[:, None], _product(readers, state), 0), jnp.where(below[-1], state, 0)

    return source, target, added


def _add_at(stacks: Any, places: Any, values: Any) -> tuple[jax.Array, ...]:
    return tuple(put(stack, at, stack[at] + value) for stack, at, value in zip(stacks, places, values, strict=True))


@jax.custom_vjp
def _add_entering_states(sums: jax.Array, readers: jax.Array, k: jax.Array, g: jax.Array, links: Links) -> Any:
    """`sums` with each slot's reader times its entering state added, and the state that is kept for each chunk."""
    return _forward(sums, readers, k, g, links)[0]


def _forward(sums: jax.Array, readers: jax.Array, k: jax.Array, g: jax.Array, links: Links) -> tuple[Any, Any]:
    slots, count = links.entries()

    def enter(n: jax.Array, carry: Any) -> Any:
        (sums, kept), (source, target, added) = carry, _entry(links, slots[n])
        return _add_at(
            carry, (target, target), added(kept[source], k[source], g[source], sums[source], readers[target])
        )

    kept = jnp.zeros((*k.shape[:2], k.shape[-1], sums.shape[-1]))
    sums, kept = jax.lax.fori_loop(0, count, enter, (sums, kept))
    return (sums, kept), (kept, k, g, sums, readers, links)


def _backward(saved: Any, d_results: Any) -> tuple[Any, ...]:
    """The same entries in reverse. A chunk is final before a later one reads it, so the results serve as inputs."""
    *arrays, links = saved
    slots, count = links.entries()

    def leave(n: jax.Array, gradients: Any) -> Any:
        source, target, added = _entry(links, slots[count - 1 - n])
        places = (source, source, source, source, target)
        backward = jax.vjp(added, *(array[at] for array, at in zip(arrays, places, strict=True)))[1]
        return _add_at(gradients, places, backward((gradients[3][target], gradients[0][target])))

    _, k, g, _, readers = arrays
    start = (d_results[1], jnp.zeros_like(k), jnp.zeros_like(g), d_results[0], jnp.zeros_like(readers))
    _, d_k, d_g, d_sums, d_readers = jax.lax.fori_loop(0, count, leave, start)
    return d_sums, d_readers, d_k, d_g, None


_add_entering_states.defvjp(_forward, _backward)
