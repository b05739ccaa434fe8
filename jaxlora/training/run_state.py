"""Where a run stands beside its `Trainer`: its progress, its history, and the last state that reached the host."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxlora.core.step import Stats
from jaxlora.errors import StorageError, logger
from jaxlora.lora.chat_format import with_format
from jaxlora.rl.grpo import Answers
from jaxlora.runs import failures
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.run import Run
from jaxlora.runs.saved import adapter_in, shapes_of
from jaxlora.training import probes
from jaxlora.training.job import Job

_SAVE_SECONDS = 300


class RunState:
    def __init__(self, job: Job, history: list[dict[str, Any]]) -> None:
        self.job, self.safe, start = job, job.start, job.start
        self.progress, self.best, self.pending_rollout, self.probes = (
            start.progress,
            start.best,
            start.rollout,
            start.probes,
        )
        self.failed_at: float | None = None  # When a device failed, until the next update has been made.
        self.is_hopeless = False  # Nothing is saved then, since the cure is a change of settings.
        self._saved = start.progress if start.progress.step and job.is_saved else None
        self._saved_at, self._first_group, self._is_warm = time.monotonic(), job.trainer.group, False
        self.out = job.folder.path if job.folder else None
        saved = functools.partial(adapter_in, self.out, job.settings, shapes_of(job.model) if self.out else None)
        self.run = Run(job.steps, job.settings, lambda: self._deliver(self.snapshot().learner.adapter), self.out, saved)
        self.run.history, self.run.step, self.run.best_step = history, start.progress.step, start.progress.best_step

    def place(self, beat: Callable[[], None]) -> None:
        """Put the last safe state on the devices."""
        job, trainer = self.job, self.job.trainer
        trainer.placed.beat, self._is_warm = beat, False
        trainer.placed.set_remat(trainer.plan.remat)
        trainer.placed.compares_passes = job.objective.compares_passes
        if job.folder is not None:
            self.probes = probes.with_objective(self.probes, job)
        trainer.restore(self.safe.learner)
        trainer.positions[job.source.fingerprint] = trainer.steps_done
        job.compile_ahead()

    def ending(self) -> str | None:
        return self.progress.ending(self.job.steps, self.job.config.patience)

    def check_divergence(self) -> None:
        if error := failures.divergence(self.progress, self.job.config.max_skipped, ending=self.ending() is not None):
            self.is_hopeless = True
            raise error

    def note_update(self, answers: Answers, stats: Stats, started: float) -> None:
        """Count an update, and begin its line of history."""
        now, progress, update, skipped = time.perf_counter(), self.progress, answers.update, int(stats.skipped)
        step, seconds, devices = progress.step + 1, now - started, self.job.trainer.group.size
        record = {"step": step, "epoch": step / self.job.steps_per_epoch, "loss": float(stats.loss)}
        record |= {"grad_norm": float(stats.grad_norm), "skipped": progress.skipped + skipped}
        if stats.learning_rate is not None:
            record["learning_rate"] = float(stats.learning_rate)
        record |= {"examples": int(update.examples), "seconds": seconds}
        if update.tokens:
            record |= {"tokens": int(update.tokens), "labels": int(update.labels)}
            record["tokens_per_second"] = update.tokens / seconds
        if devices > 1 and self._is_warm:  # The first exchange is mostly compiling.
            record |= {"sync_seconds": stats.sync_seconds or 0, "sync_share": (stats.sync_seconds or 0) / seconds}
        if self.failed_at is not None:
            record |= {"recovery_seconds": now - self.failed_at, "devices": devices}
        metrics = {f"{name}_metric" if name in record else name: float(x) for name, x in stats.metrics.items()}
        self._is_warm, self.failed_at, self.probes = True, None, probes.with_answers(self.probes, self.job)
        progress = dataclasses.replace(
            progress,
            step=step,
            unfinished={**record, **answers.figures, **metrics},
            skipped=progress.skipped + skipped,
            skipped_in_a_row=progress.skipped_in_a_row + 1 if skipped else 0,
        )
        self.progress, self.pending_rollout = progress, answers.pending
        for sample in answers.samples if self.job.trainer.group.leads else ():
            self.run.samples.add({"step": step, **sample})

    def log(self, record: dict[str, Any], progress: Progress, best: Any) -> None:
        """Finish a step. Until now, its evaluation could be done again."""
        if self.job.folder is not None:
            self.job.folder.log(record)
        self.run.history.append(record)
        self.progress, self.best = dataclasses.replace(progress, unfinished=None), best
        self.run.step, self.run.best_step = progress.step, progress.best_step

    def snapshot(self, device: Any = None) -> Snapshot:
        if not (trainer := self.job.trainer).is_placed:
            return self.safe
        learner = trainer.group.fetch(trainer.learner, device)
        return Snapshot(self.progress, learner, self.best, self.pending_rollout, self.probes)

    def is_save_due(self) -> bool:
        step, every = self.progress.step, self.job.config.save_every
        is_due = step % every == 0 if every else time.monotonic() - self._saved_at > _SAVE_SECONDS
        return is_due or self.progress.best_step == step

    def save(self) -> None:
        """Begin a checkpoint in the background. Every process must call it."""
        self.safe, self._saved_at = self.snapshot(), time.monotonic()
        if (folder := self.job.folder) is not None and self._saved != self.progress:
            folder.flush()
            folder.checkpoints.start(self.safe, self.job.references, self._metadata(self.safe))
            self._saved = self.progress

    def save_alone(self, snapshot: Snapshot | None = None) -> None:
        """Without the other processes. The watchdog's thread calls it when this one is stuck in a user's function."""
        if (folder := self.job.folder) is not None:
            snapshot = snapshot or self.snapshot()
            try:
                folder.flush()
                folder.checkpoints.rescue(snapshot, self.job.references, self._metadata(snapshot))
            except StorageError as failure:
                logger.warning("%s", failure)

    def _metadata(self, snapshot: Snapshot) -> dict[str, Any]:
        assert self.job.folder is not None
        return self.job.folder.stored(self.job.trainer.plan, self.job.steps_per_epoch, snapshot.progress.step)

    def go_back(self) -> None:
        """Leave the devices, and forget all that came after the last safe state."""
        self.job.trainer.release()
        self.progress, self.best, self.pending_rollout = self.safe.progress, self.safe.best, self.safe.rollout
        run, logged = self.run, self.progress.step - (self.progress.unfinished is not None)
        run.step, run.best_step = self.progress.step, self.progress.best_step
        if run.history and run.history[-1]["step"] > logged:
            run.history[:] = [record for record in run.history if record["step"] <= logged]
            if self.job.folder is not None:
                self.job.folder.write_history(run.history)

    def hand_over(self) -> Any:
        """Leave the run with nothing but its results. Its adapter is also returned as it is on the host."""
        run, adapters = self.run, {self.safe.progress.step: self.safe.learner.adapter}
        if self.best is not None and run.best_step:
            adapters[run.best_step] = self.best
        self.job.trainer.release()
        result = adapters.get(run.adapter_step, self.safe.learner.adapter)
        delivered = self._deliver(result)
        run._adapter = lambda: delivered
        if self.out is None and self.best is not None:  # No checkpoint holds the other one.
            run._kept = {step: with_format(each, self.job.chat_format) for step, each in adapters.items()}
        return result

    def _deliver(self, adapter: Any) -> Any:
        # After a failure the default device may be the broken one.
        is_healthy = self.job.trainer.group == self._first_group and self.failed_at is None
        return with_format(jax.device_put(adapter) if is_healthy else adapter, self.job.chat_format)
