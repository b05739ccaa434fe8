"""Attention, with the options that the families use."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels import Heads
from jaxlora.kernels.mask import Chosen, Mask
from jaxlora.lora.sites import Site
from jaxlora.models.layers.indexer import Indexer
from jaxlora.models.layers.layer import Layer, Norm, Room, State
from jaxlora.models.layers.rings import read_rings, remember_prompts, to_rings
from jaxlora.models.rope import rotate


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its window and its RoPE come with the layer, so layers that differ only in those are one kind of block."""

    heads: Heads
    scale: float
    # The maps that give q, k and v. One map gives all three, and with two, the keys' map gives the values too.
    inputs: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    input_bias: bool = False
    output_bias: bool = False
    fused_by_head: bool = False  # One map's output is q, k and v of the first head, then those of the next.
    norm: Norm | None = None  # Of queries and keys, before RoPE.
    norm_names: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    norm_spans_heads: bool = False
    normed_values: bool = False
    gated: bool = False  # The queries' map also gives a gate for each head's output.
    sinks: str | None = None
    # (beta, period): queries grow by 1 + beta x log(1 + position // period).
    position_scale: tuple[float, int] | None = None
    kv_layer: int | None = None  # The last layer of this type with keys and values of its own, if later ones use them.
    shares_kv: bool = False  # It uses those of `kv_layer`, and `inputs` names only the queries' map.
    indexer: Indexer | None = None

    @property
    def follows_parents(self) -> bool:
        return self.indexer is not None

    @property
    def _widths(self) -> tuple[int, int]:
        return self.heads.queries * self.heads.width, self.heads.keys * self.heads.width

    def sites(self, width: int) -> list[Site]:
        queries, keys = self._widths
        is_fused = len(self.inputs) == 1 and not self.shares_kv
        outputs = [queries + 2 * keys] if is_fused else [queries * (1 + self.gated), keys, keys]
        sites = [
            Site(name, "linear", (size, width), bias=self.input_bias)
            for name, size in zip(self.inputs, outputs, strict=False)
        ]
        sites.append(Site(self.output, "linear", (width, queries), bias=self.output_bias))
        if self.norm:
            sizes = self._widths if self.norm_spans_heads else (self.heads.width,) * 2
            sites += map(self.norm.site, self.norm_names[: 1 if self.shares_kv else 2], sizes)
        sites += self.indexer.sites(width) if self.indexer else []
        return [*sites, Site(self.sinks, "parameter", (self.heads.queries,))] if self.sinks else sites

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        shape = (rows, self.heads.keys, length, self.heads.width)
        own = [] if self.shares_kv else [jax.ShapeDtypeStruct(shape, dtype)] * 2
        return own + self.indexer.prompt_state(rows, length, dtype) if self.indexer else own

    def to_cache(self, state: State, room: Room) -> State:
        return to_rings(state, room) + (self.indexer.to_cache(state, room) if self.indexer else ())

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        keep, gate = layer.kernels.keep, None
        q, *own = self._project(layer, x)
        if self.gated:
            q, gate = jnp.split(q, 2, -1)
        turned = [q, *own[:1]]
        # Where a norm follows a product, the backward pass needs its input. Elsewhere, a later value saves more work.
        if self.norm:
            turned = [self._normed(layer, *each) for each in zip(self.norm_names, keep(turned), strict=False)]
        with jax.named_scope("rope"):
            scales = (self._query_scale(layer), 1.0)
            turned = [rotate(each, layer.rope, scale) for each, scale in zip(turned, scales, strict=False)]
        chosen = self.indexer(layer, x) if self.indexer else None
        with jax.named_scope("attention"):
            turned = turned if self.norm else keep(turned)
            q, own = turned[0], turned[1:] + keep(own[1:])
            if own and self.norm and self.normed_values:
                own[1] = self.norm({}, own[1])
            attend = self._attend_to_cache if layer.rows.is_decoding else self._attend
            out = attend(layer, q, tuple(own), chosen).reshape(q.shape)
        if gate is not None:
            out = out * jax.nn.sigmoid(keep(gate))
        return layer.output(self.output, out.reshape(len(x), -1))

    def _project(self, layer: Layer, x: jax.Array) -> list[jax.Array]:
        """q, k and v [R x T, heads, head], or only q."""
        heads, found = self.heads, list(layer.linears(self.inputs, x))
        if self.fused_by_head:
            return jnp.split(found[0].reshape(len(x), heads.queries, -1), 3, -1)
        if len(found) == 1 and not self.shares_kv:
            found = jnp.split(found[0], [self._widths[0], sum(self._widths)], -1)
        elif len(found) == 2:
            found.append(found[1])
        counts = (heads.queries, heads.keys, heads.keys)
        return [y.reshape(len(x), count, -1) for y, count in zip(found, counts, strict=False)]

    def _normed(self, layer: Layer, name: str, x: jax.Array) -> jax.Array:
        assert self.norm
        return self.norm(layer.modules[name], x.reshape(len(x), -1) if self.norm_spans_heads else x).reshape(x.shape)

    def _query_scale(self, layer: Layer) -> Any:
        if self.position_scale is None:
            return self.scale
        beta, period = self.position_scale
        return self.scale * (1 + beta * jnp.log1p(layer.rows.positions.reshape(-1, 1, 1) // period))

    def _sinks(self, layer: Layer) -> jax.Array | None:
        shape = (len(layer.rows.positions), self.heads.queries)
        return jnp.broadcast_to(layer.modules[self.sinks]["weight"], shape) if self.sinks else None

    def _attend(self, layer: Layer, q: jax.Array, own: State, chosen: Chosen | None) -> jax.Array:
        rows = layer.rows
        assert rows.end is not None
        if self.kv_layer is not None:
            layer.shared_kv[self.kv_layer] = own or layer.shared_kv[self.kv_layer]
        k, v = map(rows.split, own if self.kv_layer is None else layer.shared_kv[self.kv_layer])
        if own:
            remember_prompts(layer, k, v)
        mask = Mask(rows.end, rows.positions, layer.window, chosen, layer.reach)
        return layer.kernels.attend(rows.split(q), k, v, mask, self._sinks(layer), self.heads.softcap)

    def _attend_to_cache(self, layer: Layer, q: jax.Array, own: State, chosen: Chosen | None) -> jax.Array:
        place = layer.place if own or self.kv_layer is None else layer.places[self.kv_layer]
        (rows, tokens), count, sinks = layer.rows.positions.shape, self.heads.keys, self._sinks(layer)
        if tokens > 1:  # All of a row's queries to one head of keys lie together, with the tokens innermost.
            q = layer.rows.split(q).swapaxes(1, 2)
            sinks = None if sinks is None else jnp.repeat(sinks, tokens, -1)
        out = layer.kernels.attend_to_cache(
            q.reshape(rows, count, -1, self.heads.width),
            *read_rings(layer, place, count, own, chosen),
            None if sinks is None else sinks.reshape(rows * count, -1),
            self.heads.softcap,
        )
        return out if tokens == 1 else out.reshape(q.shape).swapaxes(1, 2)
