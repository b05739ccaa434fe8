"""An adapter whose scale every reader agrees on, and what of it a server cannot take."""

import dataclasses

import numpy as np

from jaxlora.lora.adapter import Adapter, entries, from_tensors
from jaxlora.lora.config import LoraConfig


def with_one_scale(adapter: Adapter) -> Adapter:
    """The same change to the base, with one rank for all modules and a scale of 1.

    Each module's own scale is multiplied into its B, and a lower rank is padded with zeros. A reader that knows nothing
    of use_rslora, rank_pattern or alpha_pattern then computes what PEFT does.
    """
    rank = max(max(target.ranks) for target in adapter.targets) or adapter.config.r
    plain: dict = {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
    config = dataclasses.replace(adapter.config, **plain)
    tensors, scales = adapter.tensors(), {target.site: target.scales for target in adapter.targets}
    for entry, wider in zip(entries(adapter.config, adapter.sites), entries(config, adapter.sites), strict=True):
        tensor = entry.from_file(tensors[entry.key])
        if entry.part == "B":
            tensor = tensor * np.float32(scales[entry.site][entry.layer or 0])
        room = [(0, full - own) for full, own in zip(wider.shape, entry.shape, strict=True)]
        tensors[entry.key] = wider.to_file(np.pad(tensor, room))
    return from_tensors(tensors, config, adapter.sites, adapter.base_name)


def plainly_scaled(adapter: Adapter) -> LoraConfig | None:
    """The config that says the same with `r` and `lora_alpha` alone, if all the modules have one rank and scale."""
    config = adapter.config
    if not (config.use_rslora or config.rank_pattern or config.alpha_pattern):
        return config
    pairs = {pair for target in adapter.targets for pair in zip(target.ranks, target.scales, strict=True) if pair[0]}
    if len(pairs) > 1:
        return None
    rank, scale = pairs.pop() if pairs else (config.r, 1)
    alpha = int(scale * rank) if float(scale * rank).is_integer() else scale * rank
    return dataclasses.replace(config, r=rank, lora_alpha=alpha, rank_pattern={}, alpha_pattern={}, use_rslora=False)


def serving_advice(adapter: Adapter, folder: object = "FOLDER") -> str | None:
    """What to do before vLLM or llama.cpp is given the adapter's folder, unless they compute the same from it."""
    if adapter.has_head:
        return None
    if whole_features(adapter):
        return f"For vLLM or llama.cpp, merge it first: jaxlora merge --adapter {folder} --out merged"
    if plainly_scaled(adapter) is None:
        return (
            "Its modules differ in rank or scale, which vLLM and llama.cpp would get wrong. For those, export it "
            f"first: jaxlora export --adapter {folder} --out portable"
        )
    return None


def whole_features(adapter: Adapter) -> list[str]:
    """What `adapter` trains beside the text model's low-rank factors."""
    features = ["use_dora"] * adapter.config.use_dora
    if whole := [target.site.name for target in adapter.targets if any(target.replaced)]:
        features.append(f"modules_to_save ({', '.join(whole)})")
    if adapter.config.trainable_token_indices:
        features.append("trainable_token_indices (the rows of new tokens or of an end token)")
    if adapter.adapts_tower:
        features.append("an adapter on the vision tower or its projector")
    return features


def obstacles(adapter: Adapter) -> list[str]:
    """A sentence for each feature of `adapter` that vLLM or llama.cpp cannot take as an adapter."""
    if adapter.has_head:
        return ["Neither vLLM nor llama.cpp can take a reward or classifier head (score). Use jaxlora or PEFT."]
    found = [f"Neither vLLM nor llama.cpp can take {feature}." for feature in whole_features(adapter)]
    if adapter.config.target_parameters:
        found.append("llama.cpp cannot take target_parameters (adapters on experts and routers).")
    for target in adapter.targets:
        if target.site.kind == "head" and any(target.ranks):
            found.append(f"llama.cpp cannot take LoRA on {target.site.name} if the base ties it to its embedding.")
    return [f"{sentence} Merge the adapter into its base, and serve that." for sentence in found]
