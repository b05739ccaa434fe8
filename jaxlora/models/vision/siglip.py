"""SigLIP: square tiles of one size, a learnt embedding of each place, and plain layers with LayerNorm."""

import dataclasses
from typing import Any

import jax

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.lora.sites import Site
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.layers import Mlp
from jaxlora.models.vision.encoder import MOST_LAYERS, Encoder, TowerLayer, even_heads
from jaxlora.models.vision.tower import Tower

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    """Its modules lie under the first of `roots`. A subclass adds the projector."""

    across: int  # The patches along a tile's side.

    def outer_sites(self) -> list[Site]:
        root, width = self.roots[0], self.encoder.width
        return [
            self.patch_site(f"{root}embeddings.patch_embedding"),
            Site(f"{root}embeddings.position_embedding", "embedding", (self.across**2, width)),
            self.encoder.norm.site(f"{root}post_layernorm", width),
        ]

    def states(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        """The last hidden state [P, width] of each patch."""
        root, pixels, (rows, columns) = self.roots[0], self.cut(patches), self.places(patches).T
        x = layer.output(f"{root}embeddings.patch_embedding", pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1))
        x = x + layer.rows_of(f"{root}embeddings.position_embedding", rows * self.across + columns)
        return self.encoder.norm(layer.modules[f"{root}post_layernorm"], self.encoder(layer, x, self.across**2)[0])


def patches_across(values: ConfigValues) -> int:
    return values.size("image_size", least=values.size("patch_size")) // values.size("patch_size")


def fields(values: ConfigValues, root: str, merge: int) -> dict[str, Any]:
    """Those of a `Siglip` that its own config decides."""
    heads, across = even_heads(values, "num_attention_heads"), patches_across(values)
    if not merge or across % merge:
        raise InputError(f"image_size gives {across} patches along a side, which make no whole number of tokens.")
    mlp = Mlp(values.size("intermediate_size"), values.activation(), ("mlp.fc1",), "mlp.fc2", bias=True, gated=False)
    encoder = Encoder(
        root=f"{root}encoder.layers",
        layers=values.size("num_hidden_layers", most=MOST_LAYERS),
        width=values.size("hidden_size"),
        heads=heads,
        scale=heads.width**-0.5,
        norm=values.norm("layer_norm_eps", centred=True),
        mlp=mlp,
        inputs=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        norms=("layer_norm1", "layer_norm2"),
    )
    sizes = {"patch": values.size("patch_size"), "merge": merge, "across": across}
    return {"encoder": encoder, "tile_tokens": (across // merge) ** 2, **sizes}
