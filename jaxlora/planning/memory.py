"""How much memory the compiled step needs, and the plan that makes it fit.

The figures are XLA's own, for the program that the first update runs anyway. Other programs are compiled only when
that one does not fit, or when a longer row later in the run might not.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.device_memory import (
    ADAPTER_COPIES,
    SHARDING_ADVICE,
    bytes_of,
    host_limit,
    is_described,
    is_out_of_memory,
    memory_limit,
    pinned_advice,
    spelt_size,
    to_fit,
)
from jaxlora.errors import InputError, logger
from jaxlora.kernels import kernels_for
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group
from jaxlora.planning.choices import PLAN_SETTINGS, Plan, Work
from jaxlora.planning.occupancy import filled, larger_batch_advice

_REMATS = ("none", "matmuls", "full", "offload")  # From the fastest to the leanest.
_HOST_SHARE = 0.9  # Of the host's memory, for what the devices offload.

Compiler = Callable[[Plan, Any], tuple[Any, int]]  # The step for a micro-batch, and how many such run at once.


class Fit(NamedTuple):
    """The plan that a search ended on, with its figures in bytes on one device."""

    plan: Plan
    need: float
    limit: float
    problem: str | None  # If it does not fit: both figures, and the settings to change.
    program: Any = None  # The compiled step that was measured last.
    offloaded: float = 0  # Bytes of the host's memory that each device takes.


def fit_plan(work: Work, compiler: Compiler, earlier: Plan | None = None, **options: Any) -> Plan:
    """The fastest plan that fits. It logs the memory needed, or raises an error that names the settings to change."""
    plan, need, limit, problem, _, offloaded = search(work, compiler, earlier, **options)
    if problem:
        raise InputError(problem)
    of = f" of {spelt_size(limit)}" if math.isfinite(limit) else ""
    host = f" and {spelt_size(offloaded)} on the host for each" if offloaded else ""
    logger.info("A step needs up to %s%s on each device%s, with %s.", spelt_size(need), of, host, _spelt(plan, work))
    if earlier and earlier.kernels not in (None, plan.kernels):
        logger.warning(
            "This run used the kernels %s and goes on with %s, so it will round differently from an unbroken one.",
            earlier.kernels,
            plan.kernels,
        )
    if work.group.leads and "only" not in options and (advice := larger_batch_advice(work, plan)):
        logger.warning("%s", advice)
    return plan


def search(
    work: Work,
    compiler: Compiler,
    earlier: Plan | None = None,
    *,
    step: int = 0,
    answering: int = 0,
    only: Any = None,
    adjust: bool = True,
    exact: bool = False,
) -> Fit:
    """The first plan that fits, or else the leanest, for a run that followed `earlier` up to update `step`.

    `answering` is the memory that metrics generate in. Given `only` one micro-batch, the rows stay as they are. Without
    `adjust`, no other plan is tried. With `exact`, the need is always that of the largest step.
    """
    config, group, plan = work.config, work.group, work.first_plan(earlier)
    plan = plan if earlier else filled(plan, work)
    limit = kernels_for(group.local[0]).usable_memory * _capacity(group)
    resident = _bytes((work.model, work.teacher)) + ADAPTER_COPIES * _bytes(work.adapter)
    resident += work.source.resident_bytes + work.tower_bytes[0]

    def too_large(subject: str, need: float, advice: list[str]) -> str:
        amount = spelt_size(need) if math.isfinite(need) else "more memory than it could be compiled with"
        remedies = to_fit(advice + _smaller_weights(work, group), group.local[0])
        return f"{subject} {amount} on each device, but only {spelt_size(limit)} can be used. {remedies}"

    alone = too_large("The weights and optimiser state alone need", resident, []) if resident > limit else None
    if alone and not exact:
        return Fit(plan, resident, limit, alone)
    scratch = _Scratch(work, compiler, step, only)
    sampling = work.source.working_bytes(config.batch_size, group, reproducible=config.reproducible)
    if not alone and resident + answering > limit:
        advice = ["lower eval_max_new_tokens", "leave the longest prompts out of the validation data"]
        alone = too_large("Generating answers for the metrics needs", resident + answering, advice)
        if not exact:
            return Fit(plan, resident + answering, limit, alone)
    # The bits of a reproducible run must not depend on the machine's memory.
    plans = list(_leaner(plan, work)) if adjust and not config.reproducible else [plan]
    plans = [each for each in plans if only is None or dataclasses.replace(each, remat=plan.remat) == plan]
    for plan in plans:
        if plan is not plans[-1] and resident + scratch.least(plan) > limit:
            continue
        stepping = scratch.exactly(plan) if exact else scratch.most(plan, enough=limit - resident)
        need = resident + max(stepping, sampling, answering, work.tower_bytes[1])
        if math.isfinite(need) and need <= limit:
            offloaded = scratch.offloaded(plan)
            return Fit(plan, need, limit, _host_problem(offloaded, group), scratch.program, offloaded)
    advice = _smaller_steps(plan, work) + ["give Trainer the objective, so that it plans the rows"] * (only is not None)
    problem = alone or too_large(f"With {_spelt(plan, work)}, a step needs", need, advice)
    return Fit(plan, need if math.isfinite(need) else resident, limit, problem, scratch.program)


def _host_problem(offloaded: float, group: Group) -> str | None:
    """Why this host cannot keep so many bytes for each device. A card that is only described has another host."""
    if not offloaded or is_described(group.local[0]):
        return None
    total, limit = offloaded * len(group.local), _HOST_SHARE * host_limit()
    subject = f"A step keeps {spelt_size(total)} of the layers' inputs in the host's memory"
    if total > limit:
        return f"{subject}, but only {spelt_size(limit)} can be used. To fit, lower max_length, or use a larger host."
    if advice := pinned_advice(offloaded):
        return f"{subject}, which is more than JAX will take. To fit, {advice}, or lower max_length."
    return None


def _leaner_remats(remat: str | None, group: Group) -> list[str]:
    offered = _REMATS if kernels_for(group.local[0]).can_offload else _REMATS[:-1]
    return list(offered[_REMATS.index(remat) + 1 :]) if remat else []


def _leaner(first: Plan, work: Work) -> Iterator[Plan]:
    """`first`, and then plans that take ever less memory and more time."""
    config, group = work.config, work.group
    remats = [first.remat, *([] if config.remat else _leaner_remats(first.remat, group))]
    for remat in remats:
        plan = dataclasses.replace(first, remat=remat)
        yield plan
        while plan.rows_per_device > 1 and not config.rows_per_device:
            yield (plan := dataclasses.replace(plan, rows_per_device=plan.rows_per_device // 2))
        length = plan.row_length or -(-config.batch_size // group.size)
        shortest = work.source.shortest_rows[remat in ("full", remats[-1])]
        while length // 2 >= shortest and not config.row_length:
            yield (plan := dataclasses.replace(plan, row_length=(length := length // 2)))


class _Scratch:
    """The working memory of the step, in bytes on one device.

    It is a fixed part plus a part for each slot. So scaling a measurement up to more slots gives an upper bound, and
    scaling it down a lower bound.
    """

    def __init__(self, work: Work, compiler: Compiler, step: int = 0, only: Any = None) -> None:
        self._work, self._compiler, self._step, self._only = work, compiler, step, only
        self._loader = functools.cache(work.loader)
        self._measured: dict[str | None, tuple[int, int]] = {}  # For each remat, the latest (slots, bytes).
        self.program: Any = None

    def least(self, plan: Plan) -> float:
        """A lower bound, with no compiling."""
        slots, size = self._measured.get(plan.remat, (1, 0))
        return size * min(1, slots_of(self._batches(plan)[1]) / slots)

    def most(self, plan: Plan, enough: float) -> float:
        """An upper bound for the whole run, which is exact unless it is already within `enough`."""
        first, largest = self._batches(plan)
        size = self._measure(plan, first)
        if not math.isfinite(size):
            return size
        bound = size * slots_of(largest) / slots_of(first)
        return bound if bound <= enough or slots_of(largest) == slots_of(first) else self._measure(plan, largest)

    def exactly(self, plan: Plan) -> float:
        """That of the largest micro-batch in the run."""
        return self._measure(plan, self._batches(plan)[1])

    def offloaded(self, plan: Plan) -> float:
        """The host's memory for the largest micro-batch, once `plan` has been measured. It has no fixed part."""
        if plan.remat != "offload" or not (analysis := self.program.memory_analysis()):
            return 0
        return analysis.host_temp_size_in_bytes * slots_of(self._batches(plan)[1]) / self._measured[plan.remat][0]

    def _batches(self, plan: Plan) -> tuple[Any, Any]:
        """The largest micro-batch of the next update, and of any update."""
        if self._only is not None:
            return self._only, self._only
        loader = self._loader(plan)
        return max(loader.update(self._step).batches, key=slots_of), loader.largest_batch()

    def _measure(self, plan: Plan, batch: Any) -> float:
        self.program = None
        try:
            size = self._compile(plan, batch)
        except Exception as error:  # On a GPU, the compiler tries kernels out, which takes memory too.
            if not is_out_of_memory(error):
                raise
            return math.inf
        self._measured[plan.remat] = (slots_of(batch), size)
        return size

    def _compile(self, plan: Plan, batch: Any) -> int:
        work, group = self._work, self._work.group
        self.program, at_once = self._compiler(plan, batch)
        size = working_bytes(self.program) * min(at_once, work.config.batch_size, len(work.source))
        # With a real card, the compiler has counted the workspace.
        if is_described(group.local[0]) and isinstance(work.model, Model):
            rows, length = batch.tokens.shape
            size += work.model.kernels.workspace_bytes(work.model.config.heads, rows // group.size, length)
        return size


def working_bytes(program: Any) -> int:
    """The memory that a compiled step works in on each device."""
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.alias_size_in_bytes if analysis else 0


def slots_of(batch: Any) -> int:
    return batch.tokens.size if hasattr(batch, "tokens") else _bytes(batch.examples)


def _bytes(tree: Any) -> int:
    return bytes_of(jax.tree.leaves(tree))


def _capacity(group: Group) -> float:
    """The least memory that any device has. It is the total and not what is free, so that a plan is repeatable."""
    own = min(map(memory_limit, group.local)) / (len(group.local) if group.local[0].platform == "cpu" else 1)
    if not group.spans_processes:
        return own
    return float(group.fetch_all(group.replicate(np.float32(own))).min())


def _spelt(plan: Plan, work: Work) -> str:
    if work.source.slots is None:
        return f"row_length={plan.row_length}" if plan.row_length else "its share of the batch at once"
    return ", ".join(f"{name}={value!r}" for name in PLAN_SETTINGS if (value := getattr(plan, name)) is not None)


def _smaller_steps(plan: Plan, work: Work) -> list[str]:
    config, group = work.config, work.group
    fixed = [name for name in ("row_length", "rows_per_device") if (getattr(config, name) or 1) > 1]
    advice = [f"lower {name}" for name in fixed or ["row_length"] * config.reproducible]
    advice += [f'set remat="{remat}"' for remat in _leaner_remats(plan.remat, group) if remat != "matmuls"][:1]
    if work.source.longest > (plan.row_length or 0):
        advice += work.source.advice
        advice.append(f"lower max_length (the longest example has {work.source.longest} tokens)")
    if not isinstance(work.model, Model):
        advice.append("use jax.checkpoint in the objective")
    return advice


def _smaller_weights(work: Work, group: Group) -> list[str]:
    advice = []
    if isinstance(work.model, Model) and group.local[0].platform != "cpu":
        advice.append(SHARDING_ADVICE if work.model.mesh is None else "shard it over more devices")
    if isinstance(work.model, Model) and work.model.quantization != "nf4":
        advice.append('load the model with quantize="nf4"')
    if work.teacher is not None and work.teacher.model is not None:
        advice.append("quantise or shard the teacher (--teacher-quantize, --teacher-shard)")
    if work.source.resident_bytes:
        advice.append("use a smaller reward model, or one that you have loaded with quantize or shard")
    if group.devices[0].platform == "cpu" and len(group.local) > 1:
        advice.append("use fewer devices, which share this machine's memory")
    return [*advice, "use a smaller adapter or model"]
