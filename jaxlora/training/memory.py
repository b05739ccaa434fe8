"""How much memory the compiled step needs, and the plan that makes it fit.

The figures are XLA's own, for the program that the first update runs anyway. Other programs are compiled only when
that one does not fit, or when a longer row later in the run might not.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlora.errors import InputError
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group
from jaxlora.training.arrays import ArrayData
from jaxlora.training.config import TrainConfig
from jaxlora.training.engine import Engine
from jaxlora.training.task import Plan, Task, choose_plan, make_loader, planned

_CPU_SLOTS, _ACCELERATOR_SLOTS = 512, 8192  # In one call. More gains little, and on a CPU it leaves the cache.
_SHORT_ROW, _SHORTEST_ROW = 512, 128  # Below the first, more recomputing costs less than shorter rows do.
_USABLE = 0.9  # The rest is for fragmentation, the runtime and the data.
_ADAPTER_COPIES = 5  # The adapter, Adam's two moments, a micro-batch's gradient and the running sum.
_MIB = 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

logger = logging.getLogger("jaxlora")


def useful_slots(group: Group) -> int:
    """How many tokens in one call keep one of these devices busy."""
    return _CPU_SLOTS if group.devices[0].platform == "cpu" else _ACCELERATOR_SLOTS


def update_slots(task: Task, config: TrainConfig, group: Group) -> float:
    """About how many tokens of one update fall to each device."""
    return task.data.each("slots").mean() * min(config.batch_size, len(task.data)) / group.size


def fit_plan(
    task: Task, config: TrainConfig, group: Group, earlier: Plan | None = None, *, step: int = 0, adjust: bool = True
) -> Plan:
    """The fastest plan that fits, for a run that goes on from update `step` and so far followed `earlier`.

    What `config` sets is kept, and without `adjust` only the usual plan is tried. It logs the memory needed, or
    raises an error that names the settings to change.
    """
    plan = choose_plan(task, config, group, earlier)
    if earlier is None:
        plan = _filled(plan, task, config, group)
    limit = _USABLE * _capacity(group)
    held = _bytes(task.model) + _ADAPTER_COPIES * _bytes(task.adapter)
    if held > limit:
        raise _too_large("The weights and optimiser state alone need", held, limit, _smaller_weights(task, group))

    scratch = _Scratch(task, config, group, step)
    # The bits of a reproducible run must not depend on the machine's memory.
    plans = list(_leaner(plan, task, config, group)) if adjust and not config.reproducible else [plan]
    for plan in plans:
        if plan is not plans[-1] and held + scratch.least(plan) > limit:
            continue
        need = held + scratch.most(plan, enough=limit - held)
        if need <= limit:
            of = f" of {_size(limit / _USABLE)}" if np.isfinite(limit) else ""
            logger.info("A step needs up to %s%s on each device, with %s.", _size(need), of, _spelt(plan, task))
            return plan
    advice = _smaller_steps(plan, task, config) + _smaller_weights(task, group)
    raise _too_large(f"With {_spelt(plan, task)}, a step needs", need, limit, advice)


def _filled(plan: Plan, task: Task, config: TrainConfig, group: Group) -> Plan:
    """`plan` with as many rows at a time as keep a device busy, if an update has that many."""
    if config.rows_per_device or config.reproducible or isinstance(task.data, ArrayData) or not plan.row_length:
        return plan
    slots = min(update_slots(task, config, group), useful_slots(group))
    return dataclasses.replace(plan, rows_per_device=max(1, round(slots / plan.row_length)))


def _leaner(first: Plan, task: Task, config: TrainConfig, group: Group) -> Iterator[Plan]:
    """`first`, and then plans that take ever less memory and more time."""
    is_text = not isinstance(task.data, ArrayData)
    remats = [first.remat]
    if first.remat and not config.remat:
        remats += {"none": ["matmuls", "full"], "matmuls": ["full"], "full": []}[first.remat]
    for remat in remats:
        plan = dataclasses.replace(first, remat=remat)
        yield plan
        while plan.rows_per_device > 1 and not config.rows_per_device:
            yield (plan := dataclasses.replace(plan, rows_per_device=plan.rows_per_device // 2))
        length = plan.row_length or -(-config.batch_size // group.size)
        shortest = (_SHORTEST_ROW if remat == remats[-1] else _SHORT_ROW) if is_text else 1
        while length // 2 >= shortest and not config.row_length:
            yield (plan := dataclasses.replace(plan, row_length=(length := length // 2)))


class _Scratch:
    """The working memory of the step, in bytes on one device.

    It is a fixed part plus a part for each slot. So scaling a measurement up to more slots gives an upper bound, and
    scaling it down a lower bound.
    """

    def __init__(self, task: Task, config: TrainConfig, group: Group, step: int) -> None:
        self._task, self._group, self._step, self._reproducible = task, group, step, config.reproducible
        self._examples = min(config.batch_size, len(task.data))
        self._loader = functools.cache(lambda plan: make_loader(task.data, config, plan, group.size))
        self._measured: dict[str | None, tuple[int, int]] = {}  # For each remat, the latest (slots, bytes).

    def least(self, plan: Plan) -> float:
        """A lower bound, with no compiling."""
        slots, size = self._measured.get(plan.remat, (1, 0))
        return size * min(1, _slots(self._batches(plan)[1]) / slots)

    def most(self, plan: Plan, enough: float) -> float:
        """An upper bound for the whole run, which is exact unless it is already within `enough`."""
        first, largest = self._batches(plan)
        size = self._measure(plan, first)
        bound = size * _slots(largest) / _slots(first)
        return bound if bound <= enough or _slots(largest) == _slots(first) else self._measure(plan, largest)

    def _batches(self, plan: Plan) -> tuple[Any, Any]:
        """The largest micro-batch of the next update, and of any update."""
        loader = self._loader(plan)
        first = max(loader.update(self._step).batches, key=_slots)
        if isinstance(self._task.data, ArrayData):
            return first, max(loader.update(0).batches, key=_slots)
        return first, loader.empty_batch(loader.row_lengths[-1])

    def _measure(self, plan: Plan, batch: Any) -> int:
        self._measured[plan.remat] = (_slots(batch), self._compile(plan, batch))
        return self._measured[plan.remat][1]

    def _compile(self, plan: Plan, batch: Any) -> int:
        task, group = self._task, self._group
        # Through the engine, so that the run finds this very program in JAX's cache.
        engine = Engine(group, planned(task.model, plan), task.objective, reproducible=self._reproducible)
        size = engine.working_bytes(group.replicate(task.adapter), group.split(batch))
        return size * min(engine.lanes, self._examples)


def _slots(batch: Any) -> int:
    return batch.tokens.size if hasattr(batch, "tokens") else _bytes(batch.examples)


def _bytes(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def _capacity(group: Group) -> float:
    """The least memory that any device has. It is the total and not what is free, so that a plan is repeatable."""
    own = min(_device_bytes(device, sharing=len(group.local)) for device in group.local)
    if not group.spans_processes:
        return own
    return float(group.fetch_all(group.replicate(np.float32(own))).min())


def _device_bytes(device: Any, sharing: int) -> float:
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit") or np.inf
    limits = [np.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows does not say.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No container, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits) / sharing


def _size(count: float) -> str:
    return f"{count / (1024 * _MIB):.1f} GiB" if count >= 1024 * _MIB else f"{count / _MIB:.1f} MiB"


def _spelt(plan: Plan, task: Task) -> str:
    if isinstance(task.data, ArrayData):
        return f"row_length={plan.row_length}" if plan.row_length else "its share of the batch at once"
    return ", ".join(f"{name}={value!r}" for name, value in dataclasses.asdict(plan).items() if value is not None)


def _smaller_steps(plan: Plan, task: Task, config: TrainConfig) -> list[str]:
    fixed = [name for name in ("row_length", "rows_per_device") if (getattr(config, name) or 1) > 1]
    advice = [f"lower {name}" for name in fixed or ["row_length"] * config.reproducible]
    if plan.remat not in (None, "full"):
        advice.append('set remat="full"')
    if not isinstance(task.data, ArrayData) and task.data.longest > (plan.row_length or 0):
        advice.append(f"lower max_length (the longest example has {task.data.longest} tokens)")
    if not isinstance(task.model, Model):
        advice.append("use jax.checkpoint in the objective")
    return advice


def _smaller_weights(task: Task, group: Group) -> list[str]:
    advice = []
    if isinstance(task.model, Model) and task.model.quantization != "nf4":
        advice.append('load the model with quantize="nf4"')
    if group.devices[0].platform == "cpu" and len(group.local) > 1:
        advice.append("use fewer devices, which share this machine's memory")
    return [*advice, "use a smaller adapter or model"]


def _too_large(subject: str, need: float, limit: float, advice: list[str]) -> InputError:
    return InputError(
        f"{subject} {_size(need)} on each device, but only {_size(limit)} can be used. To fit, {', or '.join(advice)}."
    )
