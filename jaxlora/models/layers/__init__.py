"""The parts of a block. Each is a hashable record that lists its sites and computes its output."""

from jaxlora.models.layers.attention import Attention
from jaxlora.models.layers.convolution import ShortConvolution
from jaxlora.models.layers.delta import GatedDeltaRule
from jaxlora.models.layers.experts import Experts, ExpertsBesideMlp, SigmoidRouting
from jaxlora.models.layers.indexer import Indexer
from jaxlora.models.layers.latent import LatentAttention
from jaxlora.models.layers.layer import Norm
from jaxlora.models.layers.layer_inputs import LayerInputs
from jaxlora.models.layers.mlp import Mlp
from jaxlora.models.layers.ngrams import Ngrams
from jaxlora.models.layers.streams import Streams

__all__ = [
    "Attention",
    "Experts",
    "ExpertsBesideMlp",
    "GatedDeltaRule",
    "Indexer",
    "LatentAttention",
    "LayerInputs",
    "Mlp",
    "Ngrams",
    "Norm",
    "ShortConvolution",
    "SigmoidRouting",
    "Streams",
]
