"""Reading a model in the Hugging Face layout, or only its shapes."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxlora.device_memory import SHARDING_ADVICE, advising, bytes_of, memory_limit, spelt_size, to_fit
from jaxlora.errors import InputError, check_choice, logger
from jaxlora.kernels import Kernels, default_device, kernels_for
from jaxlora.kernels import quantize as quantizing
from jaxlora.lora.sites import Site
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import read_config
from jaxlora.models.model import Model, Origin
from jaxlora.models.tensors import INDEX, Checkpoint, Piece, read_rows
from jaxlora.parallel import sharded
from jaxlora.parallel.group import Devices, Group
from jaxlora.storage import files

# What a multimodal model prepares its other inputs with. `save_model` copies them.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
DTYPES = ("float32", "bfloat16", "float16")


def load_model(
    source: files.PathLike,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    shard: bool = False,
    devices: Devices = None,
    deterministic: bool = True,
) -> Model:
    """Read a model from Hugging Face's files.

    Args:
        source: A Hub id or a folder.
        dtype: "float32", "bfloat16" or "float16". The default is float32 on a CPU, float16 on a GPU without bfloat16,
            and bfloat16 elsewhere.
        quantize: "nf4" or "int8", for the layers' matrices. Files that are already in NF4 or MXFP4 need none.
        revision: A branch, tag or commit on the Hub.
        shard: Divide the matrices among the devices, for a model that is too large for one.
        devices: With `shard`: how many devices of each process to use, or which. By default, all.
        deterministic: Give the same bits each time. False lets a GPU use faster kernels, which add in no fixed order.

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
    model = outline_model(
        source, device, dtype=dtype, quantize=quantize, revision=revision, mesh=mesh, deterministic=deterministic
    )
    advice = ["shard it over more devices" if shard else SHARDING_ADVICE]
    advice += [*(['load it with quantize="nf4"'] * (model.quantization in (None, "int8"))), "use a smaller model"]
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
    wanted = ["model*.safetensors", INDEX, *files.TOKENIZER_FILES, *PROCESSOR_FILES]
    folder = files.locate(source, wanted, revision=revision)
    checkpoint = Checkpoint(folder, model.config)
    assert model.origin is not None
    if model.config.tie_word_embeddings and checkpoint.has_own_head():
        # Unless a multimodal config's text part says that it is tied, the files decide, as in transformers.
        if (
            json.loads(model.origin.config_json)
            .get("text_config", {"tie_word_embeddings": True})
            .get("tie_word_embeddings")
        ):
            raise InputError(
                f"The weights in {folder} do not fit its config.json:\n  {model.config.head}.weight: differs from the "
                "embedding; set tie_word_embeddings to false in config.json"
            )
        weights = model.weights | {model.config.head: model.module(model.config.head)}
        model = dataclasses.replace(
            model, weights=weights, config=dataclasses.replace(model.config, tie_word_embeddings=False)
        )
    with advising("loading the model", device, *advice):
        weights = {
            site.name: {part: _read_stack(checkpoint, site, part, model, quantize) for part in site.parts}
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
    deterministic: bool = True,
) -> Model:
    """What `load_model` would give on `device`, with shapes in place of arrays. Only config.json is read."""
    check_choice("quantize", quantize, (None, *quantizing.SCHEMES))
    check_choice("deterministic", deterministic, (True, False))
    dtype = checked_dtype(kernels_for(device).default_dtype(device) if dtype is None else dtype, DTYPES)
    folder = files.locate(source, ["config.json"], revision=revision)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise InputError(f"{source} holds an adapter. Load its base model, and then pass this to load_adapter.")
    values = files.read_json(folder / "config.json")
    config = read_config(values, folder / "config.json")
    if config.storage.quantized == "bitsandbytes" and quantize not in (None, "nf4"):
        raise InputError(f"{source} is already quantised to NF4. Leave quantize out, or load the unquantised model.")
    stored = jnp.bfloat16 if (values.get("dtype") or values.get("torch_dtype")) == "bfloat16" else np.float32
    kernels = kernels_for(device).choose(device, config.heads, dtype, deterministic=deterministic)
    kernels = kernels.for_weights(stored, dtype)
    kernels = kernels if mesh is None else kernels.for_sharding(device)

    def outline(site: Site, part: str) -> Any:
        shape = site.parts[part] if site.layers is None else (site.layers, *site.parts[part])
        if scheme := _scheme(config, site, part, quantize):
            return quantizing.quantized_outline(shape, scheme, dtype)
        sample = _held(np.zeros((1,) * len(site.parts[part]), stored), site, kernels, dtype)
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


def _scheme(config: ModelConfig, site: Site, part: str, quantize: str | None) -> str | None:
    """How an array is quantised, by the user's wish or as such files usually have it."""
    if part != "weight" or site.kind not in ("linear", "experts"):
        return None
    if config.storage.quantized == "mxfp4" and site.kind == "experts":
        return "mxfp4"
    return "nf4" if config.storage.quantized == "bitsandbytes" and site.kind == "linear" else quantize


def _held(tensor: np.ndarray, site: Site, kernels: Kernels, dtype: np.dtype) -> Any:
    if site.kind == "parameter":
        return tensor.astype(np.float32)
    if dtype == np.float16 and (peak := np.abs(tensor.astype(np.float32)).max()) > np.finfo(dtype).max:
        raise InputError(f'{site.name} holds {peak:.3g}, which float16 cannot. Load the model with dtype="float32".')
    return kernels.hold(tensor, dtype) if tensor.ndim == 2 else tensor.astype(dtype)


def checked_dtype(given: DTypeLike, choices: tuple[str, ...]) -> np.dtype:
    try:
        name = jnp.dtype(given).name
    except TypeError:
        name = str(given)
    check_choice("dtype", name, choices)
    return jnp.dtype(name)


def _read_stack(checkpoint: Checkpoint, site: Site, part: str, model: Model, quantize: str | None) -> Any:
    """One site's weight or bias on the device, read and converted a layer at a time."""
    own = [checkpoint.pieces[path, part] for path in site.paths]
    forms = {piece.form for pieces in own for piece in pieces}
    is_mixed = len(forms) > 1  # All the layers of a stack must be held in one form.
    can_quantize = _scheme(model.config, site, part, "any") is not None
    if is_mixed and "nf4" in forms and not quantize:
        logger.warning(
            'Only some layers of %s are quantised, so all are held expanded. quantize="nf4" saves memory.', site.name
        )

    def held(found: Any) -> Any:
        if isinstance(found, quantizing.Quantized):
            if can_quantize and (quantize or not is_mixed):
                return dataclasses.replace(found, dtype=model.dtype)
            found = np.asarray(found.expand())
        if can_quantize and quantize:
            return quantizing.quantize(found, quantize, model.dtype)
        return _held(found.astype(np.float32) if is_mixed else found, site, model.kernels, model.dtype)

    def converted(pieces: list[Piece], rows: slice | None = None) -> Any:
        """Rows past the last are zeros."""
        rows = rows or slice(0, site.shape[0])
        count = max(0, min(rows.stop, site.shape[0]) - rows.start)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros((rows.stop - rows.start - count, *arrays[0].shape[1:]), arrays[0].dtype)
            return arrays[0] if len(arrays) == 1 and not len(zeros) else np.concatenate([*arrays[:count], zeros])

        return jax.tree.map(joined, *map(held, read_rows(pieces, rows if count else slice(0, 1))))

    def on_device(rows: slice | None = None) -> Any:
        if site.layers is None:
            return jax.block_until_ready(model.kernels.place(converted(own[0], rows)))
        return model.kernels.stack((converted(pieces, rows) for pieces in own), site.layers)

    if model.mesh is None:
        return on_device()
    if len(site.parts[part]) == 2:
        return sharded.assemble(on_device, site.shape[0], model.mesh)
    vectors = np.stack([converted(pieces) for pieces in own])
    return sharded.on_every_device(vectors[0] if site.layers is None else vectors, model.mesh)
