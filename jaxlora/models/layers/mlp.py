"""Dense MLPs."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclasses.dataclass(frozen=True)
class Mlp:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    size: int
    activation: str
    inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # A single map of a gated MLP gives both.
    output: str = "mlp.down_proj"
    bias: bool = False
    gated: bool = True

    def sites(self, width: int) -> list[Site]:
        size = self.size * (1 + self.gated) // len(self.inputs)
        return [
            *(Site(name, "linear", (size, width), bias=self.bias) for name in self.inputs),
            Site(self.output, "linear", (width, self.size), bias=self.bias),
        ]

    def __call__(self, layer: Layer, x: jax.Array, residual: jax.Array) -> jax.Array:
        found = layer.kernels.keep(layer.linears(self.inputs, x))
        if self.gated and len(found) == 1:
            found = jnp.split(found[0], 2, -1)
        with jax.named_scope("activation"):
            h = ACTIVATIONS[self.activation](found[0])
            h = h * found[1] if self.gated else h
        return layer.output(self.output, h)
