"""Qwen3.5 with experts in place of the MLP, beside a gated one that every token goes through."""

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen3_5_text
from jaxlora.models.families.values import Family, Values, gated_mlp
from jaxlora.models.layers import Experts

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
    "num_experts": 256,
    "router_aux_loss_coef": 0.001,
}


def experts(values: Values, *, renormalised: bool = True) -> Experts:
    values.only("mlp_only_layers", [])
    values.only("decoder_sparse_step", 1)
    shared = gated_mlp("mlp.shared_expert", values.size("shared_expert_intermediate_size"), values.activation())
    return values.experts(
        "moe_intermediate_size",
        renormalised=renormalised,
        pieces=("gate_proj", "up_proj", "down_proj"),
        named_in_peft=False,
        shared=shared,
        shared_gate="mlp.shared_expert_gate",
    )


def read(values: Values) -> ModelConfig:
    values.only("norm_topk_prob", True)
    return qwen3_5_text.decoder(values, experts(values))


FAMILY = Family(DEFAULTS, read)
