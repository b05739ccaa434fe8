"""The text that stands for an architecture in a model's fingerprint. Stored checkpoints depend on every character."""

import dataclasses
from typing import Any

import numpy as np

from jaxlora.models.config import ModelConfig
from jaxlora.models.vision import Tower

# The first form of the text says all that these families differ in, unless they have long RoPE or capped logits.
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")


def architecture(config: ModelConfig, dtype: np.dtype) -> str:
    shape = [(site.name, site.layers, site.shape) for site in config.stored_sites]
    ropes = [rope and (rope.frequencies, rope.gain) for rope in (config.rope, config.windowed_rope)]
    settings = (config.model_type, config.head_dim, config.rms_norm_eps, config.activation, config.attention_scale)
    text = repr((shape, settings, config.windows, ropes, dtype.name))
    if config.model_type in _FIRST_FAMILIES and not config.long_after and not config.logit_softcap:
        return text
    stacks = [(stack.layers, _settings(stack.block)) for stack in config.stacks]
    scales = (config.embedding_scale, config.logit_scale, config.logit_softcap)
    return text + repr((stacks, _settings(config.rope), config.unrotated, _settings(scales)))


def tower_architecture(tower: Tower, dtype: np.dtype) -> str:
    """The fields that a kind of tower adds to `Tower` are numbered by themselves, so that either can gain one."""
    settings, shared = _settings(tower), len(dataclasses.fields(Tower))
    numbered = {(n >= shared, n - shared * (n >= shared)): value for n, value in settings.items()}
    return repr(([(site.name, site.shape) for site in tower.sites], numbered, dtype.name))


def _settings(value: Any) -> Any:
    """A record's values, without those at their defaults. So a field may be renamed, or added at the end."""
    if dataclasses.is_dataclass(value):
        fields = enumerate(dataclasses.fields(value))
        return {n: _settings(own) for n, field in fields if (own := getattr(value, field.name)) != field.default}
    if isinstance(value, tuple):
        return [_settings(each) for each in value]
    return float(value) if isinstance(value, int) else value
