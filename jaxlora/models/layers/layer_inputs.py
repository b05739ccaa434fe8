"""Gemma 4's per-layer embeddings."""

import dataclasses
import math

import jax

from jaxlora.lora.apply import look_up
from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Norm
from jaxlora.models.layers.mlp import ACTIVATIONS


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """Each token has a small vector for every layer, which that layer mixes in after its MLP."""

    size: int
    vocabulary: int
    activation: str
    norm: Norm

    def model_sites(self, width: int, layers: int, padding: int | None) -> list[Site]:
        return [
            Site("embed_tokens_per_layer", "embedding", (self.vocabulary, layers * self.size), padding=padding),
            Site("per_layer_model_projection", "linear", (layers * self.size, width)),
            self.norm.site("per_layer_projection_norm", self.size),
        ]

    def of_tokens(self, model: Layer, tokens: jax.Array, embedded: jax.Array) -> jax.Array:
        """[layers, R x T, size]. `model` holds the modules of `model_sites`."""
        shape = (len(embedded), -1, self.size)
        own = look_up(model.modules["embed_tokens_per_layer"], tokens, embedded.dtype) * math.sqrt(self.size)
        projected = model.output("per_layer_model_projection", embedded) * embedded.shape[-1] ** -0.5
        projected = self.norm(model.modules["per_layer_projection_norm"], projected.reshape(shape))
        return ((projected + own.reshape(shape)) * 2**-0.5).swapaxes(0, 1)

    def sites(self, width: int) -> list[Site]:
        return [
            Site("per_layer_input_gate", "linear", (self.size, width)),
            Site("per_layer_projection", "linear", (width, self.size)),
            self.norm.site("post_per_layer_input_norm", width),
        ]

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        assert layer.own_input is not None
        gate = ACTIVATIONS[self.activation](layer.kernels.keep(layer.linear("per_layer_input_gate", x)))
        h = layer.output("per_layer_projection", gate * layer.own_input)
        return self.norm(layer.modules["post_per_layer_input_norm"], h)
