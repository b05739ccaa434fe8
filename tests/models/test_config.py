import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.models.families import read_config
from jaxlora.models.rope import rotate
from tests.tiny import CONFIG

GEMMA, QWEN = {"model_type": "gemma3_text"}, {"model_type": "qwen2"}
DEEPSEEK, QWEN4 = {"model_type": "deepseek_v3", "num_key_value_heads": 4}, {"model_type": "qwen4_moe_text"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'; choose one of 'llama', .*'gpt_oss', .*'gemma4'"),
        ({"model_type": None}, "model_type"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "original_max_position_embeddings"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "factor is '4'"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {}}}, "by layer type"),
        ({"rope_theta": None}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already quantised .*gptq.*quantize='nf4'"),
        ({"quantization": {"bits": 4}}, "already quantised"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes fp4"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor must list 4"),
        ({"model_type": "mixtral", "router_aux_loss_coef": -1}, "router_aux_loss_coef"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func is 'softmax', .* only with 'sigmoid'"),
        (DEEPSEEK | {"topk_method": "greedy"}, "topk_method"),
        (DEEPSEEK | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (DEEPSEEK | {"n_group": 3}, "n_group must divide"),
        (DEEPSEEK | {"n_routed_experts": 16, "topk_group": 1}, "num_experts_per_tok"),
        (DEEPSEEK | {"num_key_value_heads": 2}, "num_key_value_heads"),
        (DEEPSEEK | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense", "moe"]}, "mlp_layer_types"),
        (DEEPSEEK | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 2}, "first_k_dense_replace"),
        ({"model_type": "lfm2_moe"}, "layer_types is missing"),
        ({"model_type": "qwen3_5_moe_text", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block"),
        (QWEN4 | {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        (QWEN4 | {"indexer_budget": 7}, "indexer_budget"),
        (QWEN4 | {"indexer_head_dim": 8}, "indexer_head_dim"),
        (QWEN4 | {"output_gate_type": "tanh"}, "output_gate_type"),
        (QWEN4 | {"ple_layer_ids": [0]}, "ple_layer_ids holds 0"),
        (QWEN4 | {"ple_layer_ids": [1]}, "eos_token_id"),
        (QWEN4 | {"ple_layer_ids": [1], "ple_embed_dim": 17}, "ple_embed_dim"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"hidden_size": 8}}}, "per_layer_config"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "no earlier layer of its type"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}, "the text model's model_type"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        (QWEN | {"use_sliding_window": "false"}, "use_sliding_window"),
        (QWEN | {"use_sliding_window": True, "max_window_layers": None}, "max_window_layers"),
        (QWEN | {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (GEMMA | {"layer_types": 2}, "layer_types"),
        (GEMMA | {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (GEMMA | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        (GEMMA | {"rope_parameters": {"rope_theta": 1e4}}, "full_attention and sliding_attention"),
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_refused_by_name(changes, message):
    with pytest.raises(jl.InputError, match=f"^the/config.json: .*{message}"):
        read_config(CONFIG | changes, "the/config.json")


@pytest.mark.parametrize(("family", "key"), [("llama", "attention_dropout"), ("mixtral", "router_jitter_noise")])
def test_the_base_runs_without_its_own_noise_and_says_so(caplog, family, key):
    plain = CONFIG | {"model_type": family}
    with caplog.at_level("INFO", "jaxlora"):
        assert read_config(plain | {key: 0.1}, "config") == read_config(plain, "config")
    assert caplog.messages == [f"The base runs without its own {key}, as after model.eval()."]


def test_late_positions_stay_distinct_in_bfloat16():
    rope = read_config(CONFIG, "config").rope
    turned = rotate(jnp.ones((1, 2, 1, 8), jnp.bfloat16), rope.tables(np.array([[8190, 8191]])))
    angles = np.outer([8190, 8191], 10000.0 ** -(np.arange(4) / 4))
    expected = np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)], -1)
    assert turned.dtype == jnp.bfloat16 and np.abs(expected[0] - expected[1]).max() > 0.5
    np.testing.assert_allclose(np.asarray(turned, np.float64)[0, :, 0], expected, atol=0.01)
