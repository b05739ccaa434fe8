"""The text model of Qwen2.5-VL: a Qwen2. In text, the three sections of its RoPE have one position."""

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen2
from jaxlora.models.families.values import Family, Values

DEFAULTS = qwen2.DEFAULTS | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}


def read(values: Values) -> ModelConfig:
    rope = values.rope_parameters()
    if rope.get("rope_type", rope.get("type")) == "mrope":
        values["rope_scaling"] = rope | {"rope_type": "default"}
    return qwen2.read(values)


FAMILY = Family(DEFAULTS, read)
