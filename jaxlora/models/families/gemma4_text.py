"""Gemma 4: wider heads in the full layers, shared keys and values, per-layer embeddings, and experts."""

import dataclasses
from typing import Any

from jaxlora.errors import InputError, check_choice
from jaxlora.kernels import Heads
from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import gemma2, gemma3_text
from jaxlora.models.families.values import FULL, SLIDING, Family, Values
from jaxlora.models.layers import (
    Experts,
    ExpertsBesideMlp,
    LayerInputs,
    Mlp,
)

DEFAULTS = gemma3_text.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
_UNUSED = r".*layers\.\d+\.self_attn\.[kv]_(proj|norm)\..*"  # Files have these even for layers that share them.


def _heads(values: Values, layer: int, kind: str) -> Heads:
    """transformers writes `per_layer_config`, where older configs have two keys for all the full layers."""
    own: Any = {}
    if "per_layer_config" in values:
        by_layer = values["per_layer_config"] or {}
        if not isinstance(by_layer, dict) or not all(str(key).isdecimal() for key in by_layer):
            raise InputError("per_layer_config must be a JSON object whose keys are the numbers of layers.")
        own = {int(key): value for key, value in by_layer.items()}.get(layer, {})
        if not isinstance(own, dict) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise InputError(f"per_layer_config has {own!r}; only head_dim and num_key_value_heads are implemented.")
    elif kind == FULL:
        own = {"head_dim": values.size("global_head_dim")}
        if values.switch("attention_k_eq_v") and values.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = values["num_global_key_value_heads"]
    return Values(values | own).heads


def _block(values: Values, heads: Heads, kind: str, kv_layer: int | None, shares_kv: bool) -> Block:
    norm, activation = values.norm(), values.activation("hidden_activation")
    maps = 1 if shares_kv else 2 if kind == FULL and values.switch("attention_k_eq_v") else 3
    attention = values.attention(
        heads=heads, scale=1.0, bias=values.switch("attention_bias"), norm=norm, normed_values=True
    )
    attention = dataclasses.replace(attention, inputs=attention.inputs[:maps], kv_layer=kv_layer, shares_kv=shares_kv)
    mlp = Mlp(
        values.size("intermediate_size") * (2 if shares_kv and values.switch("use_double_wide_mlp") else 1), activation
    )
    both = inputs = None
    if values.switch("enable_moe_block"):
        count = values.size("num_experts")
        sizes = count, values.size("top_k_experts", most=count), values.size("moe_intermediate_size")
        both = ExpertsBesideMlp(mlp, Experts(*sizes, activation, router="router.proj", holder="experts"), norm)
    if values["hidden_size_per_layer_input"]:
        vocabulary = values.size("vocab_size_per_layer_input", least=values.size("vocab_size"))
        inputs = LayerInputs(values.size("hidden_size_per_layer_input"), vocabulary, activation, norm)
    return Block(attention, both or mlp, norm, **gemma2.NORMS, layer_inputs=inputs, output_scale="layer_scalar")


def read(values: Values) -> ModelConfig:
    check_choice("use_bidirectional_attention", values.get("use_bidirectional_attention"), (None, "vision"))
    kinds = [*values.layer_types(lambda layer: layer % 6 == 5)[:-1], FULL]
    own = values.depth - values.size("num_kv_shared_layers", least=0, most=values.depth - 1)
    kv_layers = {kind: layer for layer, kind in enumerate(kinds[:own]) if kind in kinds[own:]}
    if kv_layers.keys() != set(kinds[own:]):
        raise InputError("num_kv_shared_layers leaves a type of layer with no earlier layer of its type to share with.")
    heads = [_heads(values, layer, kind) for layer, kind in enumerate(kinds)]
    if len(set(zip(kinds, heads, strict=True))) > len(set(kinds)) or (SLIDING in kinds and values.heads not in heads):
        raise InputError("per_layer_config must change all the full layers alike, and no others.")
    blocks = [_block(values, heads[n], kind, kv_layers.get(kind), n >= own) for n, kind in enumerate(kinds)]
    ropes = values.ropes_by_type(10000.0, heads[-1].width)
    storage = Storage(unused=_UNUSED)
    return values.decoder(blocks, windows=values.windows(kinds), storage=storage, **ropes, **gemma2.scales(values))


FAMILY = Family(DEFAULTS, read, reads=("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"))
