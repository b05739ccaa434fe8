"""Writing a model in the Hugging Face layout."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxlora.errors import InputError
from jaxlora.kernels import default_device
from jaxlora.kernels.weights import dense
from jaxlora.lora.adapter import Adapter, base_array
from jaxlora.lora.apply import site_mergers
from jaxlora.lora.chat_format import FORMAT_FILE, FORMAT_FILES, ChatFormat, format_of, write_format
from jaxlora.lora.sites import Site
from jaxlora.models import quantized_tensors
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import read_config
from jaxlora.models.loading import checked_dtype
from jaxlora.models.model import Model, Origin
from jaxlora.models.quantization import Quantization
from jaxlora.models.tensors import INDEX, SINGLE, Checkpoint, Home, Piece, file_name, piece_shapes
from jaxlora.parallel.group import Group
from jaxlora.storage import files
from jaxlora.storage.hub import hub_id

Mergers = Mapping[str, Callable[..., Mapping[str, Any]]]

MERGE_NOTE = "merged_from.json"
_SHARD_BYTES = 4 * 10**9
_OLD_KEYS = {"torch_dtype": "dtype", "tie_embedding": "tie_word_embeddings"}


def save_model(model: Model, folder: files.PathLike, *, dtype: DTypeLike | None = None) -> None:
    """Write a folder that transformers loads, with the model's tokenizer or, after `merge`, the adapter's format.

    The weights are written in shards of 4 GB, under the names that the family is published with. The same model gives
    the same bytes.

    Args:
        model: From `load_model` or `merge`. Quantised layers are written expanded. For one that is sharded over several
            processes, all must make this call, and the first writes.
        folder: Where to write. Other files in it stay.
        dtype: "float32", "bfloat16" or "float16". By default, the model's.

    Example:
        >>> jl.save_model(jl.merge(model, adapter), "merged", dtype="bfloat16")
    """
    _save(model, folder, dtype, {}, format_of(model))


def save_merged(model: Model, adapter: Adapter, folder: files.PathLike, *, dtype: DTypeLike | None = None) -> None:
    """`save_model(merge(model, adapter), ...)`, with only one merged matrix held at a time.

    It replaces no model other than a merge of the same adapter.
    """
    mergers = site_mergers(model, adapter)
    # These two decide the size of the vocabulary, and whether the head stays tied.
    tables = {name: mergers.pop(name)() for name in (model.config.embedding, model.config.head) if name in mergers}
    _save(model.with_modules(tables), folder, dtype, mergers, format_of(adapter), hash_of(adapter))


def hash_of(adapter: Adapter) -> str:
    digest = hashlib.sha256(json.dumps([[float(x) for x in each.scales] for each in adapter.targets]).encode())
    for name, tensor in sorted(adapter.tensors().items()):
        digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()


def _save(
    model: Model,
    folder: files.PathLike,
    dtype: DTypeLike | None,
    mergers: Mergers,
    chat_format: ChatFormat | None,
    adapter_hash: str | None = None,
) -> None:
    if not isinstance(model, Model) or model.origin is None:
        raise InputError("save_model needs a model that came from load_model, or from merging into one.")
    dtype = checked_dtype(model.dtype if dtype is None else dtype, ("float32", "bfloat16", "float16"))
    folder, chat_format = Path(folder).expanduser(), chat_format if chat_format and chat_format.files else None
    towers = Checkpoint(model.origin.folder, _as_stored(model.origin)).towers if model.config.storage.has_towers else {}
    stored, rewritten = model.config.storage.quantized, _rewritten_in_tower(model, model.origin, mergers)
    replaced = {home.key for piece in rewritten.values() for home in piece.homes.values()}
    towers = {key: home for key, home in towers.items() if key not in replaced}

    def own_tensors(dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        return _host_tensors(model, dtype, mergers, rewritten)

    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in tensor_shapes(model.config).items()}
    sizes |= {path: 4 * site.shape[0] for site in model.sites if site.stays_float32 for path in site.paths}
    sizes |= {piece.homes[""].key: math.prod(piece.shape) * dtype.itemsize for piece in rewritten.values()}
    constants = {name: np.array(each, np.int64) for name, each in model.config.constants.items()}
    sizes |= {
        name: each.nbytes for name, each in itertools.chain(_tower_tensors(towers, stored, dtype), constants.items())
    }
    shards = _plan_shards(sizes)
    group = Group(tuple(model.mesh.devices.flat) if model.mesh is not None else (default_device(),))
    with group.together():
        _check_destination(folder, model.origin, chat_format, sharded=len(shards) > 1)
        if adapter_hash and group.leads:
            _check_no_other_model(folder, model, own_tensors(np.dtype(np.float32)), adapter_hash)

    tensors = itertools.chain(own_tensors(dtype), _tower_tensors(towers, stored, dtype), constants.items())
    # No file takes its place until all are written, or a save that fails would leave a mix of two models that loads.
    with contextlib.ExitStack() as staged:
        if not folder.exists():
            staged.push(lambda error, *_: _remove_if_empty(folder) if error else None)
        for file, names in shards.items():
            own = (next(tensors) for _ in names)  # Every process takes part in gathering them, and one keeps them.
            contents = dict(item for item in own if group.leads)
            with group.together():
                if group.leads:
                    files.write_tensors(
                        staged.enter_context(files.replacing(folder / file)), contents, {"format": "pt"}
                    )
            del contents
        with group.together():  # Before any shard is in place, so that a merge that is cut short is known as one.
            if group.leads and adapter_hash:
                files.write_json(
                    folder / MERGE_NOTE, {"adapter_sha256": adapter_hash, "base_model": hub_id(model.name)}
                )
            elif group.leads:
                (folder / MERGE_NOTE).unlink(missing_ok=True)
    with group.together():
        if group.leads:
            if len(shards) > 1:
                homes = {name: file for file, names in shards.items() for name in names}
                files.write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes})
            _write_descriptions(model, model.origin, folder, dtype, chat_format)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write_descriptions(
    model: Model, origin: Origin, folder: Path, dtype: np.dtype, chat_format: ChatFormat | None
) -> None:
    # transformers would prefer tekken.json to a tokenizer.json, which may have tokens that it lacks.
    is_converted = (origin.folder / "tokenizer.json").exists() or chat_format is not None
    for name in (*FORMAT_FILES, *files.PROCESSOR_FILES, *[files.TEKKEN] * (not is_converted)):
        if (origin.folder / name).exists():
            with files.replacing(folder / name) as scratch:
                shutil.copyfile(origin.folder / name, scratch)
    values = json.loads(origin.config_json)
    text_values = values["text_config"] if model.config.storage.has_towers and values.get("text_config") else values
    if model.config.vocab_size != _as_stored(origin).vocab_size:
        text_values["vocab_size"] = model.config.vocab_size
    if chat_format is not None:
        write_format(dataclasses.replace(chat_format.without_run(), quantize=None, dtype=None), folder, overwrite=True)
        if stops := list(chat_format.stop_token_ids):
            values["eos_token_id"] = text_values["eos_token_id"] = stops if stops[1:] else stops[0]
    for own in (values, text_values):
        own |= {"tie_word_embeddings": model.config.tie_word_embeddings, "dtype": dtype.name}
        own |= {old: own[key] for old, key in _OLD_KEYS.items() if old in own}
        for key in ("quantization_config", "compression_config"):
            own.pop(key, None)
    files.write_json(folder / "config.json", values)


def _as_stored(origin: Origin) -> ModelConfig:
    return read_config(json.loads(origin.config_json), origin.folder / "config.json")


def _file_tensors(config: ModelConfig, site: Site, path: str, part: str) -> dict[str, tuple[int, ...]]:
    """The names and shapes under which the family's published files hold one layer's array."""
    if part == "weight" and (pieces := piece_shapes(site, path)):
        return {file_name(config, name): shape for name, shape in pieces.items()}
    return {file_name(config, site.tensor_name(path, part)): site.file_shape(part)}


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    parts = ((site, path, part) for site in config.stored_sites for path in site.paths for part in site.parts)
    return {name: shape for each in parts for name, shape in _file_tensors(config, *each).items()}


def _rewritten_in_tower(model: Model, origin: Origin, mergers: Mergers) -> dict[tuple[str, str], Piece]:
    """Where the base's files have each array of the tower that may have changed, by its path and part."""
    sites = [s for s in model.tower_sites if s.kind != "buffer" and (model.has_tower or s.name in mergers)]
    pieces = Checkpoint(origin.folder, model.config, tower=True).pieces if sites else {}
    return {(path, part): pieces[path, part][0] for site in sites for path in site.paths for part in site.parts}


def _tower_tensors(
    towers: Mapping[str, Home], stored: Quantization | None, dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    """The rest of the towers as it is, or expanded if it is quantised, since the text model is."""
    plain = dict(towers)
    for key in towers:
        if stored and (names := quantized_tensors.names_of(key, towers, stored)):
            parts = {role: plain.pop(name).read() for role, name in names.items() if name in plain}
            yield key, np.asarray(quantized_tensors.read_matrix(parts, stored, key).expand()).astype(dtype)
    for key, home in plain.items():
        if home.dtype.startswith("F8_"):
            raise InputError(f"{home.path} has {key} in FP8 and no scales for it. Copy or download it again.")
        yield key, home.read()


def _plan_shards(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = _SHARD_BYTES
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def _check_destination(folder: Path, origin: Origin, chat_format: ChatFormat | None, *, sharded: bool) -> None:
    if folder.resolve() == origin.folder:
        raise InputError(f"{folder} holds the base model, which saving would overwrite. Choose another folder.")
    if not origin.folder.is_dir():
        raise InputError(f"{origin.folder} is gone, and the tokenizer is copied from there. Put it back first.")
    # Loaders would read these in place of, or on top of, what is about to be written.
    rivals = ["adapter_config.json", SINGLE if sharded else INDEX]
    own = (FORMAT_FILE, *chat_format.files) if chat_format else ()
    rivals += [name for name in FORMAT_FILES if name not in own and not (origin.folder / name).exists()]
    if found := [name for name in rivals if (folder / name).exists()]:
        raise InputError(f"{folder} holds {', '.join(found)} from another model or adapter. Choose another folder.")


def _check_no_other_model(
    folder: Path, model: Model, tensors: Iterator[tuple[str, np.ndarray]], adapter_hash: str
) -> None:
    shards, note = sorted(folder.glob("model*.safetensors")), folder / MERGE_NOTE
    if not shards or (note.is_file() and files.read_json(note).get("adapter_sha256") == adapter_hash):
        return
    # One process cannot gather the weights of a sharded model by itself.
    if model.mesh is not None or not _holds(shards, tensors):
        raise InputError(
            f"{folder} holds another model, or one that is not known to be a merge of this adapter. Merging would "
            "overwrite it. Choose another --out, or remove that folder first."
        )


def _holds(shards: list[Path], tensors: Iterator[tuple[str, np.ndarray]]) -> bool:
    """Whether the files have each of `tensors`, rounded to their own type."""
    homes: dict[str, Path] = {}
    for path in shards:
        with files.open_tensors(path) as reader:
            homes |= dict.fromkeys(reader.keys(), path)
    for name, tensor in tensors:
        if name not in homes:
            return False
        with files.open_tensors(homes[name]) as reader:
            stored = reader.get_tensor(name)
        if not np.array_equal(stored, tensor.astype(stored.dtype)):
            return False
    return True


def _host_tensors(
    model: Model, dtype: np.dtype, mergers: Mergers, rewritten: Mapping[tuple[str, str], Piece]
) -> Iterator[tuple[str, np.ndarray]]:
    in_tower = [site for site in model.tower_sites if (site.paths[0], "weight") in rewritten]
    for site in (*model.config.stored_sites, *in_tower):
        for layer, path in enumerate(site.paths):
            index = None if site.layers is None else layer
            merged = mergers[site.name](index) if site.name in mergers else {}
            for part in site.parts:
                wide = np.asarray(dense(merged[part], np.float32)) if merged else base_array(model, site, part, index)
                with np.errstate(over="ignore"):
                    tensor = wide if site.stays_float32 else wide.astype(dtype)
                if not np.isfinite(tensor).all():
                    raise InputError(f"{path}.{part} is not finite in {dtype.name}. Try bfloat16 or float32.")
                if site.vision:
                    yield rewritten[path, part].homes[""].key, site.to_file(part, tensor)
                    continue
                names = _file_tensors(model.config, site, path, part)
                ends = np.cumsum([shape[0] for shape in names.values()])
                pieces = np.split(tensor, ends[:-1]) if site.pieces else [site.to_file(part, tensor)]
                yield from zip(names, pieces, strict=True)
