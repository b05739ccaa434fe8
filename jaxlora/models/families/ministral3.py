"""Ministral 3: a Mistral with YaRN, whose queries grow with their position."""

from jaxlora.errors import check_number
from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import mistral
from jaxlora.models.families.values import Family, Values

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 11,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def read(values: Values) -> ModelConfig:
    rope = Values(values.rope_parameters())
    check_number("llama_4_scaling_beta", rope.get("llama_4_scaling_beta"))
    attention = values.attention(
        position_scale=(rope["llama_4_scaling_beta"], rope.size("original_max_position_embeddings"))
    )
    return values.decoder(Block(attention, values.mlp(), values.norm()), windows=values.windows())


FAMILY = Family(DEFAULTS, read)
