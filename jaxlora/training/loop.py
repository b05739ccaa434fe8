"""The one host loop, for a single run and for a sweep: updates, evaluation, saving, and what follows a failure."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.errors import StorageError, TrainingError
from jaxlora.models.model import Model
from jaxlora.parallel import health
from jaxlora.parallel.group import Group
from jaxlora.runs import failures
from jaxlora.runs.checkpoints import Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.report import Watcher
from jaxlora.runs.run import Run
from jaxlora.runs.signals import StopRequest
from jaxlora.runs.watchdog import Watchdog
from jaxlora.training.config import TrainConfig
from jaxlora.training.evaluation import validate
from jaxlora.training.executor import Executor, Outcome
from jaxlora.training.step import Learner, UpdateRule
from jaxlora.training.task import Plan, Task, make_loader, planned

_SAVE_SECONDS, _HANG_SECONDS = 300, 1800
_LAST_FETCH_SECONDS = 5  # How long a device gets to hand over the state, once something has hung.

logger = logging.getLogger("jaxlora")


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is settled before the first update of a process."""

    task: Task
    config: TrainConfig
    group: Group
    plan: Plan
    rule: UpdateRule
    settings: dict[str, Any]
    references: dict[str, np.ndarray]  # Filled as sequences are met.
    start: Snapshot
    folder: Folder | None
    to_export: Callable[[Any, Run], Any]  # What goes to OUT/adapter, given the adapter that was trained.

    @property
    def steps(self) -> int:
        return int(self.rule.optimizer.steps)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.task.data) // self.config.batch_size)

    @property
    def ended(self) -> bool:
        """Whether the run had nothing left to do when this process took it up."""
        return self.start.progress.ending(self.steps, self.config.patience) is not None


class Loop:
    """One process's part of a run."""

    def __init__(
        self,
        setup: Setup,
        history: list[dict[str, Any]],
        callbacks: Sequence[Callable[[Run], object]],
        stop: StopRequest,
    ) -> None:
        self.setup, self.config, self.folder, self.group = setup, setup.config, setup.folder, setup.group
        self.watchers: list[Watcher] = []
        self.terminated = False
        self._callbacks, self._stop = callbacks, stop
        self._safe = setup.start  # The last state that reached the host.
        self._progress, self._best = setup.start.progress, setup.start.best
        self._saved = self._progress if self._progress.step else None
        self._saved_at = time.monotonic()
        self._learner: Learner | None = None  # On the devices.
        self._failed_at: float | None = None
        self._diverged = False  # Nothing is saved then, since the cure is a change of settings.
        # A lone CPU never waits for anything, and one long example can keep it busy for an hour.
        can_hang = self.group.spans_processes or self.group.local[0].platform != "cpu"
        self._hang_seconds = self.config.hang_timeout or (_HANG_SECONDS if can_hang else None)
        self._watchdog = Watchdog(self._hang_seconds, stop, self._hang)
        self.run = Run(setup.steps, setup.settings, lambda: self._deliver(self._fetch().learner.adapter))
        self.run.history, self.run.step, self.run.best_step = history, self._progress.step, self._progress.best_step

    def complete(self) -> None:
        """Train to the end or to a stop, save, and leave `run` holding nothing but its results."""
        try:
            self.run.status = self._train()
            if self._progress.skipped == self._progress.step:  # A checkpoint may hold such a run's last step.
                self._check_divergence()
            with self._watchdog.watching():
                self._save()
                if self.folder is not None:
                    self.folder.checkpoints.settle()
        except BaseException as error:
            self.run.status = "failed"
            self._rescue(error)
            raise
        finally:
            adapter, step = self._result()
            delivered = self._deliver(adapter)
            self.run._adapter, self._learner = lambda: delivered, None
        ended = self._ending() is not None
        if ended and self.group.leads:
            failures.warn_if_little_was_learnt(self._progress, self.setup.task.adapter, adapter)
        if self.folder is not None:
            self.folder.export(
                self.setup.to_export(adapter, self.run), self.setup.settings, step, self._progress.step, ended
            )

    def _train(self) -> str:
        while True:
            try:
                return self._ending() or self._advance()
            except KeyboardInterrupt:
                if self.group.spans_processes:  # The others are in mid-update, and cannot join a save.
                    raise
                self._fall_back(self.group.local)
                return "interrupted"
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not health.is_device_error(error):
                    raise
                if self._watchdog.fired:  # Its error was raised inside XLA, which wrapped it.
                    raise self._hang() from error
                self._recover(error)

    def _ending(self) -> str | None:
        return self._progress.ending(self.setup.steps, self.config.patience)

    def _check_divergence(self) -> None:
        if error := failures.divergence(self._progress, self.config.max_skipped, ending=self._ending() is not None):
            self._diverged = True
            raise error

    def _advance(self) -> str:
        """Go on from the safe state, on the devices of `group`."""
        task, config, plan, group = self.setup.task, self.config, self.setup.plan, self.group
        model, beat = planned(task.model, plan), self._watchdog.beat
        with self._watchdog.watching():
            executor = Executor(group, model, task.objective, task.reference, config.reproducible, beat)
            self._learner = group.replicate(self._safe.learner)
        loader, steps = make_loader(task.data, config, plan, group.size), range(self._progress.step, self.setup.steps)
        self._warm = False
        with contextlib.closing(task.data.updates(loader, steps, lambda: self.run.adapter)) as updates:
            while True:
                with self._watchdog.watching():
                    if self._progress.unfinished is None:
                        self._update(executor, lambda: next(updates))
                    record = self._finish_step(executor)
                for watcher in self.watchers:
                    watcher(record)
                for callback in self._callbacks:  # Unwatched here, though other processes wait for them under watch.
                    callback(self.run)
                with self._watchdog.watching():
                    if ending := self._between_updates():
                        return ending

    def _update(self, executor: Executor, next_update: Callable[[], Any]) -> None:
        assert self._learner is not None
        started, update = time.perf_counter(), next_update()
        batches = executor.place(update.batches, self.setup.references.get("data"))
        self._learner, outcome = executor.update(self._learner, batches, self.setup.rule, self.config)
        skipped, progress = bool(outcome.stats.skipped), self._progress
        self._progress = dataclasses.replace(
            progress,
            step=progress.step + 1,
            unfinished=self._record(update, outcome, started),
            skipped=progress.skipped + skipped,
            skipped_in_a_row=progress.skipped_in_a_row + 1 if skipped else 0,
        )
        if skipped:
            logger.warning("Step %d was skipped: it was not finite, or had nothing to learn from.", progress.step + 1)

    def _record(self, update: Any, outcome: Outcome, started: float) -> dict[str, Any]:
        now, stats, step = time.perf_counter(), outcome.stats, self._progress.step + 1
        record = {"step": step, "epoch": step / self.setup.steps_per_epoch, "loss": float(stats.loss)}
        record |= {"grad_norm": float(stats.grad_norm), "skipped": self._progress.skipped + int(stats.skipped)}
        if outcome.rate is not None:
            record["learning_rate"] = float(outcome.rate)
        record |= {"examples": int(update.examples), "seconds": now - started}
        if update.tokens:
            record |= {"tokens": int(update.tokens), "labels": int(update.labels)}
            record["tokens_per_second"] = record["tokens"] / record["seconds"]
        if self.group.size > 1 and self._warm:  # The first exchange is mostly compiling.
            record |= {"sync_seconds": outcome.sync_seconds, "sync_share": outcome.sync_seconds / record["seconds"]}
        if self._failed_at is not None:
            record |= {"recovery_seconds": now - self._failed_at, "devices": self.group.size}
        self._warm, self._failed_at = True, None
        return record | {f"{name}_metric" if name in record else name: float(x) for name, x in stats.metrics.items()}

    def _finish_step(self, executor: Executor) -> dict[str, Any]:
        """Evaluate if that is due, then log the step. Until the end of this, it can be done again."""
        progress, config, setup = self._progress, self.config, self.setup
        assert self._learner is not None and progress.unfinished is not None
        record, best = dict(progress.unfinished), self._best
        scheduled = progress.step % (config.eval_every or self.setup.steps_per_epoch) == 0
        if setup.task.eval_sets and (scheduled or progress.step == setup.steps):
            found = validate(executor, self._learner.adapter, setup.task, config, setup.plan, setup.references)
            found["loss"] = setup.rule.validation_loss(found)
            record |= {f"eval_{name}": value for name, value in found.items()}
            # The extra evaluation at the end leaves no trace here, so a longer run could have gone the same way.
            if scheduled and self._improves(found["loss"]):
                progress = dataclasses.replace(progress, best_step=progress.step, best_loss=found["loss"], stale=0)
                best = self.group.fetch(self._learner.adapter) if config.patience else None
            elif scheduled:
                progress = dataclasses.replace(progress, stale=progress.stale + 1)
        if self.folder is not None:
            self.folder.log(record)
        self.run.history.append(record)
        self._progress, self._best = dataclasses.replace(progress, unfinished=None), best
        self.run.step, self.run.best_step = progress.step, progress.best_step
        return record

    def _improves(self, loss: float) -> bool:
        best = self._progress.best_loss
        return loss < (math.inf if best is None else best - self.config.min_delta)

    def _between_updates(self) -> str | None:
        """Save if that is due, and say why the run ends here if it does."""
        progress, config, number = self._progress, self.config, self._stop.signal
        self._check_divergence()
        overdue = time.monotonic() - self._saved_at > _SAVE_SECONDS
        due = progress.step % config.save_every == 0 if config.save_every else overdue
        # Clocks, signals and disks differ between processes, and all must act alike.
        due, busy, self.terminated, interrupted, stopped = self.group.any(
            due or progress.best_step == progress.step,
            self.folder is not None and self.folder.checkpoints.busy,
            number == signal.SIGTERM,
            number is not None,
            self.run._stopping,
        )
        if due:
            self._save()
        elif self.folder is not None and not busy:
            self.folder.checkpoints.settle()
        return self._ending() or ("interrupted" if interrupted else "stopped" if stopped else None)

    def _fetch(self, device: Any = None) -> Snapshot:
        if self._learner is None:
            return self._safe
        return Snapshot(self._progress, self.group.fetch(self._learner, device), self._best)

    def _fetch_in_time(self, device: Any) -> Snapshot | None:
        seconds = _LAST_FETCH_SECONDS if self._watchdog.fired else self._hang_seconds
        return self._fetch(device) if seconds is None else health.within(seconds, lambda: self._fetch(device))

    def _hang(self) -> TrainingError:
        self._failed_at = time.perf_counter()
        out = self.folder.path if self.folder else None
        return failures.hang(self._hang_seconds, self.run.step, out, in_job=self.group.spans_processes)

    def _save(self) -> None:
        self._safe, self._saved_at = self._fetch(), time.monotonic()
        if self.folder is not None and self._saved != self._progress:
            self.folder.flush()
            self.folder.checkpoints.start(self._safe, self.setup.references, self._metadata(self.folder))
            self._saved = self._progress

    def _metadata(self, folder: Folder) -> dict[str, Any]:
        return folder.stored(self.setup.plan, self.setup.steps_per_epoch, self._safe.progress.step)

    def _fall_back(self, devices: Sequence[Any]) -> None:
        """Take the state from one of `devices`, or if it was lost in mid-update, go back to the last safe one."""
        for device in devices:
            with contextlib.suppress(RuntimeError, ValueError):  # Donated, or the result of a failed computation.
                snapshot = self._fetch_in_time(device)
                if snapshot is not None and snapshot.learner.step == snapshot.progress.step:
                    self._safe = snapshot
                    break
        self._progress, self._best, self._learner = self._safe.progress, self._safe.best, None
        self.run.step, self.run.best_step = self._progress.step, self._progress.best_step
        logged = self._progress.step - (self._progress.unfinished is not None)
        if self.run.history and self.run.history[-1]["step"] > logged:
            self.run.history[:] = [record for record in self.run.history if record["step"] <= logged]
            if self.folder is not None:
                self.folder.write_history(self.run.history)

    def _recover(self, error: Exception) -> None:
        """Leave out the devices that fail their probe, or raise if that cannot help."""
        self._failed_at = time.perf_counter()
        found = health.probe(self.group.local)
        working = tuple(each.device for each in found if each.ok)
        failed = "; ".join(f"{each.device} ({each.problem})" for each in found if not each.ok)
        self._fall_back(working)
        holds_a_shard = isinstance(self.setup.task.model, Model) and self.setup.task.model.mesh is not None
        if failed and working and not self.group.spans_processes and not holds_a_shard:
            logger.warning("Going on from step %d on %d device(s), without %s.", self.run.step, len(working), failed)
            self.group = Group(working)
            return
        out, in_job = self.folder.path if self.folder else None, self.group.spans_processes
        raise failures.device_failure(error, failed, self.run.step, out, in_job=in_job) from error

    def _rescue(self, error: BaseException) -> None:
        """Keep the work done so far, without hiding `error`."""
        try:
            self._fall_back(self.group.local)
            worth_saving = self._progress.step or isinstance(error, TrainingError)
            if self.folder is not None and worth_saving and not (self._diverged or isinstance(error, StorageError)):
                self.folder.flush()
                self.folder.checkpoints.rescue(self._safe, self.setup.references, self._metadata(self.folder))
        except StorageError as failure:
            logger.warning("%s", failure)

    def _result(self) -> tuple[Any, int]:
        """The adapter to hand over, and its step."""
        progress, last = self._safe.progress, self.run.history[-1] if self.run.history else {}
        if self.run.status == "finished" and self._improves(last.get("eval_loss", math.nan)):
            self.run.best_step = progress.step
        elif self._best is not None and progress.best_step and self.run.status in ("finished", "stopped early"):
            return self._best, progress.best_step
        return self._safe.learner.adapter, progress.step

    def _deliver(self, adapter: Any) -> Any:
        # After a failure the default device may be the broken one.
        return jax.device_put(adapter) if self.group == self.setup.group and self._failed_at is None else adapter
