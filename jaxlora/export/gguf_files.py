"""`save_gguf` and `save_gguf_adapter`: a merged model or an adapter as one file for llama.cpp and Ollama."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxlora.data import Dataset
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tokenizer_loading import load_tokenizer, recorded_tokenizer
from jaxlora.errors import InputError, check_choice, import_extra, logger
from jaxlora.export.architectures import Architecture, architecture_of
from jaxlora.export.modelfile import write_modelfile
from jaxlora.export.vocabulary import STOP_KEYS, Vocabulary, vocabulary_of
from jaxlora.kernels import default_device
from jaxlora.kernels.weights import dense
from jaxlora.lora.adapter import Adapter, base_array, entries
from jaxlora.lora.apply import check_fits, site_mergers
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.portable import whole_features
from jaxlora.lora.sites import Site
from jaxlora.models.decoder import check_model
from jaxlora.models.model import Model
from jaxlora.models.saving import hash_of
from jaxlora.parallel.group import Group
from jaxlora.storage import files
from jaxlora.storage.hub import hub_id

SUFFIX = ".gguf"
TYPES = {"f16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "f32": "F32"}
TYPES |= {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_SOURCE_KEY = "jaxlora.source"


class Source(NamedTuple):
    """What a file says of where it came from."""

    kind: str  # "model" or "adapter"
    base: str | None  # A Hub id, and never a folder.
    sha256: str  # Of the adapter or, without one, of the model and its template.


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]


def save_gguf(
    model: Model,
    path: files.PathLike,
    *,
    adapter: Adapter | None = None,
    tokenizer: Tokenizer | None = None,
    dtype: str = "f16",
    overwrite: bool = False,
) -> None:
    """Write a whole model as a GGUF file, with the trained template and stop tokens, and a Modelfile beside it.

    It needs the extra `gguf`. Only one merged matrix is held at a time.

    The tokenizer must be SentencePiece's BPE, or split text as GPT-2, SmolLM, Llama 3, Qwen, Tekken or Phi-4 does.
    llama.cpp does not normalise text to NFC, as Qwen's tokenizer does. With SentencePiece, chats get the ids of
    training, and plain text may differ in its first space.

    The file's context ends where llama.cpp would compute something else: at a sliding window other than Gemma's, or
    where long RoPE starts. To go further, give it `--override-kv phi3.context_length=int:131072` or the like.

    If the folder's Modelfile is yours or another model's, the new one is NAME.Modelfile.

    Args:
        model: A Llama, Mistral, Ministral 3, Qwen 2, Qwen 3, Gemma 3 or Phi-3 from `load_model`. Quantised layers are
            expanded first. If it is sharded over several processes, all must make this call, and the first writes.
        path: Where to write. It ends in ".gguf".
        adapter: An adapter to merge in, in float32.
        tokenizer: In place of the format that the adapter was trained in, or else of the model's own.
        dtype: "f16", "bf16", "q8_0" or "f32", for the matrices.
        overwrite: Replace a file that was not made from the same adapter.

    Example:
        >>> jl.save_gguf(model, "tuned.gguf", adapter=run.adapter, dtype="q8_0")
    """
    check_model(model)
    path = checked_path(path, dtype)
    if vocabulary := _write_model(model, adapter, tokenizer, path, dtype, overwrite):
        write_modelfile(path, [f"FROM {_beside(path, path)}"], vocabulary)


def save_gguf_adapter(
    model: Model,
    adapter: Adapter,
    path: files.PathLike,
    *,
    base: files.PathLike | None = None,
    dtype: str = "f16",
    overwrite: bool = False,
) -> None:
    """Write an adapter as a GGUF file for llama.cpp's `--lora`, with a Modelfile beside it.

    It needs the extra `gguf`. Each module's scale is folded into its B, so rsLoRA and rank patterns are exact.

    An adapter on a tied embedding or head must be merged. Ollama 0.24 applies no adapter to Qwen 3, Gemma 3 or
    Ministral 3.

    Args:
        model: The adapter's base, of a family that `save_gguf` takes.
        adapter: One with low-rank factors alone. Any other must be merged.
        path: Where to write. It ends in ".gguf".
        base: Where to write the base too, with the adapter's template and stop tokens. llama.cpp reads those from the
            base's file alone.
        dtype, overwrite: As for `save_gguf`.

    Example:
        >>> jl.save_gguf_adapter(model, run.adapter, "adapter.gguf", base="base.gguf")
    """
    check_model(model)
    path, architecture = checked_path(path, dtype), architecture_of(model)
    source = Source("adapter", hub_id(model.name), _checked_hash(model, adapter))
    features = whole_features(adapter)
    if model.config.tie_word_embeddings:
        tables = (each.site for each in adapter.targets if any(each.ranks) and each.site.kind in ("embedding", "head"))
        features += [f"LoRA on {site.name}, since the head is tied to the embedding" for site in tables]
    if features:
        raise InputError(
            f"llama.cpp cannot apply an adapter with {features[0]}. Merge it: jaxlora merge, or save_gguf."
        )
    base_path = path.with_name("base.gguf") if base is None else checked_path(base, dtype)
    if base is not None and base_path.resolve() == path.resolve():
        raise InputError(f"The adapter and its base cannot both be written to {path}. Give each a name of its own.")
    tokenizer = _trained_tokenizer(model, adapter)
    vocabulary = vocabulary_of(tokenizer, model.config.vocab_size)
    metadata = {"adapter.type": "lora", "adapter.lora.alpha": 0.0, **vocabulary.prompting}  # 0 means a scale of 1.
    tensors = list(_factors(architecture, adapter))
    leads = _write(model, path, architecture.name, source, metadata, tensors, dtype, overwrite)
    if base is not None:
        _write_model(model, None, tokenizer, base_path, dtype, overwrite)
    else:
        logger.warning(
            "llama.cpp takes the template, the stop tokens and the weights from the base's file, where they may not "
            "be those of training. To write the base as it was trained, pass base= (--base-out)."
        )
    if architecture.name in ("qwen3", "gemma3", "mistral3"):
        logger.warning("Ollama 0.24 applies no adapters to this family, though llama.cpp does. For Ollama, merge it.")
    if leads:
        write_modelfile(path, [f"FROM {_beside(path, base_path)}", f"ADAPTER {_beside(path, path)}"], vocabulary)


def _write_model(
    model: Model, adapter: Adapter | None, tokenizer: Tokenizer | None, path: Path, dtype: str, overwrite: bool
) -> Vocabulary | None:
    """It gives the file's vocabulary in the process that wrote it."""
    architecture = architecture_of(model)
    digest = None if adapter is None else _checked_hash(model, adapter)
    tokenizer = tokenizer or _trained_tokenizer(model, adapter)
    mergers = {} if adapter is None else site_mergers(model, adapter, np.float32)
    # These two decide the size of the vocabulary, and whether the head stays tied.
    tables = {name: mergers.pop(name)() for name in (model.config.embedding, model.config.head) if name in mergers}
    model = model.with_modules(tables)
    vocabulary = vocabulary_of(tokenizer, model.config.vocab_size)
    digest = digest or hashlib.sha256(json.dumps([model.fingerprint, vocabulary.prompting]).encode()).hexdigest()
    source = Source("model", hub_id(model.name), digest)

    def array(site: Site, module: str, part: str, layer: int | None) -> np.ndarray:
        if site.name not in mergers:
            return architecture.arranged(module, base_array(model, site, part, layer))
        return architecture.arranged(module, np.asarray(dense(mergers[site.name](layer)[part], np.float32)))

    names = _names(architecture)
    tensors = [_Tensor(name, each.shape, each.copy) for name, each in architecture.rope_tensors.items()]
    for site in model.config.stored_sites:
        for layer, module in enumerate(site.paths):
            for part, shape in site.parts.items():
                make = functools.partial(array, site, module, part, None if site.layers is None else layer)
                tensors.append(_Tensor(f"{names(module)}.{part}", shape, make))
    own = {**architecture.metadata, "vocab_size": model.config.vocab_size}
    # llama.cpp takes a name with "phi-3" in it to mean that spaces are dropped after special tokens.
    metadata = {"general.name": "Phi-3" if vocabulary.strips_spaces else re.sub("(?i)(phi)-?3", r"\1 3", path.stem)}
    metadata |= {f"{architecture.name}.{key}": value for key, value in own.items()}
    metadata |= {**vocabulary.prompting, **vocabulary.tokens}
    if not _write(model, path, architecture.name, source, metadata, tensors, dtype, overwrite):
        return None
    _report(architecture, vocabulary)
    return vocabulary


def _factors(architecture: Architecture, adapter: Adapter) -> Iterator[_Tensor]:
    names, arrays = _names(architecture), adapter.tensors()
    scales = {target.site: target.scales for target in adapter.targets}
    for entry in entries(adapter.config, adapter.sites):
        module, array = entry.site.paths[entry.layer or 0], arrays[entry.key]
        if entry.part == "B":
            array = architecture.arranged(module, array * np.float32(scales[entry.site][entry.layer or 0]))
        elif entry.site.kind == "embedding":
            array = array.T
        yield _Tensor(f"{names(module)}.weight.lora_{entry.part.lower()}", array.shape, array.copy)


def checked_path(path: files.PathLike, dtype: str) -> Path:
    """Refuse what is wrong with a request whatever the model is."""
    check_choice("dtype", str(dtype).lower(), TYPES)
    _gguf()
    path = Path(path).expanduser()
    if path.suffix.lower() != SUFFIX or path.is_dir():
        raise InputError(f"{path} must be the name of a file, and end in {SUFFIX}.")
    return path


def check_merge(model: Model, adapter: Adapter, data: Dataset) -> None:
    """Refuse now what `save_gguf` would refuse once `adapter` has been trained on `data`."""
    architecture_of(model)
    _checked_hash(model, adapter)
    tokenizer = _trained_tokenizer(model, with_format(adapter, data.format_to_save()))
    vocabulary_of(tokenizer, max(model.config.vocab_size, tokenizer.vocab_size))


def source_of(path: Path) -> Source | None:
    """None for a file that jaxlora did not write. gguf's reader would take many seconds over the vocabulary."""
    with files.reading(path), path.open("rb") as file:
        found = re.match(rb"GGUF.*?%b.{12}(\[.*?\])" % _SOURCE_KEY.encode(), file.read(1024), re.DOTALL)
    with contextlib.suppress(ValueError, TypeError):
        return Source(*json.loads(found[1])) if found else None
    return None


def _gguf() -> Any:
    return import_extra("gguf", "gguf", "Writing GGUF")


def _checked_hash(model: Model, adapter: Adapter) -> str:
    check_fits(model, adapter)
    if adapter.has_head:
        raise InputError("This adapter has a reward or classifier head, which no GGUF file from jaxlora can hold.")
    if adapter.adapts_tower:
        raise InputError("This adapter changes the vision tower, which a GGUF file leaves out. Merge into a folder.")
    return hash_of(adapter)


def _beside(path: Path, other: Path) -> str:
    """How the Modelfile beside `path` names `other`."""
    return f'"./{Path(os.path.relpath(other, path.parent)).as_posix()}"'


def _trained_tokenizer(model: Model, adapter: Adapter | None) -> Tokenizer:
    assert model.origin is not None
    if (trained := format_of(adapter) or format_of(model)) and trained.files:
        tokenizer = recorded_tokenizer(trained)
    elif getattr(adapter, "_lacks_data", False):
        raise InputError("The chat template that this adapter was trained with is unknown. Pass tokenizer=.")
    else:
        tokenizer = load_tokenizer(model.origin.folder)
    tokenizer.name = model.origin.name
    return tokenizer


def _names(architecture: Architecture) -> Callable[[str], str]:
    """From a module's path to its name in the file."""
    gguf, config = _gguf(), architecture.config
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    return lambda path: "output" if path == config.head else names[f"model.{path.removeprefix(config.names.root)}"]


def _report(architecture: Architecture, vocabulary: Vocabulary) -> None:
    if architecture.limit:
        context = architecture.metadata["context_length"]
        logger.info("The file allows a context of %d tokens: %s.", context, architecture.limit)
    if architecture.config.storage.has_towers:
        logger.warning("The file has the text model alone, so it takes no images.")
    tokens = map(vocabulary.tokenizer.token_text, vocabulary.stop_ids[len(STOP_KEYS) :])
    if others := [*tokens, *vocabulary.stop_strings]:
        logger.warning("A GGUF file cannot say to stop at %s. The Modelfile does; give llama.cpp `stop`.", others)


def _write(
    model: Model,
    path: Path,
    architecture: str,
    source: Source,
    metadata: Mapping[str, Any],
    tensors: Sequence[_Tensor],
    dtype: str,
    overwrite: bool,
) -> bool:
    """Write one tensor at a time. It gives whether this is the process that wrote."""
    gguf, wanted = _gguf(), TYPES[dtype.lower()]
    group = Group(tuple(model.mesh.devices.flat) if model.mesh is not None else (default_device(),))
    with group.together():
        if group.leads and not overwrite and files.is_present(path) and source_of(path) != source:
            raise InputError(
                f"{path} is not known to come from these weights. Choose another name, or remove it first."
            )

    def type_of(shape: tuple[int, ...]) -> Any:
        """llama.cpp needs vectors in float32, and a row in q8_0 must be whole blocks."""
        kind = gguf.GGMLQuantizationType[wanted if len(shape) == 2 else "F32"]
        return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_string(_SOURCE_KEY, json.dumps(source))
    writer.add_type(source.kind)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted == "F32" else f"MOSTLY_{wanted}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, shape, _ in tensors:
        size = gguf.quant_shape_to_byte_shape(shape, type_of(shape))
        writer.add_tensor_info(name, size, np.dtype(np.uint8), int(np.prod(size)), type_of(shape))

    def rounded(tensor: _Tensor) -> np.ndarray:
        array, kind = np.ascontiguousarray(tensor.make()), type_of(tensor.shape)
        most = {"F16": 65504.0, "Q8_0": 127 * 65504.0}.get(kind.name, 3e38)
        if not max(array.max(), -array.min()) <= most:
            raise InputError(f"{tensor.name} is not finite in {kind.name.lower()}. Try bf16 or f32.")
        return gguf.quantize(array, kind)

    with contextlib.ExitStack() as stack:
        with group.together():
            if group.leads:
                scratch = stack.enter_context(files.replacing(path))
                stack.callback(writer.close)
                writer.write_header_to_file(scratch)
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, path.name, unit="tensor", delay=5, leave=False, disable=None):
            array = rounded(tensor)  # Every process takes part in gathering it.
            with group.together():
                if group.leads:
                    writer.write_tensor_data(array)
    return group.leads
