"""Which of a base's sites a config adapts, by PEFT's rules for matching names."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxlora.errors import InputError, suggest
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import SCORE, Base, Site, has_tables, tower_sites, with_tower_sites

ALL_LINEAR = "all-linear"
_DEFAULT_TARGETS = (("q_proj", "v_proj"), ("c_attn",), ("query_key_value",), ("qkv_proj",))
_VISION_WORDS = ("vision", "visual", "connector", "projector")  # A regex that has one of these means those modules.
_NO_MATRIX = {"norm": "a norm", "convolution": "a convolution"}


@dataclasses.dataclass(frozen=True)
class Target:
    """What an adapter holds at one site. Each tuple has an entry a layer."""

    site: Site
    ranks: tuple[int, ...]  # 0 where the layer has no low-rank factors.
    scales: tuple[float, ...]
    replaced: tuple[bool, ...]  # Where the whole module is trained in place of the base's.
    tokens: tuple[int, ...] = ()  # The rows of an embedding or a head that are trained in place of the base's.

    @property
    def is_adapted(self) -> bool:
        return any(self.ranks) or any(self.replaced)


def has_suffix(path: str, names: Iterable[str]) -> bool:
    return any(path == name or path.endswith(f".{name}") for name in names)


def _matches(path: str, pattern: str | Sequence[str]) -> bool:
    return bool(re.fullmatch(pattern, path)) if isinstance(pattern, str) else has_suffix(path, pattern)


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


def selects(targets: str | Sequence[str], path: str, config: LoraConfig) -> bool:
    if config.exclude_modules and _matches(path, config.exclude_modules):
        return False
    if isinstance(targets, str):
        return targets.lower() == ALL_LINEAR or _matches(path, targets)
    return path in targets or (has_suffix(path, targets) and _in_chosen_layer(path, config))


def target_modules_of(config: LoraConfig, sites: tuple[Site, ...]) -> str | Sequence[str]:
    if config.target_modules is not None or config.target_parameters:
        return config.target_modules or ()
    found = (names for names in _DEFAULT_TARGETS if any(has_suffix(site.name, names) for site in sites))
    return next(found, ())


def _matched_name(path: str, site: Site, config: LoraConfig, targets: str | Sequence[str]) -> str | None:
    """If the config adapts this module, the name that its patterns are matched against."""
    parameter = site.tensor_name(path, "weight")
    if site.kind in ("linear", "router", "experts") and has_suffix(parameter, config.target_parameters or ()):
        return parameter
    if site.kind in ("array", "parameter", "buffer", "router", "experts"):
        return None
    is_left_out = str(targets).lower() == ALL_LINEAR and site.kind != "linear"
    return path if not is_left_out and selects(targets, path, config) else None


def _target(site: Site, config: LoraConfig, modules: str | Sequence[str]) -> Target:
    ranks, scales, replaced = [], [], []
    is_asked = site.kind == "linear" and _is_asked_for(site, config)
    for path in site.paths:
        whole = site.kind == "score" or any(_within(path, name) for name in config.modules_to_save or ())
        whole = whole and site.kind != "buffer"
        name = None if whole else _matched_name(path, site, config, ALL_LINEAR if is_asked else modules)
        if name and site.kind in _NO_MATRIX:
            raise InputError(
                f"target_modules matches {path}, {_NO_MATRIX[site.kind]}, which has no matrix to adapt. "
                "Narrow target_modules, or train it through modules_to_save."
            )
        if whole and site.experts:
            raise InputError(
                f"modules_to_save matches {path}, but experts cannot be trained whole. Use target_parameters."
            )
        if site.vision and site.kind == "parameter" and has_suffix(path, config.modules_to_save or ()):
            raise InputError(f"modules_to_save matches {path}, which is not a module. Name {holder_of(path)}.")
        rank = _own_value(name or path, config.rank_pattern, config.r)
        alpha = _own_value(name or path, config.alpha_pattern, config.lora_alpha)
        ranks.append(rank if name else 0)
        scales.append(alpha / (math.sqrt(rank) if config.use_rslora else rank) if name else 0.0)
        replaced.append(whole)
    return Target(site, tuple(ranks), tuple(scales), tuple(replaced))


def holder_of(path: str) -> str:
    return path.rpartition(".")[0]


def _is_asked_for(site: Site, config: LoraConfig) -> bool:
    return site.vision is not None and config.adapt_vision in ("all", site.vision)


def _vision_targets(config: LoraConfig, sites: tuple[Site, ...]) -> dict[Site, Target]:
    """Those of a tower and its projector. By default, a name that the text model has means the text model's alone."""
    vision, modules = [site for site in sites if site.vision], target_modules_of(config, sites)
    if config.adapt_vision == "targets" or not vision:
        return {site: _target(site, config, modules) for site in vision}
    text = [path for site in sites if not site.vision for path in site.paths]
    text += [f"{holder_of(path)}.{old}" for site in sites for old in site.old_names for path in site.paths]

    def not_in_text(names: Sequence[str] | None) -> list[str]:
        return [name for name in names or () if not any(_within(f"{path}.weight", name) for path in text)]

    whole, projector = not_in_text(config.modules_to_save), [site for site in vision if site.vision == "projector"]
    if config.adapt_vision and not any(site.kind == "linear" for site in projector):  # Gemma 3's is a bare matrix.
        whole += [holder_of(site.name) for site in projector]
    own = dataclasses.replace(config, modules_to_save=whole, target_parameters=not_in_text(config.target_parameters))
    if not isinstance(modules, str):
        return {site: _target(site, own, not_in_text(modules)) for site in vision}
    means_text = modules.lower() == ALL_LINEAR or any(_matches(path, modules) for path in text)
    spelt = [word for word in _VISION_WORDS if word in modules]
    return {
        site: _target(site, own, modules if not means_text or any(word in site.name for word in spelt) else ())
        for site in vision
    }


@functools.lru_cache(maxsize=64)
def find_targets(config: LoraConfig, sites: tuple[Site, ...]) -> tuple[Target, ...]:
    """Apply PEFT's matching rules to a model's sites."""
    modules, vision = target_modules_of(config, sites), _vision_targets(config, sites)
    targets = [vision.get(site) or _target(site, config, modules) for site in sites]
    if has_tables(sites):
        targets[0], targets[-1] = _table_targets(config, targets[0], targets[-1])
    return tuple(target for target in targets if target.is_adapted or target.tokens)


def listed_tokens(config: LoraConfig, embedding: Site, head: Site) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The `trainable_token_indices` of the embedding and of the head."""
    given: Any = config.trainable_token_indices or ()
    if not isinstance(given, Mapping):
        return given, ()
    tables = [site.name for site in (embedding, head) if site.kind != "score"]
    for name in given:
        if not any(has_suffix(table, [name]) for table in tables):
            raise InputError(f"trainable_token_indices names {name!r}; it can name only {' and '.join(tables)}.")
    found = (next((ids for name, ids in given.items() if has_suffix(s.name, [name])), ()) for s in (embedding, head))
    return tuple(found)  # type: ignore[return-value]


def _table_targets(config: LoraConfig, embedding: Target, head: Target) -> tuple[Target, Target]:
    """With their tokens. A head that follows the embedding holds nothing of its own."""
    inputs, outputs = listed_tokens(config, embedding.site, head.site)
    nothing = Target(head.site, (0,), (0.0,), (False,))
    if head.site.tied and config.ensure_weight_tying and (embedding.is_adapted or head.is_adapted):
        if config.use_dora and not (embedding.replaced[0] or head.replaced[0]):
            raise InputError("ensure_weight_tying cannot go with use_dora on the embedding or head. Turn one off.")
        chosen = max(embedding, head, key=lambda target: (target.replaced[0], target.is_adapted))
        embedding, head = dataclasses.replace(chosen, site=embedding.site), nothing
    for target, ids in ((embedding, inputs), (head, outputs or (inputs if head.site.tied else ()))):
        if ids and target.is_adapted:
            raise InputError(
                f"{target.site.name} has trainable_token_indices, so it can be in neither target_modules nor "
                "modules_to_save. Leave it out of those."
            )
    if head.site.tied and inputs and outputs not in ((), inputs) and config.ensure_weight_tying:
        raise InputError("With ensure_weight_tying, the embedding and the head need the same trainable_token_indices.")
    own = () if head.site.tied and outputs == inputs else outputs
    return dataclasses.replace(embedding, tokens=inputs), dataclasses.replace(head, tokens=own)


def head_follows(config: LoraConfig, sites: tuple[Site, ...]) -> bool:
    """Whether a tied head takes the change that the adapter makes to the embedding."""
    targets = {target.site: target for target in find_targets(config, sites)}
    if not sites[-1].tied or sites[-1] in targets or sites[0] not in targets:
        return False
    return config.ensure_weight_tying or bool(targets[sites[0]].tokens)


def adaptable_sites(base: Base, config: LoraConfig, labels: int = 1, vocabulary: int | None = None) -> tuple[Site, ...]:
    """The base's sites, with the adapter's `vocabulary`, which by default is the base's with any new tokens.

    A sequence classifier has a head with `labels` outputs in place of the language model's. A vision tower's sites
    are among them only if the config adapts some.
    """
    if config.adapt_vision and not tower_sites(base):
        reason = getattr(getattr(base, "config", None), "no_vision", "it does not come from load_model.")
        raise InputError(f"adapt_vision (--adapt-vision) is set, but this model cannot read images: {reason}")
    if not has_tables(base.sites):
        if config.trainable_token_indices:
            raise InputError("trainable_token_indices needs a model from load_model. Use modules_to_save.")
        return base.sites
    embedding, *inner, head = base.sites
    (size, width), is_classifier = embedding.shape, config.task_type == "SEQ_CLS"
    listed = listed_tokens(config, embedding, head)
    if vocabulary is None:
        vocabulary = max([size, *(each + 1 for ids in listed for each in ids)])
        for site, ids in ((embedding, listed[0]), (head, listed[1] or (listed[0] if head.tied else ()))):
            if sum(each >= size for each in ids) < vocabulary - size and not (site is head and is_classifier):
                raise InputError(
                    f"trainable_token_indices grows the vocabulary from {size} to {vocabulary}, so it must list every "
                    f"id in between for {site.name}."
                )
    if vocabulary > size and (others := [site.name for site in inner if site.name.endswith("_per_layer")]):
        raise InputError(
            f"This model cannot take new tokens, since {others[0]} has no rows for them. Use existing ones."
        )
    embedding, head = (dataclasses.replace(site, shape=(vocabulary, width)) for site in (embedding, head))
    sites = embedding, *inner, Site(SCORE, "score", (labels, width), padding=head.padding) if is_classifier else head
    whole = with_tower_sites(base, sites)
    return whole if any(target.is_adapted for target in _vision_targets(config, whole).values()) else sites


def _in_layer(path: str) -> str:
    return re.sub(r".*\.\d+\.", "", path)


def check_every_name_matches(config: LoraConfig, sites: tuple[Site, ...]) -> None:
    """Refuse a name or pattern that selects nothing, since it is most likely misspelt."""
    paths = [path for site in sites if site.kind not in ("array", "parameter", "buffer") for path in site.paths]
    parameters = [
        site.tensor_name(path, "weight")
        for site in sites
        if site.kind in ("linear", "router", "experts")
        for path in site.paths
    ]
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
            is_used = value.lower() == ALL_LINEAR or any(_matches(path, value) for path in paths)
            if not is_used and not (field == "target_modules" and config.target_parameters):
                refuse(f"{field}, a regular expression for whole paths (pass a list for names),", value)
            continue
        for name in value or ():
            if name == ALL_LINEAR:
                raise InputError(f"{field} lists {ALL_LINEAR!r}, which must stand alone as a string, not in a list.")
            if not any(has_suffix(path, [name]) for path in paths):
                refuse(field, name)
    modules = [path for site in sites if site.kind not in ("router", "experts") for path in site.paths]
    for name in () if isinstance(config.target_modules, str) else config.target_modules or ():
        if not any(has_suffix(path, [name]) for path in modules):
            (meant, *_) = (each for each in parameters if has_suffix(each.removesuffix(".weight"), [name]))
            raise InputError(
                f"target_modules holds {name!r}, not a linear module. Put {_in_layer(meant)!r} in target_parameters."
            )
    for name in config.target_parameters or ():
        if not any(has_suffix(each, [name]) for each in parameters):
            names = list(dict.fromkeys(map(_in_layer, parameters)))
            raise InputError(
                f"target_parameters holds {name!r}, which matches no matrix.{suggest(name, names)} "
                f"The model has {', '.join(names)}."
            )
    for name in config.modules_to_save or ():
        added_by_peft = config.task_type == "SEQ_CLS" and name in ("classifier", "pre_classifier")
        if not added_by_peft and not any(_within(path, name) for site in sites for path in site.paths):
            refuse("modules_to_save", name)
    for field in ("rank_pattern", "alpha_pattern"):
        for key in getattr(config, field):
            if not any(_pattern_matches(path, key) for path in paths + parameters):
                refuse(field, key)
    for layer in _as_tuple(config.layers_to_transform):
        if not any(_within(path, str(layer)) for path in paths):
            raise InputError(f"layers_to_transform holds {layer}, but the model has no such layer; they count from 0.")
    if not any(any(target.ranks) or target.tokens for target in find_targets(config, sites)):
        raise InputError(f"The config leaves no module to adapt. Set target_modules to some of {', '.join(known)}.")
