"""The loss of a model, with or without an adapter, over whole data sets."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxlora.data.source import Source
from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.lora.folders import reference_of
from jaxlora.objectives.base import Loss
from jaxlora.parallel.group import Devices
from jaxlora.training.config import TrainConfig
from jaxlora.training.executor import Executor
from jaxlora.training.formats import trained_objective
from jaxlora.training.policy import PlacedPolicy
from jaxlora.training.task import Plan, Task, checked, choose_plan, devices_for, make_loader
from jaxlora.training.task_metrics import Metrics, TaskMetrics, read_metrics

_ARRAY_EXAMPLES = 64  # At a time, over all devices.


def evaluate(
    model: Any,
    data: Any,
    *,
    adapter: Any = None,
    objective: Any = None,
    reference: Any = None,
    devices: Devices = None,
    row_length: int | None = None,
    progress: bool = False,
    metrics: Metrics = (),
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    samples: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Measure the loss and any metrics over a data set, as `train` does for its validation data.

    Args:
        model, data: As for `train`.
        adapter: Without one, the base model is measured.
        objective: As for `train`. By default, the one that `adapter` was trained with if it takes such data, or else
            "sft". That objective's name also brings its trained settings.
        reference: For DPO and KTO, the adapter of the reference policy, or False for the base model alone. By default,
            the one that `adapter` was trained against.
        devices: How many devices to use, or which. By default, all.
        row_length: Slots in a packed row. It changes speed, memory and rounding.
        progress: Show a progress bar.
        metrics: What to measure on generated answers, as for `train`.
        max_new_tokens: The most tokens in such an answer. By default, twice the longest reference answer.
        temperature, seed: As for `generate`.
        samples: Answer only this many of the examples. The loss is over all of them either way.

    Returns:
        A dict with `loss`, the objective's metrics, `metrics`, and the numbers of `examples` and `labels`.

    Example:
        >>> jl.evaluate(model, held_out, adapter=run.adapter, metrics=["exact_match", "stop_rate"])
    """
    objective = _as_trained(objective, adapter, data)
    task = checked(model, adapter, objective, data)
    if reference is None or reference is False:
        reference = reference_of(adapter, model) if reference is None and task.objective.needs_reference else None
    else:
        if not task.objective.needs_reference:
            raise InputError("This objective uses no reference policy; leave reference out.")
        checked(model, reference, objective, data)
    config = TrainConfig(batch_size=_ARRAY_EXAMPLES, row_length=row_length, devices=devices, seed=seed)
    answering = TaskMetrics(read_metrics(metrics), data, max_new_tokens, temperature, samples, seed)
    if answering.functions:
        answering.check(model, adapter)
    elif (max_new_tokens, temperature, samples) != (None, 0, None):
        raise InputError("The settings for generating answers have no effect without metrics (--metric). Add one.")
    group = devices_for(model, config)
    plan, table = choose_plan(task, config, group), reference_tables(task).get("data")
    with (
        advising("evaluating", group.local[0], "lower row_length or max_length", "quantise the model"),
        tqdm(total=len(task.data), unit=" examples", disable=not progress, leave=False) as bar,
    ):
        executor = Executor(group, model, task.objective, reference)
        found = _one_pass(executor, group.replicate(adapter), task.data, config, plan, table, bar.update)
    return _joined(found, answering.measure(model, adapter)) if answering.functions else found


def _as_trained(objective: Any, adapter: Any, data: Any) -> Any:
    settings = (format_of(adapter) or ChatFormat()).objective
    if objective is not None and not (isinstance(objective, str) and objective == settings.get("name")):
        return objective
    trained = trained_objective(settings)
    return trained if objective or getattr(data, "kind", None) != "sft" else "sft"


def _joined(found: dict[str, Any], measured: dict[str, float]) -> dict[str, Any]:
    if both := sorted(found.keys() & measured.keys()):
        raise InputError(f"The objective already reports {both[0]!r}. Give your metric another name.")
    return found | measured


def reference_tables(task: Task) -> dict[str, np.ndarray]:
    """For `Executor.place`: each sequence's reference value, NaN until it is met, under its name in a checkpoint."""
    if not task.objective.needs_reference:
        return {}
    sources = {"data": task.data} | {_table_name(name): source for name, source in task.eval_sets.items()}
    return {name: np.full(source.sequences, np.nan, np.float32) for name, source in sources.items()}


def _table_name(eval_set: str) -> str:
    return f"eval_data:{eval_set}" if eval_set else "eval_data"


def validate(
    executor: Executor,
    adapter: Any,
    task: Task,
    config: TrainConfig,
    plan: Plan,
    tables: Mapping[str, np.ndarray],
    step: int = 0,
) -> dict[str, float]:
    """The loss and metrics as means over the validation sets, and each named set's own as NAME_loss and so on."""
    found = {
        name: _one_pass(executor, adapter, source, config, plan, tables.get(_table_name(name)), step=step)
        for name, source in task.eval_sets.items()
    }
    for name, answering in task.metrics.items():
        with jax.default_device(executor.group.local[0]):
            own = jax.device_put(executor.group.fetch(adapter))
            found[name] = _joined(found[name], answering.measure(task.model, own, executor.beat))
    keys = [key for key in next(iter(found.values())) if key not in ("examples", "labels")]
    keys = [key for key in keys if all(key in each for each in found.values())]  # A reward may log in only some.
    results = {key: sum(each[key] for each in found.values()) / len(found) for key in keys}
    for name, key in itertools.product(filter(None, found), keys):
        # A sweep's metrics start with their trial.
        trial, slash, metric = ("", "", key) if key.startswith("rewards/") else key.rpartition("/")
        results[f"{trial}{slash}{name}_{metric}"] = found[name][key]
    return results


def _one_pass(
    executor: Executor,
    adapter: Any,
    source: Source,
    config: TrainConfig,
    plan: Plan,
    table: np.ndarray | None,
    on_examples: Callable[[int], object] = lambda count: None,
    step: int = 0,
) -> dict[str, Any]:
    """`evaluate`, for a stacked adapter that is already on the executor's devices."""
    source, order = source.for_evaluation(config.batch_size)
    loader = make_loader(source, config, plan, executor.group.size, order._replace(seed=config.seed))
    policy, parts, examples, labels = PlacedPolicy(executor, lambda: adapter, lambda: step), [], 0, 0
    if (measured := source.measure(loader, policy)) is not None:
        return measured
    with contextlib.closing(source.updates(loader, range(loader.steps_per_epoch), policy)) as updates:
        for update in updates:
            parts += executor.losses(adapter, executor.place(update.batches, table, same_rows=True))
            examples, labels = examples + update.examples, labels + update.labels
            on_examples(update.examples)
    return _means(parts) | {"examples": examples, "labels": labels}


def _means(parts: Sequence[Loss]) -> dict[str, float]:
    """The loss and metrics of all `parts`. They are added exactly, so their order and grouping do not matter."""
    total = jax.tree.map(lambda *leaves: _exact_sum(np.concatenate(leaves)), *parts)
    sums = {"loss": total.total, **total.metrics}
    return {name: value / total.weight if total.weight else math.nan for name, value in sums.items()}


def _exact_sum(values: np.ndarray) -> float:
    return math.fsum(values) if np.isfinite(values).all() else math.nan
