"""How a run's model and data were read, for `jaxlora train --config` to read them in the same way."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlora.data import Dataset
from jaxlora.data.dataset import in_order
from jaxlora.kernels import kernels_for
from jaxlora.lora import Adapter
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.models.model import Model
from jaxlora.objectives.base import as_given
from jaxlora.objectives.teacher import teacher_of
from jaxlora.rl.grpo import RolloutSource
from jaxlora.rl.matching import BUILT_IN
from jaxlora.training.identity import is_users
from jaxlora.training.job import Job

_NO_FLAGS: tuple[str, ...] = (
    "paths",
    "splits",
    "weights",
    "kind",
    "class_names",
    "ending",
    "for_head",
    "kept_by_default",
)
_NO_FLAGS += ("objective", "extras", "spans", "reads_context")


def data_hashes(data: Any, eval_data: Any) -> dict[str, Any]:
    sets = eval_data if isinstance(eval_data, Mapping) else {"": eval_data}
    validation = sorted(each.fingerprint for each in sets.values() if isinstance(each, Dataset))
    return {"training data": data.fingerprint, "validation data": " ".join(validation)}


def describe_inputs(job: Job, data: Any, eval_data: Any, adapter: Any) -> dict[str, Any]:
    """The "flags" that give these inputs, what is "not_recorded" since no flag's value is known, and "hashes"."""
    if not (isinstance(job.model, Model) and isinstance(data, Dataset)):
        return {}
    flags = _of_model(job.model, job.chat_format) | _of_reading(data) | _of_paths(data, eval_data)
    if (seed := getattr(adapter, "drawn_from", None)) != job.config.seed:
        flags["adapter_seed"] = seed
    flags["metrics"] = [name for name, each in job.metric_functions.items() if _is_built_in(name, each)] or None
    flags["classes"] = list(getattr(as_given(job.objective), "classes", ())) or None
    if flags["classes"] == in_order(data.classes):
        del flags["classes"]
    if isinstance(job.source, RolloutSource):
        terms = job.source.rewards.terms
        names = [name for term in terms for name, built_in in BUILT_IN.items() if term.judge is built_in]
        if names and len(names) == len(terms):
            flags |= {"reward": names, "reward_weights": ",".join(str(term.weight) for term in terms)}
    if (teacher := teacher_of(job.objective)) and teacher.name:
        flags |= {"teacher": teacher.name, "teacher_quantize": teacher.quantize, "teacher_shard": teacher.shard}
    has_paths = any(flags.get(name) for name in ("eval_data", "eval_sets", "eval_fraction"))
    unknown = {
        "adapter": "the trained adapter that it started from" if _is_trained(job.trainer.start) else None,
        "eval_data": "its validation data" if eval_data is not None and not has_paths else None,
        "reward": "its own rewards" if getattr(job.objective, "reward", None) and "reward" not in flags else None,
        **{name: f"its {name}" if getattr(job.objective, name, None) else None for name in ("tools", "environment")},
        "teacher": "its teacher" if teacher and not teacher.name else None,
        "metrics": "its own metrics" if len(flags["metrics"] or ()) < len(job.metric_functions) else None,
    }
    return {
        "flags": {name: value for name, value in flags.items() if value is not None},
        "not_recorded": {name: what for name, what in unknown.items() if what},
        "hashes": data_hashes(data, eval_data),
    }


def _is_built_in(name: str, function: Any) -> bool:
    return not is_users(function) and function.__name__ == name


def _is_trained(adapter: Any) -> bool:
    """A new adapter's B matrices are zero, unless its config asks for another start."""
    if not isinstance(adapter, Adapter) or adapter.config.init_lora_weights not in (True, "gaussian"):
        return False
    return any(np.asarray(own.get("B", 0)).any() for own in adapter.weights.values())


def _of_model(model: Model, chat_format: ChatFormat | None) -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "dtype": None if model.dtype.name == kernels_for(device).default_dtype(device) else model.dtype.name,
        "quantize": model.quantized_with,
        "shard": model.mesh is not None or None,
        "revision": chat_format.revision if chat_format else None,
    }


def _of_reading(data: Dataset) -> dict[str, Any]:
    """The options of the first source. The command reads all sources alike, and says if that gives other data."""
    found = {name: value for name, value in data.sources[0].made_with.items() if name not in _NO_FLAGS}
    found["columns"] = [f"{field}={name}" for field, name in (found.get("columns") or {}).items()] or None
    if "max_length" in found and found["max_length"] is None:  # No flag says "no limit", but a long one does the same.
        found["max_length"] = 2**31 - 1
    if (tokenizer := data.tokenizer) is not None:
        found["system"] = found.get("system") or tokenizer.format.system
        found["chat"] = found.get("chat") or tokenizer.format.chat or None
        found |= {name: value or None for name, value in tokenizer.made_with.items()}
        if (template := found.get("chat_template")) and os.path.exists(os.path.expanduser(template)):
            found["chat_template"] = os.path.abspath(os.path.expanduser(template))
    return found


def _of_paths(data: Dataset, eval_data: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"data": _paths(data)}
    if weights := data.made_with.get("weights"):
        is_plain = found["data"] and len(found["data"]) == len(weights)
        found = found | {"weights": ",".join(map(str, weights))} if is_plain else {}
    if isinstance(eval_data, Mapping):
        if all(each_sets := [_paths(each) for each in eval_data.values()]):
            found["eval_sets"] = [
                f"{name}={path}" for name, paths in zip(eval_data, each_sets, strict=True) for path in paths or ()
            ]
    elif isinstance(eval_data, Dataset):
        (part, fraction, seed), *later = eval_data.sources[0].made_with.get("splits", [(None, None, None)])
        if part is None:
            found["eval_data"] = _paths(eval_data)
        elif part == "validation" and not later and _paths(eval_data) == _paths(data):
            return found | {"eval_fraction": fraction, "split_seed": seed}
    sets = eval_data.values() if isinstance(eval_data, Mapping) else [eval_data]
    chosen = {(x.made_with.get("split"), x.made_with.get("subset")) for y in sets for x in getattr(y, "sources", ())}
    if len(chosen := chosen - {(None, None)}) > 1:  # One pair of flags serves all the sets.
        return {name: value for name, value in found.items() if not name.startswith("eval_")}
    return found | dict(zip(("eval_split", "eval_subset"), *chosen or [()], strict=False))


def _paths(data: Any) -> list[str] | None:
    each = [source.made_with.get("paths") for source in data.sources] if isinstance(data, Dataset) else [None]
    return [path for paths in each for path in paths or ()] if all(each) else None
