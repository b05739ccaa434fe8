"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from jaxlora.errors import InputError
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "pad_token_id": 128004,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def read(values: Values) -> ModelConfig:
    layers = range(values.depth)
    # Despite its name, the list has 1 for a layer with RoPE.
    rotates = values.layer_numbers("no_rope_layers") or [
        (n + 1) % values.size("no_rope_layer_interval") for n in layers
    ]
    if len(rotates) < len(layers):
        raise InputError(f"no_rope_layers must have an entry for each of the {len(layers)} layers.")
    kinds = values.layer_types(lambda layer: bool(rotates[layer]) or not values.switch("use_sliding_window"))
    unrotated = tuple(layer for layer in layers if not rotates[layer])
    return values.decoder(llama.block(values), windows=values.windows(kinds), unrotated=unrotated)


FAMILY = Family(DEFAULTS, read)
