"""Mistral: a sliding window on every layer, or on those that `layer_types` lists."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def read(values: Values) -> ModelConfig:
    block = Block(values.attention(), values.mlp(), values.norm())
    return values.decoder(block, windows=values.windows(values.layer_types(lambda layer: False)))


FAMILY = Family(DEFAULTS, read)
