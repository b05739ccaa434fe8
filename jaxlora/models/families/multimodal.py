"""The text model of a checkpoint that also has a vision or an audio tower."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlora.errors import InputError
from jaxlora.lora.sites import TEXT_MODEL
from jaxlora.models.config import ModelConfig

_LLAVA_NAMES = ((TEXT_MODEL, "language_model.model."), ("lm_head", "language_model.lm_head"))


class _Whole(NamedTuple):
    text_type: str
    tied: bool = True
    renames: tuple[tuple[str, str], ...] = ()


MULTIMODAL = {
    "gemma3": _Whole("gemma3_text", renames=_LLAVA_NAMES),
    "mistral3": _Whole("mistral", renames=_LLAVA_NAMES),
    "qwen3_5": _Whole("qwen3_5_text", tied=False),
    "gemma4": _Whole("gemma4_text"),
}


def text_values(given: Mapping[str, Any]) -> dict[str, Any]:
    whole, text = MULTIMODAL[given["model_type"]], given.get("text_config")
    if not isinstance(text, dict):
        raise InputError(f"text_config is {text!r}; it must be a JSON object that describes the text model.")
    tied = given.get("tie_word_embeddings", text.get("tie_word_embeddings", whole.tied))
    return {"model_type": whole.text_type} | text | {"tie_word_embeddings": bool(tied) if tied is None else tied}


def as_text_model(text: ModelConfig, given: Mapping[str, Any]) -> ModelConfig:
    """`text` under the names that it has in the whole model, which are the ones that PEFT uses."""
    renames, aliases = MULTIMODAL[given["model_type"]].renames, ((TEXT_MODEL, "language_model."),)
    storage = text.storage._replace(renames=renames, aliases=aliases, has_towers=True)
    return dataclasses.replace(text, names=text.names._replace(root=TEXT_MODEL), storage=storage)
