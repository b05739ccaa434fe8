"""What `target_modules` means for experts that were linear modules before transformers fused them."""

import dataclasses
from typing import Any

from jaxlora.errors import InputError
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import Site
from jaxlora.lora.targets import has_suffix, selects, target_modules_of


def with_experts_named(config: LoraConfig, sites: tuple[Site, ...]) -> LoraConfig:
    """`config` with the routers and experts that its `target_modules` select moved to `target_parameters`.

    As in PEFT, a gate and an up that are fused into one matrix get twice the rank and twice the alpha.
    """
    if not any(site.old_names for site in sites):
        return config
    parameters, moved = list(config.target_parameters or ()), set()
    patterns: dict[str, Any] = {"rank_pattern": dict(config.rank_pattern), "alpha_pattern": dict(config.alpha_pattern)}
    leaves = {site.name.rpartition(".")[2]: site for site in sites if site.old_names or site.kind == "router"}
    for leaf, example in leaves.items():
        paths = [
            path for site in sites if site.kind == example.kind and site.name.endswith(leaf) for path in site.paths
        ]
        if not (chosen := [path for path in paths if _is_meant(path, example, config, sites)]):
            continue
        parameters += [example.tensor_name(name, "weight") for name in ([leaf] if chosen == paths else chosen)]
        moved |= set(example.old_names or [leaf])
        if len(example.old_names) > 1:
            patterns["rank_pattern"][rf".*\.{leaf}"] = config.r * len(example.old_names)
            patterns["alpha_pattern"][rf".*\.{leaf}"] = config.lora_alpha * len(example.old_names)
    if not moved:
        return config
    if config.lora_dropout or config.use_dora:
        raise InputError(
            "target_modules includes the experts, whose adapters can have neither lora_dropout nor use_dora in PEFT. "
            "Turn those off, or adapt only the attention: q_proj, k_proj, v_proj and o_proj."
        )
    modules = config.target_modules
    if not isinstance(modules, str):
        linear = [path for site in sites if site.kind == "linear" for path in site.paths]
        modules = [
            n for n in modules or () if not has_suffix(n, moved) or any(has_suffix(path, [n]) for path in linear)
        ]
    return dataclasses.replace(
        config, target_modules=modules, target_parameters=list(dict.fromkeys(parameters)), **patterns
    )


def _is_meant(path: str, site: Site, config: LoraConfig, sites: tuple[Site, ...]) -> bool:
    targets, (holder, _, leaf) = target_modules_of(config, sites), path.rpartition(".")
    if not site.old_names:
        return selects(targets, path, config)
    # A name may be written with an expert's number or without one.
    found = [old for old in site.old_names if any(selects(targets, f"{holder}{n}.{old}", config) for n in ("", ".0"))]
    if config.exclude_modules and not selects(".*", holder, config):
        return False
    if 0 < len(found) < len(site.old_names):
        raise InputError(
            f"target_modules has {found[0]}, which is fused into {leaf}. Name {' and '.join(site.old_names)}."
        )
    return bool(found)
