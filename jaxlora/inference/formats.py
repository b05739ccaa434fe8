"""Prompting an adapter as it was trained, whichever tokenizer it is given."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from jaxlora.data import Dataset, Tokenizer
from jaxlora.errors import InputError
from jaxlora.lora.chat_format import ChatFormat, format_of

logger = logging.getLogger("jaxlora")


def as_trained(tokenizer: Tokenizer, adapter: Any) -> Tokenizer:
    """`tokenizer` with the defaults that `adapter` records. Template variables that were set on it stay."""
    if (own := format_of(adapter)) is None or not isinstance(tokenizer, Tokenizer):
        return tokenizer
    defaults = {name: value for name in ("chat", "system") if (value := getattr(own, name)) is not None}
    variables = {**own.chat_template_kwargs, **tokenizer.format.chat_template_kwargs}
    return tokenizer.with_defaults(**defaults, classes=own.classes, chat_template_kwargs=variables)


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
