"""LFM2 with experts after its first few layers. Their router scores by a sigmoid."""

from jaxlora.errors import InputError
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import lfm2
from jaxlora.models.families.values import Family, Values
from jaxlora.models.layers import SigmoidRouting

DEFAULTS = lfm2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "hidden_act": "silu",
    "num_dense_layers": 2,
    "num_experts_per_tok": 4,
    "num_experts": 32,
    "use_expert_bias": True,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
}


def read(values: Values) -> ModelConfig:
    if not values.get("layer_types"):
        raise InputError("layer_types is missing; it must list 'conv' or 'full_attention' for each layer.")
    values.only("hidden_act", "silu")
    values["tie_word_embeddings"] = values.get("tie_embedding", values["tie_word_embeddings"])
    bias = "feed_forward.expert_bias" if values.switch("use_expert_bias") else None
    experts = values.experts(
        "moe_intermediate_size",
        router="feed_forward.gate",
        holder="feed_forward.experts",
        renormalised=values.switch("norm_topk_prob"),
        pieces=("w1", "w3", "w2"),
        named_in_peft=False,
        sigmoid=SigmoidRouting(bias, values.positive("routed_scaling_factor"), eps=1e-6),
    )
    dense, mlp = values.size("num_dense_layers", least=0), lfm2.mlp(values.size("intermediate_size"))
    return lfm2.decoder(values, [mlp if layer < dense else experts for layer in range(values.depth)])


FAMILY = Family(DEFAULTS, read)
