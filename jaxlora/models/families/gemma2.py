"""Gemma 2: four norms a layer that multiply by 1 + w, a scaled embedding, and soft-capped scores and logits."""

import math
from typing import Any

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
NORMS: dict[str, Any] = {
    "mixer_norms": ("input_layernorm", "post_attention_layernorm"),
    "mlp_norms": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def block(values: Values, **options: Any) -> Block:
    scale = values.positive("query_pre_attn_scalar") ** -0.5
    attention = values.attention(bias=values.switch("attention_bias"), scale=scale, **options)
    return Block(attention, values.mlp("hidden_activation"), values.norm(offset=1.0), **NORMS)


def scales(values: Values) -> dict[str, Any]:
    embedding_scale = math.sqrt(values.size("hidden_size"))
    return {"embedding_scale": embedding_scale, "logit_softcap": values.softcap("final_logit_softcapping")}


def read(values: Values) -> ModelConfig:
    heads = values.heads._replace(softcap=values.softcap("attn_logit_softcapping"))
    windows = values.windows(values.layer_types(lambda layer: layer % 2 == 1))
    return values.decoder(block(values, heads=heads), windows=windows, **scales(values))


FAMILY = Family(DEFAULTS | _CAPS, read, reads=tuple(_CAPS))
