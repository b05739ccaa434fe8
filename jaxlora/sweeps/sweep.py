"""`sweep`: training several adapters at once, and ranking them."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxlora.config import TrainConfig, checked_config
from jaxlora.core.token_rows import with_token_rows
from jaxlora.errors import InputError, TrainingError
from jaxlora.lora.adapter import init_adapter
from jaxlora.lora.chat_format import with_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.config import checked_config as checked_lora
from jaxlora.objectives import GRPO, Objective
from jaxlora.objectives.named import checked_objective
from jaxlora.planning import memory, occupancy
from jaxlora.runs.run import Run
from jaxlora.sweeps.job import SweepJob
from jaxlora.sweeps.stack import Trials
from jaxlora.sweeps.trials import Sweep, Trial, read_trials
from jaxlora.training.earlier_tokens import adapter_as_begun, as_begun
from jaxlora.training.identity import describe
from jaxlora.training.resuming import with_run_kernels, with_run_rate
from jaxlora.training.train import launch


def sweep(
    model: Any,
    lora: LoraConfig,
    data: Any,
    config: TrainConfig | None = None,
    *,
    trials: Sequence[Mapping[str, Any]],
    eval_data: Any,
    objective: Any = None,
) -> Sweep:
    """Train a new adapter for each trial, all in one run, and rank them by their loss on `eval_data`.

    Each result equals that of `train` with the same settings, up to rounding. With `out`, the same call resumes.

    Lower ranks are padded to the highest. With KTO and sampled answers, each trial has rows of its own. Trials run side
    by side if one would leave the device partly idle, and otherwise take turns in the same memory.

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
    objective = checked_objective(objective, data).for_data(None, data)
    config = with_run_rate(config, objective)
    settings = read_trials(trials, lora, config)
    _check_options(lora, config, objective, eval_data)
    model, starts = with_run_kernels(model, config), []
    for own in settings:
        start = init_adapter(
            model, dataclasses.replace(lora, r=own["r"], lora_alpha=own["lora_alpha"]), seed=own["seed"]
        )
        start = adapter_as_begun(start, [config.out])
        starts.append(with_token_rows(model, objective.prepare(model, start, config.seed), data))
    trainer = Trials(model, starts[0], config.for_trainer(), objective=objective)
    trainer.prepare(data, fit=False)
    job = SweepJob(trainer, config, eval_data)
    job.chat_format = job.trained_format()
    trainer.stack(starts, [own["learning_rate"] for own in settings])
    _put_side_by_side(trainer, job.objective)
    recorded = json.loads(json.dumps(settings, default=lambda number: number.item()))
    job.settings = describe(job, {"trials": recorded})
    try:
        run = launch(job, [job.stop_if_all_diverged], must_match={"list_of_trials": recorded})
    except TrainingError as error:
        run = error.run
        if run is None or not run.history:
            raise
        if not (job.diverged(run.history).all() or run.history[-1]["skipped"] == run.steps):
            raise
    return _ranked(job, run, settings)


def _put_side_by_side(trainer: Trials, objective: Objective) -> None:
    """Where one trial's micro-batch leaves a device idle, several go side by side, if that fits."""
    work, together = trainer.work, len(trainer.starts)
    if objective.added_extras or work.config.reproducible:  # Each has its own rows, or bits that no device may change.
        return
    if work.source.slots is not None:
        longest = work.loader(work.first_plan()).largest_batch().tokens.shape[1]
        together = int(occupancy.useful_slots(work.group) // max(occupancy.update_slots(work), longest))
    trainer.together = max(n for n in range(1, max(together, 1) + 1) if len(trainer.starts) % n == 0)
    if trainer.together > 1 and memory.search(work, trainer.compiler(objective), adjust=False).problem:
        trainer.together = 1


def _ranked(job: SweepJob, run: Run, settings: list[dict[str, Any]]) -> Sweep:
    trainer, stack, results, placed = job.trainer, jax.device_get(run.adapter), [], None
    last = run.history[-1] if run.history and not job.config.patience else {}
    for number, (own, diverged) in enumerate(zip(settings, job.diverged(run.history), strict=True)):
        prefix = f"eval_{number}/"
        found = {name.removeprefix(prefix): float(x) for name, x in last.items() if name.startswith(prefix)}
        if not found:  # Its result is not that of the last evaluation.
            placed = placed or trainer.group.replicate(stack)
            found = {"loss": math.nan} if diverged else job.validated_trial(number, placed)
        loss, losses = found.pop("loss"), [each[f"{number}/loss"] for each in run.history if f"{number}/loss" in each]
        adapter = with_format(trainer.unstacked(stack, number), job.chat_format)
        results.append(Trial(own, adapter, loss, found, bool(diverged) or not math.isfinite(loss), losses))
    trainer.release()
    return Sweep(sorted(results, key=lambda trial: math.inf if trial.diverged else trial.eval_loss), run)


def _check_options(lora: LoraConfig, config: TrainConfig, objective: Objective, eval_data: Any) -> None:
    if eval_data is None:
        raise InputError("A sweep ranks its trials by validation loss; pass eval_data.")
    if config.best_metric:
        raise InputError("A sweep ranks its trials by validation loss; leave out best_metric.")
    has_reference = objective.needs_reference or (isinstance(objective, GRPO) and objective.beta)
    if has_reference and not lora.init_lora_weights:
        raise InputError("The trials share one reference policy, so init_lora_weights cannot be False.")
