"""Llama: RMSNorm, grouped-query attention, RoPE and a gated MLP. The other families say how they differ from it."""

from jaxlora.models.block import Block
from jaxlora.models.families.values import Family, Values

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def block(values: Values) -> Block:
    attention = values.attention(bias=values.switch("attention_bias"))
    return Block(attention, values.mlp(bias=values.switch("mlp_bias")), values.norm())


FAMILY = Family(DEFAULTS, lambda values: values.decoder(block(values)))
