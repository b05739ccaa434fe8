"""A tiny config for each family of models."""

from tests.tiny import CONFIG

WINDOW = 5
SLIDING, FULL = "sliding_attention", "full_attention"
_NO_PAD = {"pad_token_id": None}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 24}
_MINISTRAL3 = {
    "head_dim": 12,
    "rope_parameters": _YARN | {"rope_theta": 1e3, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
    "max_position_embeddings": 32,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", FULL] * 2,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_GEMMA4 = _WINDOWS | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 96}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
_TWO_LAYERS = _QWEN3_5 | {"layer_types": ["linear_attention", FULL], "num_hidden_layers": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 20}
# With few heads in the indexer, many scores are exactly zero, and torch breaks such ties in no stated order.
_QWEN4 = _TWO_LAYERS | {"hc_count": 3, "hc_lowrank": 6, "indexer_n_heads": 24, "indexer_head_dim": 10}
_QWEN4 |= {"indexer_budget": 9, "indexer_compress_ratio": 3}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 24, "heads_per_ngram": 2, "ngram_vocab_size_base": 20}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 3, "eos_token_id": [48, 2]}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}


def _multimodal(text_type, text, vision, **config):
    return {"text_config": CONFIG | {"model_type": text_type} | text, "vision_config": _VISION | vision, **config}


# Each has what sets its family apart switched on.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma3_text": _GEMMA,
    "gpt2": {"n_inner": 40, "max_position_embeddings": 90},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 100},
    "phi3": _NO_PAD
    | {
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 8,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 6.0]},
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "smollm3": _NO_PAD | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "olmo2": {"attention_bias": True},
    "olmo3": _WINDOWS | {"rope_scaling": _YARN, "rope_theta": 1e3},
    "granite": {
        "embedding_multiplier": 3,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 2,
    },
    "ministral": _WINDOWS | {"head_dim": 12},
    "ministral3": _MINISTRAL3,
    "lfm2": {"num_hidden_layers": 5, "full_attn_idxs": [1, 3], "conv_bias": True, "block_multiple_of": 20},
    "qwen3_5_text": _QWEN3_5,
    "mixtral": {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "swiglu_limit": 1.0},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "final_logit_softcapping": 2.0,
    },
    "gemma3": _multimodal("gemma3_text", _GEMMA, {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4),
    "mistral3": _multimodal(
        "ministral3", _MINISTRAL3, {"head_dim": 8}, tie_word_embeddings=False, image_token_index=96
    ),
    "qwen3_5": _multimodal("qwen3_5_text", _TWO_LAYERS, _QWEN_VISION),
    "gemma4": _multimodal(
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
        {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "gemma4_unified": _multimodal(
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 2.0},
        {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
    ),
    "qwen2_5_vl": _multimodal(
        "qwen2_5_vl_text",
        {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
        _QWEN_VISION | {"fullatt_block_indexes": [0]},
    ),
    "qwen3_vl": _multimodal(
        "qwen3_vl_text",
        {"head_dim": 8, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5_moe": _multimodal("qwen3_5_moe_text", _TWO_LAYERS | _SHARED_EXPERT, _QWEN_VISION),
    "qwen4": _multimodal("qwen4_text", _QWEN4, _QWEN_VISION),
    "qwen4_moe": _multimodal(
        "qwen4_moe_text",
        _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"norm_topk_prob": False, "output_gate_type": "sigmoid"},
        _QWEN_VISION,
    ),
    "lfm2_moe": _EXPERTS | {"layer_types": [FULL, "conv"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 10, "v_head_dim": 8, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
    | {"n_shared_experts": 2, "attention_bias": True, "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": _LATENT
    | {"q_lora_rank": None, "v_head_dim": 14, "rope_interleave": False, "mlp_layer_types": ["sparse"] * 2},
}
