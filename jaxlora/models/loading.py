"""Reading a model in the Hugging Face layout, or only its shapes."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxlora import files
from jaxlora.device_memory import SHARDING_ADVICE, advising, bytes_of, memory_limit, spelt_size, to_fit
from jaxlora.errors import InputError, check_choice
from jaxlora.kernels import Kernels, default_device, kernels_for
from jaxlora.kernels import quantize as quantizing
from jaxlora.lora.sites import Site
from jaxlora.models.config import EMBEDDING, HEAD, ModelConfig, read_config
from jaxlora.models.model import Model, Origin
from jaxlora.parallel import sharded
from jaxlora.parallel.group import Devices, Group

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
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
    shard: bool = False,
    devices: Devices = None,
) -> Model:
    """Read a model from Hugging Face's files.

    Args:
        source: A Hub id or a folder.
        dtype: "float32" or "bfloat16". The default is float32 on a CPU and bfloat16 elsewhere.
        quantize: "nf4" or "int8", for the layers' matrices.
        revision: A branch, tag or commit on the Hub.
        shard: Divide the matrices among the devices, for a model that is too large for one.
        devices: With `shard`: how many devices of each process to use, or which. By default, all.

    Returns:
        The frozen model.

    Example:
        >>> model = jl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="nf4")
    """
    check_choice("shard", shard, (False, True))
    if devices is not None and not shard:
        raise InputError("devices says where a sharded model goes; add shard=True (--shard), or leave it out.")
    group = Group.of(devices) if shard else None
    device, mesh = (group.local[0], group.mesh) if group else (default_device(), None)
    # The config comes first, so that a model we cannot run or hold is refused before its weights are downloaded.
    model = outline_model(source, device, dtype=dtype, quantize=quantize, revision=revision, mesh=mesh)
    advice = ["shard it over more devices" if shard else SHARDING_ADVICE]
    advice += [*(['load it with quantize="nf4"'] * (quantize != "nf4")), "use a smaller model"]
    if group and not group.agree(model.kernels.attention == "cudnn"):
        raise InputError(
            "Only some of the hosts can use cuDNN's attention, and their warnings say why. Make them alike."
        )
    need, limit = bytes_of(jax.tree.leaves(model)), memory_limit(device)
    if need > limit and device.platform != "cpu":  # A host may swap, and its files decide how the weights are held.
        raise InputError(
            f"The weights of {source} need {spelt_size(need)} on a device, but JAX can use only "
            f"{spelt_size(limit)} of the {device.device_kind}. {to_fit(advice, device)}"
        )
    folder = files.locate(source, ["model*.safetensors", INDEX, *files.TOKENIZER_FILES], revision=revision)
    homes = _find_tensors(folder, model.config)
    with advising("loading the model", device, *advice):
        weights = {
            site.name: {part: _read_stack(homes, site, part, model, quantize) for part in site.parts}
            for site in model.config.stored_sites
        }
    assert model.origin is not None
    return dataclasses.replace(
        model, weights=weights, origin=dataclasses.replace(model.origin, folder=folder.resolve())
    )


def outline_model(
    source: files.PathLike,
    device: Any,
    *,
    dtype: DTypeLike | None,
    quantize: str | None,
    revision: str | None,
    mesh: Mesh | None = None,
) -> Model:
    """What `load_model` would give on `device`, with shapes in place of arrays. Only config.json is read."""
    check_choice("quantize", quantize, (None, *quantizing.SCHEMES))
    dtype = checked_dtype(kernels_for(device).default_dtype if dtype is None else dtype, ("float32", "bfloat16"))
    folder = files.locate(source, ["config.json"], revision=revision)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise InputError(f"{source} holds an adapter. Load its base model, and then pass this to load_adapter.")
    values = files.read_json(folder / "config.json")
    config = read_config(values, folder / "config.json")
    kernels = kernels_for(device).choose(device, config.heads, dtype)
    kernels = kernels if mesh is None else kernels.for_sharding(device)
    stored = jnp.bfloat16 if (values.get("dtype") or values.get("torch_dtype")) == "bfloat16" else np.float32

    def outline(site: Site, part: str) -> Any:
        shape = site.parts[part] if site.layers is None else (site.layers, *site.parts[part])
        if quantize and _is_quantized(site, part):
            return quantizing.quantized_outline(shape, quantize, dtype)
        sample = _held(np.zeros((1,) * len(site.parts[part]), stored), kernels, dtype)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), sample)

    def placed(site: Site, part: str) -> Any:
        whole = outline(site, part)
        if mesh is None:
            return whole
        is_matrix = len(site.parts[part]) == 2
        return (
            sharded.outline_sharded(whole, mesh) if is_matrix else whole.update(sharding=NamedSharding(mesh, jax.P()))
        )

    weights = {site.name: {part: placed(site, part) for part in site.parts} for site in config.stored_sites}
    name = str(folder.resolve()) if Path(source).expanduser().is_dir() else str(source)
    return Model(weights, config, Origin(name, folder.resolve(), json.dumps(values)), kernels=kernels)


def _is_quantized(site: Site, part: str) -> bool:
    return site.kind == "linear" and part == "weight"


def _held(tensor: np.ndarray, kernels: Kernels, dtype: np.dtype) -> Any:
    return kernels.hold(tensor, dtype) if tensor.ndim == 2 else tensor.astype(dtype)


def checked_dtype(given: DTypeLike, choices: tuple[str, ...]) -> np.dtype:
    try:
        name = jnp.dtype(given).name
    except TypeError:
        name = str(given)
    check_choice("dtype", name, choices)
    return jnp.dtype(name)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise InputError(
            f"{folder} has neither {SINGLE} nor {INDEX}. Weights saved as pytorch_model.bin are a pickle, which "
            "jaxlora does not open: if you trust them, load them with transformers and call save_pretrained."
        )
    shards = files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise InputError(f"{folder / INDEX} needs a weight_map from tensor names to files in the same folder.")
    return [folder / name for name in sorted(set(shards.values()))]


def tensor_shapes(sites: tuple[Site, ...]) -> dict[str, tuple[int, ...]]:
    return {f"{path}.{part}": shape for site in sites for path in site.paths for part, shape in site.parts.items()}


def _find_tensors(folder: Path, config: ModelConfig) -> dict[str, _Home]:
    """For each tensor the model needs, its file and its name there. All that are wrong are named in one error."""
    needed, allowed = tensor_shapes(config.stored_sites), tensor_shapes(config.sites)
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
        if homes[embedding] != homes[head] and not np.array_equal(_read(homes[embedding]), _read(homes[head])):
            problems.append(f"{head}: differs from the embedding; set tie_word_embeddings to false in config.json")
    problems += [f"{name}: missing" for name in needed if name not in homes]
    if problems:
        raise InputError(f"The weights in {folder} do not fit its config.json:\n  " + "\n  ".join(problems))
    return homes


def _read(home: _Home, rows: slice | None = None) -> np.ndarray:
    """A tensor, or only some rows of it. Rows past the last are zeros."""
    with files.open_tensors(home.path) as reader:
        if rows is None:
            return reader.get_tensor(home.key)
        stored = reader.get_slice(home.key)
        count = stored.get_shape()[0]
        found = stored[rows.start : min(rows.stop, count)] if rows.start < count else stored[:1][:0]
    return np.pad(found, ((0, rows.stop - rows.start - len(found)), (0, 0)))


def _read_stack(homes: dict[str, _Home], site: Site, part: str, model: Model, scheme: str | None) -> Any:
    """One site's weight or bias on the device, read and converted a layer at a time."""
    own = [homes[f"{path}.{part}"] for path in site.paths]
    mixed = len({home.dtype for home in own}) > 1  # All the layers of a stack must be held in one form.

    def converted(home: _Home, rows: slice | None = None) -> Any:
        tensor = _read(home, rows).astype(np.float32) if mixed else _read(home, rows)
        if scheme and _is_quantized(site, part):
            return quantizing.quantize(tensor, scheme, model.dtype)
        return _held(tensor, model.kernels, model.dtype)

    def on_device(rows: slice | None = None) -> Any:
        if site.layers is None:
            return jax.block_until_ready(model.kernels.place(converted(own[0], rows)))
        return model.kernels.stack((converted(home, rows) for home in own), site.layers)

    if model.mesh is None:
        return on_device()
    if len(site.parts[part]) == 2:
        return sharded.assemble(on_device, site.shape[0], model.mesh)
    vectors = np.stack([converted(home) for home in own])
    return sharded.on_every_device(vectors[0] if site.layers is None else vectors, model.mesh)
