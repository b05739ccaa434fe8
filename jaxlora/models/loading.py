"""Reading a model in the Hugging Face layout, or only its shapes."""

import dataclasses
import glob
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxlora.device_memory import SHARDING_ADVICE, advising, bytes_of, memory_limit, spelt_size, to_fit
from jaxlora.errors import InputError, check_choice
from jaxlora.kernels import default_device, kernels_for
from jaxlora.kernels import quantize as quantizing
from jaxlora.models.config import ModelConfig
from jaxlora.models.families import read_config
from jaxlora.models.model import Model, Origin
from jaxlora.models.quantization import NAMES
from jaxlora.models.reading import Holding, outline_site, read_site, stored_dtype
from jaxlora.models.tensors import INDEX, SINGLE, Checkpoint, read_index
from jaxlora.other_names import naming_ours
from jaxlora.parallel.group import Devices, Group
from jaxlora.storage import files, hub

# What a multimodal model prepares its other inputs with. `save_model` copies them.
DTYPES = ("float32", "bfloat16", "float16")


@naming_ours
def load_model(
    source: files.PathLike,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    shard: bool = False,
    devices: Devices = None,
    deterministic: bool = True,
    vision: bool = False,
) -> Model:
    """Read a model from Hugging Face's files.

    Keys that the config leaves out get transformers' defaults, and RoPE may be spelt as `rope_theta` and `rope_scaling`
    or as `rope_parameters`. An unusable config or index is refused before any weights are downloaded, and only the
    listed shards are fetched. With HF_HUB_OFFLINE=1, a cache that transformers filled is enough. PEFT does not read a
    Hub id with a subfolder, so there, load such an adapter's base yourself with `subfolder=`.

    The base's own dropout and `router_jitter_noise` are off. Layers that predict further tokens for speculative
    decoding are not run, and a merge keeps them only in a multimodal checkpoint. Heads for tokens or for several labels
    at once are refused, as are bidirectional and cross attention. Modules that a quantised checkpoint leaves
    unquantised are held in `dtype`.

    A quantised matrix in `model.weights` is not an array, and nor is one that a CPU keeps in 16 bits while it computes
    in float32. So do not cast or scale a model with `jax.tree.map`. `np.asarray` gives such a matrix's float32 values.
    One in 16 bits that `merge` changes becomes float32.

    Servers also round the activations of FP8 and int8 checkpoints, so their logits differ a little from jaxlora's.
    `quantize="nf4"` makes such a checkpoint smaller still, by rounding it a second time and quantising the modules that
    it left out. By `plan`, that takes the weights of Qwen3-8B-FP8 from 9.65 to 6.40 GB, and those of
    Devstral-Small-2-24B from 24.93 to 15.19 GB.

    With long RoPE, a sequence that is longer than `original_max_position_embeddings` uses other frequencies. `generate`
    reads a prompt and its answer again when they pass that length, while `decode_step` keeps its cached keys, as
    transformers does. Such a sequence cannot share a prefix with a short one. `train` sees to that, but your own loop
    needs `Layout(share_prefixes=False)`.

    A whole reward model or classifier reads its input as in transformers. Plain text gets an EOS only if the tokenizer
    adds one, and the head sees the last token that is not the config's `pad_token_id`.

    Args:
        source: A Hub id or a folder. A Hub id may go on with a subfolder, as in "owner/name/checkpoint-500".
        dtype: "float32", "bfloat16" or "float16". The default is float32 on a CPU, float16 on a GPU without bfloat16,
            and bfloat16 elsewhere.
        quantize: "nf4" or "int8", for the layers' matrices. Files that are already quantised need none.
        revision: A branch, tag or commit on the Hub.
        shard: Divide the matrices among the devices, for a model that is too large for one.
        devices: With `shard`: how many devices of each process to use, or which. By default, all.
        deterministic: Give the same bits each time. False lets a GPU use faster kernels, which add in no fixed order.
        vision: Read the vision tower now. Otherwise it is read when it is first needed, and text never needs it.

    Returns:
        The frozen model. A whole reward model or classifier comes with its head, for `score`.

    Example:
        >>> model = jl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="nf4")
    """
    check_choice("shard", shard, (False, True))
    check_choice("vision", vision, (False, True))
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
    need, limit = bytes_of(jax.tree.leaves(model.with_tower() if vision else model)), memory_limit(device)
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
    holding = Holding(model.kernels, model.dtype, quantize, mesh)
    with advising("loading the model", device, *advice):
        weights = {
            site.name: {part: read_site(checkpoint, site, part, holding) for part in site.parts}
            for site in model.config.stored_sites
        }
    assert model.origin is not None
    origin = dataclasses.replace(model.origin, folder=folder.resolve())
    if model.config.vision:
        origin = dataclasses.replace(origin, stamps=checkpoint.stamps())
    model = dataclasses.replace(model, weights=weights, origin=origin)
    return model.with_tower() if vision else model


def _fetch_weights(source: files.PathLike, revision: str | None, config: ModelConfig) -> Path:
    """A model's folder. Shards are downloaded only once their index is seen to fit the config."""
    wanted = ["config.json", SINGLE, INDEX]
    spare = [*files.TOKENIZER_FILES, files.TEKKEN, *files.PROCESSOR_FILES]  # For `save_model` to copy.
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
    stored = stored_dtype(values)
    kernels = kernels_for(device).choose(device, config.heads, dtype, deterministic=deterministic)
    kernels = kernels.for_weights(stored, dtype)
    kernels = kernels if mesh is None else kernels.for_sharding(device)

    holding = Holding(kernels, dtype, quantize, mesh)
    weights = {
        site.name: {part: outline_site(config, site, part, holding, stored) for part in site.parts}
        for site in config.stored_sites
    }
    name = str(folder.resolve()) if Path(source).expanduser().is_dir() else str(source)
    return Model(weights, config, Origin(name, folder.resolve(), json.dumps(values)), kernels=kernels)


def checked_dtype(given: DTypeLike, choices: tuple[str, ...]) -> np.dtype:
    try:
        name = jnp.dtype(given).name
    except TypeError:
        name = str(given)
    check_choice("dtype", name, choices)
    return jnp.dtype(name)
