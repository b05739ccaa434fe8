"""Granite: a Llama with factors on the embedding, the scores, the residual branches and the logits."""

import dataclasses

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import llama
from jaxlora.models.families.values import Family, Values

_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def read(values: Values) -> ModelConfig:
    embedding, scores, residual, logits = map(values.positive, _FACTORS)
    attention = values.attention(bias=values.switch("attention_bias"), scale=scores)
    block = dataclasses.replace(llama.block(values), mixer=attention, residual_scale=residual)
    return values.decoder(block, embedding_scale=embedding, logit_scale=1 / logits)


FAMILY = Family(llama.DEFAULTS | dict.fromkeys(_FACTORS, 1.0), read)
