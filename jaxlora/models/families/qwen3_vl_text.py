"""The text model of Qwen3-VL: a Qwen3 without windows. In text, the three sections of its RoPE have one position."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen3
from jaxlora.models.families.values import Family, Values

DEFAULTS = {**qwen3.FAMILY.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5}


def read(values: Values) -> ModelConfig:
    values.only("use_sliding_window", False)
    return values.decoder(Block(qwen3.attention(values), values.mlp(), values.norm()))


FAMILY = Family(DEFAULTS, read)
