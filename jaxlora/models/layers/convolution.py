"""Short causal convolutions, which follow each token's ancestors and not its neighbours in the row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.scopes import stage
from jaxlora.lora.apply import spread
from jaxlora.lora.sites import Site
from jaxlora.models.layers.history import history_of
from jaxlora.models.layers.layer import Layer, Room, State


@stage("convolution")
def convolve(layer: Layer, name: str, x: jax.Array) -> jax.Array:
    """Convolve each feature of x [R x T, width] by itself. The layer's first state holds the latest inputs."""
    module = layer.modules[name]
    taps = layer.kernels.taps(module["weight"][..., 0, :])
    history = history_of(layer, x, len(taps) - 1, 0)
    y = sum(each * spread(tap, x) for each, tap in zip(history, reversed(taps), strict=True))
    return jnp.asarray(y + spread(module["bias"], x) if "bias" in module else y, x.dtype)


@dataclasses.dataclass(frozen=True)
class ShortConvolution:
    """LFM2's mixer: a convolution with a gate on each side."""

    taps: int
    bias: bool = False

    follows_parents = True

    def sites(self, width: int) -> list[Site]:
        return [
            Site("conv.in_proj", "linear", (3 * width, width), bias=self.bias),
            Site("conv.out_proj", "linear", (width, width), bias=self.bias),
            Site("conv.conv", "convolution", (width, 1, self.taps), bias=self.bias),
        ]

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((rows, self.taps - 1, width), dtype)]

    def to_cache(self, state: State, room: Room) -> State:
        return state

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        before, after, h = jnp.split(layer.kernels.keep(layer.linear("conv.in_proj", x)), 3, -1)
        return layer.output("conv.out_proj", after * convolve(layer, "conv.conv", before * h))
