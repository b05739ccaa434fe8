"""Gemma 4: images of any shape, layers like its decoder's with RoPE on two axes, and the mean of a token's patches."""

import dataclasses

import jax

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.kernels import Heads
from jaxlora.lora.sites import Site
from jaxlora.models.layers import Mlp
from jaxlora.models.vision.encoder import MOST_LAYERS, Encoder, TowerLayer, axial_rope
from jaxlora.models.vision.tower import Configs, Tower

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
}
_ROOT = "model.vision_tower."
_PATCHES, _POSITIONS = f"{_ROOT}patch_embedder.input_proj", f"{_ROOT}patch_embedder.position_embedding_table"
_MEAN, _SCALE = f"{_ROOT}std_bias", f"{_ROOT}std_scale"
_PROJECTOR = "model.embed_vision.embedding_projection"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Tower):
    roots = (_ROOT, "model.embed_vision.")

    positions: int  # The most patches along a side.
    standardised: bool

    def outer_sites(self) -> list[Site]:
        width = self.encoder.width
        return [
            Site(_PATCHES, "linear", (width, 3 * self.patch**2)),
            Site(_POSITIONS, "parameter", (2 * self.positions, width), stored=(2, self.positions, width)),
            *(Site(name, "buffer", (width,)) for name in (_MEAN, _SCALE) if self.standardised),
        ]

    def projector_sites(self) -> list[Site]:
        return [Site(_PROJECTOR, "linear", (self.hidden, self.encoder.width))]

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        pixels, places = self.cut(patches), self.places(patches)[:, ::-1]  # The column comes first.
        x = layer.output(_PATCHES, 2 * (pixels.reshape(len(pixels), -1) - 0.5))
        x = x + layer.rows_of(_POSITIONS, places[:, 0]) + layer.rows_of(_POSITIONS, self.positions + places[:, 1])
        x = self.pooled(self.encoder(layer, x, self.tile_ends(patches), places)[0]) * self.encoder.width**0.5
        if self.standardised:
            x = (x - layer.vector(_MEAN, x)) * layer.vector(_SCALE, x)
        return layer.output(_PROJECTOR, self.encoder.norm({}, x))


def read(configs: Configs) -> Gemma4:
    values = configs.over(_DEFAULTS)
    heads = Heads(*map(values.size, ("num_attention_heads", "num_key_value_heads", "head_dim")))
    if heads.queries % heads.keys:
        raise InputError("num_attention_heads must be a multiple of num_key_value_heads.")
    values.only("output_proj_dims", values.size("hidden_size"))
    encoder = Encoder(
        root=f"{_ROOT}encoder.layers",
        layers=values.size("num_hidden_layers", most=MOST_LAYERS),
        width=values.size("hidden_size"),
        heads=heads,
        scale=1.0,
        norm=values.norm(),
        mlp=Mlp(values.size("intermediate_size"), values.activation("hidden_activation")),
        inputs=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.o_proj",
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        later_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        bias=False,
        rope=axial_rope(values, heads, 100.0),
        halves_apart=True,
        wrapped=True,
        clipped=values.switch("use_clipped_linears"),
    )
    return Gemma4(
        encoder=encoder,
        patch=values.size("patch_size"),
        merge=values.size("pooling_kernel_size"),
        hidden=configs.hidden,
        image_token=configs.size("image_token_id", 258880, 0),
        stand_in=configs.text.get("pad_token_id") or 0,
        two_way="sliding" if configs.text.get("use_bidirectional_attention") == "vision" else "none",
        positions=values.size("position_embedding_size"),
        standardised=values.switch("standardize"),
    )
