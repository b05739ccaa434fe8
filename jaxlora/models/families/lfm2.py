"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from collections.abc import Sequence

from jaxlora.models.block import Block, FeedForward
from jaxlora.models.config import ModelConfig, Names
from jaxlora.models.families.values import FULL, Family, Values
from jaxlora.models.layers import Mlp, ShortConvolution

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}
_OLD_KEYS = {"tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}


def _mlp_size(values: Values) -> int:
    size = values.size("intermediate_size")
    if not values.switch("block_auto_adjust_ff_dim"):
        return size
    if values["block_ffn_dim_multiplier"] is None:
        return 2 * size // 3
    multiple = values.size("block_multiple_of")
    return -(-int(values.positive("block_ffn_dim_multiplier") * (2 * size // 3)) // multiple) * multiple


def mlp(size: int) -> Mlp:
    return Mlp(size, "silu", ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2")


def decoder(values: Values, mlps: Sequence[FeedForward]) -> ModelConfig:
    norm, norm_names = values.norm("norm_eps"), ("self_attn.q_layernorm", "self_attn.k_layernorm")
    attention = values.attention(output="self_attn.out_proj", norm=norm, norm_names=norm_names)
    convolution = ShortConvolution(values.size("conv_L_cache"), values.switch("conv_bias"))
    full = range(values.depth) if values.get("full_attn_idxs") is None else values.layer_numbers("full_attn_idxs")
    blocks = [
        Block(attention if kind == FULL else convolution, own, norm, ("operator_norm", None), ("ffn_norm", None))
        for kind, own in zip(values.layer_types(full.__contains__, other="conv"), mlps, strict=True)
    ]
    return values.decoder(blocks, names=Names(final_norm="embedding_norm"))


def read(values: Values) -> ModelConfig:
    values.update({key: values[old] for key, old in _OLD_KEYS.items() if old in values})
    return decoder(values, [mlp(_mlp_size(values))] * values.depth)


FAMILY = Family(DEFAULTS, read)
