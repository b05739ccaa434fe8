"""Adapters that were made when, or where, a model's modules had other paths than they have in transformers today."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxlora.errors import logger
from jaxlora.lora.adapter import PREFIX
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import IDEFICS_TEXT_MODEL, TEXT_MODEL, Site
from jaxlora.lora.targets import ALL_LINEAR, has_suffix, path_regex

# Where a multimodal model's text model is when it is loaded alone, and where it was in transformers 4.
_OTHER_ROOTS = ("model.", "language_model.model.")
# The start of a path outside the text model. Once these had no "model.", and SigLIP lay one module deeper.
_TOWER = re.compile(
    r"(?:model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|connector|embed_vision|embed_audio)\."
    r"(?:vision_model\.)?"
)


def text_root(sites: tuple[Site, ...]) -> str | None:
    """Where the text model is, if these are the sites of a multimodal model."""
    return next((root for root in (TEXT_MODEL, IDEFICS_TEXT_MODEL) if sites[0].name.startswith(root)), None)


def _in_whole_model(path: str, sites: tuple[Site, ...]) -> str:
    old = r"^(language_model\.model|model)\.(?=layers|embed_tokens|norm|per_layer|hyper_connection)"
    return re.sub(old, text_root(sites) or "", path).replace("language_model.lm_head", "lm_head")


def _tower_roots(names: Iterable[str]) -> dict[str, str]:
    """For each tower among these paths, how its own start today, and how they start here."""
    return {f"model.{found[1]}.": found[0] for name in names if (found := _TOWER.match(name))}


def for_whole_model(config: LoraConfig, keys: Iterable[str], sites: tuple[Site, ...]) -> LoraConfig:
    """`config`, matching the modules of a multimodal base that it matched where the tensors `keys` were named."""
    names, text = [key.removeprefix(PREFIX) for key in keys], text_root(sites) or ""
    roots = _tower_roots(names)
    has_tower = any(site.vision and site.name.startswith(tuple(roots)) for site in sites)
    roots[text] = next((root for name in names for root in _OTHER_ROOTS if name.startswith(f"{root}layers.")), text)
    then = {
        path: next((path.replace(new, old, 1) for new, old in roots.items() if path.startswith(new)), path)
        for site in sites
        if has_tower or not site.vision
        for path in site.paths
    }
    in_tower = [path for site in sites if site.vision and has_tower for path in site.paths]

    def respelt(regex: str, form: str = "{}") -> str:
        before = [path for path, old in then.items() if re.fullmatch(form.format(regex), old)]
        now = [path for path in then if re.fullmatch(form.format(regex), path)]
        return regex if before == now else path_regex(before) or "(?!)"

    def renamed(name: str) -> list[str]:
        lost = (path for path in in_tower if has_suffix(then[path], [name]) and not has_suffix(path, [name]))
        return [_in_whole_model(name, sites), *lost]

    changes: dict[str, Any] = {"adapt_vision": config.adapt_vision or ("targets" if has_tower else None)}
    for field in ("target_modules", "exclude_modules", "modules_to_save"):
        if isinstance(value := getattr(config, field), tuple):
            changes[field] = [each for name in value for each in renamed(name)]
        elif value and value.lower() != ALL_LINEAR:
            changes[field] = respelt(value)
    for field in ("rank_pattern", "alpha_pattern"):
        changes[field] = {}
        for key, value in getattr(config, field).items():
            changes[field].setdefault(respelt(key, r"(?:.*\.)?(?:{})"), value)
    return dataclasses.replace(config, **changes)


def of_whole_model(tensors: Mapping[str, Any], sites: tuple[Site, ...], warn_of: Path | None = None) -> dict[str, Any]:
    """An adapter's tensors under today's names, without copies of buffers and those of towers that are not run."""
    runs = _tower_roots(site.name for site in sites if site.vision)
    buffers = {path for site in sites if site.kind == "buffer" for path in site.paths}
    own, left_out = {}, []
    for key, tensor in tensors.items():
        name = key.removeprefix(PREFIX)
        if (found := _TOWER.match(name)) and f"model.{found[1]}." not in runs:
            left_out += [name] if warn_of and "lora_A" not in name and tensor.any() else []
            continue
        today = f"model.{found[1]}.{name[found.end() :]}" if found else _in_whole_model(name, sites)
        if today not in buffers:
            own[key.removesuffix(name) + today] = tensor
    if left_out:
        logger.warning(
            "%s also changes a tower that jaxlora does not run (%s and %d more). That part is left out of what it "
            "saves or merges.",
            *(warn_of, left_out[0], len(left_out) - 1),
        )
    return own


def without_shared_kv(tensors: Mapping[str, Any], sites: tuple[Site, ...]) -> dict[str, Any]:
    """Gemma 4's layers that share keys and values once had projections for them, which nothing read."""
    paths = {path for site in sites for path in site.paths}

    def is_unread(key: str) -> bool:
        found = re.match(r"(.*\.self_attn)\.[kv]_(proj|norm)\.", key.removeprefix(PREFIX))
        return found is not None and f"{found[1]}.q_norm" in paths and f"{found[1]}.k_proj" not in paths

    return {key: tensor for key, tensor in tensors.items() if not is_unread(key)}
