"""Qwen3.5: the gated delta rule in three layers of four, and gated attention with partial RoPE in the rest."""

from jaxlora.errors import InputError
from jaxlora.models.block import Block, FeedForward, Mixer
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import llama
from jaxlora.models.families.values import FULL, Family, Values
from jaxlora.models.layers import Attention, GatedDeltaRule

_LINEAR_SIZES = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# transformers saves the text model of a multimodal checkpoint under the names that it had there.
STORAGE = Storage(aliases=(("model.", "model.language_model."),), unused=r"mtp\..*")
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    **_LINEAR_SIZES,
}


def delta_rule(values: Values) -> GatedDeltaRule:
    key_heads, key_width, value_heads, value_width, taps = map(values.size, _LINEAR_SIZES)
    if value_heads % key_heads:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return GatedDeltaRule(key_heads, key_width, value_heads, value_width, taps, values.activation(), values.norm())


def attention(values: Values) -> Attention:
    values.only("attn_output_gate", True)
    return values.attention(bias=values.switch("attention_bias"), norm=values.norm(offset=1.0), gated=True)


def mixers(values: Values, full: Attention, linear: GatedDeltaRule) -> list[Mixer]:
    kinds = values.layer_types(
        lambda n: (n + 1) % values.size("full_attention_interval") == 0, other="linear_attention"
    )
    return [full if kind == FULL else linear for kind in kinds]


def decoder(values: Values, mlp: FeedForward) -> ModelConfig:
    norm = values.norm(offset=1.0)
    blocks = [Block(mixer, mlp, norm) for mixer in mixers(values, attention(values), delta_rule(values))]
    # Its RoPE has a section each for time, height and width, and in text all three have the same position.
    return values.decoder(blocks, rope=values.rope(partial=True), storage=STORAGE)


FAMILY = Family(DEFAULTS, lambda values: decoder(values, values.mlp()))
