"""Reading a model in the Hugging Face layout, or only its shapes."""

import dataclasses
import glob
import json
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxlora.device_memory import SHARDING_ADVICE, advising, bytes_of, memory_limit, spelt_size, to_fit
from jaxlora.errors import InputError, check_choice
from jaxlora.kernels import Kernels, default_device, kernels_for
from jaxlora.kernels import quantize as quantizing
from jaxlora.kernels.weights import Mixed
from jaxlora.lora.sites import Site
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import read_config
from jaxlora.models.model import Model, Origin
from jaxlora.models.quantization import NAMES
from jaxlora.models.quantized_tensors import SCALES
from jaxlora.models.tensors import INDEX, SINGLE, Checkpoint, Piece, file_name, read_index, read_rows
from jaxlora.parallel import sharded
from jaxlora.parallel.group import Devices, Group
from jaxlora.storage import files, hub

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
        source: A Hub id or a folder. A Hub id may go on with a subfolder, as in "owner/name/checkpoint-500".
        dtype: "float32", "bfloat16" or "float16". The default is float32 on a CPU, float16 on a GPU without bfloat16,
            and bfloat16 elsewhere.
        quantize: "nf4" or "int8", for the layers' matrices. Files that are already quantised need none.
        revision: A branch, tag or commit on the Hub.
        shard: Divide the matrices among the devices, for a model that is too large for one.
        devices: With `shard`: how many devices of each process to use, or which. By default, all.
        deterministic: Give the same bits each time. False lets a GPU use faster kernels, which add in no fixed order.

    Returns:
        The frozen model. A whole reward model or classifier comes with its head, for `score`.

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
    advice += [
        *(['load it with quantize="nf4"'] * (model.quantization in (None, "int8", "fp8"))),
        "use a smaller model",
    ]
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
    folder = _fetch_weights(source, revision, model.config)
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


def _fetch_weights(source: files.PathLike, revision: str | None, config: ModelConfig) -> Path:
    """A model's folder. Shards are downloaded only once their index is seen to fit the config."""
    wanted = ["config.json", SINGLE, INDEX]
    spare = [*files.TOKENIZER_FILES, files.TEKKEN, *PROCESSOR_FILES]  # For `save_model` to copy.
    folder = hub.locate(source, wanted, spare=spare, revision=revision)
    if Path(source).expanduser().is_dir() or (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return folder
    Checkpoint(folder, config, from_index=True)
    shards = sorted(set(read_index(folder).values()))
    if pickles := [name for name in shards if not name.endswith(".safetensors")]:
        raise InputError(f"The {INDEX} of {source} lists {pickles[0]}, which is not a safetensors file.")
    return hub.locate(source, [*wanted, *map(glob.escape, shards)], revision=revision)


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
    folder = hub.locate(source, ["config.json"], spare=["adapter_config.json"], revision=revision)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise InputError(
            f"{source} holds an adapter, not a whole model. Pass it to load_tuned (--adapter), which loads its base."
        )
    values = files.read_json(folder / "config.json")
    config = read_config(values, folder / "config.json")
    if (already := config.storage.quantized) and already.scheme != "mxfp4" and quantize == "int8":
        raise InputError(
            f"{source} is already quantised to {NAMES[already.scheme]}. Leave quantize out, or load the unquantised "
            "model."
        )
    named = [each.get(key) for each in (values, values.get("text_config") or {}) for key in ("dtype", "torch_dtype")]
    stored = jnp.bfloat16 if next(filter(None, named), None) == "bfloat16" else np.float32
    kernels = kernels_for(device).choose(device, config.heads, dtype, deterministic=deterministic)
    kernels = kernels.for_weights(stored, dtype)
    kernels = kernels if mesh is None else kernels.for_sharding(device)

    def outline(site: Site, part: str) -> Any:
        schemes = [_expected_scheme(config, site, path, part, quantize) for path in site.paths]

        def stack(layers: list[int]) -> Any:
            shape = site.parts[part] if site.layers is None else (len(layers), *site.parts[part])
            if not (scheme := schemes[layers[0]]):
                sample = _held(np.zeros((1,) * len(site.parts[part]), stored), site, kernels, dtype)
                return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), sample)
            if already and already.scheme == scheme and scheme in ("int8", "fp8"):
                return quantizing.quantized_outline(shape, scheme, dtype, already.block[1] or shape[-1])
            return quantizing.quantized_outline(shape, scheme, dtype)

        return _by_form(schemes, stack)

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


def _can_quantize(site: Site, part: str) -> bool:
    return part == "weight" and site.kind in ("linear", "experts")


def _expected_scheme(config: ModelConfig, site: Site, path: str, part: str, quantize: str | None) -> str | None:
    """How one layer's array is quantised, by the user's wish or as the config says that its files have it."""
    if not _can_quantize(site, part):
        return None
    stored = config.storage.quantized
    if not stored or site.kind not in stored.kinds or (quantize and stored.scheme != "mxfp4"):
        return quantize
    modules = [path, *(f"{path.rpartition('.')[0]}.0.{piece}" for piece in site.pieces)]
    aliases = (module.replace(*alias, 1) for module in modules for alias in config.storage.aliases)
    return stored.scheme if stored.covers([*modules, *(file_name(config, x) for x in modules), *aliases]) else None


def _by_form(forms: Sequence[Hashable], stack: Callable[[list[int]], Any]) -> Any:
    """A site's weight, from each layer's form and a function that stacks some layers of one form."""
    distinct = list(dict.fromkeys(forms))
    parts = tuple(stack([layer for layer, own in enumerate(forms) if own == form]) for form in distinct)
    return parts[0] if len(parts) == 1 else Mixed(parts, tuple(map(distinct.index, forms)))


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


def _kept_form(pieces: list[Piece], quantize: str | None) -> Hashable:
    """What tells the quantised form that one layer's matrix is held in from others, or None if it is held expanded."""
    schemes = {piece.form if piece.form in NAMES else None for piece in pieces}
    if quantize and schemes != {"mxfp4"}:
        return quantize
    grids = {piece.homes[SCALES].shape for piece in pieces if SCALES in piece.homes}
    return None if None in schemes or len(grids) > 1 else (*schemes, *grids)


def _read_stack(checkpoint: Checkpoint, site: Site, part: str, model: Model, quantize: str | None) -> Any:
    """One site's weight or bias on the device, read and converted a layer at a time."""
    own = [checkpoint.pieces[path, part] for path in site.paths]
    forms = [_kept_form(pieces, quantize) if _can_quantize(site, part) else None for pieces in own]
    plain = {piece.form for pieces, form in zip(own, forms, strict=True) if not form for piece in pieces}

    def held(found: Any, form: Hashable) -> Any:
        if isinstance(found, quantizing.Quantized):
            if form and (form != quantize or found.scheme == quantize):
                return dataclasses.replace(found, dtype=model.dtype)
            found = np.asarray(found.expand())
        if form and quantize:
            return quantizing.quantize(found, quantize, model.dtype)
        # The layers of one stack must be held in one type.
        return _held(found.astype(np.float32) if len(plain) > 1 else found, site, model.kernels, model.dtype)

    def converted(layer: int, rows: slice | None = None) -> Any:
        """Rows past the last are zeros."""
        rows = rows or slice(0, site.shape[0])
        count = max(0, min(rows.stop, site.shape[0]) - rows.start)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros((rows.stop - rows.start - count, *arrays[0].shape[1:]), arrays[0].dtype)
            return arrays[0] if len(arrays) == 1 and not len(zeros) else np.concatenate([*arrays[:count], zeros])

        found = read_rows(own[layer], rows if count else slice(0, 1))
        return jax.tree.map(joined, *(held(each, forms[layer]) for each in found))

    def on_device(rows: slice | None = None) -> Any:
        if site.layers is None:
            return jax.block_until_ready(model.kernels.place(converted(0, rows)))
        return _by_form(forms, lambda layers: model.kernels.stack((converted(n, rows) for n in layers), len(layers)))

    if model.mesh is None:
        return on_device()
    if len(site.parts[part]) == 2:
        return sharded.assemble(on_device, site.shape[0], model.mesh)
    vectors = np.stack([converted(layer) for layer in range(len(own))])
    return sharded.on_every_device(vectors[0] if site.layers is None else vectors, model.mesh)
