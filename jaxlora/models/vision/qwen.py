"""What Qwen's towers share: images of any shape, RoPE on two axes, and an MLP that merges a token's patches."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.lora.sites import Site
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.layers import Mlp, Norm
from jaxlora.models.vision.encoder import MOST_LAYERS, Encoder, TowerLayer, axial_rope, even_heads
from jaxlora.models.vision.tower import Configs, Tower

ROOT = "model.visual."
EPS = 1e-6
DEFAULTS = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584}
_PATCHES = f"{ROOT}patch_embed.proj"


class Merger(NamedTuple):
    """The names of a norm and of the two maps after it."""

    norm: str
    first: str
    second: str
    joins_first: bool = False  # Whether the norm is of a token's patches together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen(Tower):
    roots = (ROOT,)

    frames: int  # A patch spans so many frames of a video, and an image is repeated to fill them.
    mergers: tuple[Merger, ...]  # That of the last layer, and then one for each tapped layer.

    def outer_sites(self) -> list[Site]:
        return [self.patch_site(_PATCHES, frames=(self.frames,), bias=self.encoder.norm.centred)]

    def projector_sites(self) -> list[Site]:
        width, joined = self.encoder.width, self.merge**2 * self.encoder.width
        return [
            site
            for merger in self.mergers
            for site in (
                self.encoder.norm.site(merger.norm, joined if merger.joins_first else width),
                Site(merger.first, "linear", (joined, joined), bias=True),
                Site(merger.second, "linear", (self.hidden, joined), bias=True),
            )
        ]

    def embedded(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        pixels = self.cut(patches).transpose(0, 3, 1, 2)[:, :, None]
        return layer.output(_PATCHES, jnp.repeat(pixels, self.frames, 2).reshape(len(pixels), -1))

    def merged(self, layer: TowerLayer, merger: Merger, x: jax.Array) -> jax.Array:
        tokens = len(x) // self.merge**2
        x = self.encoder.norm(layer.modules[merger.norm], x.reshape(tokens, -1) if merger.joins_first else x)
        x = jax.nn.gelu(layer.linear(merger.first, x.reshape(tokens, -1)), approximate=False)
        return layer.output(merger.second, x)


def fields(configs: Configs, values: ConfigValues, norm: Norm, mlp: Mlp, **options: Any) -> dict[str, Any]:
    """Those of a `Qwen` that every generation reads alike. `options` go to its encoder."""
    values.only("out_hidden_size", configs.hidden)
    heads = even_heads(values, "num_heads")
    encoder = Encoder(
        root=f"{ROOT}blocks",
        layers=values.size("depth", most=MOST_LAYERS),
        width=values.size("hidden_size"),
        heads=heads,
        scale=heads.width**-0.5,
        norm=norm,
        mlp=mlp,
        inputs=("attn.qkv",),
        output="attn.proj",
        norms=("norm1", "norm2"),
        rope=axial_rope(values, heads, 1e4),
        **options,
    )
    sizes = {"patch": "patch_size", "merge": "spatial_merge_size", "frames": "temporal_patch_size"}
    return {"encoder": encoder, "hidden": configs.hidden} | {name: values.size(key) for name, key in sizes.items()}


def rope_sections(configs: Configs, default: list[int]) -> list[int]:
    """How many of the decoder's frequencies turn with time, with rows and with columns."""
    given = configs.text.get("rope_scaling") or configs.text.get("rope_parameters") or {}
    sections = ConfigValues({"mrope_section": default} | given).layer_numbers("mrope_section")
    if len(sections) != 3 or min(sections) < 0:
        raise InputError(f"mrope_section is {sections}; it must have a size each for time, rows and columns.")
    return sections
