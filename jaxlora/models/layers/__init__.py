"""The parts of a block. Each is a hashable record that lists its sites and computes its output."""

from jaxlora.models.layers.attention import Attention
from jaxlora.models.layers.convolution import ShortConvolution
from jaxlora.models.layers.delta import GatedDeltaRule
from jaxlora.models.layers.experts import Experts, ExpertsBesideMlp
from jaxlora.models.layers.layer import Norm
from jaxlora.models.layers.layer_inputs import LayerInputs
from jaxlora.models.layers.mlp import Mlp

__all__ = [
    "Attention",
    "Experts",
    "ExpertsBesideMlp",
    "GatedDeltaRule",
    "LayerInputs",
    "Mlp",
    "Norm",
    "ShortConvolution",
]
