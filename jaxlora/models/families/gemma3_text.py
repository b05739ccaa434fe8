"""Gemma 3: a Gemma 2 with norms on queries and keys in place of capped scores, and a RoPE for each type of layer."""

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import gemma2
from jaxlora.models.families.values import Family, Values

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
    "sliding_window_pattern": 6,
}


def read(values: Values) -> ModelConfig:
    kinds = values.layer_types(lambda layer: (layer + 1) % values.size("sliding_window_pattern") == 0)
    block, ropes = (
        gemma2.block(values, norm=values.norm(offset=1.0)),
        values.ropes_by_type(values["rope_local_base_freq"]),
    )
    return values.decoder(block, windows=values.windows(kinds), **ropes, **gemma2.scales(values))


FAMILY = Family(DEFAULTS, read)
