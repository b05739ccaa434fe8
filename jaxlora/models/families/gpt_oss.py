"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped activation."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "num_experts": 128,
    "router_aux_loss_coef": 0.001,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}


def read(values: Values) -> ModelConfig:
    attention = values.attention(bias=values.switch("attention_bias"), sinks="self_attn.sinks")
    clamp = values.positive("swiglu_alpha"), values.positive("swiglu_limit")
    experts = values.experts("intermediate_size", router="mlp.router", bias=True, clamp=clamp)
    windows = values.windows(values.layer_types(lambda layer: layer % 2 == 1))
    storage = Storage(transposed=("experts",))
    return values.decoder(Block(attention, experts, values.norm()), windows=windows, storage=storage)


FAMILY = Family(DEFAULTS, read)
