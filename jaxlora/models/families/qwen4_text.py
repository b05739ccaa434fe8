"""Qwen4: a Qwen3.5 with several residual streams, whose attention sees only the tokens that an indexer chooses.

Each query sees only the earlier tokens that an indexer scores highest. Training computes full attention under a mask,
so this saves no time. The choice has no gradient, so the adapter that `all-linear` puts on `index_qk_proj` stays at
zero.
"""

import dataclasses

from jaxlora.errors import InputError, check_choice
from jaxlora.models.block import Block, FeedForward
from jaxlora.models.config import ModelConfig, Names
from jaxlora.models.families import qwen3_5_text
from jaxlora.models.families.values import FULL, Family, Values
from jaxlora.models.layers import Indexer, Streams

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def _indexer(values: Values) -> Indexer:
    values.only("indexer_kv_heads", 1)
    rope, size, budget = values.rope(partial=True), values.size("indexer_compress_ratio"), values.size("indexer_budget")
    if budget % size:
        raise InputError("indexer_budget must be a multiple of indexer_compress_ratio.")
    if rope.long_after:
        raise InputError("rope_type is 'longrope', and jaxlora implements this family only without it.")
    width = values.size("indexer_head_dim", least=2 * len(rope.frequencies))
    return Indexer(values.size("indexer_n_heads"), width, size, budget // size, values.norm(offset=1.0), rope)


def decoder(values: Values, mlp: FeedForward) -> ModelConfig:
    if isinstance(kinds := values.get("layer_types"), list):  # It has both names.
        values["layer_types"] = [FULL if kind == "indexed_attention" else kind for kind in kinds]
    gate = values.get("output_gate_type") or values.activation()
    check_choice("output_gate_type", gate, ("silu", "sigmoid"))
    delta = dataclasses.replace(qwen3_5_text.delta_rule(values), sigmoid_gate=gate == "sigmoid")
    attention = dataclasses.replace(qwen3_5_text.attention(values), indexer=_indexer(values))
    norm, count = values.norm(offset=1.0), values.size("hc_count", least=2)
    streams = Streams(count, values.size("hc_lowrank"), dataclasses.replace(norm, groups=count))
    mixers = qwen3_5_text.mixers(values, attention, delta)
    return values.decoder(
        [Block(mixer, mlp, norm, (None, None), (None, None), streams=streams) for mixer in mixers],
        rope=values.rope(partial=True),
        names=Names(final_norm="hyper_connection_mixer"),
        storage=qwen3_5_text.STORAGE,
    )


FAMILY = Family(DEFAULTS, lambda values: decoder(values, values.mlp()))
