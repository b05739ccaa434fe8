"""Gemma 3: SigLIP, the mean of each token's patches, a norm and a matrix."""

import dataclasses
import math

import jax

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.kernels.matmul import matmul
from jaxlora.lora.sites import Site
from jaxlora.models.layers import Norm
from jaxlora.models.vision import siglip
from jaxlora.models.vision.encoder import TowerLayer
from jaxlora.models.vision.tower import Configs

_NORM = "model.multi_modal_projector.mm_soft_emb_norm"
_MATRIX = "model.multi_modal_projector.mm_input_projection_weight"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3(siglip.Siglip):
    roots = ("model.vision_tower.", "model.multi_modal_projector.")
    aliases = (("vision_tower.", "vision_tower.vision_model."),)

    @property
    def _norm(self) -> Norm:
        return Norm(self.encoder.norm.eps, offset=1.0)

    def projector_sites(self) -> list[Site]:
        width = self.encoder.width
        return [self._norm.site(_NORM, width), Site(_MATRIX, "parameter", (width, self.hidden))]

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        x = self._norm(layer.modules[_NORM], self.pooled(self.states(layer, patches)))
        return matmul(x, layer.modules[_MATRIX]["weight"])


def read(configs: Configs) -> Gemma3:
    values, tokens = configs.over(siglip.DEFAULTS), configs.size("mm_tokens_per_image", 256)
    values.only("model_type", "siglip_vision_model")
    fields = siglip.fields(values, Gemma3.roots[0], siglip.patches_across(values) // math.isqrt(tokens))
    if fields["tile_tokens"] != tokens:
        raise InputError(f"mm_tokens_per_image is {tokens}, which no square of the image's patches gives.")
    token = configs.size("image_token_id" if "image_token_id" in configs.whole else "image_token_index", 262144, 0)
    return Gemma3(**fields, hidden=configs.hidden, image_token=token, two_way="all")
