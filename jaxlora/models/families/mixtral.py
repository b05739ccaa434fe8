"""Mixtral: a Mistral with experts in place of the MLP."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig, Storage
from jaxlora.models.families import mistral
from jaxlora.models.families.values import Family, Values

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts_per_tok": 2,
    "num_experts": 8,
    "router_aux_loss_coef": 0.001,
}


def read(values: Values) -> ModelConfig:
    block = Block(values.attention(), values.experts("intermediate_size", pieces=("w1", "w3", "w2")), values.norm())
    return values.decoder(block, windows=values.windows(), storage=Storage(renames=((".mlp.", ".block_sparse_moe."),)))


FAMILY = Family(DEFAULTS, read)
