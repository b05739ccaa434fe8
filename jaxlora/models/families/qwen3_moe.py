"""Qwen3 with experts in place of the MLP, in all its layers or in some."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen2, qwen3
from jaxlora.models.families.values import FULL, SLIDING, Family, Values

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "num_experts": 128,
    "router_aux_loss_coef": 0.001,
}


def read(values: Values) -> ModelConfig:
    pieces, renormalised = ("gate_proj", "up_proj", "down_proj"), values.switch("norm_topk_prob")
    experts = values.experts("moe_intermediate_size", pieces=pieces, renormalised=renormalised)
    dense, step = values.layer_numbers("mlp_only_layers"), values.size("decoder_sparse_step")
    mlps = [values.mlp() if layer in dense or (layer + 1) % step else experts for layer in range(values.depth)]
    windows = values.windows([SLIDING if values.switch("use_sliding_window") else FULL] * values.depth)
    return values.decoder([Block(qwen3.attention(values), mlp, values.norm()) for mlp in mlps], windows=windows)


FAMILY = Family(DEFAULTS, read)
