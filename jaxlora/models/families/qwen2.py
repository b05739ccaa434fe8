"""Qwen2: biases on q, k and v, and a window on the later layers if it is switched on."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import FULL, Family, Values

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def windows(values: Values) -> tuple[int | None, ...]:
    is_on = values.switch("use_sliding_window")
    kinds = values.layer_types(lambda layer: not is_on or layer < values.size("max_window_layers", least=0))
    return values.windows(kinds if is_on else [FULL] * len(kinds))


def read(values: Values) -> ModelConfig:
    block = Block(values.attention(input_bias=True), values.mlp(), values.norm())
    return values.decoder(block, windows=windows(values))


FAMILY = Family(DEFAULTS, read)
