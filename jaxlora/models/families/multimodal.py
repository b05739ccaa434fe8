"""A checkpoint whose text model comes with a vision or an audio tower."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlora.errors import InputError
from jaxlora.lora.sites import IDEFICS_TEXT_MODEL, TEXT_MODEL
from jaxlora.models.config import ModelConfig
from jaxlora.models.vision import read_tower

_LLAVA_NAMES = ((TEXT_MODEL, "language_model.model."), ("lm_head", "language_model.lm_head"))


class _Whole(NamedTuple):
    text_type: str
    tied: bool = True
    renames: tuple[tuple[str, str], ...] = ()
    may_be_flat: bool = False  # Older configs have the text model's keys at the top, and no text_config.
    root: str = TEXT_MODEL


MULTIMODAL = {
    "gemma3": _Whole("gemma3_text", renames=_LLAVA_NAMES),
    "mistral3": _Whole("mistral", renames=_LLAVA_NAMES),
    "qwen3_5": _Whole("qwen3_5_text", tied=False),
    "gemma4": _Whole("gemma4_text"),
    "gemma4_unified": _Whole("gemma4_unified_text"),
    "qwen3_5_moe": _Whole("qwen3_5_moe_text", tied=False),
    "qwen4": _Whole("qwen4_text", tied=False),
    "qwen4_moe": _Whole("qwen4_moe_text", tied=False),
    "qwen3_vl": _Whole("qwen3_vl_text", tied=False),
    "qwen2_5_vl": _Whole("qwen2_5_vl_text", tied=False, renames=((TEXT_MODEL, "model."),), may_be_flat=True),
    "idefics3": _Whole("llama", tied=False, root=IDEFICS_TEXT_MODEL),
    "smolvlm": _Whole("llama", tied=False, root=IDEFICS_TEXT_MODEL),
}


def text_values(given: Mapping[str, Any]) -> dict[str, Any]:
    whole, text = MULTIMODAL[given["model_type"]], given.get("text_config")
    if text is None and whole.may_be_flat:
        return {**given, "model_type": whole.text_type}
    if not isinstance(text, dict):
        raise InputError(f"text_config is {text!r}; it must be a JSON object that describes the text model.")
    tied = given.get("tie_word_embeddings", text.get("tie_word_embeddings", whole.tied))
    if whole.may_be_flat:  # Either place can tie it, and the text part may repeat the type of the whole.
        text, tied = text | {"model_type": whole.text_type}, tied or text.get("tie_word_embeddings", False)
    return {"model_type": whole.text_type} | text | {"tie_word_embeddings": bool(tied) if tied is None else tied}


def as_whole_model(text: ModelConfig, given: Mapping[str, Any]) -> ModelConfig:
    """`text` under the names that it has in the whole model, which are the ones that PEFT uses, and with its tower.

    A tower that is not implemented is refused only once it is needed.
    """
    whole = MULTIMODAL[given["model_type"]]
    aliases = ((whole.root, whole.root.removeprefix("model.")),)
    storage = text.storage._replace(renames=whole.renames, aliases=aliases, has_towers=True)
    config = dataclasses.replace(text, names=text.names._replace(root=whole.root), storage=storage)
    try:
        pairs = len(text.rope.frequencies) if text.rope else 0
        return dataclasses.replace(config, vision=read_tower(given, text_values(given), text.hidden_size, pairs))
    except InputError as error:
        return dataclasses.replace(config, no_vision=str(error))
