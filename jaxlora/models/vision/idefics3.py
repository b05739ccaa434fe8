"""Idefics3 and SmolVLM: SigLIP, and one linear map of a token's patches laid side by side."""

import dataclasses

import jax

from jaxlora.batch import Patches
from jaxlora.lora.sites import Site
from jaxlora.models.vision import siglip
from jaxlora.models.vision.encoder import TowerLayer
from jaxlora.models.vision.tower import Configs

_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_PROJECTOR = "model.connector.modality_projection.proj"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Idefics3(siglip.Siglip):
    roots = ("model.vision_model.", "model.connector.")

    def projector_sites(self) -> list[Site]:
        return [Site(_PROJECTOR, "linear", (self.hidden, self.merge**2 * self.encoder.width))]

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        return layer.output(_PROJECTOR, self.states(layer, patches).reshape(len(patches.place), -1))


def read(configs: Configs) -> Idefics3:
    fields = siglip.fields(configs.over(_DEFAULTS), Idefics3.roots[0], configs.size("scale_factor", 2))
    return Idefics3(**fields, hidden=configs.hidden, image_token=configs.size("image_token_id", 128257, 0))
