"""Weighted sums of adapters."""

import dataclasses
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from jaxlora.errors import InputError, check_number, logger
from jaxlora.lora.adapter import PREFIX, ROWS, Adapter, check_adapter, entries, from_tensors
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import Site
from jaxlora.lora.targets import head_follows, path_regex


def combine_adapters(adapters: Sequence[Adapter], *, weights: Sequence[float] | None = None) -> Adapter:
    """Make one adapter whose change to the base is the weighted sum of the changes of several.

    The factors are set side by side, so the sum is exact and each module's rank is the sum of their ranks.

    Adapters whose head follows the embedding (`ensure_weight_tying`), or that give one id to two tokens, are refused.

    Args:
        adapters: A list of adapters for one base. Their ranks, alphas and targets may differ. DoRA, `modules_to_save`
            and reward heads are refused. The rows of trained tokens are averaged, with a warning.
        weights: A number for each adapter, which may be negative. They default to 1.

    Example:
        >>> both = jl.combine_adapters([maths, style], weights=[1.0, 0.5])
    """
    weights = _checked(adapters, weights)
    pieces: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    ranks: dict[str, int] = defaultdict(int)
    sites, parameters = max((adapter.sites for adapter in adapters), key=len), []  # With the tower's, if any has them.
    for adapter, weight in zip(adapters, weights, strict=True):
        tensors = adapter.tensors()
        scales = {target.site: target.scales for target in adapter.targets}
        for entry in entries(adapter.config, adapter.sites):
            site, layer, factor = entry.site, entry.layer or 0, entry.from_file(tensors[entry.key])
            path = site.paths[layer]
            if entry.part == "rows":
                continue
            if entry.part == "A":
                pieces[path, "A"].append(factor)
                if site.kind in ("router", "experts"):
                    parameters.append(path := site.tensor_name(path, "weight"))
                ranks[path] += entry.shape[-2]
            else:
                pieces[path, "B"].append(factor * (weight * scales[site][layer]))
    config = _unscaled_config(ranks, list(dict.fromkeys(parameters)), sites)
    joined = {
        e.key: e.to_file(np.concatenate(pieces[e.site.paths[e.layer or 0], e.part], -2 if e.part == "A" else -1))
        for e in entries(config, sites)
    }
    if rows := _mean_rows(adapters, weights):
        config = dataclasses.replace(config, trainable_token_indices={name: list(own) for name, own in rows.items()})
        joined |= {f"{PREFIX}{name}.{ROWS}": np.stack(list(own.values())) for name, own in rows.items()}
    combined = from_tensors(joined, config, sites, adapters[0].base_name)
    formats = [own and own.without_run() for own in map(format_of, adapters)]
    return with_format(combined, formats[0] if formats.count(formats[0]) == len(formats) else None)


def _mean_rows(adapters: Sequence[Adapter], weights: list[float]) -> dict[str, dict[int, np.ndarray]]:
    """For each table and trained token, the mean of its rows by the size of the weights.

    A row takes the place of the base's, which is not at hand, so there is no change to add up.
    """
    found: dict[str, dict[int, list[tuple[np.ndarray, float]]]] = defaultdict(lambda: defaultdict(list))
    for adapter, weight in zip(adapters, weights, strict=True):
        for target in adapter.targets:
            for token, row in zip(
                target.tokens, np.asarray(adapter.weights[target.site.name].get("rows", ())), strict=True
            ):
                found[target.site.name][token].append((row, abs(weight) or 1e-9))
    if found:
        logger.warning("The rows of trained tokens are averaged, so for those tokens the result is not the exact sum.")
    return {
        name: {token: sum(x * w for x, w in rows) / np.float32(sum(w for _, w in rows)) for token, rows in own.items()}  # type: ignore[misc]
        for name, own in found.items()
    }


def _checked(adapters: Sequence[Adapter], weights: Sequence[float] | None) -> list[float]:
    if not isinstance(adapters, list | tuple) or not adapters:
        raise InputError("combine_adapters needs a list of one or more adapters.")
    if weights is None:
        weights = [1.0] * len(adapters)
    if np.shape(np.asarray(weights, object)) != (len(adapters),):
        raise InputError(f"weights is {weights!r}; give one number for each of the {len(adapters)} adapters.")
    for index, (adapter, weight) in enumerate(zip(adapters, weights, strict=True)):
        check_adapter(adapter)
        check_number(f"weights[{index}]", weight)
        whole = [target.site.name for target in adapter.targets if any(target.replaced)]
        if adapter.config.use_dora or whole:
            cause = f"trains {', '.join(whole)} whole (modules_to_save)" if whole else "has use_dora"
            raise InputError(
                f"adapters[{index}] {cause}, so its change is not of low rank and cannot be combined exactly. "
                "Merge it into the base instead."
            )
        if adapter.config.ensure_weight_tying and head_follows(adapter.config, adapter.sites):
            raise InputError(f"adapters[{index}] has ensure_weight_tying, which cannot be combined. Merge it instead.")
        for other, earlier in enumerate(adapters[:index]):
            both = adapter.adapts_tower and earlier.adapts_tower
            own, theirs = (
                {dataclasses.replace(site, tied=False) for site in each.sites if both or not site.vision}
                for each in (adapter, earlier)
            )
            if differing := ", ".join(sorted({site.name for site in own ^ theirs})):
                raise InputError(f"adapters[{index}] and adapters[{other}] fit bases that differ in {differing}.")
    _check_same_tokens(adapters)
    if len(names := {adapter.base_name for adapter in adapters}) > 1:
        logger.warning("Combining adapters made for different bases: %s.", ", ".join(sorted(map(str, names))))
    return [float(weight) for weight in weights]


def _check_same_tokens(adapters: Sequence[Adapter]) -> None:
    """Adapters that each add a token give it the same id, and the mean of two such rows would stand for neither."""
    texts: dict[int, str] = {}
    for index, adapter in enumerate(adapters):
        trained, own = {token for target in adapter.targets for token in target.tokens}, format_of(adapter)
        for token in (
            json.loads(own.files.get("tokenizer.json", "{}")).get("added_tokens", ()) if own and trained else ()
        ):
            if token["id"] in trained and texts.setdefault(token["id"], token["content"]) != token["content"]:
                raise InputError(
                    f"Token {token['id']} is {token['content']!r} in adapters[{index}], and {texts[token['id']]!r} in "
                    "an earlier one. Train both with the same add_tokens."
                )


def _unscaled_config(ranks: Mapping[str, int], parameters: list[str], sites: tuple[Site, ...]) -> LoraConfig:
    """The config that gives exactly these modules and `parameters` these ranks, each with a scale of 1."""
    usual = statistics.mode(ranks.values())
    pattern = {f"^{re.escape(path)}": rank for path, rank in ranks.items() if rank != usual}
    modules = [path for path in ranks if path not in parameters]
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in modules))
    named = {path for site in sites for path in site.paths if path.rpartition(".")[2] in names}
    targets = names if named == set(modules) else path_regex(modules)
    return LoraConfig(
        r=usual,
        lora_alpha=usual,
        target_modules=targets,
        target_parameters=parameters or None,
        rank_pattern=pattern,
        alpha_pattern=pattern,
        adapt_vision="targets" if any(site.vision for site in sites) else None,
    )
