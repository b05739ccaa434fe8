"""The loss of a model, with or without an adapter, over a whole data set."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxlora.data import prefetch
from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.parallel.group import Devices, Group
from jaxlora.training.config import TrainConfig
from jaxlora.training.engine import Engine, means, no_reference
from jaxlora.training.task import Plan, Task, checked, choose_plan, make_eval_loader

_ARRAY_EXAMPLES = 64  # At a time, over all devices.


def evaluate(
    model: Any,
    data: Any,
    *,
    adapter: Any = None,
    objective: Any = "sft",
    reference: Any = None,
    devices: Devices = None,
    row_length: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """`loss`, the objective's metrics, and the numbers of `examples` and `labels`. Every example counts once.

    For DPO, `reference` is the adapter that training started from; by default it is the base model alone.
    """
    task = checked(model, adapter, objective, data)
    if reference is not None:
        if not task.needs_reference:
            raise InputError("This objective uses no reference policy; leave reference out.")
        checked(model, reference, objective, data)
    config = TrainConfig(batch_size=_ARRAY_EXAMPLES, row_length=row_length)
    group = Group.of(devices)
    loader = make_eval_loader(task.data, config, choose_plan(task, config, group), group.size)
    table = no_reference(task.data) if task.needs_reference else None
    with (
        advising("evaluating", group.local[0], "lower row_length or max_length", "quantise the model"),
        tqdm(total=len(task.data), unit=" examples", disable=not progress, leave=False) as bar,
    ):
        return measure(Engine(group, model, task.objective, reference), group.replicate(adapter), loader, table, bar)


def reference_tables(task: Task) -> dict[str, np.ndarray]:
    """Empty tables for `Engine.place`, under their names in a checkpoint, if the objective has a reference policy."""
    sets = {"data": task.data} | {_table_name(name): data for name, data in task.eval_sets.items()}
    return {name: no_reference(data) for name, data in sets.items()} if task.needs_reference else {}


def _table_name(eval_set: str) -> str:
    return f"eval_data:{eval_set}" if eval_set else "eval_data"


def validate(
    engine: Engine, adapter: Any, task: Task, config: TrainConfig, plan: Plan, tables: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """The loss and metrics as means over the validation sets, and each named set's own as NAME_loss and so on."""
    found = {
        name: measure(
            engine, adapter, make_eval_loader(data, config, plan, engine.group.size), tables.get(_table_name(name))
        )
        for name, data in task.eval_sets.items()
    }
    keys = [key for key in next(iter(found.values())) if key not in ("examples", "labels")]
    results = {key: sum(each[key] for each in found.values()) / len(found) for key in keys}
    for name, key in itertools.product(filter(None, found), keys):
        trial, slash, metric = key.rpartition("/")  # A sweep's metrics start with their trial.
        results[f"{trial}{slash}{name}_{metric}"] = found[name][key]
    return results


def measure(engine: Engine, adapter: Any, loader: Any, reference: np.ndarray | None, bar: Any = None) -> dict[str, Any]:
    """`evaluate`, for a stacked adapter that is already on the engine's devices."""
    parts, examples, labels = [], 0, 0
    with contextlib.closing(prefetch(loader, range(loader.steps_per_epoch))) as updates:
        for update in updates:
            parts += engine.measure(adapter, engine.place(update.batches, reference, same_rows=True))
            examples, labels = examples + update.examples, labels + update.labels
            if bar is not None:
                bar.update(update.examples)
    return means(parts) | {"examples": examples, "labels": labels}
