"""Mixtures of experts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels import Kernels
from jaxlora.kernels.experts import Halves, Tiles, collect, dispatch, dispatch_pairs
from jaxlora.kernels.weights import as_matrices, layer_of
from jaxlora.lora.apply import Module, by_tile, project, project_experts
from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Norm, Routing, residual_dtype
from jaxlora.models.layers.mlp import ACTIVATIONS, Mlp
from jaxlora.parallel.sharded import Sharded, is_mapped


@dataclasses.dataclass(frozen=True)
class SigmoidRouting:
    """Each expert is scored by itself. A bias, which pretraining set to even out the load, acts on the choice alone."""

    bias: str | None
    scale: float  # Of the shares.
    eps: float  # Added to their sum, where they are renormalised.
    # The experts are cut into `groups`, and chosen only from the `best_groups` whose best two score the most.
    groups: int = 1
    best_groups: int = 1

    def __call__(self, layer: Layer, logits: jax.Array, chosen: int, renormalised: bool) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(logits)
        ranked = scores + layer.vector(self.bias, scores) if self.bias else scores
        if self.best_groups < self.groups:
            grouped = ranked.reshape(len(ranked), self.groups, -1)
            best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), self.best_groups)[1]
            is_best = jax.nn.one_hot(best, self.groups, dtype=bool).any(1)
            ranked = jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(ranked.shape)
        numbers = jax.lax.top_k(ranked, chosen)[1]
        # A masked sum, since the gradient of a gather is a scatter, which is slow on a GPU if it must repeat its bits.
        shares = (jax.nn.one_hot(numbers, scores.shape[-1]) * scores[:, None]).sum(-1)
        return numbers, self.scale * (shares / (shares.sum(-1, keepdims=True) + self.eps) if renormalised else shares)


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
    named_in_peft: bool = True  # Whether PEFT takes `pieces` as target modules, and so includes them in all-linear.
    sigmoid: SigmoidRouting | None = None  # In place of a softmax over the experts.
    shared: Mlp | None = None  # One more expert, which every token goes through.
    shared_gate: str | None = None  # A map whose sigmoid is that expert's share.

    @property
    def _names(self) -> tuple[str, str]:
        return f"{self.holder}.gate_up_proj", f"{self.holder}.down_proj"

    def sites(self, width: int) -> list[Site]:
        shapes = (self.count * 2 * self.size, width), (self.count * width, self.size)
        common: dict[str, Any] = {"bias": self.bias, "experts": self.count, "named_in_peft": self.named_in_peft}
        sites = [
            Site(self.router, "router", (self.count, width), bias=self.bias),
            *(
                Site(name, "experts", shape, pieces=pieces, **common)
                for name, shape, pieces in zip(self._names, shapes, (self.pieces[:2], self.pieces[2:]), strict=True)
            ),
        ]
        if self.sigmoid and self.sigmoid.bias:
            sites.append(Site(self.sigmoid.bias, "parameter", (self.count,), stays_float32=True))
        sites += self.shared.sites(width) if self.shared else []
        return [*sites, Site(self.shared_gate, "linear", (1, width))] if self.shared_gate else sites

    def __call__(self, layer: Layer, x: jax.Array, residual: jax.Array) -> jax.Array:
        with jax.named_scope("router"):
            numbers, shares = self.choose(
                layer, project(layer.kernels, layer.modules[self.router], x, out_dtype="float32")
            )
        y = self.mix(layer, x, numbers, shares)
        if self.shared is None:
            return y
        shared = self.shared(layer, x, residual)
        if self.shared_gate:
            shared, gate = layer.kernels.keep((shared, layer.linear(self.shared_gate, x)))
            shared = shared * jax.nn.sigmoid(gate)
        return y + shared

    def choose(self, layer: Layer, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts [N, chosen] and their shares."""
        # The logits are kept, or a backward pass that rounds them differently could pick other experts.
        logits = layer.kernels.keep(logits.astype(jnp.float32))
        if self.sigmoid:
            return self.sigmoid(layer, logits, self.chosen, self.renormalised)
        top, numbers = jax.lax.top_k(logits, self.chosen)
        if layer.routing is not None:
            own = Routing(jax.nn.softmax(logits), jax.nn.one_hot(numbers, self.count).sum(1))
            layer.routing = jax.tree.map(jnp.add, layer.routing, own)
        return numbers, jnp.exp(top - jax.nn.logsumexp(top if self.renormalised else logits, -1, keepdims=True))

    def mix(self, layer: Layer, x: jax.Array, numbers: jax.Array, shares: jax.Array) -> jax.Array:
        """The sum of the outputs of each token's experts, weighted by their shares."""
        modules = [_whole_on_each_device(layer.modules[name]) for name in self._names]
        frozen = [{part: own[part] for part in ("weight", "layer") if part in own} for own in modules]
        rest = [{part: self._by_group(own, part) for part in own.keys() - {"weight", "layer"}} for own in modules]
        # Where each row has an adapter of its own, each row's copy of an expert is a group of its own.
        copies = max((len(module["A"]) for module in modules if np.ndim(module.get("A", 0)) == 4), default=1)
        with jax.named_scope("experts"):
            groups = numbers + self.count * (jnp.arange(len(x))[:, None] // (len(x) // copies))
            if layer.rows.is_padding is not None:  # It is all alike, and would crowd a few experts.
                groups = jnp.where(layer.rows.is_padding[:, None], self.count * copies, groups)
            is_sharded = any(isinstance(own["weight"], Sharded) for own in modules)
            fused = None if is_sharded else layer.kernels.fused_experts(Halves(self._first_half, self._second_half))
            through = fused or functools.partial(self._through, layer.kernels)
            inputs = rest, x.astype(layer.dtype), shares
            return layer.kernels.over_experts(through, frozen, inputs, groups, self.count, copies)

    def _by_group(self, module: Module, part: str) -> jax.Array:
        """A factor or a bias, with a first axis for the experts or for each row's copies of them."""
        array = module[part]
        return array.reshape(-1, *((1, array.shape[-1] // self.count) if part == "bias" else array.shape[-2:]))

    def _expert(self, frozen: Module, group: jax.Array, own: Module) -> Module:
        """The module of one expert, without its bias."""
        matrices = as_matrices(frozen["weight"], frozen["weight"].shape[-2] // self.count)
        weight = layer_of(matrices, frozen.get("layer", 0) * self.count + group % self.count)
        return {"weight": weight} | {part: own[part] for part in own.keys() - {"bias"}}

    def _first_half(self, kernels: Kernels, frozen: Any, group: jax.Array, own: Any, x: jax.Array) -> jax.Array:
        h = project(kernels, self._expert(frozen[0], group, own[0]), x)
        return h + own[0]["bias"].astype(h.dtype) if self.bias else h

    def _second_half(
        self, kernels: Kernels, frozen: Any, group: jax.Array, own: Any, h: jax.Array, shares: jax.Array
    ) -> jax.Array:
        module, h = self._expert(frozen[1], group, own[1]), (self._gated(h) * shares).astype(h.dtype)
        y = project(kernels, module, h, out_dtype=residual_dtype(h.dtype))
        return y + (shares * own[1]["bias"]).astype(y.dtype) if self.bias else y

    def _through(self, kernels: Kernels, frozen: Any, inputs: Any, tiles: Tiles) -> jax.Array:
        """The shares multiply the narrow inputs of the last product, so its wide results need not be kept."""
        rest, x, shares = inputs
        first, second = (own | more for own, more in zip(frozen, rest, strict=True))
        h = project_experts(kernels, first, dispatch(x, tiles), tiles, self.count)
        shares = dispatch_pairs(shares, tiles)
        h = kernels.keep(h + by_tile(first["bias"], tiles).astype(h.dtype) if self.bias else h)
        h = (self._gated(h) * shares).astype(x.dtype)
        y = project_experts(kernels, second, h, tiles, self.count, residual_dtype(x.dtype))
        return collect(y + (shares * by_tile(second["bias"], tiles)).astype(y.dtype) if self.bias else y, tiles)

    def _gated(self, h: jax.Array) -> jax.Array:
        if self.clamp is None:
            gate, up = jnp.split(h, 2, -1)
            return ACTIVATIONS[self.activation](gate) * up
        alpha, limit = self.clamp
        gate, up = jnp.unstack(h.reshape(*h.shape[:-1], -1, 2), axis=-1)
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


def _whole_on_each_device(module: Module) -> Module:
    """Where each device has tokens of its own, sharded experts are gathered before any loop whose length they set."""
    if not (isinstance(module["weight"], Sharded) and is_mapped()):
        return module
    rest = {part: array for part, array in module.items() if part != "layer"}
    return rest | {"weight": module["weight"].at_layer(module["layer"]).gather()}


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
