"""The format that a run teaches, which its adapter then carries."""

import dataclasses
import logging
import re
from typing import Any

from jaxlora.data import Dataset
from jaxlora.data.trained_format import ending_of, format_to_save
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.models.model import Model

logger = logging.getLogger("jaxlora")


def run_format(model: Any, adapter: Any, data: Any) -> ChatFormat | None:
    """That of the data or, for bare token ids, the one that the starting adapter has."""
    if not (isinstance(model, Model) and isinstance(adapter, Adapter) and isinstance(data, Dataset)):
        return None
    found, revision = format_to_save(data) or format_of(adapter), _commit(model)
    if not adapter.has_head:
        _report_ending(data)
    own: dict[str, Any] = {"revision": revision, "classes": (format_of(adapter) or ChatFormat()).classes}
    return dataclasses.replace(found or ChatFormat(), **own) if found or any(own.values()) else None


def _commit(model: Model) -> str | None:
    """The Hub's cache keeps each commit of a model in a folder of that name."""
    origin = model.origin
    is_from_hub = origin is not None and origin.name != str(origin.folder)
    return origin.folder.name if origin and is_from_hub and re.fullmatch("[0-9a-f]{40}", origin.folder.name) else None


def _report_ending(data: Dataset) -> None:
    tokenizer, ending = data.tokenizer, ending_of(data)
    if tokenizer is None or not ending.is_templated:
        return
    if ending.token is not None:
        if ending.token not in tokenizer.stop_ids:
            logger.info("Answers end in %s, which is not a stop token. The adapter records it as one.", ending.text)
    elif ending.text:
        logger.warning(
            "The chat template ends an answer with %r, which is not one token. The adapter records it as a stop "
            "string, which llama.cpp and vLLM do not read. For those, make it a token with add_tokens (--add-token), "
            "or end each answer with {{ eos_token }}.",
            ending.text,
        )
    else:
        logger.warning("The chat template may not end an answer, so the model may not stop. Add {{ eos_token }} to it.")
