"""What a run's adapter records of it: the format that it teaches, its base and its objective."""

import dataclasses
import logging
import numbers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlora.data import Dataset
from jaxlora.data.events import EVENTS, REWRITTEN
from jaxlora.data.trained_format import ending_of, format_to_save, reading_of
from jaxlora.errors import InputError
from jaxlora.kernels import default_device, kernels_for
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import FORMAT_FILE, ChatFormat, format_of
from jaxlora.lora.folders import as_reference
from jaxlora.lora.sources import RUN_TOKENIZER
from jaxlora.models.model import Model
from jaxlora.objectives.base import Objective
from jaxlora.objectives.named import built_in_name, resolve
from jaxlora.rl.matching import BUILT_IN, built_in
from jaxlora.storage import files

logger = logging.getLogger("jaxlora")


def run_format(model: Any, adapter: Any, data: Any, objective: Objective | None = None) -> ChatFormat | None:
    """The format of the data or, for bare token ids, of the starting `adapter`, with the facts of this run."""
    if not (isinstance(model, Model) and isinstance(adapter, Adapter) and isinstance(data, Dataset)):
        return None
    found = format_to_save(data, has_head=adapter.has_head) or format_of(adapter)
    if not adapter.has_head:
        _report_ending(data)
    device = default_device()
    has_reference = objective is not None and objective.needs_reference and not _is_base_alone(adapter)
    own: dict[str, Any] = {
        "revision": _commit(model),
        "classes": (format_of(adapter) or ChatFormat()).classes,
        "quantize": _scheme(model),
        "dtype": None if model.dtype == np.dtype(kernels_for(device).default_dtype(device)) else model.dtype.name,
        "objective": _settings_of(objective),
        "reference": as_reference(adapter) if has_reference else None,
    }
    is_needed = found or any(own.values())
    return dataclasses.replace(found or ChatFormat(), **own, reading=reading_of(data)) if is_needed else None


def why_data_changed(run: Path, *data: Any) -> str:
    """For a run whose data differs: the rules that have changed since the run began, if they bear on `data`."""
    record = run / RUN_TOKENIZER / FORMAT_FILE
    sources = [source for each in data if isinstance(each, Dataset) for source in each.sources]
    if record.is_file() and files.read_json(record).get("version") != 1:
        return ""
    reasons = [
        f"{EVENTS[event]}: {count:,} (first: {source.origin.first[event]})."
        for source in sources
        for event in REWRITTEN
        if (count := source.counts[event])
    ]
    if not reasons:
        return ""
    return (
        f"An earlier jaxlora began it, and wrote these records in another way. {' '.join(dict.fromkeys(reasons))} "
        "Reading them in that way does not give its tokens either. If the data has not changed, start a new run from "
        f"its newest checkpoint's adapter, in {run / 'checkpoints'} (--adapter)."
    )


def trained_objective(settings: Mapping[str, Any]) -> Any:
    """The objective that `ChatFormat.objective` describes."""
    values = dict(settings)
    default = resolve(values.pop("name", "sft"))
    if unknown := sorted(values.keys() - {field.name for field in dataclasses.fields(default)}):
        raise InputError(f"The objective in {FORMAT_FILE} has the unknown setting {unknown[0]!r}. Upgrade jaxlora.")
    if "reward" in values and not _built_in_rewards(values["reward"]):  # A folder never says what code to run.
        raise InputError(f"The objective in {FORMAT_FILE} has a reward that is not built in. Remove it there.")
    return dataclasses.replace(default, **values)


def _settings_of(objective: Any) -> dict[str, Any]:
    """Those of a built-in objective other than SFT. Rewards are among them only if all are built in."""
    if (name := built_in_name(objective)) in (None, "sft"):
        return {}
    values = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}
    plain: dict[str, Any] = {key: value for key, value in values.items() if isinstance(value, str | int | float | None)}
    if rewards := _built_in_rewards(values.get("reward")):
        plain["reward"] = rewards
    return {"name": name} | plain


def _built_in_rewards(given: Any) -> list[Any] | dict[str, Any] | None:
    """Each reward as [name, weight], in a list or a dict as they were given. None unless all are built in."""
    if isinstance(given, Mapping):
        named = {key: _name_and_weight(each) for key, each in given.items()}
        return named if all(named.values()) else None
    if alone := _name_and_weight(given):
        return [alone]
    listed = [_name_and_weight(each) for each in given] if isinstance(given, list | tuple) else []
    return listed if listed and all(listed) else None


def _name_and_weight(given: Any) -> list[Any] | None:
    reward, weight = given if isinstance(given, list | tuple) and len(given) == 2 else (given, 1)
    name = reward if isinstance(reward, str) else getattr(built_in(reward), "__name__", None)
    return [name, float(weight)] if name in BUILT_IN and isinstance(weight, numbers.Real) else None


def _is_base_alone(adapter: Adapter) -> bool:
    return all(
        own.keys() <= {"A", "B", "magnitude"} and not (np.any(own["A"]) and np.any(own["B"]))
        for own in adapter.weights.values()
    )


def _scheme(model: Model) -> str | None:
    """The `quantize` with which `load_model` gives these weights. Files that are quantised in part need none."""
    matrices = (site.name for site in model.sites if site.kind in ("linear", "experts"))
    schemes = {dataclasses.replace(model, weights={name: model.weights[name]}).quantization for name in matrices}
    schemes.discard("mxfp4")
    return schemes.pop() if len(schemes) == 1 else None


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
