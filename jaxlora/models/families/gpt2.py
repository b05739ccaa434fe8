"""GPT-2: LayerNorm, learnt positions, one map for q, k and v, a plain MLP, and matrices stored as [in, out]."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Names, Storage
from jaxlora.models.families.values import Family, Values

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
    **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
}
_USUAL_KEYS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_NAMES = Names("transformer.", "wte", "h", "ln_f", positions="wpe")
_STORAGE = Storage(transposed=("linear",), unused=r".*\.attn\.(masked_)?bias")


def read(given: Values) -> ModelConfig:
    values = Values({key: given.size(own) for key, own in _USUAL_KEYS.items()} | given)
    inner = values.size("n_inner") if values.get("n_inner") else 4 * values.size("hidden_size")
    values.update(intermediate_size=inner, num_key_value_heads=None, head_dim=None, pad_token_id=None)
    scale = values.heads.width**-0.5 if values.switch("scale_attn_weights") else 1.0
    attention = values.attention(bias=True, scale=scale, inputs=("attn.c_attn",), output="attn.c_proj")
    mlp = values.mlp("activation_function", inputs=("mlp.c_fc",), output="mlp.c_proj", bias=True, gated=False)
    block = Block(attention, mlp, values.norm("layer_norm_epsilon", centred=True), ("ln_1", None), ("ln_2", None))
    return values.decoder(block, rope=None, names=_NAMES, storage=_STORAGE)


FAMILY = Family(DEFAULTS, read)
