"""Reading and writing adapters as PEFT does."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlora.errors import InputError, logger
from jaxlora.lora.adapter import (
    PREFIX,
    Adapter,
    as_base,
    base_array,
    check_adapter,
    entries,
    from_tensors,
    labels_of,
    with_classes_of,
)
from jaxlora.lora.card import write_card
from jaxlora.lora.config import LoraConfig, checked_config, peft_config, read_config
from jaxlora.lora.expert_targets import with_experts_named
from jaxlora.lora.other_paths import for_whole_model, of_whole_model, text_root, without_shared_kv
from jaxlora.lora.portable import plainly_scaled
from jaxlora.lora.sites import SCORE, has_tables, with_tower_sites
from jaxlora.lora.table_files import file_tensors, read_tables
from jaxlora.lora.targets import ALL_LINEAR, adaptable_sites, find_targets, has_suffix, holder_of, path_regex
from jaxlora.storage import files, hub

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_READABLE = ("F32", "BF16", "F16", "F64")

# Modules of transformers that have no weights, by the last name of the module that holds them.
_WEIGHTLESS = {
    "mlp": ("act_fn", "act", "activation_fn", "dropout"),
    "attn": ("attn_dropout", "resid_dropout"),
    "model": ("rotary_emb",),
    "gpt_neox": ("rotary_emb", "emb_dropout"),
}


def save_adapter(adapter: Adapter, folder: files.PathLike, *, settings: Mapping[str, Any] | None = None) -> None:
    """Write adapter_config.json, adapter_model.safetensors and a model card that lists `settings`."""
    check_adapter(adapter)
    folder = Path(folder).expanduser()
    files.write_json(folder / CONFIG_FILE, write_weights(adapter, folder / WEIGHTS_FILE))
    write_card(adapter, folder, settings or {})


def write_weights(adapter: Adapter, path: Path) -> dict[str, Any]:
    """Write the tensors, with the adapter's config as metadata. Gives the contents of adapter_config.json.

    Servers read only `r` and `lora_alpha` there, so it states the scale with those alone where it can.
    """
    config = peft_config(_spelt_out(adapter), adapter.base_name)
    if any(target.site.transposed and target.site.kind == "linear" and any(target.ranks) for target in adapter.targets):
        config["fan_in_fan_out"] = True
    plain = (plainly_scaled(adapter) or adapter.config).to_dict()
    served = config | {name: plain[name] for name in _SCALING}
    metadata = {"format": "pt"} | {name: json.dumps(served[name]) for name in ("r", "lora_alpha", "target_modules")}
    metadata |= {"adapter_config": json.dumps(config)}
    if served != config:
        metadata["served_scaling"] = json.dumps({name: served[name] for name in _SCALING})
    files.write_tensors(path, file_tensors(adapter), metadata)
    return served


def _spelt_out(adapter: Adapter) -> LoraConfig:
    """The config with its shorthands resolved, as PEFT saves it; servers that read adapters expect that."""
    config = adapter.config
    if text_root(adapter.sites):
        whole = dict.fromkeys(
            holder_of(path) if target.site.vision and target.site.kind == "parameter" else path
            for target in adapter.targets
            for path, replaced in zip(target.site.paths, target.replaced, strict=True)
            if replaced and (config.modules_to_save or target.site.vision)
        )
        outermost = [path for path in whole if holder_of(path) not in whole]
        config = dataclasses.replace(config, modules_to_save=outermost or None, adapt_vision="targets")
    config = dataclasses.replace(config, **_spelt_targets(adapter, config))
    if config.task_type is None and any(site.kind == "head" for site in adapter.sites):
        config = dataclasses.replace(config, task_type="CAUSAL_LM")
    if adapter.has_head and SCORE not in (config.modules_to_save or ()):
        config = dataclasses.replace(config, modules_to_save=[*(config.modules_to_save or ()), SCORE])
    return config


def _spelt_targets(adapter: Adapter, config: LoraConfig) -> dict[str, Any]:
    """The fields that make PEFT adapt the same modules, also among the modules that only its model has."""
    paths = [
        path
        for target in adapter.targets
        for path, rank in zip(target.site.paths, target.ranks, strict=True)
        if rank and not has_suffix(target.site.tensor_name(path, "weight"), config.target_parameters or ())
    ]

    def first_right(*options: Any) -> dict[str, Any]:
        fields: Any = (
            {"target_modules": each, "layers_to_transform": None, "layers_pattern": None} for each in options
        )
        return next(
            own for own in fields if find_targets(dataclasses.replace(config, **own), adapter.sites) == adapter.targets
        )

    names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    if text_root(adapter.sites) and paths:  # The towers have modules of the same names.
        in_any_layer = dict.fromkeys(re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(path)) for path in paths)
        return first_right("|".join(in_any_layer), path_regex(paths))
    is_shorthand = config.target_modules is None or str(config.target_modules).lower() == ALL_LINEAR
    if any(
        site.pieces for site in adapter.sites
    ):  # PEFT takes a bare name or a regex to mean the experts of all layers.
        everywhere = dataclasses.replace(config, target_modules=names, layers_to_transform=None, layers_pattern=None)
        is_same = find_targets(with_experts_named(everywhere, adapter.sites), adapter.sites) == adapter.targets
        return first_right(names if is_same and not config.exclude_modules else paths)
    if is_shorthand:
        listed = dataclasses.replace(config, target_modules=names)
        return {"target_modules": names} if find_targets(listed, adapter.sites) == adapter.targets else {}
    if isinstance(config.target_modules, str) and _matches_other_modules(config.target_modules, adapter):
        return {"target_modules": path_regex(paths)}
    return {}


def _matches_other_modules(pattern: str, adapter: Adapter) -> bool:
    """Whether a regex such as `.*mlp.*` also matches modules with no weight of their own, which PEFT refuses."""
    if not any(site.kind in ("head", "score") for site in adapter.sites):
        return False
    paths = [path for site in adapter.sites for path in site.paths]
    holders = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}
    others = holders | {
        f"{holder}.{name}" for holder in holders for name in _WEIGHTLESS.get(holder.rpartition(".")[2], ())
    }
    return any(re.fullmatch(pattern, other) for other in others)


def load_adapter(
    source: files.PathLike, model: Any, *, config: LoraConfig | None = None, revision: str | None = None
) -> Adapter:
    """Read PEFT's files, with `config` in place of the saved one. One error names all the tensors that do not fit."""
    base = as_base(model)
    path = _weights_path(source, revision)
    with files.open_tensors(path) as reader:
        types = {key: reader.get_slice(key).get_dtype() for key in reader.keys()}  # noqa: SIM118
        tensors = {key: reader.get_tensor(key) for key, kind in types.items() if kind in _READABLE}
        metadata = reader.metadata() or {}
    made_for = None
    if config is None:
        values, where = _saved_config(path, metadata)
        config, made_for = read_config(values, where), values.get("base_model_name_or_path")
    config = checked_config(config)
    if text_root(base.sites):
        everywhere = with_tower_sites(base, base.sites)
        config = for_whole_model(config, types, everywhere)
        types, tensors = of_whole_model(types, everywhere), of_whole_model(tensors, everywhere, path)
    types, tensors = without_shared_kv(types, base.sites), without_shared_kv(tensors, base.sites)
    if labels_of(base):  # The base's own head stays, unless the adapter has one.
        config = dataclasses.replace(config, task_type="SEQ_CLS")
        tensors.setdefault(f"{PREFIX}{SCORE}.weight", base_array(base, base.sites[-1], "weight", None))

    config, vocabulary, problems = read_tables(tensors, base, config) if has_tables(base.sites) else (config, None, [])
    head = tensors.get(f"{PREFIX}{SCORE}.weight")
    sites = adaptable_sites(base, config, len(head) if head is not None and head.ndim else 1, vocabulary)
    expected = {entry.key: entry.file_shape for entry in entries(config, sites)}
    problems += [f"{key}: missing" for key in expected if key not in types and key not in tensors]
    problems += [f"{key}: type {types[key]}, not one of {_READABLE}" for key in types if types[key] not in _READABLE]
    for key, tensor in tensors.items():
        if key not in expected:
            problems.append(f"{key}: matches no module that the config adapts")
        elif tensor.shape != expected[key]:
            problems.append(f"{key}: shape {list(tensor.shape)} in the file, but shape {list(expected[key])} is needed")
        elif not np.isfinite(tensor).all():
            problems.append(f"{key}: holds values that are not finite")
    if not expected:
        problems.append(f"target_modules {config.target_modules!r} match no module")
    if problems:
        raise InputError(
            f"{path} does not fit this model and config"
            + (f" (it was made for {made_for})" if made_for else "")
            + ". Load it with the base model and config it was trained with.\n  "
            + "\n  ".join(problems)
        )
    if made_for and base.name and Path(str(made_for)).name != Path(base.name).name:
        logger.warning("%s was made for %r, but is being used with %r.", path, made_for, base.name)
    return with_classes_of(base, from_tensors(tensors, config, sites, base.name))


def _weights_path(source: files.PathLike, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if path.name == CONFIG_FILE:
        path = path.with_name(WEIGHTS_FILE)
    elif not path.is_file() and path.suffix != ".safetensors":
        path = hub.locate(source, [CONFIG_FILE, WEIGHTS_FILE], revision=revision) / WEIGHTS_FILE
    if path.is_file() and path.suffix not in _PICKLES:
        return path
    pickle = path if path.suffix in _PICKLES else path.with_suffix(".bin")
    convert = "If you trust it, load it with PEFT and call save_pretrained(folder, safe_serialization=True)."
    if pickle.exists():
        raise InputError(f"{pickle} is a pickle, which can run code when read, so jaxlora does not open it. {convert}")
    if (path.parent / "adapter" / WEIGHTS_FILE).exists():
        raise InputError(f"{path.parent} is a run's folder; its adapter is {path.parent / 'adapter'}.")
    raise InputError(f"{source} has no {path.name}. An adapter saved as adapter_model.bin is a pickle. {convert}")


def _saved_config(path: Path, metadata: Mapping[str, str]) -> tuple[dict[str, Any], Path]:
    beside = path.with_name(CONFIG_FILE)
    # A config file describes the weights that PEFT would pair it with, and not every file that lies beside it.
    if beside.exists() and path.name == WEIGHTS_FILE:
        values = files.read_json(beside)
        with contextlib.suppress(KeyError, ValueError, TypeError):  # Unless it was edited, the scale as it was given.
            if json.loads(metadata["served_scaling"]) == {name: values[name] for name in _SCALING}:
                values |= {name: json.loads(metadata["adapter_config"])[name] for name in _SCALING}
        return values, beside
    try:
        return dict(json.loads(metadata["adapter_config"])), path
    except (KeyError, ValueError, TypeError):
        raise InputError(
            f"{path} has no {CONFIG_FILE}, so its alpha and targets are unknown. "
            "Pass config=LoraConfig(r=..., lora_alpha=..., target_modules=[...])."
        ) from None
