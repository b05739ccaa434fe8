"""The modules of a base model, and which of them a config adapts."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from jaxlora.errors import InputError, suggest
from jaxlora.lora.config import LoraConfig

ALL_LINEAR = "all-linear"
SCORE = "score"
_DEFAULT_TARGETS = ("q_proj", "v_proj")


@dataclasses.dataclass(frozen=True)
class Site:
    """A module, or with `*` in its name the same module of every layer, its arrays stacked along a first axis."""

    name: str
    # Only a user's own model has a "matrix", which all-linear leaves out, or an "array", which is never a target.
    kind: Literal["linear", "head", "embedding", "norm", "score", "matrix", "array"]
    shape: tuple[int, ...]  # One layer's weight: [out, in], [vocabulary, hidden] or [width].
    layers: int | None = None
    bias: bool = False
    padding: int | None = None  # The row of an embedding that gets no gradient, as with torch's padding_idx.

    @property
    def paths(self) -> list[str]:
        """Hugging Face module paths, one a layer."""
        if self.layers is None:
            return [self.name]
        return [self.name.replace("*", str(layer), 1) for layer in range(self.layers)]

    @property
    def features(self) -> tuple[int, ...]:
        """(out, in). An embedding counts as a linear map from one-hot tokens."""
        return self.shape[::-1] if self.kind == "embedding" else self.shape

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of one layer's arrays."""
        return {"weight": self.shape, "bias": self.shape[:1]} if self.bias else {"weight": self.shape}


@runtime_checkable
class Base(Protocol):
    """What an adapter needs from the model it adapts."""

    @property
    def name(self) -> str | None: ...

    @property
    def sites(self) -> tuple[Site, ...]: ...

    def module(self, name: str) -> dict[str, Any]:
        """A site's "weight", which may be quantised, and its "bias" if it has one."""

    def with_modules(self, modules: Mapping[str, Mapping[str, Any]]) -> Any:
        """A copy of the model with these sites' arrays replaced."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What an adapter holds at one site. Each tuple has an entry a layer."""

    site: Site
    ranks: tuple[int, ...]  # 0 where the layer has no low-rank factors.
    scales: tuple[float, ...]
    replaced: tuple[bool, ...]  # Where the whole module is trained in place of the base's.


def _has_suffix(path: str, names: Iterable[str]) -> bool:
    return any(path == name or path.endswith(f".{name}") for name in names)


def _matches(path: str, pattern: str | Sequence[str]) -> bool:
    return bool(re.fullmatch(pattern, path)) if isinstance(pattern, str) else _has_suffix(path, pattern)


def path_regex(paths: Iterable[str]) -> str:
    """A `target_modules` that matches these paths and no others."""
    return "|".join(map(re.escape, paths))


def _within(path: str, module: str) -> bool:
    return f".{module}." in f".{path}."


def _pattern_matches(path: str, key: str) -> bool:
    return bool(re.fullmatch(rf"(?:.*\.)?(?:{key})", path))


def _own_value(path: str, pattern: Mapping[str, Any], default: Any) -> Any:
    return next((value for key, value in pattern.items() if _pattern_matches(path, key)), default)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _in_chosen_layer(path: str, config: LoraConfig) -> bool:
    layers = _as_tuple(config.layers_to_transform)
    if not layers:
        return True
    holder = "|".join(_as_tuple(config.layers_pattern)) or r"[^.]+"
    found = re.search(rf"(?:^|\.)(?:{holder})\.(?P<layer>\d+)\.", path)
    return found is not None and int(found["layer"]) in layers


def _is_target(path: str, site: Site, config: LoraConfig) -> bool:
    targets = _DEFAULT_TARGETS if config.target_modules is None else config.target_modules
    if site.kind == "array" or (config.exclude_modules and _matches(path, config.exclude_modules)):
        return False
    if isinstance(targets, str):
        return site.kind == "linear" if targets.lower() == ALL_LINEAR else _matches(path, targets)
    return path in targets or (_has_suffix(path, targets) and _in_chosen_layer(path, config))


@functools.lru_cache(maxsize=64)
def find_targets(config: LoraConfig, sites: tuple[Site, ...]) -> tuple[Target, ...]:
    """Apply PEFT's matching rules to a model's sites."""
    targets = []
    for site in sites:
        ranks, scales, replaced = [], [], []
        for path in site.paths:
            whole = site.kind == "score" or any(_within(path, name) for name in config.modules_to_save or ())
            chosen = not whole and _is_target(path, site, config)
            if chosen and site.kind == "norm":
                raise InputError(
                    f"target_modules matches {path}, a norm, which has no matrix to adapt. "
                    "Narrow target_modules, or train the norm through modules_to_save."
                )
            rank = _own_value(path, config.rank_pattern, config.r)
            alpha = _own_value(path, config.alpha_pattern, config.lora_alpha)
            ranks.append(rank if chosen else 0)
            scales.append(alpha / (math.sqrt(rank) if config.use_rslora else rank) if chosen else 0.0)
            replaced.append(whole)
        if any(ranks) or any(replaced):
            targets.append(Target(site, tuple(ranks), tuple(scales), tuple(replaced)))
    return tuple(targets)


def adaptable_sites(base: Base, config: LoraConfig, labels: int = 1) -> tuple[Site, ...]:
    """The base's sites. A sequence classifier has a head with `labels` outputs in place of the language model's."""
    if config.task_type != "SEQ_CLS":
        return base.sites
    return tuple(Site(SCORE, "score", (labels, site.shape[1])) if site.kind == "head" else site for site in base.sites)


def check_every_name_matches(config: LoraConfig, sites: tuple[Site, ...]) -> None:
    """Refuse a name or pattern that selects nothing, since it is most likely misspelt."""
    paths = [path for site in sites if site.kind != "array" for path in site.paths]
    known = sorted({re.sub(r".*\.(?!\d+$)", "", path) for path in paths})  # A bare index is no name.
    if config.task_type == "SEQ_CLS" and not any(site.kind == "score" for site in sites):
        raise InputError("task_type SEQ_CLS needs a model from load_model. Train your own head with modules_to_save.")

    def refuse(field: str, name: str) -> None:
        raise InputError(
            f"{field} holds {name!r}, which matches no module.{suggest(name, [*known, ALL_LINEAR])} "
            f"The model has {', '.join(known)}."
        )

    for field in ("target_modules", "exclude_modules"):
        value = getattr(config, field)
        if isinstance(value, str):
            if value.lower() != ALL_LINEAR and not any(_matches(path, value) for path in paths):
                refuse(f"{field}, a regular expression for whole paths (pass a list for names),", value)
            continue
        for name in value or ():
            if name == ALL_LINEAR:
                raise InputError(f"{field} lists {ALL_LINEAR!r}, which must stand alone as a string, not in a list.")
            if not any(_has_suffix(path, [name]) for path in paths):
                refuse(field, name)
    for name in config.modules_to_save or ():
        added_by_peft = config.task_type == "SEQ_CLS" and name in ("classifier", "pre_classifier")
        if not added_by_peft and not any(_within(path, name) for site in sites for path in site.paths):
            refuse("modules_to_save", name)
    for field in ("rank_pattern", "alpha_pattern"):
        for key in getattr(config, field):
            if not any(_pattern_matches(path, key) for path in paths):
                refuse(field, key)
    for layer in _as_tuple(config.layers_to_transform):
        if not any(_within(path, str(layer)) for path in paths):
            raise InputError(f"layers_to_transform holds {layer}, but the model has no such layer; they count from 0.")
    if not any(any(target.ranks) for target in find_targets(config, sites)):
        raise InputError(f"The config leaves no module to adapt. Set target_modules to some of {', '.join(known)}.")
