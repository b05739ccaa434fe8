"""A sweep in the loop of `train`: each trial has its own sampled answers, figures, best step and end."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlora.core.loss_scale import ForwardOverflow
from jaxlora.core.policy import Policy
from jaxlora.core.step import Stats
from jaxlora.data import Update
from jaxlora.inference.checks import NotFinite
from jaxlora.rl.distill import DistillSource
from jaxlora.rl.grpo import Answers, RolloutSource
from jaxlora.runs.checkpoints import Progress
from jaxlora.runs.run import Run
from jaxlora.sweeps.stack import Trials, for_trials
from jaxlora.training.best import Judge, Judged
from jaxlora.training.job import Job


class EachTrialJudge(Judge):
    """With `patience`, the run's best adapter is the stack of its trials' best ones, and it ends with the last."""

    def after_evaluation(self, state: Any, record: Mapping[str, Any], *, is_scheduled: bool) -> Judged:
        progress, trainer = state.progress, self.job.trainer
        if not self.job.config.patience:
            return super().after_evaluation(state, record, is_scheduled=is_scheduled)
        trials = []
        for number, (step, loss, stale) in enumerate(progress.trials or [[None, None, 0]] * len(trainer.starts)):
            improves = self.criterion.improves(cost := record.get(f"eval_{number}/loss"), loss)
            trials.append([progress.step, cost, 0] if improves else [step, loss, stale + is_scheduled])
        steps, losses, stale = zip(*trials, strict=True)
        progress = dataclasses.replace(progress, trials=trials, stale=min(stale))
        if progress.step not in steps:
            return progress, state.best
        now, improved = trainer.group.fetch(trainer.placed_adapter), np.array(steps) == progress.step
        best = jax.tree.map(lambda new, old: np.where(improved, new.T, old.T).T, now, state.best or now)
        lowest = min(loss for loss in losses if loss is not None)
        return dataclasses.replace(progress, best_step=progress.step, best_loss=lowest), best


class SweepJob(Job):
    """In the history, trial K's columns start with "K/", and the others are those of the best trial."""

    judge_type = EachTrialJudge
    trainer: Trials
    _read = 0  # Lines of history in which divergence has been looked for.
    _in_a_row: Any = 0
    _diverged: Any = False

    def diverged(self, history: list[dict[str, Any]]) -> np.ndarray:
        """Which trials have had `max_skipped` updates in a row skipped."""
        numbers = range(len(self.trainer.starts))
        for record in history[self._read :]:
            self._in_a_row = (self._in_a_row + 1) * np.array([int(record.get(f"{k}/skipped", 0)) for k in numbers])
            self._diverged |= self._in_a_row >= self.config.max_skipped
        self._read = len(history)
        return np.broadcast_to(self._diverged, len(numbers))

    def stop_if_all_diverged(self, run: Run) -> None:
        if self.diverged(run.history).all():
            run.stop()

    def _active(self, state: Any) -> np.ndarray:
        stale = np.array([stale for _, _, stale in state.progress.trials or [[0, 0, 0]]])
        return ~self.diverged(state.run.history) & (stale < (self.config.patience or math.inf))

    def policy(self) -> Policy:
        return self.trainer.trial(0)

    def answered(self, update: Update, state: Any) -> Answers:
        trainer, objective, active = self.trainer, self.objective, self._active(state)
        update = trainer.with_references(update, objective, trainer.reference_table(objective, update))
        if not objective.added_extras:
            trainer.rule = dataclasses.replace(trainer.rule, active=active)  # type: ignore[call-arg]
            return Answers(dataclasses.replace(update, batches=[for_trials(each, active) for each in update.batches]))
        # With KTO and sampled answers, what an update holds depends on the adapter, so each trial has rows of its own.
        own = {}
        for number in np.flatnonzero(active).tolist():
            with contextlib.suppress(NotFinite, ForwardOverflow):  # Its update is skipped, and the others go on.
                own[number] = self._answered_by(number, update, state.pending_rollout or {})
        idle = np.array([k in own and not own[k].update.batches for k in range(len(active))])
        trainer.rule = dataclasses.replace(trainer.rule, active=active, idle=idle)  # type: ignore[call-arg]
        batches = [for_trials(batch, np.eye(len(active))[k]) for k in own for batch in own[k].update.batches]
        best = max(
            own.values(),
            key=lambda each: np.nan_to_num(each.figures.get("reward", 0), nan=-math.inf),
            default=Answers(dataclasses.replace(update, data=None)),
        )
        return Answers(
            dataclasses.replace(best.update, batches=batches),
            {**best.figures, **{f"{k}/{name}": x for k in own for name, x in own[k].figures.items()}},
            [{**sample, "trial": k} for k in own for sample in own[k].samples],
            {f"{k}/{name}": x for k in own for name, x in (own[k].pending or {}).items()} or None,
        )

    def _answered_by(self, number: int, update: Update, pending: Mapping[str, np.ndarray]) -> Answers:
        policy, prefix = self.trainer.trial(number), f"{number}/"
        if not isinstance(self.source, RolloutSource | DistillSource):
            return Answers(policy.with_extras(update, self.objective))
        own = {name.removeprefix(prefix): x for name, x in pending.items() if name.startswith(prefix)}
        if update.step % self.source.iterations and not own:
            raise NotFinite("The trial has no answers, since sampling them failed.")
        return self.source.answered(policy, update, own)

    def summary(self, stats: Stats) -> Stats:
        numbers = np.flatnonzero(self.trainer.rule.active)  # type: ignore[attr-defined]
        stats = dataclasses.replace(stats, loss=np.where(stats.skipped & (stats.loss == 0), np.nan, stats.loss))  # type: ignore[arg-type]
        columns = {"loss": stats.loss, "skipped": stats.skipped, **stats.metrics}
        metrics = {f"{k}/{name}": values[k] for k in numbers for name, values in columns.items()}
        best = min(numbers, key=lambda k: np.nan_to_num(stats.loss[k], nan=math.inf), default=0)
        figures = stats.loss[best], stats.stepped.any(), stats.skipped.all(), stats.grad_norm[best]
        return Stats(*figures, metrics, sync_seconds=stats.sync_seconds)

    def validate(self, state: Any) -> dict[str, float]:
        found = {int(k): self.validated_trial(int(k)) for k in np.flatnonzero(self._active(state))}
        lowest = float(np.fmin.reduce([math.nan, *(each["loss"] for each in found.values())]))
        return {"loss": lowest} | {f"{k}/{name}": value for k in found for name, value in found[k].items()}

    def validated_trial(self, number: int, stack: Any = None) -> dict[str, float]:
        try:
            return self.validated(self.trainer.trial(number, stack))
        except (NotFinite, ForwardOverflow):  # It has diverged, which is no reason to end the others.
            return {"loss": math.nan}

    def exported(self, adapter: Any, run: Run, progress: Progress) -> Any:
        """The best trial by the losses at hand, so that a sweep that was told to stop need not evaluate first."""
        numbers = range(len(self.trainer.starts))
        last = next((each for each in run.history[::-1] if "eval_loss" in each), run.history[-1] if run.history else {})
        losses = [last.get(f"eval_{k}/loss", last.get(f"{k}/loss", math.inf)) for k in numbers]
        if progress.trials and run.adapter_step == run.best_step:
            losses = [math.inf if loss is None else loss for _, loss, _ in progress.trials]
        best = int(np.where(self.diverged(run.history) | ~np.isfinite(losses), np.inf, losses).argmin())
        return self.trainer.unstacked(adapter, best)
