"""Adapters that were made when, or where, a model's modules had other paths than they have in transformers today."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxlora.errors import logger
from jaxlora.lora.adapter import PREFIX
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import ALL_LINEAR, TEXT_MODEL, Site, path_regex

# Where a multimodal model's text model is when it is loaded alone, and where it was in transformers 4.
_OTHER_ROOTS = ("model.", "language_model.model.")


def _in_whole_model(path: str) -> str:
    path = re.sub(
        r"^(language_model\.model|model(?!\.language_model))\.(?=layers|embed_tokens|norm|per_layer)", TEXT_MODEL, path
    )
    return path.replace("language_model.lm_head", "lm_head")


def for_whole_model(config: LoraConfig, keys: Iterable[str], sites: tuple[Site, ...]) -> LoraConfig:
    """`config`, matching the modules of a multimodal base that it matched where the tensors `keys` were named."""
    root = next((root for key in keys for root in _OTHER_ROOTS if key.startswith(f"{PREFIX}{root}layers.")), TEXT_MODEL)
    then = {path: path.replace(TEXT_MODEL, root) for site in sites for path in site.paths}

    def respelt(regex: str, form: str = "{}") -> str:
        before = [path for path, old in then.items() if re.fullmatch(form.format(regex), old)]
        now = [path for path in then if re.fullmatch(form.format(regex), path)]
        return regex if before == now else path_regex(before) or "(?!)"

    changes: dict[str, Any] = {}
    for field in ("target_modules", "exclude_modules", "modules_to_save"):
        if isinstance(value := getattr(config, field), tuple):
            changes[field] = list(map(_in_whole_model, value))
        elif value and value.lower() != ALL_LINEAR:
            changes[field] = respelt(value)
    for field in ("rank_pattern", "alpha_pattern"):
        changes[field] = {}
        for key, value in getattr(config, field).items():
            changes[field].setdefault(respelt(key, r"(?:.*\.)?(?:{})"), value)
    return dataclasses.replace(config, **changes)


def of_text_model(tensors: Mapping[str, Any], warn_of: Path | None = None) -> dict[str, Any]:
    """An adapter's tensors for a multimodal base, under today's names and without those of the other towers."""
    own, towers = {}, []
    for key, tensor in tensors.items():
        name = key.removeprefix(PREFIX)
        if re.match(
            r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.", name
        ):
            towers += [name] if warn_of and "lora_A" not in name and tensor.any() else []
        else:
            own[key.removesuffix(name) + _in_whole_model(name)] = tensor
    if towers:
        logger.warning(
            "%s also changes the vision or audio tower (%s and %d more). jaxlora runs text only, and leaves that part "
            "out of what it saves or merges.",
            *(warn_of, towers[0], len(towers) - 1),
        )
    return own


def without_shared_kv(tensors: Mapping[str, Any], sites: tuple[Site, ...]) -> dict[str, Any]:
    """Gemma 4's layers that share keys and values once had projections for them, which nothing read."""
    paths = {path for site in sites for path in site.paths}

    def is_unread(key: str) -> bool:
        found = re.match(r"(.*\.self_attn)\.[kv]_(proj|norm)\.", key.removeprefix(PREFIX))
        return found is not None and f"{found[1]}.q_norm" in paths and f"{found[1]}.k_proj" not in paths

    return {key: tensor for key, tensor in tensors.items() if not is_unread(key)}
