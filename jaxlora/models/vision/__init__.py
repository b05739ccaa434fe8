"""Vision towers. Each turns pixels into the embeddings of image tokens, and is a small file on shared parts."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxlora.errors import InputError
from jaxlora.models.config_values import ConfigValues
from jaxlora.models.vision import gemma3, gemma4, idefics3, qwen2_5_vl, qwen3_vl
from jaxlora.models.vision.tower import Configs, Tower, encode_images

_READERS: dict[str, Callable[[Configs], Tower]] = {
    "idefics3": idefics3.read,
    "smolvlm": idefics3.read,
    "qwen2_5_vl": qwen2_5_vl.read,
    "qwen3_vl": qwen3_vl.read,
    "qwen3_5": qwen3_vl.read_qwen3_5,
    "qwen3_5_moe": qwen3_vl.read_qwen3_5,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
}


def read_tower(given: Mapping[str, Any], text: Mapping[str, Any], hidden: int, rope_pairs: int) -> Tower:
    """The tower that config.json's values describe. One that is not implemented is refused by name."""
    kind, vision = given["model_type"], given.get("vision_config")
    if kind not in _READERS:
        raise InputError(f"jaxlora implements the towers of {', '.join(_READERS)}, and not that of {kind}.")
    if not isinstance(vision, dict):
        raise InputError(f"vision_config is {vision!r}; it must be a JSON object that describes the tower.")
    try:
        return _READERS[kind](Configs(ConfigValues(given), vision, text, hidden, rope_pairs))
    except InputError as error:
        raise InputError(f"in the config of its tower, {error}") from error


__all__ = ["Tower", "encode_images", "read_tower"]
