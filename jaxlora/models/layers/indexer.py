"""Qwen4's sparse attention: a small second attention chooses the groups of earlier tokens that each query sees.

A query sees the `indexer_budget` tokens that score highest, in whole groups, and the few of the unfinished group.
Groups are counted within each sequence, so packing works as usual. Where they tie, the earlier ones are taken, and
transformers may take others. A row within the budget skips the indexer.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.attention import product
from jaxlora.kernels.mask import Chosen
from jaxlora.kernels.scopes import stage
from jaxlora.lora.sites import Site
from jaxlora.models.layers.history import history_of
from jaxlora.models.layers.layer import Layer, Norm, Room, State
from jaxlora.models.rope import Rope, rotate

_MAP, _QUERY_NORM, _KEY_NORM = (f"self_attn.indexer.{name}" for name in ("index_qk_proj", "q_layernorm", "k_layernorm"))
_LATEST, _GROUPS = -2, -1  # Its arrays in the layer's state.
_QUERIES = 256  # How many are scored at a time.


@dataclasses.dataclass(frozen=True)
class Indexer:
    """A sequence is cut into groups of `size` tokens. A query sees its best whole groups, and the unfinished one.

    A group's key is the mean of its tokens' keys, and lies at its last token. The choice has no gradient.
    """

    heads: int
    width: int
    size: int
    budget: int  # In groups.
    norm: Norm
    rope: Rope

    def sites(self, width: int) -> list[Site]:
        norms = (self.norm.site(name, self.width) for name in (_QUERY_NORM, _KEY_NORM))
        return [Site(_MAP, "linear", ((self.heads + 1) * self.width, width)), *norms]

    def prompt_state(self, rows: int, length: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        """The keys of the latest tokens, and those of the groups."""
        return [
            jax.ShapeDtypeStruct((rows, count, self.width), dtype) for count in (self.size - 1, length // self.size)
        ]

    def to_cache(self, state: State, room: Room) -> State:
        count = (room.capacity + (room.sharing.width if room.sharing else 0)) // self.size + 1
        groups = state[_GROUPS][:, :, :count]
        return state[_LATEST], jnp.pad(groups, [(0, 0), (0, 0), (0, count - groups.shape[2]), (0, 0)])

    @stage("indexer")
    def __call__(self, layer: Layer, x: jax.Array) -> Chosen | None:
        """The choice of each of x [R x T, width], or None if the rows are too short for anything to be left out."""
        rows, positions = layer.rows, layer.rows.positions
        q, k = jnp.split(layer.linear(_MAP, x).reshape(len(x), -1, self.width), [self.heads], 1)
        q = rows.split(rotate(self.norm(layer.modules[_QUERY_NORM], q), layer.rope))
        k = jnp.stack(history_of(layer, k[:, 0], self.size - 1, _LATEST)).mean(0, jnp.float32).astype(k.dtype)
        at_first = self.rope.tables(positions.ravel() - (self.size - 1))
        k = rows.split(rotate(self.norm(layer.modules[_KEY_NORM], k)[:, None], at_first)[:, 0])
        if rows.is_decoding:
            return self._in_cache(layer, q, k[:, 0])
        if rows.lengths is not None:
            layer.remember(_GROUPS, k[:, self.size - 1 :: self.size])
        if positions.shape[1] // self.size <= self.budget:
            return None
        assert rows.end is not None
        bits = jax.vmap(functools.partial(self._in_row, rows.sequences))(q, k, positions, rows.end)
        # It is kept, or a backward pass that rounds the scores differently could choose other groups.
        return Chosen(layer.kernels.keep(bits), self.size)

    def _in_row(self, sequences: int, q: jax.Array, k: jax.Array, positions: jax.Array, end: jax.Array) -> jax.Array:
        length, count = len(q), len(q) // self.size + 1
        # A branch can finish one group more than its own tokens would fill.
        lasts = jnp.flatnonzero((positions + 1) % self.size == 0, size=count + sequences, fill_value=length)
        keys, numbers, ends = (each.at[lasts].get(mode="clip") for each in (k, positions // self.size, end))

        def of_query(own: tuple[jax.Array, ...]) -> jax.Array:
            query, position, slot = own
            return self._choose(count, query, position, keys, numbers, (lasts <= slot) & (slot < ends))

        return jax.lax.map(of_query, (q, positions, jnp.arange(length)), batch_size=min(_QUERIES, length))

    def _in_cache(self, layer: Layer, q: jax.Array, k: jax.Array) -> Chosen | None:
        # An unfinished group's key is not read, and is written again until the group is whole.
        positions = layer.rows.positions[:, 0]
        layer.remember(_GROUPS, k, layer.place[1], jnp.arange(len(k)), positions // self.size)
        keys = layer.remembered(_GROUPS)
        numbers = jnp.arange(keys.shape[1])
        if len(numbers) - 1 <= self.budget:
            return None

        def of_query(query: jax.Array, position: jax.Array, keys: jax.Array) -> jax.Array:
            return self._choose(len(numbers), query, position, keys, numbers, numbers < (position + 1) // self.size)

        return Chosen(jax.vmap(of_query)(q[:, 0], positions, keys)[:, None], self.size)

    def _choose(
        self, count: int, q: jax.Array, position: jax.Array, keys: jax.Array, numbers: jax.Array, visible: jax.Array
    ) -> jax.Array:
        """One query's bits for `count` groups. `numbers` says which group of its sequence each of the keys is."""
        scores = jnp.where(visible, jax.nn.relu(product("hd,kd->hk", q, keys)).sum(0), -1)
        top, best = jax.lax.top_k(scores, self.budget)
        best = jnp.where(top < 0, count + jnp.arange(self.budget), numbers[best])
        chosen = jnp.arange(count) == (position + 1) // self.size
        return jnp.packbits(chosen.at[best].set(True, mode="drop", unique_indices=True), bitorder="little")
