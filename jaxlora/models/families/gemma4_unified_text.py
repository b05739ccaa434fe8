"""Gemma 4's unified models, whose text part has neither per-layer embeddings nor experts."""

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import gemma4_text
from jaxlora.models.families.values import Family, Values

DEFAULTS = gemma4_text.DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def read(values: Values) -> ModelConfig:
    values.only("hidden_size_per_layer_input", 0)
    values.only("enable_moe_block", False)
    return gemma4_text.read(values)


FAMILY = Family(DEFAULTS, read, gemma4_text.FAMILY.reads)
