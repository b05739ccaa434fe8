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
    columns = {} if "columns" in options else (trained or ChatFormat()).reading.get("columns") or {}
    for chosen in (columns, {name: field for name, field in columns.items() if name != "label"}):
        with contextlib.suppress(InputError):
            if chosen:
                return read(**options, columns=chosen)
    return read(**options)


def warn_of_another_template(tokenizer: Tokenizer, adapter: Any) -> None:
    own = format_of(adapter)
    if own and own.chat and own.template not in (None, tokenizer.templates.get("default")):
        logger.warning(
            "The chat template of %s is not the one that the adapter was trained with. load_tuned gives that one.",
            tokenizer.name,
        )
