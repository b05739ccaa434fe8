"""Mixtures of experts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels.experts import collect, dispatch
from jaxlora.lora.apply import project, project_experts
from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Norm, residual_dtype
from jaxlora.models.layers.mlp import ACTIVATIONS, Mlp


@dataclasses.dataclass(frozen=True)
class Experts:
    """`count` gated MLPs, of which a router picks `chosen` for each token."""

    count: int
    chosen: int
    size: int
    activation: str
    router: str = "mlp.gate"
    holder: str = "mlp.experts"
    renormalised: bool = True  # Whether the shares of the chosen experts add up to one.
    bias: bool = False
    # gpt-oss's (alpha, limit). Its gates and ups alternate, are clamped at the limit, and have their own activation.
    clamp: tuple[float, float] | None = None
    # What one expert's gate, up and down are called, in a family whose files hold a tensor for each.
    pieces: tuple[str, ...] = ()

    @property
    def _names(self) -> tuple[str, str]:
        return f"{self.holder}.gate_up_proj", f"{self.holder}.down_proj"

    def sites(self, width: int) -> list[Site]:
        shapes = (self.count * 2 * self.size, width), (self.count * width, self.size)
        return [
            Site(self.router, "router", (self.count, width), bias=self.bias),
            *(
                Site(name, "experts", shape, bias=self.bias, experts=self.count, pieces=pieces)
                for name, shape, pieces in zip(self._names, shapes, (self.pieces[:2], self.pieces[2:]), strict=True)
            ),
        ]

    def __call__(self, layer: Layer, x: jax.Array, residual: jax.Array) -> jax.Array:
        with jax.named_scope("router"):
            numbers, shares = self.choose(
                layer, project(layer.kernels, layer.modules[self.router], x, out_dtype="float32")
            )
        return self.mix(layer, x, numbers, shares)

    def choose(self, layer: Layer, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts [N, chosen] and their shares."""
        # The logits are kept, or a backward pass that rounds them differently could pick other experts.
        logits = layer.kernels.keep(logits.astype(jnp.float32))
        top, numbers = jax.lax.top_k(logits, self.chosen)
        return numbers, jnp.exp(top - jax.nn.logsumexp(top if self.renormalised else logits, -1, keepdims=True))

    def mix(self, layer: Layer, x: jax.Array, numbers: jax.Array, shares: jax.Array) -> jax.Array:
        """The sum of the outputs of each token's experts, weighted by their shares."""
        kernels, (first, second) = layer.kernels, (layer.modules[name] for name in self._names)
        # Where each row has an adapter of its own, each row's copy of an expert is a group of its own.
        copies = max((len(module["A"]) for module in (first, second) if np.ndim(module.get("A", 0)) == 4), default=1)
        with jax.named_scope("experts"):
            rows = jnp.arange(len(x))[:, None] // (len(x) // copies)
            tiles = kernels.route(numbers + self.count * rows, self.count * copies)
            h = kernels.keep(project_experts(kernels, first, dispatch(x.astype(layer.dtype), tiles), tiles, self.count))
            y = kernels.keep(collect(project_experts(kernels, second, self._gated(h), tiles, self.count), tiles))
            return (y * shares[..., None]).sum(1).astype(residual_dtype(layer.dtype))

    def _gated(self, h: jax.Array) -> jax.Array:
        if self.clamp is None:
            gate, up = jnp.split(h, 2, -1)
            return ACTIVATIONS[self.activation](gate) * up
        alpha, limit = self.clamp
        gate, up = jnp.unstack(h.reshape(*h.shape[:-1], -1, 2), axis=-1)
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


@dataclasses.dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4's: a dense MLP and experts side by side. The router and the experts have norms of their own."""

    mlp: Mlp
    experts: Experts
    norm: Norm

    def sites(self, width: int) -> list[Site]:
        router, *experts = self.experts.sites(width)
        norms = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        return [
            *self.mlp.sites(width),
            dataclasses.replace(router, kind="linear"),
            *experts,
            Site("router.scale", "parameter", (width,)),
            Site("router.per_expert_scale", "parameter", (self.experts.count,)),
            *(self.norm.site(name, width) for name in norms),
        ]

    def __call__(self, layer: Layer, x: jax.Array, residual: jax.Array) -> jax.Array:
        def normed(name: str, h: jax.Array) -> jax.Array:
            return self.norm(layer.modules[name], h)

        with jax.named_scope("router"):
            h = self.norm({}, residual) * layer.vector("router.scale", x) * x.shape[-1] ** -0.5
            logits = layer.linear(self.experts.router, h.astype(x.dtype))
            numbers, shares = self.experts.choose(layer, logits)
            scales = jnp.broadcast_to(layer.vector("router.per_expert_scale", logits), logits.shape)
            shares = shares * jnp.take_along_axis(scales, numbers, -1)
        sparse = self.experts.mix(layer, normed("pre_feedforward_layernorm_2", residual), numbers, shares)
        dense = layer.kernels.keep(self.mlp(layer, x, residual))
        return normed("post_feedforward_layernorm_1", dense) + normed("post_feedforward_layernorm_2", sparse)
