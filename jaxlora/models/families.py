"""How each family of models differs from Llama. A new family is a new row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxlora.errors import check_number

Values = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    defaults: Values  # What transformers assumes for keys that config.json leaves out.
    biased: Callable[[Values], tuple[str, ...]] = lambda values: ()  # The projections that have a bias.
    windowed: Callable[[Values, int], bool] = lambda values, layer: False  # Whether a layer has a sliding window.
    activation_key: str = "hidden_act"
    head_norms: bool = False  # Queries and keys are normalised, head by head, before RoPE.
    sandwich_norms: bool = False  # Attention and the MLP have a norm after them as well as before.
    norm_offset: float = 0.0  # A norm multiplies by offset + weight.
    scaled_embedding: bool = False
    local_rope: bool = False  # Windowed layers have a RoPE of their own.


def _attention_biases(values: Values) -> tuple[str, ...]:
    return ("q_proj", "k_proj", "v_proj", "o_proj") if values.get("attention_bias") else ()


def _llama_biases(values: Values) -> tuple[str, ...]:
    return _attention_biases(values) + (("gate_proj", "up_proj", "down_proj") if values.get("mlp_bias") else ())


def _qwen_windowed(values: Values, layer: int) -> bool:
    if not values.get("use_sliding_window"):
        return False
    if values.get("layer_types"):
        return values["layer_types"][layer] == "sliding_attention"
    check_number("max_window_layers", values["max_window_layers"], whole=True)
    return layer >= values["max_window_layers"]


def _gemma_windowed(values: Values, layer: int) -> bool:
    if values.get("layer_types"):
        return values["layer_types"][layer] == "sliding_attention"
    check_number("sliding_window_pattern", values["sliding_window_pattern"], whole=True, least=1)
    return (layer + 1) % values["sliding_window_pattern"] != 0


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = _LLAMA | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}

FAMILIES = {
    "llama": Family(_LLAMA, biased=_llama_biases),
    "mistral": Family(_MISTRAL, windowed=lambda values, layer: True),
    "qwen2": Family(_QWEN, biased=lambda values: ("q_proj", "k_proj", "v_proj"), windowed=_qwen_windowed),
    "qwen3": Family(_QWEN | {"head_dim": 128}, biased=_attention_biases, windowed=_qwen_windowed, head_norms=True),
    "gemma3_text": Family(
        _GEMMA,
        biased=_attention_biases,
        windowed=_gemma_windowed,
        activation_key="hidden_activation",
        head_norms=True,
        sandwich_norms=True,
        norm_offset=1.0,
        scaled_embedding=True,
        local_rope=True,
    ),
}
