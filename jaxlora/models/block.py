"""One layer of a decoder: its norms, its mixer, its MLP, and how they add to the residual stream."""

import dataclasses
from typing import Any, Protocol

import jax

from jaxlora.lora.sites import Site
from jaxlora.models.layers import LayerInputs, Ngrams, Norm, Streams
from jaxlora.models.layers.layer import Layer, Room, State

Around = tuple[str | None, str | None]  # The names of the norms before and after a part, where it has them.
_MIXER_STREAMS, _MLP_STREAMS = "attn_hyper_connection", "mlp_hyper_connection"


class Mixer(Protocol):
    """The part of a block through which a token sees the ones before it. It owns its share of the cache."""

    @property
    def follows_parents(self) -> bool:
        """Whether it needs `Rows.parents`."""

    def sites(self, width: int) -> list[Site]:
        """Its modules, by their names within the layer."""

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        """What one layer remembers of prompts. Each array has a first axis of rows."""

    def to_cache(self, state: State, room: Room) -> State:
        """Several layers' `prompt_state`, arranged for decoding."""

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        """Its output for x [R x T, width]."""


class FeedForward(Protocol):
    """The part of a block that takes each token by itself."""

    def sites(self, width: int) -> list[Site]: ...

    def __call__(self, layer: Layer, x: jax.Array, residual: jax.Array) -> jax.Array:
        """Its output for x [R x T, width], which is `residual` after the block's norm."""


@dataclasses.dataclass(frozen=True)
class Block:
    """Layers whose blocks are equal share a stack of weights, and are compiled once."""

    mixer: Mixer
    mlp: FeedForward
    norm: Norm
    mixer_norms: Around = ("input_layernorm", None)
    mlp_norms: Around = ("post_attention_layernorm", None)
    parallel: bool = False  # The MLP reads the block's input, and not the mixer's result.
    residual_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    output_scale: str | None = None  # A parameter that multiplies the block's whole result.
    streams: Streams | None = None  # In place of one residual stream, and of the norms around the parts.
    ngrams: Ngrams | None = (
        None  # Added to the `streams` first. Its state comes after the mixer's, and is not arranged.
    )

    def sites(self, width: int) -> list[Site]:
        mixer, mlp = self.mixer.sites(width), self.mlp.sites(width)
        norms = [self.norm.site(name, width) for name in (*self.mixer_norms, *self.mlp_norms) if name]
        # The base's fingerprint hashes the sites in this order.
        sites = [site for site in mixer + mlp if site.kind == "linear"] + norms[:2]
        sites += [site for site in mixer + mlp if site.kind != "linear"] + norms[2:]
        sites += self.layer_inputs.sites(width) if self.layer_inputs else []
        if self.streams:
            sites += self.streams.sites(_MIXER_STREAMS, width) + self.streams.sites(_MLP_STREAMS, width)
        sites += self.ngrams.sites(width) if self.ngrams else []
        return [*sites, Site(self.output_scale, "parameter", (1,))] if self.output_scale else sites

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        """As the mixer's, for the whole block."""
        state = self.mixer.prompt_state(rows, length, width, dtype)
        return state + self.ngrams.prompt_state(rows, width, dtype) if self.ngrams else state

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        if self.streams:
            return self._on_streams(self.streams, layer, x)
        keep = layer.kernels.keep

        def before(names: Around, x: jax.Array) -> jax.Array:
            return (self.norm(layer.modules[names[0]], x) if names[0] else x).astype(layer.dtype)

        def after(names: Around, h: jax.Array) -> jax.Array:
            h = self.norm(layer.modules[names[1]], keep(h)) if names[1] else h
            return h if self.residual_scale == 1 else h * self.residual_scale

        y = x + after(self.mixer_norms, self.mixer(layer, before(self.mixer_norms, x)))
        y = y if self.mixer_norms[1] or self.parallel else keep(y)

        def with_mlp(layer: Layer, y: jax.Array, x: jax.Array | None = None) -> jax.Array:
            x = y if x is None else x
            return y + after(self.mlp_norms, self.mlp(layer, before(self.mlp_norms, x), x))

        y = layer.by_chunks(with_mlp, y, x) if self.parallel else layer.by_chunks(with_mlp, y)
        if self.layer_inputs:
            y = y + self.layer_inputs(layer, y)
        return (y * layer.vector(self.output_scale, y)).astype(y.dtype) if self.output_scale else y

    def _on_streams(self, streams: Streams, layer: Layer, x: jax.Array) -> jax.Array:
        def with_mlp(layer: Layer, y: jax.Array) -> jax.Array:
            return streams.around(layer, _MLP_STREAMS, y, lambda h: self.mlp(layer, h, h))

        x = x + self.ngrams(layer, x) if self.ngrams else x
        return layer.by_chunks(with_mlp, streams.around(layer, _MIXER_STREAMS, x, lambda h: self.mixer(layer, h)))
