"""A run that began when adapters left a vision tower alone goes on without the tower's part of its adapter."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.sites import Site, text_sites

LEFT_OUT = "Training began without the adapter's part for the vision tower, so it goes on without it."
_TARGETS = "list_of_vision_targets"
_NAMING = ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern")


def tower_targets(adapter: Any) -> dict[str, Any]:
    """The fingerprint of what an adapter changes of a tower, if it changes any."""
    names = [each.site.name for each in adapter.targets if each.site.vision] if isinstance(adapter, Adapter) else []
    return {_TARGETS: names} if names else {}


def without_tower(adapter: Any) -> Any:
    if not (isinstance(adapter, Adapter) and adapter.adapts_tower):
        return adapter
    sites, config = text_sites(adapter.sites), dataclasses.replace(adapter.config, adapt_vision=None)
    weights = {site.name: adapter.weights[site.name] for site in sites if site.name in adapter.weights}
    return with_format(Adapter(weights, config, sites, adapter.base_name), format_of(adapter))


def is_left_out(adapter: Any, saved: Mapping[str, Any] | None) -> bool:
    """Whether a run with the fingerprints `saved` would have left out a part of `adapter`."""
    if not (isinstance(adapter, Adapter) and adapter.adapts_tower and saved and saved.get("lora_config")):
        return False
    knew_towers = saved.keys() & {_TARGETS, "vision_tower"} or "adapt_vision" in saved["lora_config"]
    return not knew_towers and adapter.config.adapt_vision in (None, "targets")


def as_read_then(adapter: Any, saved: Mapping[str, Any] | None) -> Any:
    """`adapter` as the run with the fingerprints `saved` had it, with its targets spelt as they were."""
    if saved is None or not is_left_out(adapter, saved):
        return adapter
    text = without_tower(adapter)
    if adapter.config.adapt_vision is None:  # Only reading a file respells them.
        return text
    config = dataclasses.replace(
        text.config, **{name: x for name, x in saved["lora_config"].items() if name in _NAMING}
    )
    respelt = dataclasses.replace(text, config=config)
    return with_format(respelt, format_of(adapter)) if respelt.targets == text.targets else text


def saved_sites(sites: tuple[Site, ...], names: Iterable[str]) -> tuple[Site, ...]:
    """`sites` without the tower's, if none of the arrays with these `names` is for one."""
    parts = {part for name in names for part in name.split("/")}
    return sites if any(site.vision and site.name in parts for site in sites) else text_sites(sites)
