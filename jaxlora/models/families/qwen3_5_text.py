"""Qwen3.5: the gated delta rule in three layers of four, and gated attention with partial RoPE in the rest."""

from jaxlora.errors import InputError
from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import llama
from jaxlora.models.families.values import FULL, Family, Values
from jaxlora.models.layers import GatedDeltaRule

_LINEAR_SIZES = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# transformers saves the text model of a multimodal checkpoint under the names that it had there.
_STORAGE = Storage(aliases=(("model.", "model.language_model."),), unused=r"mtp\..*")
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}


def read(values: Values) -> ModelConfig:
    key_heads, key_width, value_heads, value_width, taps = map(values.size, _LINEAR_SIZES)
    if value_heads % key_heads:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    delta = GatedDeltaRule(key_heads, key_width, value_heads, value_width, taps, values.activation(), values.norm())
    norm = values.norm(offset=1.0)
    attention = values.attention(bias=values.switch("attention_bias"), norm=norm, gated=True)
    kinds = values.layer_types(
        lambda n: (n + 1) % values.size("full_attention_interval") == 0, other="linear_attention"
    )
    blocks = [Block(attention if kind == FULL else delta, values.mlp(), norm) for kind in kinds]
    # Its RoPE has a section each for time, height and width, and in text all three have the same position.
    return values.decoder(blocks, rope=values.rope(partial=True), storage=_STORAGE)


FAMILY = Family(DEFAULTS | _LINEAR_SIZES, read)
