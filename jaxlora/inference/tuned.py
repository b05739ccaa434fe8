"""Using an adapter as it was trained: `load_tuned`, and the same prompts and fields with any tokenizer or data."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from jaxlora.data import Dataset, Tokenizer
from jaxlora.data.images.processors import PROCESSORS, has_processor
from jaxlora.data.text.endings import Ending, turn_ending
from jaxlora.data.text.tokenizer_files import with_files
from jaxlora.data.text.tokenizer_loading import read_tokenizer
from jaxlora.data.trained_format import padding_for
from jaxlora.errors import HubError, InputError, check_choice, logger
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import ChatFormat, format_of, with_format
from jaxlora.lora.folders import read_adapter
from jaxlora.lora.sources import AdapterSource, find_source
from jaxlora.models.loading import load_model
from jaxlora.models.model import Model
from jaxlora.parallel.group import Devices
from jaxlora.storage import files, hub

_OF_THE_RUN = ("revision", "classes", "quantize", "dtype", "objective", "reading", "reference")


class Tuned(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    adapter: Adapter


def load_tuned(
    source: files.PathLike,
    *,
    model: files.PathLike | Model | None = None,
    revision: str | None = None,
    chat_template: files.PathLike | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    system: str | None = None,
    chat: bool | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    shard: bool = False,
    devices: Devices = None,
    max_image_tokens: int | None = None,
) -> Tuned:
    """Load an adapter's base, a tokenizer that prompts and stops as it was trained to, and the adapter, in that order.

    An option that contradicts what the adapter records wins, with a warning.

    Args:
        source: An adapter's folder or Hub id, or one of a run's checkpoints.
        model: A Hub id, a folder or a loaded model, in place of the recorded base.
        revision: The base's branch, tag or commit on the Hub, in place of the recorded one.
        chat_template, chat_template_kwargs, max_image_tokens: As for `load_tokenizer`.
        system: The system prompt of each conversation that has none. "" leaves out the recorded one.
        chat: Whether `load_data` puts `prompt` strings through the chat template.
        dtype, quantize: As for `load_model`, in place of the recorded ones. "none" loads the base unquantised.
        shard, devices: As for `load_model`.

    Example:
        >>> model, tokenizer, adapter = jl.load_tuned("runs/a/adapter")
        >>> jl.generate(model, tokenizer, [{"role": "user", "content": "Name three rivers."}], adapter=adapter)
    """
    found = find_source(source)
    if isinstance(model, Model) and (revision or dtype or quantize or shard or devices is not None):
        raise InputError("model is already loaded, so leave out revision, dtype, quantize, shard and devices.")
    name, revision = base_of(found, model.name if isinstance(model, Model) else model, revision)
    templates: dict[str, Any] = {"chat_template": chat_template, "chat_template_kwargs": chat_template_kwargs}
    templates["max_image_tokens"] = max_image_tokens
    tokenizer = tokenizer_of(found, name, revision, system=system, chat=chat, **templates)
    if not isinstance(model, Model):
        model = load_model(
            name, revision=revision, shard=shard, devices=devices, **precision_of(found, dtype, quantize)
        )
    elif (trained := found.format and found.format.quantize) and model.quantization not in (trained, "mxfp4"):
        _contradicted(found, "quantize", model.quantization, trained)
    adapter = read_adapter(found, model)
    is_changed = any(templates.values()) or system is not None or chat is not None
    return Tuned(model, tokenizer, carrying(adapter, tokenizer) if found.tokenizer or is_changed else adapter)


def precision_of(source: AdapterSource, dtype: DTypeLike | None, quantize: str | None) -> dict[str, Any]:
    """`load_model`'s dtype and quantize: those given, or else the recorded ones."""
    recorded = source.format or ChatFormat()
    if quantize and recorded.quantize and quantize != recorded.quantize:
        _contradicted(source, "quantize", quantize, recorded.quantize)
    return {"dtype": dtype or recorded.dtype, "quantize": None if quantize == "none" else quantize or recorded.quantize}


def base_of(
    source: AdapterSource, model: files.PathLike | None, revision: str | None
) -> tuple[files.PathLike, str | None]:
    """The base to load and its revision: those given, or else the recorded ones."""
    if model is None and source.base is None:
        raise InputError(f"{source.path} does not name its base model. Pass model= (--model).")
    if model is None and Path(str(source.base)).is_absolute() and not Path(str(source.base)).is_dir():
        raise InputError(f"{source.path} was trained on {source.base}, which is not there. Pass model= (--model).")
    if model is not None and str(model) != source.base:
        return model, revision  # Reading the adapter warns if that is another model.
    if revision and source.revision and not source.revision.startswith(revision):
        _contradicted(source, "revision", revision, source.revision)
    return model or str(source.base), revision or source.revision


def tokenizer_of(
    source: AdapterSource,
    model: files.PathLike,
    revision: str | None,
    *,
    system: str | None = None,
    chat: bool | None = None,
    add_tokens: Sequence[str] = (),
    **templates: Any,
) -> Tokenizer:
    """The adapter's own tokenizer, or the base's if it has none, with the options that were given."""
    check_choice("chat", chat, (None, False, True))
    if not isinstance(system, str | None):
        raise InputError(f"system must be text, not a {type(system).__name__}.")
    own = source.tokenizer
    options: dict[str, Any] = {"revision": None if own else revision, "add_tokens": add_tokens, **templates}
    if own and source.format is None:  # Another trainer's, which says nothing of how the base splits and stops.
        wanted = ["config.json", "generation_config.json"]
        options["base"] = hub.locate(model, wanted, spare=files.PROCESSOR_FILES, revision=revision)
    elif own and source.format and source.format.model_type in PROCESSORS and not has_processor(source.format.files):
        with contextlib.suppress(InputError, HubError):  # Text needs none of it.
            options["base"] = hub.locate(model, ["config.json"], spare=files.PROCESSOR_FILES, revision=revision)
    tokenizer = read_tokenizer(own or model, **options)
    if recorded := source.format:
        saved = recorded.template
        if templates.get("chat_template") and recorded.files and tokenizer.templates.get("default") != saved:
            logger.warning("The chat template given is not the one that %s was trained with.", source.path)
        if templates.get("max_image_tokens") and tokenizer.reads_images_unlike(recorded):
            logger.warning("max_image_tokens is not the one that %s was trained with.", source.path)
        for name, value in recorded.chat_template_kwargs.items():
            if (given := tokenizer.format.chat_template_kwargs.get(name, value)) != value:
                _contradicted(source, f"chat_template_kwargs[{name!r}]", given, value)
        if system is not None and recorded.system and system != recorded.system:
            _contradicted(source, "system", system, recorded.system)
        chat = True if system and chat is None else chat
        if None not in (chat, recorded.chat) and chat != recorded.chat:
            _contradicted(source, "chat", chat, recorded.chat)
    defaults = {name: value for name, value in (("system", system), ("chat", chat)) if value is not None}
    return tokenizer.with_defaults(**defaults)


def _contradicted(source: AdapterSource, name: str, given: object, recorded: object) -> None:
    logger.warning("Using %s=%.200r, though %s was trained with %.200r.", name, given, source.path, recorded)


def carrying(adapter: Adapter, tokenizer: Tokenizer) -> Adapter:
    """`adapter` with the format of `tokenizer`, which is then what a merge or a save of it gets."""
    recorded = format_of(adapter) or ChatFormat()
    is_templated = tokenizer.has_chat_template and tokenizer.format.chat is not False
    ending = turn_ending(tokenizer) if is_templated else Ending(None, "")
    end = ending.token
    stops = tuple(dict.fromkeys(each for each in (end, *tokenizer.stop_ids) if each is not None))
    of_run = {name: getattr(recorded, name) for name in _OF_THE_RUN}
    of_run["pad_token_id"] = padding_for(tokenizer, ending, adapter.head_padding) if adapter.has_head else None
    chosen = dataclasses.replace(tokenizer.format, stop_token_ids=stops, **of_run)
    return with_format(adapter, with_files(tokenizer, chosen, end))


def as_trained(tokenizer: Tokenizer, adapter: Any) -> Tokenizer:
    """`tokenizer` with the defaults that `adapter` records. Template variables that were set on it stay."""
    if (own := format_of(adapter)) is None or not isinstance(tokenizer, Tokenizer):
        return tokenizer
    defaults = {name: value for name in ("chat", "system") if (value := getattr(own, name)) is not None}
    variables = {**own.chat_template_kwargs, **tokenizer.format.chat_template_kwargs}
    return tokenizer.with_images_of(own).with_defaults(**defaults, classes=own.classes, chat_template_kwargs=variables)


def with_trained_columns(trained: ChatFormat | None, read: Callable[..., Dataset], **options: Any) -> Dataset:
    """`read(**options)`, with the names of fields that an adapter was `trained` with, if the data has those too."""
    if trained is None or "columns" in options:
        return read(**options)
    columns = trained.reading.get("columns") or {}
    unlabelled = {name: field for name, field in columns.items() if name != "label"}
    context = {name: field for name, field in columns.items() if name == "context"}
    data = None
    for chosen in filter(None, (columns, unlabelled, context)):
        with contextlib.suppress(InputError):
            data = read(**options, columns=chosen)
            break
    data = read(**options) if data is None else data
    if context and trained.classes:
        _check_has_context(data, context["context"], takes_chats=trained.chat is not False)
    return data


def _check_has_context(data: Dataset, field: str, *, takes_chats: bool) -> None:
    """Token ids and conversations are whole as they are. Labelled data may have gaps, as training data may."""
    whole = {"context", "input_ids", *(("messages", "conversations", "conversation") if takes_chats else ())}
    shapes = data.origin.shapes
    lacking = sum(count for shape, count in shapes.items() if whole.isdisjoint(shape.split(" + ")))
    if lacking and (data.kind == "inputs" or lacking == sum(shapes.values())):
        raise InputError(
            f"This classifier was trained with the field {field!r} as context, which is missing from {lacking:,} of "
            f"these inputs. Give each as a record with {field!r}, which is '' where there is no context. To read them "
            f"as they stand, pass columns={{'context': {field!r}}} to load_inputs or load_data "
            f"(--column context={field})."
        )


def warn_of_another_template(tokenizer: Tokenizer, adapter: Any) -> None:
    own = format_of(adapter)
    if own and own.chat and own.template not in (None, tokenizer.templates.get("default")):
        logger.warning(
            "The chat template of %s is not the one that the adapter was trained with. load_tuned gives that one.",
            tokenizer.name,
        )
