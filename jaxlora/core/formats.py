"""What a run's adapter records of it: the format that it teaches, its base and its objective."""

import dataclasses
from typing import Any

import numpy as np

from jaxlora.data import Dataset
from jaxlora.errors import logger
from jaxlora.kernels import default_device, kernels_for
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.lora.folders import as_reference
from jaxlora.models.model import Model
from jaxlora.objectives import SFT, Objective
from jaxlora.objectives.named import built_in_name
from jaxlora.objectives.teacher import teacher_of


def run_format(model: Any, adapter: Any, data: Any, objective: Objective | None = None) -> ChatFormat | None:
    """The format of the data or, for bare token ids, of the starting `adapter`, with the facts of this run."""
    if not (isinstance(model, Model) and isinstance(adapter, Adapter)):
        return None
    device, found = default_device(), format_of(adapter)
    has_reference = objective is not None and objective.needs_reference and not _is_base_alone(adapter)
    own: dict[str, Any] = {
        "revision": model.origin and model.origin.commit,
        "quantize": model.quantized_with,
        "dtype": None if model.dtype == np.dtype(kernels_for(device).default_dtype(device)) else model.dtype.name,
        "objective": _settings_of(objective),
        "reference": as_reference(adapter) if has_reference else None,
    }
    found = dataclasses.replace(found or ChatFormat(), **own) if found or any(own.values()) else None
    if not isinstance(data, Dataset):
        return found
    return data.format_over(found, has_head=adapter.has_head, padding=adapter.head_padding)


def _settings_of(objective: Any) -> dict[str, Any]:
    """Those of a built-in objective other than plain SFT. Its rewards are not among them."""
    if (name := built_in_name(objective)) is None or objective == SFT():
        return {}
    values = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}
    plain: dict[str, Any] = {key: value for key, value in values.items() if isinstance(value, str | int | float | None)}
    return {"name": name} | plain | ({"teacher": teacher.recorded} if (teacher := teacher_of(objective)) else {})


def _is_base_alone(adapter: Adapter) -> bool:
    return all(
        own.keys() <= {"A", "B", "magnitude"} and not (np.any(own["A"]) and np.any(own["B"]))
        for own in adapter.weights.values()
    )


def report_ending(data: Any, adapter: Any) -> None:
    """Say if other programs may not see where the answers of `data` end."""
    if not (isinstance(data, Dataset) and isinstance(adapter, Adapter)) or adapter.has_head:
        return
    if (tokenizer := data.tokenizer) is None or not (ending := data.ending).is_templated:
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
