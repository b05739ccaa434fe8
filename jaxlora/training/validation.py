"""One pass of a placed adapter over whole data sets."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.core.policy import Policy
from jaxlora.data.source import Source
from jaxlora.errors import InputError
from jaxlora.objectives import Loss, Objective
from jaxlora.rl.grpo import RolloutSource
from jaxlora.training.task_metrics import TaskMetrics


def validate(
    policy: Policy,
    objective: Objective,
    sets: Mapping[str, Source],
    metrics: Mapping[str, TaskMetrics],
    tables: Mapping[str, np.ndarray | None],
) -> dict[str, float]:
    """The loss and metrics as means over the validation sets, and each named set's own as NAME_loss and so on."""
    found = {name: measure(policy, objective, source, tables[name]) for name, source in sets.items()}
    for name, answering in metrics.items():
        with jax.default_device(policy.group.local[0]):
            own = jax.device_put(policy.group.fetch(policy.placed_adapter))
            found[name] = joined(found[name], answering.measure(policy.model, own, policy.placed.beat))
    keys = [key for key in next(iter(found.values())) if key not in ("examples", "labels")]
    keys = [key for key in keys if all(key in each for each in found.values())]  # A reward may log in only some.
    means = {key: sum(each[key] for each in found.values()) / len(found) for key in keys}
    return means | {f"{name}_{key}": found[name][key] for name, key in itertools.product(filter(None, found), keys)}


def measure(
    policy: Policy,
    objective: Objective,
    source: Source,
    table: np.ndarray | None,
    on_examples: Callable[[int], object] = lambda count: None,
) -> dict[str, Any]:
    """The loss and the objective's metrics, with every example counted once."""
    if isinstance(source, RolloutSource):
        return source.measure(policy)
    source, order = source.for_evaluation(policy.config.batch_size)
    loader = source.loader(order, policy.plan.layout(policy.config, policy.group.size))
    parts, examples, labels = [], 0, 0
    with contextlib.closing(source.updates(loader, range(loader.steps_per_epoch))) as updates:
        for update in updates:
            parts += policy.losses(update, objective, table)
            examples, labels = examples + update.examples, labels + update.labels
            on_examples(update.examples)
    return _means(parts) | {"examples": examples, "labels": labels}


def joined(found: dict[str, Any], measured: dict[str, float]) -> dict[str, Any]:
    if both := sorted(found.keys() & measured.keys()):
        raise InputError(f"The objective already reports {both[0]!r}. Give your metric another name.")
    return found | measured


def _means(parts: Sequence[Loss]) -> dict[str, float]:
    """The loss and metrics of all `parts`. They are added exactly, so their order and grouping do not matter."""
    total = jax.tree.map(lambda *leaves: _exact_sum(np.concatenate(leaves)), *parts)
    sums = {"loss": total.total, **total.metrics}
    return {name: value / total.weight if total.weight else math.nan for name, value in sums.items()}


def _exact_sum(values: np.ndarray) -> float:
    return math.fsum(values) if np.isfinite(values).all() else math.nan
