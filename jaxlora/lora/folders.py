"""`save_adapter` and `load_adapter`: PEFT's files, with the format that the adapter was trained in."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlora.errors import InputError, check_choice, logger
from jaxlora.lora import peft_files
from jaxlora.lora.adapter import Adapter, as_base, check_adapter
from jaxlora.lora.chat_format import (
    FORMAT_FILE,
    HEAD_FILE,
    REFERENCE_FILE,
    ChatFormat,
    format_of,
    with_format,
    write_format,
)
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.portable import obstacles, with_one_scale
from jaxlora.lora.sources import AdapterSource, checkpoint_adapter, find_source
from jaxlora.storage import files


def save_adapter(
    adapter: Adapter,
    folder: files.PathLike,
    *,
    settings: Mapping[str, Any] | None = None,
    portable: bool = False,
    data: Any = None,
) -> None:
    """Write an adapter as PEFT's two files, with a model card and the format that it was trained in.

    - adapter_config.json has the `LoraConfig`, the base and its commit on the Hub. Where one rank and one scale hold
      for all modules, they are stated as plain `r` and `lora_alpha`.
    - adapter_model.safetensors has the weights, with the config as metadata, so that the file loads alone.
    - tokenizer.json and tokenizer_config.json are written so that transformers splits text as training did. The token
      that ends an answer becomes their EOS, unless it was a stop token already.
    - chat_template.jinja has the template. An added first line sets the system prompt, the template's variables and its
      date, so that other programs use them too.
    - generation_config.json has the stop tokens and the stop strings.
    - chat_format.json says whether prompts were templated, and has the system prompt, the variables, the special tokens
      that were trained in answers, the base's `quantize`, any `dtype` that you chose, and the objective with its
      settings. It also has the data's `max_length`, `overlong`, `labels`, `keep_reasoning` and `columns`, and GRPO's
      rewards if all are built in.
    - reference_adapter.safetensors is a copy of the trained adapter from which DPO or KTO started, if there was one.
    - head_config.json has the names and the padding token that transformers needs for a reward model or a classifier.
    - README.md is the model card.

    Args:
        adapter: The adapter to save. One from `train` or `load_adapter` carries its tokenizer, chat template, system
            prompt and stop tokens, and those are saved too.
        folder: Where to write. Other files in it are left alone, and so is a README or a tokenizer of your own.
        settings: Names and values for the model card to list.
        portable: Fold rsLoRA and per-module ranks and alphas into the tensors, so that vLLM and llama.cpp apply the
            right scale. A warning names each feature that they still cannot take.
        data: What it was trained on, from `load_data`, if it does not carry that format itself. That is so after
            `jax.tree.map`, or an optimiser of your own. False saves it as it is.

    Example:
        >>> jl.save_adapter(run.adapter, "adapter", portable=True)
    """
    check_adapter(adapter)
    check_choice("portable", portable, (False, True))
    folder, chat_format = Path(folder).expanduser(), format_of(adapter)
    if hasattr(data, "format_over"):
        chat_format = data.format_over(chat_format, has_head=adapter.has_head, padding=adapter.head_padding)
    elif data is not False and (data is not None or getattr(adapter, "_lacks_data", False)):
        raise InputError(
            "The chat template and tokenizer that this adapter was trained with are unknown. Give its data from "
            "load_data, as in save_adapter(adapter, folder, data=data), or data=False to save it without them."
        )
    elif (
        data is None
        and not hasattr(adapter, "_chat_format")
        and any(np.any(x.get("B", 0)) for x in adapter.weights.values())
    ):
        logger.warning(
            "This adapter has lost any chat template that it was trained with. To save that, pass data=data."
        )
    if portable:
        for sentence in obstacles(adapter):
            logger.warning("%s", sentence)
    peft_files.save_adapter(with_one_scale(adapter) if portable else adapter, folder, settings=settings)
    if adapter.has_head:
        files.write_json(folder / HEAD_FILE, _head_config(adapter, chat_format or ChatFormat()))
    if chat_format is not None:
        write_format(chat_format, folder)
        if chat_format.revision:
            config = folder / peft_files.CONFIG_FILE
            files.write_json(config, files.read_json(config) | {"revision": chat_format.revision})
    elif (folder / FORMAT_FILE).exists():
        logger.warning("This adapter has no format of its own, and will be used with the one in %s.", folder)


def _head_config(adapter: Adapter, chat_format: ChatFormat) -> dict[str, Any]:
    """What transformers needs in the base's config. It reads an input's score at the last token that is no padding."""
    padding = adapter.head_padding if chat_format.pad_token_id is None else chat_format.pad_token_id
    return {"labels": list(adapter.classes or ["score"]), "pad_token_id": padding}


def as_reference(adapter: Adapter) -> bytes:
    """`adapter`, for `ChatFormat.reference`."""
    with tempfile.TemporaryDirectory() as folder:
        peft_files.write_weights(adapter, path := Path(folder) / REFERENCE_FILE)
        return path.read_bytes()


def reference_of(adapter: Any, model: Any) -> Adapter | None:
    """The adapter of the reference policy that `adapter` was trained against, if that was not the base alone."""
    if not (content := (format_of(adapter) or ChatFormat()).reference):
        return None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / REFERENCE_FILE).write_bytes(content)
        return peft_files.load_adapter(path, model)


def load_adapter(
    source: files.PathLike, model: Any, *, config: LoraConfig | None = None, revision: str | None = None
) -> Adapter:
    """Read a PEFT adapter, or the adapter in a run's checkpoint.

    Every tensor must fit the config and the model; those that do not are all named in one error.

    An adapter that PEFT saved after `resize_token_embeddings` loads on the original base. If the tables only grew, the
    new rows become trained tokens. If they shrank or were adapted too, it holds them whole, as `modules_to_save`.

    As in PEFT, these are passed over: the `task_type` SEQ_2_SEQ_LM or FEATURE_EXTRACTION on a decoder, Unsloth's
    revision "unsloth", and tensors for the keys and values of Gemma 4's layers that share them. In an adapter for the
    text model of a multimodal base, names and patterns mean the modules that they meant there. Weights for a vision
    tower load, with those on the patches' convolution and the paths of transformers 4. Those for a tower that jaxlora
    does not run are left out, with a warning.

    Args:
        source: A folder, a Hub id, a safetensors file, or a checkpoint such as "runs/a/checkpoints/step-00000040".
        model: The base that the adapter is for. To have it loaded too, use `load_tuned`.
        config: Takes the place of the saved config. It is needed for a bare file that has none.
        revision: The branch, tag or commit of a Hub repository.

    Returns:
        The adapter, in float32.

    Example:
        >>> adapter = jl.load_adapter("runs/a/adapter", model)
    """
    as_base(model)
    found = find_source(source, revision)
    adapter, trained = read_adapter(found, model, config), found.format and found.format.quantize
    is_loaded = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)) if trained else False
    if is_loaded and getattr(model, "quantization", trained) not in (trained, "mxfp4"):
        logger.warning(
            "%s was trained on a base with quantize=%r, and this one differs. load_tuned loads the base as trained.",
            *(found.path, trained),
        )
    return adapter


def read_adapter(source: AdapterSource, model: Any, config: LoraConfig | None = None) -> Adapter:
    if not source.is_checkpoint:
        return with_format(peft_files.load_adapter(source.path, model, config=config), source.format)
    if config is not None:
        raise InputError(f"{source.path} is a checkpoint, which has its own config. Leave config out.")
    base = as_base(model)
    adapter = checkpoint_adapter(source.path, base)
    if source.base and base.name and Path(source.base).name != Path(base.name).name:
        logger.warning("%s was made for %r, but is being used with %r.", source.path, source.base, base.name)
    return with_format(adapter, source.format)
