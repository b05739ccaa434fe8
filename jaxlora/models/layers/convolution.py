"""Short causal convolutions, which follow each token's ancestors and not its neighbours in the row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.forest import of_ancestors
from jaxlora.kernels.scopes import stage
from jaxlora.lora.apply import spread
from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Room, State


@stage("convolution")
def convolve(layer: Layer, name: str, x: jax.Array) -> jax.Array:
    """Convolve each feature of x [R x T, width] by itself. The layer's first state holds the latest inputs."""
    module, rows = layer.modules[name], layer.rows
    weights = module["weight"][..., 0, :].astype(jnp.float32)
    taps = weights.shape[-1]
    first = jnp.arange(0, len(x), rows.positions.shape[1])
    history = [x]  # Each token's input, then its parent's, and so on.
    if rows.is_decoding:
        history += jnp.unstack(layer.remembered(0), axis=1)
    else:
        assert rows.parents is not None
        earlier = of_ancestors(rows.split(x), rows.parents, taps - 1, rows.sequences)
        history += [each.reshape(x.shape) for each in earlier]
    if layer.cache:
        latest = history if rows.lengths is None else [each[first + rows.lengths - 1] for each in history]
        layer.remember(0, jnp.stack(latest, 1)[:, :-1])
    y = sum(each * spread(weights[..., -1 - age], x) for age, each in enumerate(history))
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
