"""GLM-4.7-Flash: a DeepSeek-V3 that lists which of its layers have experts."""

from jaxlora.errors import InputError, check_choice
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import deepseek_v3
from jaxlora.models.families.values import Family, Values

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


def read(values: Values) -> ModelConfig:
    if (kinds := values.get("mlp_layer_types")) is None:
        values.only("first_k_dense_replace", 1)
        kinds = ["dense"] + ["sparse"] * (values.depth - 1)
    if not isinstance(kinds, list) or len(kinds) != values.depth:
        raise InputError(f"mlp_layer_types is {kinds!r}; it must list one type for each of the {values.depth} layers.")
    for kind in kinds:
        check_choice("an entry of mlp_layer_types", kind, ("dense", "sparse"))
    return deepseek_v3.decoder(values, [kind == "dense" for kind in kinds])


FAMILY = Family(DEFAULTS, read)
