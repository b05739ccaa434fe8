"""Qwen4's hyper-connections: several residual streams, which lie side by side as [R x T, count x width]."""

import dataclasses
from collections.abc import Callable

import jax

from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Norm

_DOWN, _UP, _INJECT = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"


@dataclasses.dataclass(frozen=True)
class Streams:
    """Each part of a block reads a gated mean of the streams, and adds its output to each with a gate of its own."""

    count: int
    rank: int  # Of the map that gives the gates for reading.
    norm: Norm  # With a group for each stream.

    def sites(self, name: str, width: int, *, writes: bool = True) -> list[Site]:
        wide = self.count * width
        shapes = {_DOWN: (self.rank, wide), _UP: (wide, self.rank)} | ({_INJECT: (self.count, wide)} if writes else {})
        maps = (Site(f"{name}.{own}", "linear", shape) for own, shape in shapes.items())
        return [*maps, self.norm.site(f"{name}.hc_norm", wide)]

    def read(self, layer: Layer, name: str, x: jax.Array) -> jax.Array:
        """The streams x as one [R x T, width], by the modules under `name`."""
        return self._read(layer, name, x, (_DOWN,))[0]

    def around(self, layer: Layer, name: str, x: jax.Array, part: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """The streams x, after `part` has read from them and added to them."""
        h, gates = self._read(layer, name, x, (_DOWN, _INJECT))
        added = layer.kernels.keep(part(h))[:, None] * (2 * jax.nn.sigmoid(gates / self.count))[..., None]
        return x + added.reshape(x.shape)

    def _read(self, layer: Layer, name: str, x: jax.Array, maps: tuple[str, ...]) -> tuple[jax.Array, ...]:
        with jax.named_scope("streams"):
            x = self.norm(layer.modules[f"{name}.hc_norm"], x).astype(layer.dtype)
            reduced, *others = layer.kernels.keep(layer.linears([f"{name}.{own}" for own in maps], x))
            gates = jax.nn.sigmoid(layer.linear(f"{name}.{_UP}", jax.nn.silu(reduced / self.count)))
            return (gates * x).reshape(len(x), self.count, -1).mean(1), *others
