"""`sweep`: training several adapters at once, and ranking them."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.errors import InputError, TrainingError
from jaxlora.lora.adapter import Adapter, init_adapter
from jaxlora.lora.chat_format import with_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.config import checked_config as checked_lora
from jaxlora.objectives.base import Objective
from jaxlora.parallel.group import Group
from jaxlora.runs.run import Run
from jaxlora.training import memory, occupancy
from jaxlora.training.config import TrainConfig, checked_config, total_steps
from jaxlora.training.earlier_tokens import as_begun
from jaxlora.training.evaluation import reference_tables, validate
from jaxlora.training.executor import Executor
from jaxlora.training.formats import run_format
from jaxlora.training.launch import launch, start_devices
from jaxlora.training.loss_scale import first_scale
from jaxlora.training.optimizer import make_optimizer
from jaxlora.training.resuming import with_run_kernels
from jaxlora.training.sweep_stack import EachTrial, EachTrialRule, stacked, unstacked
from jaxlora.training.sweep_trials import Sweep, Trial, read_trials
from jaxlora.training.task import (
    Task,
    checked,
    checked_objective,
    choose_plan,
    make_loader,
    prepared,
)
from jaxlora.training.tokens import with_token_rows


def _side_by_side(task: Task, objective: EachTrial, config: TrainConfig, group: Group) -> Task:
    """Where one trial's micro-batch leaves a device idle, several go side by side, if that fits."""
    together = count = objective.trials
    if task.data.slots is not None:
        longest = (
            make_loader(task.data, config, choose_plan(task, config, group), group.size).largest_batch().tokens.shape[1]
        )
        together = int(occupancy.useful_slots(group) // max(occupancy.update_slots(task, config, group), longest))
    together = max(n for n in range(1, count + 1) if n <= max(together, 1) and count % n == 0)
    if together > 1 and not config.reproducible:  # Its bits must not depend on the devices.
        wide = dataclasses.replace(task, objective=dataclasses.replace(objective, together=together))
        if memory.search(wide, config, group, adjust=False).problem is None:
            return wide
    return task


class _Divergence:
    """Which trials have had `max_skipped` updates in a row skipped. As a callback, it stops the run if all have."""

    def __init__(self, count: int, max_skipped: int) -> None:
        self._max_skipped, self._read = max_skipped, 0
        self._in_a_row, self._diverged = np.zeros(count, int), np.zeros(count, bool)

    def among(self, history: list[dict[str, Any]]) -> np.ndarray:
        for record in history[self._read :]:
            self._in_a_row = (self._in_a_row + 1) * [int(record[f"{k}/skipped"]) for k in range(len(self._in_a_row))]
            self._diverged |= self._in_a_row >= self._max_skipped
        self._read = len(history)
        return self._diverged

    def __call__(self, run: Run) -> None:
        if self.among(run.history).all():
            run.stop()


def sweep(
    model: Any,
    lora: LoraConfig,
    data: Any,
    config: TrainConfig | None = None,
    *,
    trials: Sequence[Mapping[str, Any]],
    eval_data: Any,
    objective: Any = "sft",
) -> Sweep:
    """Train a new adapter for each trial, all in one run, and rank them by their loss on `eval_data`.

    Each result equals that of `train` with the same settings, up to rounding. With `out`, the same call resumes.

    Args:
        model, data, config, eval_data, objective: As for `train`. All trials see the data in the same order.
        lora: The adapter that the trials vary.
        trials: A dict for each, with any of "learning_rate", "r", "lora_alpha" and "seed", which is `init_adapter`'s.

    Returns:
        The trials from best to worst, with `best` and a `table`.

    Example:
        >>> jl.sweep(model, lora, data, trials=[{"r": 4}, {"r": 16}], eval_data=held_out).best.adapter
    """
    lora, config = checked_lora(lora), checked_config(config)
    data, eval_data = as_begun(data, eval_data, [config.out])
    objective = checked_objective(objective).for_data(None, data)
    settings = read_trials(trials, lora, config)
    _check_options(lora, config, objective, eval_data)
    model, starts = with_run_kernels(model, config), []
    for own in settings:
        start = init_adapter(
            model, dataclasses.replace(lora, r=own["r"], lora_alpha=own["lora_alpha"]), seed=own["seed"]
        )
        starts.append(with_token_rows(model, prepared(model, start, objective, config.seed), data))
    single = checked(model, starts[0], objective, data, eval_data)
    group = start_devices(single, config)
    optimizer = make_optimizer(config, total_steps(config, -(-len(single.data) // config.batch_size)), starts[0])
    rates = np.array([own["learning_rate"] for own in settings], np.float32)
    rule = EachTrialRule(optimizer, rates, first_scale=first_scale(model))
    stack, factors = stacked(starts)
    each_trial = EachTrial(objective, len(starts), factors)
    task = _side_by_side(dataclasses.replace(single, adapter=stack, objective=each_trial), each_trial, config, group)
    chat_format = run_format(model, starts[0], data, objective)
    divergence = _Divergence(len(starts), config.max_skipped)

    def ranked(run: Run) -> Sweep:
        last = run.history[-1] if run.history else {}
        found = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
        if not found:  # It ended between two evaluations.
            plan, executor = choose_plan(task, config, group), Executor(group, model, task.objective, task.reference)
            found = validate(executor, group.replicate(run.adapter), task, config, plan, reference_tables(task))
        stack, results = jax.device_get(run.adapter), []
        for k, (own, start, diverged) in enumerate(zip(settings, starts, divergence.among(run.history), strict=True)):
            metrics = {name.removeprefix(f"{k}/"): float(x) for name, x in found.items() if name.startswith(f"{k}/")}
            loss, losses = metrics.pop("loss"), [record[f"{k}/loss"] for record in run.history]
            failed = bool(diverged) or not math.isfinite(loss)
            adapter = with_format(unstacked(stack, k, start), chat_format)
            results.append(Trial(own, adapter, loss, metrics, failed, losses))
        return Sweep(sorted(results, key=lambda trial: math.inf if trial.diverged else trial.eval_loss), run)

    def best_so_far(stack: Adapter, run: Run) -> Adapter:
        """By the latest losses, so that a sweep that was told to stop need not evaluate first."""
        latest = next(
            (each for each in run.history[::-1] if "eval_loss" in each), run.history[-1] if run.history else {}
        )
        losses = np.array([latest.get(f"eval_{k}/loss", latest.get(f"{k}/loss", 0)) for k in range(len(starts))])
        best = int(np.where(divergence.among(run.history) | ~np.isfinite(losses), np.inf, losses).argmin())
        return unstacked(stack, best, starts[best])

    recorded = {"trials": json.loads(json.dumps(settings, default=lambda number: number.item()))}
    try:
        run = launch(
            task,
            config,
            group,
            rule,
            chat_format,
            callbacks=[divergence],
            notes=recorded,
            must_match={"list_of_trials": recorded["trials"]},
            to_export=best_so_far,
        )
    except TrainingError as error:
        run = error.run
        if (
            run is None
            or not run.history
            or not (divergence.among(run.history).all() or run.history[-1]["skipped"] == run.steps)
        ):
            raise
    return ranked(run)


def _check_options(lora: LoraConfig, config: TrainConfig, objective: Objective, eval_data: Any) -> None:
    if objective.needs_the_loop:
        raise InputError(
            "A sweep's trials share their examples, which for KTO and GRPO depend on the adapter. Call train for each."
        )
    if eval_data is None:
        raise InputError("A sweep ranks its trials by validation loss; pass eval_data.")
    if config.best_metric:
        raise InputError("A sweep ranks its trials by validation loss; leave out best_metric.")
    if config.patience:
        raise InputError("A sweep's trials share their steps, so one cannot stop early; leave out patience.")
    if objective.needs_reference and not lora.init_lora_weights:
        raise InputError("The trials share one reference policy, so init_lora_weights cannot be False.")
