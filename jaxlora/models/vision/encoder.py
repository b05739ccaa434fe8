"""The layers of a tower: a transformer over patches, each of which sees the others of its tile or its window."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError
from jaxlora.kernels import Heads
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP
from jaxlora.kernels.weights import Compact, layer_of
from jaxlora.lora.apply import look_up
from jaxlora.lora.sites import Site
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.layers import Mlp, Norm
from jaxlora.models.layers.layer import Layer, residual_dtype
from jaxlora.models.rope import Rope, read_rope, rotate

MOST_LAYERS = 1024
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names(KEEP)


@dataclasses.dataclass
class TowerLayer(Layer):
    """A `Layer` whose maps may be wrapped as Gemma 4's are, with bounds on their inputs and outputs."""

    remat: str = "matmuls"

    def linear(self, name: str, x: jax.Array, **options: Any) -> jax.Array:
        if name in self.modules:
            return super().linear(name, x, **options)
        y = super().linear(f"{name}.linear", self._clipped(f"{name}.input", x), **options)
        return self._clipped(f"{name}.output", y)

    def linears(self, names: Sequence[str], x: jax.Array) -> tuple[jax.Array, ...]:
        return super().linears(names, x) if names[0] in self.modules else tuple(self.linear(n, x) for n in names)

    def _clipped(self, name: str, x: jax.Array) -> jax.Array:
        if f"{name}_min" not in self.modules:
            return x
        return jnp.clip(x, *(self.modules[f"{name}_{end}"]["weight"].astype(x.dtype) for end in ("min", "max")))

    def rows_of(self, name: str, ids: jax.Array) -> jax.Array:
        """Rows of a table of positions."""
        return look_up(self.modules[name], ids[None], residual_dtype(self.dtype))[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder:
    root: str  # The layers' paths are this, a number and a module's name.
    layers: int
    width: int
    heads: Heads
    scale: float  # Of the attention's scores.
    norm: Norm
    mlp: Mlp
    inputs: tuple[str, ...]  # The maps that give queries, keys and values, or one that gives all three.
    output: str
    norms: tuple[str, str]  # Before the attention and before the MLP.
    later_norms: tuple[str, ...] = ()  # After each of those.
    head_norms: tuple[str, ...] = ()  # Of queries and of keys. The values then have one without a weight.
    bias: bool = True  # Whether the attention's maps have one.
    rope: Rope | None = None  # Half a head turns with each of a patch's two coordinates.
    halves_apart: bool = False  # Whether those halves lie one after the other, and are not paired across the head.
    wrapped: bool = False  # Whether each map is the `linear` of a module of its name,
    clipped: bool = False  # and whether that has bounds.
    windowed: tuple[int, ...] = ()  # The layers in which a patch sees only its window.
    taps: tuple[int, ...] = ()  # The layers whose outputs are read too.

    def sites(self) -> list[Site]:
        queries, keys = (count * self.heads.width for count in (self.heads.queries, self.heads.keys))
        sizes = (queries, keys, keys) if self.inputs[1:] else (queries + 2 * keys,)
        maps = [
            *(
                Site(n, "linear", (size, self.width), bias=self.bias)
                for n, size in zip(self.inputs, sizes, strict=True)
            ),
            Site(self.output, "linear", (self.width, queries), bias=self.bias),
            *self.mlp.sites(self.width),
        ]
        sites = [
            *(dataclasses.replace(site, name=site.name + ".linear" * self.wrapped) for site in maps),
            *(Site(f"{site.name}.{x}", "buffer", (1,), stored=()) for site in maps for x in _BOUNDS if self.clipped),
            *(self.norm.site(name, self.width) for name in self.norms + self.later_norms),
            *(self.norm.site(name, self.heads.width) for name in self.head_norms),
        ]
        numbers = tuple(range(self.layers))
        return [dataclasses.replace(site, name=f"{self.root}.*.{site.name}", indices=numbers) for site in sites]

    def __call__(
        self,
        outer: TowerLayer,
        x: jax.Array,
        tiles: int | jax.Array,
        places: jax.Array | None = None,
        windows: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Patches x [P, width] after the last layer, and [taps, P, width] after the tapped ones.

        `tiles` is the number of patches in every tile, or for each patch the number of the first one after its tile.
        `windows` is the same for its window. `places` [P, 2] are what RoPE turns by.
        """
        prefix = f"{self.root}.*."
        stacks = {
            name.removeprefix(prefix): dict(own) for name, own in outer.modules.items() if name.startswith(prefix)
        }
        # Slicing would copy a compact weight, which is instead read where it lies.
        compact = {name: own.pop("weight") for name, own in stacks.items() if isinstance(own["weight"], Compact)}
        rope = None if self.rope is None or places is None else self.rope.tables(places).swapaxes(2, 3)

        def one(x: jax.Array, number: jax.Array, modules: Any) -> jax.Array:
            modules = modules | {name: modules[name] | {"weight": layer_of(w, number)} for name, w in compact.items()}
            key = None if outer.key is None else jax.random.fold_in(outer.key, number)
            seen = tiles if windows is None else jnp.where(jnp.isin(number, np.array(self.windowed)), windows, tiles)
            return self._block(dataclasses.replace(outer, modules=modules, key=key, rope=rope), x, seen)

        if outer.remat != "none" or compact:
            policy = _KEEP_PRODUCTS if outer.remat in ("none", "matmuls") else None
            one = jax.checkpoint(one, policy=policy, prevent_cse=False)

        def step(carry: Any, inputs: Any) -> tuple[Any, None]:
            x = one(carry[0], *inputs)
            return (x, jnp.where(inputs[0] == np.array(self.taps, np.int32)[:, None, None], x, carry[1])), None

        start = x, jnp.zeros((len(self.taps), *x.shape), x.dtype)
        return jax.lax.scan(step, start, (np.arange(self.layers, dtype=np.int32), stacks))[0]

    def _block(self, layer: TowerLayer, x: jax.Array, seen: int | jax.Array) -> jax.Array:
        def after(number: int, y: jax.Array) -> jax.Array:
            return self.norm(layer.modules[self.later_norms[number]], y) if self.later_norms else y

        before_attention, before_mlp = (layer.modules[name] for name in self.norms)
        x = layer.kernels.keep(x + after(0, self._attention(layer, self.norm(before_attention, x), seen)))
        return x + after(1, self.mlp(layer, self.norm(before_mlp, x), x))

    def _attention(self, layer: TowerLayer, x: jax.Array, seen: int | jax.Array) -> jax.Array:
        found = layer.kernels.keep(layer.linears(self.inputs, x))
        q, k, v = (
            y.reshape(len(x), -1, self.heads.width) for y in (found if found[1:] else jnp.split(found[0], 3, -1))
        )
        if self.head_norms:
            modules = (*(layer.modules[name] for name in self.head_norms), {})
            q, k, v = (self.norm(module, y) for module, y in zip(modules, (q, k, v), strict=True))
        q, k = self._turned(q, layer.rope, self.scale), self._turned(k, layer.rope, 1.0)
        with jax.named_scope("attention"):
            if isinstance(seen, int):
                out = layer.kernels.attend_to_all(*(y.reshape(-1, seen, *y.shape[1:]) for y in (q, k, v)))
            else:
                end = seen[None]
                out = layer.kernels.attend(q[None], k[None], v[None], Mask(end, jnp.zeros_like(end), reach=end - 1))
        return layer.output(self.output, out.reshape(len(x), -1))

    def _turned(self, x: jax.Array, tables: jax.Array | None, scale: float) -> jax.Array:
        """x [P, heads, width] by `tables` [2, P, 1, coordinates, pairs]."""
        if tables is not None and self.halves_apart:
            return rotate(x.reshape(*x.shape[:2], 2, -1), tables, scale).reshape(x.shape)
        return rotate(x, None if tables is None else jax.lax.collapse(tables, 3, 5), scale)


def even_heads(values: ConfigValues, key: str) -> Heads:
    """As many heads as `key` says, which divide the tower's width among them."""
    count, width = values.size(key), values.size("hidden_size")
    if width % count:
        raise InputError(f"hidden_size must be a multiple of {key}.")
    return Heads(count, count, width // count)


def axial_rope(values: ConfigValues, heads: Heads, theta: float) -> Rope:
    """The rotation of half a head."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or given.get("rope_type", given.get("type")) not in (None, "default", "axial"):
        raise InputError(f"rope_parameters is {given!r}, and jaxlora implements only the rope_type axial.")
    if heads.width % 4:
        raise InputError(f"a head has {heads.width} features, and RoPE on two axes needs a multiple of 4.")
    return read_rope({"rope_theta": given.get("rope_theta", values.get("rope_theta", theta))}, heads.width // 2, 1)
