"""Qwen3: a Qwen2 with a norm on each head's queries and keys, in place of the biases."""

from jaxlora.models.block import Block
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import qwen2
from jaxlora.models.families.values import Family, Values
from jaxlora.models.layers import Attention


def attention(values: Values) -> Attention:
    return values.attention(bias=values.switch("attention_bias"), norm=values.norm())


def read(values: Values) -> ModelConfig:
    return values.decoder(Block(attention(values), values.mlp(), values.norm()), windows=qwen2.windows(values))


FAMILY = Family(qwen2.DEFAULTS | {"head_dim": 128}, read)
