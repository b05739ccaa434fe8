"""The shapes of published models: what their configs have beyond their family's defaults."""

from typing import Any

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_KEYS, sizes, strict=True)), **more}


PUBLISHED = {
    "pythia-6.9b": _shape("gpt_neox", 4096, 16384, 32, 32, 32),
    "phi-4": _shape("phi3", 5120, 17920, 40, 40, 10, vocab_size=100352),
    "qwen3.5-9b": _shape("qwen3_5_text", 4096, 12288, 32, 16, 4),
    "lfm2-1.2b": _shape("lfm2", 2048, 12288, 16, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, head_dim=128, norm_topk_prob=True),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2),
    "gpt-oss-20b": _shape("gpt_oss", 2880, 2880, 24, 64, 8, num_local_experts=32)
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "gemma-3-12b": {
        "model_type": "gemma3",
        "text_config": _shape("gemma3_text", 3840, 15360, 48, 16, 8, sliding_window=1024),
    },
}


def deeper(values: dict[str, Any], times: int) -> dict[str, Any]:
    """The same model with its layers repeated."""
    if "text_config" in values:
        return values | {"text_config": deeper(values["text_config"], times)}
    depth = values["num_hidden_layers"]
    full = [layer + n * depth for n in range(times) for layer in values.get("full_attn_idxs", ())]
    return values | {"num_hidden_layers": times * depth} | ({"full_attn_idxs": full} if full else {})
