"""What every tower tells the rest of the library, and how one is run."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.kernels.scopes import stage
from jaxlora.lora.apply import Module
from jaxlora.lora.sites import Site
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.layers.layer import Rows, residual_dtype
from jaxlora.models.vision.encoder import Encoder, TowerLayer

_KEY_OF_TOWERS = 2**20  # The decoder folds its layers' numbers into the same key.


class Configs(NamedTuple):
    """What a tower is read from."""

    whole: ConfigValues
    vision: Mapping[str, Any]
    text: Mapping[str, Any]
    hidden: int  # The decoder's width.
    rope_pairs: int  # The number of the decoder's RoPE frequencies.

    def over(self, defaults: Mapping[str, Any]) -> ConfigValues:
        """The tower's values, over those that transformers assumes."""
        values = ConfigValues({**defaults, **self.vision})
        for key in ("num_channels", "in_channels"):
            values.only(key, 3)
        return values

    def size(self, key: str, default: int, least: int = 1) -> int:
        """A number at the top of the config."""
        return ConfigValues({key: default} | self.whole).size(key, least)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision tower with its projector. A token covers `merge` x `merge` patches of `patch` x `patch` pixels."""

    roots: ClassVar[tuple[str, ...]]  # How the paths of its modules start.
    aliases: ClassVar[tuple[tuple[str, str], ...]] = ()  # (a part of a path, how files may spell it)

    encoder: Encoder
    patch: int
    merge: int
    hidden: int  # The decoder's width.
    image_token: int  # The placeholder that transformers' processor writes.
    stand_in: int | None = None  # The token whose inputs to each layer an image's slots get, in a decoder with those.
    tile_tokens: int | None = None  # The tokens of a tile, if all tiles are alike.
    rope_axes: tuple[int, ...] | None = None  # For each of the decoder's frequencies: 0 time, 1 rows or 2 columns.
    two_way: Literal["none", "all", "sliding"] = "none"  # The decoder's layers in which an image sees all of itself.

    @property
    def side(self) -> int:
        """The side of the square of pixels that one token covers."""
        return self.patch * self.merge

    @property
    def depth(self) -> int:
        """One more than the number of the decoder's first layers to which features are added."""
        return 1 + len(self.encoder.taps)

    @functools.cached_property
    def sites(self) -> tuple[Site, ...]:
        def marked(sites: Iterable[Site], part: Any) -> list[Site]:
            return [dataclasses.replace(site, vision=part) for site in sites]

        return (
            *marked([*self.outer_sites(), *self.encoder.sites()], "tower"),
            *marked(self.projector_sites(), "projector"),
        )

    def outer_sites(self) -> list[Site]:
        """The tower's modules before and after its layers."""
        raise NotImplementedError

    def projector_sites(self) -> list[Site]:
        raise NotImplementedError

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        """Features [N, depth x hidden]. `layer` holds all the tower's modules, by their whole names."""
        raise NotImplementedError

    def patch_site(self, name: str, *, frames: tuple[int, ...] = (), bias: bool = True) -> Site:
        """A convolution whose stride is its size, which is a linear map of each patch."""
        width, kernel = self.encoder.width, (3, *frames, self.patch, self.patch)
        return Site(name, "matrix", (width, math.prod(kernel)), bias=bias, stored=(width, *kernel))

    def cut(self, patches: Patches) -> jax.Array:
        """The pixels [P, patch, patch, 3] of each patch. Those of a token lie together, row by row."""
        pixels = jnp.reshape(patches.pixels, (-1, self.merge, self.patch, self.merge, self.patch, 3))
        return pixels.swapaxes(2, 3).reshape(-1, self.patch, self.patch, 3)

    def places(self, patches: Patches) -> jax.Array:
        """Each patch's row and column [P, 2] in its tile."""
        within = jnp.stack(jnp.divmod(jnp.arange(self.merge**2), self.merge), -1)
        return (patches.place[:, None] * self.merge + within).reshape(-1, 2)

    def tile_ends(self, patches: Patches) -> jax.Array:
        """For each patch, the number of the first one after its tile. A padding token is a tile of its own."""
        return self.by_patch(tile_starts(patches) + jnp.maximum(patches.grid.prod(-1), 1)) * self.merge**2

    def by_patch(self, of_tokens: jax.typing.ArrayLike) -> jax.Array:
        return jnp.repeat(of_tokens, self.merge**2, axis=0)

    def pooled(self, x: jax.Array) -> jax.Array:
        """The float32 mean of each token's patches."""
        return x.astype(jnp.float32).reshape(-1, self.merge**2, x.shape[-1]).mean(1)


def tile_starts(patches: Patches) -> jax.Array:
    """For each token, the number of the first in its tile."""
    return jnp.arange(len(patches.place)) - patches.place[:, 0] * patches.grid[:, 1] - patches.place[:, 1]


@stage("tower")
def encode_images(
    model: Any, bound: Mapping[str, Module], patches: Patches, *, dropout: float = 0.0, key: jax.Array | None = None
) -> jax.Array:
    """The features [N, depth x hidden] of N image tokens, from a `Model` with its tower.

    The first `hidden` take the place of the tokens' embeddings, and the others are added after the first layers.
    """
    tower: Tower = model.config.tower
    if not model.has_tower:
        raise InputError("This model's vision tower is not loaded. Use model.with_tower(), or load_model(vision=True).")
    if any(bound.get(site.name) == {} for site in tower.sites):
        raise InputError("The adapter was bound to the model without its vision tower. Call with_tower() first.")
    modules = {
        site.name: {**jax.lax.stop_gradient(model.weights[site.name]), **bound.get(site.name, {})}
        for site in tower.sites
    }
    patches = jax.tree.map(jnp.asarray, patches)
    key = jax.random.fold_in(key, _KEY_OF_TOWERS) if dropout and key is not None else None
    layer = TowerLayer(model.kernels, model.dtype, Rows(patches.place), modules, dropout, key, remat=model.remat)
    return tower(layer, patches).astype(residual_dtype(model.dtype))
