"""Phi-3 and Phi-4: one map for q, k and v, one for the gate and up, and partial and long RoPE."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 32000,
}


def read(values: Values) -> ModelConfig:
    rope = values.rope_parameters()
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its earlier names.
        rope["rope_type"] = "longrope"
    attention, mlp = values.attention(inputs=("self_attn.qkv_proj",)), values.mlp(inputs=("mlp.gate_up_proj",))
    block = Block(attention, mlp, values.norm())
    return values.decoder(block, windows=values.windows(), rope=values.rope(rope, partial=True))


FAMILY = Family(DEFAULTS, read)
