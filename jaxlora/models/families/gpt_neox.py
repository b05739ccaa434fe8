"""GPT-NeoX and Pythia: LayerNorm, RoPE on part of each head, and attention and a plain MLP side by side."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Names, Storage
from jaxlora.models.families.values import Family, Values

DEFAULTS = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
    "hidden_act": "gelu",
    "max_position_embeddings": 2048,
    "layer_norm_eps": 1e-5,
    "use_parallel_residual": True,
    "attention_bias": True,
    "rotary_emb_base": 10000.0,
    "rotary_pct": 0.25,
}
_NAMES = Names("gpt_neox.", "embed_in", final_norm="final_layer_norm")
_STORAGE = Storage(
    renames=(("lm_head", "embed_out"),), unused=r".*\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)"
)


def read(values: Values) -> ModelConfig:
    values.update(rope_theta=values["rotary_emb_base"], partial_rotary_factor=values["rotary_pct"])
    values.update(num_key_value_heads=None, head_dim=None, pad_token_id=None)
    attention = values.attention(
        bias=values.switch("attention_bias"),
        inputs=("attention.query_key_value",),
        output="attention.dense",
        fused_by_head=True,
    )
    mlp = values.mlp(inputs=("mlp.dense_h_to_4h",), output="mlp.dense_4h_to_h", bias=True, gated=False)
    block = Block(
        attention, mlp, values.norm("layer_norm_eps", centred=True), parallel=values.switch("use_parallel_residual")
    )
    return values.decoder(block, rope=values.rope(partial=True), names=_NAMES, storage=_STORAGE)


FAMILY = Family(DEFAULTS, read)
