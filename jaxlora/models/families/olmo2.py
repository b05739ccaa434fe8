"""OLMo 2: norms after attention and the MLP and not before them, and on queries and keys across all heads."""

from jaxlora.models.block import Block
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1}


def block(values: Values) -> Block:
    attention = values.attention(bias=values.switch("attention_bias"), norm=values.norm(), norm_spans_heads=True)
    norms = (None, "post_attention_layernorm"), (None, "post_feedforward_layernorm")
    return Block(attention, values.mlp(), values.norm(), *norms)


FAMILY = Family(DEFAULTS, lambda values: values.decoder(block(values)))
