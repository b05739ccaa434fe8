"""What a PEFT file says of the embedding and the head: copies of the base's, tied twins, and another vocabulary."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxlora.lora.adapter import PREFIX, ROWS, Adapter, base_array
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.sites import Base, Site
from jaxlora.lora.targets import Target, adaptable_sites, find_targets, head_follows

Tensors = dict[str, np.ndarray]

# Where PEFT saves a frozen table, by what has wrapped it.
_COPIES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_FACTORS = {"embedding": ("lora_embedding_A", "lora_embedding_B"), "head": ("lora_A.weight", "lora_B.weight")}


def _key(site: Site, end: str) -> str:
    return f"{PREFIX}{site.name}.{end}"


def tied_twins(config: LoraConfig, sites: tuple[Site, ...], tensors: Mapping[str, np.ndarray]) -> Tensors:
    """The tensors that PEFT has for a head which `ensure_weight_tying` makes follow the embedding."""
    if not head_follows(config, sites):
        return {}
    (a, b), (own_a, own_b) = _FACTORS.values()
    ends = {"weight": "weight", b: own_a, a: own_b}
    found = {twin: tensors[key] for end, twin in ends.items() if (key := _key(sites[0], end)) in tensors}
    return {_key(sites[-1], end): x if end == "weight" else np.ascontiguousarray(x.T) for end, x in found.items()}


def file_tensors(adapter: Adapter) -> Tensors:
    tensors = adapter.tensors()
    return tensors | tied_twins(adapter.config, adapter.sites, tensors)


def read_tables(tensors: Tensors, base: Base, config: LoraConfig) -> tuple[LoraConfig, int | None, list[str]]:
    """Leave in `tensors` only what an adapter holds. Gives its config, its vocabulary if resized, and any problems."""
    sites = adaptable_sites(base, config, vocabulary=base.sites[0].shape[0])
    tables = [site for site in (sites[0], sites[-1]) if site.kind != "score"]
    found = {target.site: target for target in find_targets(config, sites)}
    targets = [found.get(site, Target(site, (0,), (0.0,), (False,))) for site in tables]
    follows, problems = head_follows(config, sites), []
    for key, twin in tied_twins(config, sites, tensors).items():
        if not np.array_equal(tensors.pop(key, twin), twin):
            problems.append(f"{key}: differs from the embedding's, though ensure_weight_tying is set")
    if follows:
        tensors.pop(_key(sites[-1], ROWS), None)

    saved = [_take_table(tensors, base, target, problems) for target in targets]
    sizes = {len(table) for table in saved if table is not None}
    if problems or sizes <= {sites[0].shape[0]}:
        return config, None, problems
    if sites[-1].tied:
        frozen = [table for table, each in zip(saved, targets, strict=True) if not each.replaced[0] or follows]
        saved = [next((x for x in (table, *frozen) if x is not None), None) for table in saved]
    whole = [table for table in saved if table is not None]
    if len(sizes) > 1 or len(whole) < len(saved):
        problem = (
            f"the vocabulary was resized from {sites[0].shape[0]} to {max(sizes - {sites[0].shape[0]})}, but the file "
            "lacks the embedding or the head at that size; save it with PEFT's save_embedding_layers=True"
        )
        return config, None, [problem]
    targets = targets[:1] if follows else targets
    try:
        return _resized(tensors, config, dict(zip(targets, whole, strict=False)), follows), sizes.pop(), []
    except (KeyError, ValueError, IndexError) as error:
        return config, None, [f"the tensors of the resized embedding or head are missing or misshapen ({error})"]


def _take_table(tensors: Tensors, base: Base, target: Target, problems: list[str]) -> np.ndarray | None:
    """The table as the file has it, if it does. Frozen copies are removed, and must agree with the base."""
    site, table = target.site, None
    tensors.pop(_key(site, "modules_to_save.weight"), None)
    for key in (_key(site, end) for end in _COPIES[target.replaced[0] :]):
        if (copy := tensors.pop(key, None)) is None:
            continue
        if copy.shape[1:] != site.shape[1:]:
            problems.append(f"{key}: shape {list(copy.shape)} in the file, but the model has shape {list(site.shape)}")
            continue
        table, ours = copy, base_array(base, site, "weight", None)[: len(copy)]
        common, dtype = copy[: len(ours)], base.module(site.name)["weight"].dtype
        # Either side may be the other rounded to half precision.
        if not (np.array_equal(ours.astype(copy.dtype), common) or np.array_equal(common.astype(dtype), ours)):
            problems.append(f"{key}: differs from the base model's weight")
    if target.replaced[0]:
        table = tensors.get(_key(site, "weight"))
    return table if table is not None and table.shape[1:] == site.shape[1:] else None


def _resized(tensors: Tensors, config: LoraConfig, saved: dict[Target, np.ndarray], follows: bool) -> LoraConfig:
    """Hold the tables as trained rows if they only grew, and otherwise whole."""
    tables = {target: _as_adapted(tensors, target, table) for target, table in saved.items()}
    embedding, head = next(iter(tables)), next(reversed(tables))
    if head.site.tied and embedding.site != head.site and np.array_equal(tables[embedding], tables[head]):
        follows = not (head.is_adapted or embedding.is_adapted)
        tables = {embedding: tables[embedding]} if follows else tables
    if any(target.is_adapted or len(table) < target.site.shape[0] for target, table in tables.items()):
        tensors |= {_key(target.site, "weight"): table for target, table in tables.items()}
        names = dict.fromkeys([*(config.modules_to_save or ()), *(target.site.name for target in tables)])
        return dataclasses.replace(
            config, modules_to_save=list(names), trainable_token_indices=None, ensure_weight_tying=follows
        )
    indices = {}
    for target, table in tables.items():
        indices[target.site.name] = sorted({*target.tokens, *range(target.site.shape[0], len(table))})
        tensors[_key(target.site, ROWS)] = table[indices[target.site.name]]
    if head.site.tied and len(indices) == 2 and len(set(map(tuple, indices.values()))) == 1:
        raise ValueError("the tied tables have different rows for the same tokens")
    return dataclasses.replace(config, trainable_token_indices=indices)


def _as_adapted(tensors: Tensors, target: Target, saved: np.ndarray) -> np.ndarray:
    """A table with its trained rows and its low-rank change, which are taken out of `tensors`."""
    site, table = target.site, saved.astype(np.float32)
    if target.tokens:
        table[list(target.tokens)] = tensors.pop(_key(site, ROWS))
    if target.ranks[0]:
        a, b = (tensors.pop(_key(site, end)).astype(np.float32) for end in _FACTORS[site.kind])
        linear = table.T if site.kind == "embedding" else table  # A view, as [out, in].
        linear += target.scales[0] * b @ a
        if (magnitude := tensors.pop(_key(site, "lora_magnitude_vector"), None)) is not None:
            linear *= (magnitude / np.linalg.norm(linear, axis=1))[:, None]
    return table
