"""What a run records about itself, and what must be the same for it to resume."""

import json
import os
from collections.abc import Mapping
from typing import Any

from jaxlora import store
from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.models.model import Model
from jaxlora.runs import checkpoints, fingerprint
from jaxlora.training.config import TrainConfig
from jaxlora.training.task import Task

# What may change when a run is resumed. Under `reproducible`, the plan may not, and is checked by itself.
_FREE = {"epochs", "steps", "max_skipped", "out", "save_every", "keep", "progress", "tensorboard"}
_FREE |= {"devices", "all_reduce", "remat", "row_length", "rows_per_device", "hang_timeout"}


def describe(task: Task, config: TrainConfig, notes: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings of a run, as JSON values."""
    settings = {
        "model": task.model.name if isinstance(task.model, Model) else None,
        "objective": fingerprint.described(task.objective.given),
        "lora": task.adapter.config.to_dict() if isinstance(task.adapter, Adapter) else None,
        "train": config.to_dict(),
        "notes": notes or {},
        "versions": fingerprint.versions(),
    }
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must hold only values that JSON can: {error}.") from error


def fingerprints(task: Task, config: TrainConfig, optimizer: Any) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    sets = [f"{name}={data.fingerprint}".removeprefix("=") for name, data in sorted(task.eval_sets.items())]
    return {
        "base_model": task.model.fingerprint if isinstance(task.model, Model) else store.hash_tree(task.model),
        "starting_adapter": store.hash_tree(task.adapter),
        "training_data": task.data.fingerprint,
        "evaluation_data": " ".join(sets) or None,
        **checkpoints.recipe(task.adapter, task.objective.given, optimizer),
        "config": {name: value for name, value in config.to_dict().items() if name not in _FREE},
    }
