"""DeepSeek-V3: latent attention, and after the first few layers a shared expert beside routed ones in groups."""

import math
from collections.abc import Sequence

from jaxlora.errors import InputError
from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values, gated_mlp
from jaxlora.models.layers import Experts, LatentAttention, Norm, SigmoidRouting

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}


def _attention(values: Values) -> LatentAttention:
    count = values.size("num_attention_heads")
    values.only("num_key_value_heads", count)
    rank, plain, turned, value = map(
        values.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    values.only("head_dim", turned)
    scale, rope = (plain + turned) ** -0.5, Values(values.rope_parameters())
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))) ** 2
    query_rank = None if values["q_lora_rank"] is None else values.size("q_lora_rank")
    options = values.switch("rope_interleave"), values.switch("attention_bias")
    # In transformers, the norms of the latents do not read rms_norm_eps.
    return LatentAttention(count, query_rank, rank, plain, turned, value, scale, Norm(1e-6), *options)


def _experts(values: Values) -> Experts:
    values.only("scoring_func", "sigmoid")
    values.only("topk_method", "noaux_tc")
    values.only("moe_layer_freq", 1)
    count = values["num_experts"] = values.size("n_routed_experts")
    values.only("num_local_experts", count)
    groups = values.size("n_group")
    if count % groups or count < 2 * groups:
        raise InputError("n_group must divide n_routed_experts into equal groups of at least two.")
    best = values.size("topk_group", most=groups)
    values.size("num_experts_per_tok", most=best * count // groups)
    scale = values.positive("routed_scaling_factor")
    size = values.size("moe_intermediate_size") * values.size("n_shared_experts")
    return values.experts(
        "moe_intermediate_size",
        renormalised=values.switch("norm_topk_prob"),
        pieces=("gate_proj", "up_proj", "down_proj"),
        shared=gated_mlp("mlp.shared_experts", size, values.activation()),
        sigmoid=SigmoidRouting("mlp.gate.e_score_correction_bias", scale, 1e-20, groups, best),
    )


def decoder(values: Values, are_dense: Sequence[bool]) -> ModelConfig:
    attention, mlp, experts = _attention(values), values.mlp(), _experts(values)
    values["head_dim"] = attention.rope_width
    blocks = [Block(attention, mlp if is_dense else experts, values.norm()) for is_dense in are_dense]
    # The layers after the last one predict further tokens, for speculative decoding.
    extra = values.size("num_nextn_predict_layers", least=0, most=16) if "num_nextn_predict_layers" in values else 1
    unused = [Storage().unused, *(rf"model\.layers\.{values.depth + number}\..*" for number in range(extra))]
    return values.decoder(blocks, storage=Storage(unused="|".join(unused)))


def read(values: Values) -> ModelConfig:
    return decoder(values, [layer < values.size("first_k_dense_replace", least=0) for layer in range(values.depth)])


FAMILY = Family(DEFAULTS, read)
