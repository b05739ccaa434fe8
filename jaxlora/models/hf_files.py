"""Reading and writing models in the Hugging Face layout."""

import collections
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora import files
from jaxlora.errors import InputError, check_choice
from jaxlora.lora import quantize as quantizing
from jaxlora.lora.adapter import base_array
from jaxlora.lora.sites import Site
from jaxlora.models.attention import choose_kernel
from jaxlora.models.config import EMBEDDING, HEAD, ModelConfig, read_config
from jaxlora.models.model import Model, Origin

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 4 * 10**9
_READABLE = ("F32", "BF16", "F16")


class _Home(NamedTuple):
    """Where a tensor is, and as what."""

    path: Path
    key: str
    dtype: str


def load_model(
    source: files.PathLike,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
) -> Model:
    """Read a model from a Hub id or a folder.

    `dtype` is "float32" or "bfloat16"; the default is float32 on a CPU and bfloat16 elsewhere. `quantize` is "nf4" or
    "int8", and applies to the layers' matrices.
    """
    check_choice("quantize", quantize, (None, *quantizing.SCHEMES))
    default = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    dtype = _dtype(default if dtype is None else dtype, ("float32", "bfloat16"))
    # The config comes first, so that a model we cannot run is refused before its weights are downloaded.
    folder = files.locate(source, ["config.json"], revision=revision)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise InputError(f"{source} holds an adapter. Load its base model, and then pass this to load_adapter.")
    values = files.read_json(folder / "config.json")
    config = read_config(values, folder / "config.json")
    folder = files.locate(source, ["model*.safetensors", _INDEX, *files.TOKENIZER_FILES], revision=revision)

    homes = _find_tensors(folder, config)
    weights = {
        site.name: {part: _read_stack(homes, site, part, dtype, quantize) for part in site.parts}
        for site in config.stored_sites
    }
    name = str(folder.resolve()) if Path(source).expanduser().is_dir() else str(source)
    origin = Origin(name, folder.resolve(), json.dumps(values))
    return Model(weights, config, origin, attention=choose_kernel(config, dtype))


def _dtype(given: DTypeLike, choices: tuple[str, ...]) -> np.dtype:
    try:
        name = jnp.dtype(given).name
    except TypeError:
        name = str(given)
    check_choice("dtype", name, choices)
    return jnp.dtype(name)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise InputError(
            f"{folder} has neither {_SINGLE} nor {_INDEX}. Weights saved as pytorch_model.bin are a pickle, which "
            "jaxlora does not open: if you trust them, load them with transformers and call save_pretrained."
        )
    shards = files.read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise InputError(f"{folder / _INDEX} needs a weight_map from tensor names to files in the same folder.")
    return [folder / name for name in sorted(set(shards.values()))]


def _tensor_shapes(sites: tuple[Site, ...]) -> dict[str, tuple[int, ...]]:
    return {f"{path}.{part}": shape for site in sites for path in site.paths for part, shape in site.parts.items()}


def _find_tensors(folder: Path, config: ModelConfig) -> dict[str, _Home]:
    """For each tensor the model needs, its file and its name there. All that are wrong are named in one error."""
    needed, allowed = _tensor_shapes(config.stored_sites), _tensor_shapes(config.sites)
    homes, problems = {}, []
    for path in _weight_files(folder):
        with files.open_tensors(path) as reader:
            for key in reader.keys():  # noqa: SIM118
                name = f"model.{key}" if f"model.{key}" in allowed else key  # A model saved without its head.
                header = reader.get_slice(key)
                homes[name] = _Home(path, key, header.get_dtype())
                if name.endswith("rotary_emb.inv_freq"):  # A table that old checkpoints carry; the config decides it.
                    continue
                if name not in allowed:
                    problems.append(f"{key}: not part of this architecture")
                elif header.get_dtype() not in _READABLE:
                    problems.append(f"{key}: type {header.get_dtype()}; only {', '.join(_READABLE)} can be read")
                elif tuple(header.get_shape()) != allowed[name]:
                    problems.append(f"{key}: shape {header.get_shape()}, but the config needs {list(allowed[name])}")
    embedding, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
    if config.tie_word_embeddings and head in homes and not problems:
        homes.setdefault(embedding, homes[head])
        if not np.array_equal(_read(homes[embedding]), _read(homes[head])):
            problems.append(f"{head}: differs from the embedding; set tie_word_embeddings to false in config.json")
    problems += [f"{name}: missing" for name in needed if name not in homes]
    if problems:
        raise InputError(f"The weights in {folder} do not fit its config.json:\n  " + "\n  ".join(problems))
    return homes


def _read(home: _Home) -> np.ndarray:
    with files.open_tensors(home.path) as reader:
        return reader.get_tensor(home.key)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory on a 64-byte boundary, which JAX on a CPU adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _read_stack(homes: dict[str, _Home], site: Site, part: str, dtype: np.dtype, scheme: str | None) -> Any:
    """One site's weight or bias on the device, read and converted a layer at a time."""
    own = [homes[f"{path}.{part}"] for path in site.paths]
    is_matrix = len(site.parts[part]) == 2
    widens = dtype == np.float32 and all(home.dtype == "BF16" for home in own)

    def convert(tensor: np.ndarray) -> Any:
        if scheme and is_matrix and site.kind == "linear":
            return quantizing.quantize(tensor, scheme, dtype)
        if widens and is_matrix and jax.default_backend() == "cpu":
            return quantizing.Halved(tensor.view(np.uint16))
        return tensor.astype(dtype, copy=False)

    stack = None
    for layer, value in enumerate(convert(_read(home)) for home in own):
        if stack is None:
            stack = jax.tree.map(lambda x: _aligned((len(own), *x.shape), x.dtype), value)
        for into, piece in zip(jax.tree.leaves(stack), jax.tree.leaves(value), strict=True):
            into[layer] = piece
    if site.layers is None:
        stack = jax.tree.map(lambda x: x[0], stack)
    return jax.block_until_ready(jax.device_put(stack, may_alias=True))


def save_model(model: Model, folder: files.PathLike, *, dtype: DTypeLike | None = None) -> None:
    """Write a folder that transformers loads, with the tokenizer that came with the model.

    `dtype` is "float32", "bfloat16" or "float16", by default the model's. Quantised layers are written expanded.
    """
    if not isinstance(model, Model) or model.origin is None:
        raise InputError("save_model needs a model that came from load_model, or from merging into one.")
    dtype = _dtype(model.dtype if dtype is None else dtype, ("float32", "bfloat16", "float16"))
    folder = Path(folder).expanduser()
    shards = _plan_shards(model.config, dtype)
    _check_destination(folder, model.origin, sharded=len(shards) > 1)

    if len(shards) > 1:  # A tensor that overflows must be found before the first shard is written.
        collections.deque(_host_tensors(model, dtype), maxlen=0)
    tensors = _host_tensors(model, dtype)
    for file, names in shards.items():
        files.write_tensors(folder / file, dict(next(tensors) for _ in names), {"format": "pt"})
    if len(shards) > 1:
        homes = {name: file for file, names in shards.items() for name in names}
        size = model.parameter_count() * dtype.itemsize
        files.write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
    for name in files.TOKENIZER_FILES:
        if (model.origin.folder / name).exists():
            with files.replacing(folder / name) as scratch:
                shutil.copyfile(model.origin.folder / name, scratch)
    values = json.loads(model.origin.config_json)
    values |= {"tie_word_embeddings": model.config.tie_word_embeddings, "dtype": dtype.name}
    if "torch_dtype" in values:
        values["torch_dtype"] = dtype.name
    files.write_json(folder / "config.json", values)


def _plan_shards(config: ModelConfig, dtype: np.dtype) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, shape in _tensor_shapes(config.stored_sites).items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            groups.append([])
            room = _SHARD_BYTES
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {_SINGLE: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def _check_destination(folder: Path, origin: Origin, *, sharded: bool) -> None:
    if folder.resolve() == origin.folder:
        raise InputError(f"{folder} holds the base model, which saving would overwrite. Choose another folder.")
    if not origin.folder.is_dir():
        raise InputError(f"{origin.folder} is gone, and the tokenizer is copied from there. Put it back first.")
    # Loaders would read these in place of, or on top of, what is about to be written.
    rivals = ["adapter_config.json", _SINGLE if sharded else _INDEX]
    rivals += [name for name in files.TOKENIZER_FILES if not (origin.folder / name).exists()]
    if found := [name for name in rivals if (folder / name).exists()]:
        raise InputError(f"{folder} holds {', '.join(found)} from another model or adapter. Choose another folder.")


def _host_tensors(model: Model, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for site in model.config.stored_sites:
        for layer, path in enumerate(site.paths):
            for part in site.parts:
                with np.errstate(over="ignore"):
                    tensor = base_array(model, site, part, None if site.layers is None else layer).astype(dtype)
                if not np.isfinite(tensor).all():
                    raise InputError(f"{path}.{part} is not finite in {dtype.name}. Try bfloat16 or float32.")
                yield f"{path}.{part}", tensor
