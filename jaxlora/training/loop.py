"""The one host loop, for a single run and for a sweep: updates, evaluation, saving, and what follows a failure."""

import contextlib
import dataclasses
import functools
import logging
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxlora.errors import StorageError, TrainingError
from jaxlora.lora.chat_format import with_format
from jaxlora.models.model import Model
from jaxlora.parallel import health
from jaxlora.parallel.group import Group
from jaxlora.runs import failures, learning
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.report import Watcher
from jaxlora.runs.run import Run
from jaxlora.runs.saved import adapter_in, shapes_of
from jaxlora.runs.signals import Abandoned, StopRequest
from jaxlora.runs.watchdog import Watchdog
from jaxlora.training import probes
from jaxlora.training.best import Criterion
from jaxlora.training.evaluation import validate
from jaxlora.training.executor import Executor, Outcome
from jaxlora.training.policy import PlacedPolicy
from jaxlora.training.setup import Setup
from jaxlora.training.step import Learner
from jaxlora.training.task import make_loader, planned

_SAVE_SECONDS = 300
_LAST_FETCH_SECONDS = 5  # How long a device gets to hand over the state, once something has hung.
# What an update's line of history has besides the objective's metrics.
_COLUMNS = {"step", "epoch", "loss", "grad_norm", "skipped", "learning_rate", "examples", "seconds", "tokens", "labels"}
_COLUMNS |= {"tokens_per_second", "sync_seconds", "sync_share", "recovery_seconds", "devices", "sampling_seconds"}

logger = logging.getLogger("jaxlora")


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
        self.watchers: list[Watcher] = [learning.IdleWarning(history)] if self.group.leads else []
        self.terminated = False
        self._callbacks, self._stop = callbacks, stop
        self._safe = setup.start  # The last state that reached the host.
        self._progress, self._best, self._held = setup.start.progress, setup.start.best, setup.start.held
        self._probes = setup.start.probes
        self._criterion = Criterion.of(setup.config)
        self._is_logged: bool | None = None  # Whether the criterion is left to callbacks. The first update shows.
        self._has_logged = False
        self._saved = self._progress if self._progress.step and setup.is_saved else None
        self._saved_at = time.monotonic()
        self._learner: Learner | None = None  # On the devices.
        self._failed_at: float | None = None
        self._diverged = False  # Nothing is saved then, since the cure is a change of settings.
        in_job = self.group.spans_processes
        self._watchdog = Watchdog(setup.hang_seconds, stop, self._hang, self._save_alone, in_job=in_job)
        out = self.folder.path if self.folder else None
        saved = functools.partial(adapter_in, out, setup.settings, shapes_of(setup.task.model) if out else None)
        self.run = Run(setup.steps, setup.settings, lambda: self._deliver(self._fetch().learner.adapter), out, saved)
        self.run.history, self.run.step, self.run.best_step = history, self._progress.step, self._progress.best_step

    def complete(self) -> None:
        """Train to the end or to a stop, save, and leave `run` holding nothing but its results."""
        try:
            with self._watchdog:
                if not self.setup.is_saved:
                    with self._watchdog.watching():
                        self._save()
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
            adapter = self._hand_over()
        ended = self._ending() is not None
        if ended and self.group.leads:
            learning.warn_if_little_was_learnt(self._progress, self.run.history, self.setup.task.adapter, adapter)
            if self.config.best_metric and self.run.best_step is None:
                logger.warning(
                    "No step has a value of best_metric, %r, so the result is the last.", self._criterion.name
                )
        if self.folder is not None:
            exported = with_format(self.setup.to_export(adapter, self.run), self.setup.chat_format)
            cost = self._progress.best_loss if ended and self.config.keeps_best else None
            self.folder.export(exported, self.run, ended=ended, cost=cost)

    def _train(self) -> str:
        while True:
            try:
                return self._ending() or self._advance()
            except KeyboardInterrupt:
                if self.group.spans_processes:  # The others are in mid-update, and cannot join a save.
                    raise
                self._fall_back(self.group.local)
                return "interrupted"
            except Abandoned:
                if self._watchdog.timed_out or self.group.spans_processes:
                    raise self._hang() from None
                logger.warning("The run stops without the scores of %s, which was running.", self._watchdog.culprit)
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
            if self.folder is not None:
                self._probes = probes.with_objective(self._probes, self.setup, executor)
            self._learner = group.replicate(self._safe.learner)
        loader, steps = make_loader(task.data, config, plan, group.size), range(self._progress.step, self.setup.steps)
        self._warm = False
        policy = PlacedPolicy(executor, lambda: self._learner and self._learner.adapter, lambda: self._progress.step)
        with contextlib.closing(task.data.updates(loader, steps, policy, self._held)) as updates:
            while True:
                with self._watchdog.watching():
                    if self._progress.unfinished is None:
                        self._update(executor, lambda: next(updates))
                    unfinished = self._progress, self._best
                    record = self._finish_step(executor)
                for watcher in self.watchers:
                    watcher(record)
                self._call_back(record, unfinished)  # Unwatched here, though other processes wait under watch.
                with self._watchdog.watching():
                    if ending := self._between_updates():
                        return ending

    def _update(self, executor: Executor, next_update: Callable[[], Any]) -> None:
        assert self._learner is not None
        with self._watchdog.calling_users():
            started, update = time.perf_counter(), next_update()
        self._probes = probes.with_answers(self._probes, self.setup)
        batches = executor.place(update.batches, self.setup.references.get("data"))
        self._learner, outcome = executor.update(self._learner, batches, self.setup.rule, self.config)
        skipped, progress = bool(outcome.stats.skipped), self._progress
        progress_now = dataclasses.replace(
            progress,
            step=progress.step + 1,
            unfinished=self._record(update, outcome, started),
            skipped=progress.skipped + skipped,
            skipped_in_a_row=progress.skipped_in_a_row + 1 if skipped else 0,
        )
        self._progress, self._held = progress_now, update.held
        if update.sample and self.group.leads:
            self.run.samples.add({"step": progress.step + 1, **update.sample})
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
        return (
            record
            | update.metrics
            | {f"{name}_metric" if name in record else name: float(x) for name, x in stats.metrics.items()}
        )

    def _finish_step(self, executor: Executor) -> dict[str, Any]:
        """Evaluate if that is due, then log the step. Until the end of this, it can be done again."""
        progress, config, setup = self._progress, self.config, self.setup
        assert self._learner is not None and progress.unfinished is not None
        record, cost = dict(progress.unfinished), None
        self._check_criterion(record)
        scheduled = progress.step % (config.eval_every or self.setup.steps_per_epoch) == 0
        if setup.task.eval_sets and (scheduled or progress.step == setup.steps):
            adapter = self._learner.adapter
            with self._watchdog.calling_users():
                found = validate(executor, adapter, setup.task, config, setup.plan, setup.references, progress.step)
            self._probes = probes.with_answers(self._probes, setup)
            found["loss"] = setup.rule.validation_loss(found)
            record |= {f"eval_{name}": value for name, value in found.items()}
            # The extra evaluation at the end can be the best, but uses up none of a longer run's patience.
            if scheduled or self._criterion.is_best(record, progress.best_loss):
                cost = self._criterion.cost(record)
        judged, best = (progress, self._best) if cost is None else self._judged(cost)
        if self.folder is not None:
            self.folder.log(record)
        self.run.history.append(record)
        self._progress, self._best = dataclasses.replace(judged, unfinished=None), best
        self.run.step, self.run.best_step = judged.step, judged.best_step
        return record

    def _check_criterion(self, record: dict[str, Any]) -> None:
        """The objective's own metrics are known only once an update has been made."""
        if self._is_logged is None:
            task = self.setup.task
            names = ["loss", *(name for name in record if name not in _COLUMNS), *task.metric_functions]
            self._is_logged = bool(self.config.best_metric) and not self._criterion.is_among(names, task.eval_sets)
            if self._is_logged and not self._callbacks:
                self._diverged = True
                raise self._criterion.unknown(names, task.eval_sets)

    def _judged(self, cost: float | None) -> tuple[Progress, Any]:
        """The progress and the best adapter, after a measurement of this step."""
        progress = self._progress
        improves = self._criterion.improves(cost, progress.best_loss)
        if not (self.group.any(improves)[0] if self._is_logged else improves):
            return dataclasses.replace(progress, stale=progress.stale + 1), self._best
        best = self.group.fetch(self._learner.adapter) if self._learner and self.config.keeps_best else None
        return dataclasses.replace(progress, best_step=progress.step, best_loss=cost, stale=0), best

    def _call_back(self, record: dict[str, Any], unfinished: tuple[Progress, Any]) -> None:
        """Call the callbacks, and add what they log to the step's line. `unfinished` is the state before that line."""
        written = dict(record)
        logged: dict[str, float] = {}
        self.run._logged = logged
        try:
            for callback in self._callbacks:
                callback(self.run)
        except BaseException:
            if self._has_logged or logged or self._is_logged:  # A resume calls them again, so no figure is lost.
                self._progress, self._best = unfinished
            raise
        finally:
            self.run._logged = None
        if logged and self.folder is not None:
            self.folder.amend(written, written | logged)
        self._has_logged |= bool(logged)
        cost = self._criterion.cost(logged, logged=True)
        with self._watchdog.watching():
            if self._is_logged and self.group.any(cost is not None)[0]:  # Perhaps only one process measures it.
                self._progress, self._best = self._judged(cost)
                self.run.best_step = self._progress.best_step
        for watcher in self.watchers if logged else ():
            watcher({"step": record["step"], **logged})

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
        return Snapshot(self._progress, self.group.fetch(self._learner, device), self._best, self._held, self._probes)

    def _fetch_in_time(self, device: Any) -> Snapshot | None:
        seconds = _LAST_FETCH_SECONDS if self._watchdog.fired else self.setup.hang_seconds
        return self._fetch(device) if seconds is None else health.within(seconds, lambda: self._fetch(device))

    def _hang(self) -> TrainingError:
        out, seconds = self.folder.path if self.folder else None, self.setup.hang_seconds
        if culprit := self._watchdog.culprit:
            return failures.unanswered(culprit, seconds if self._watchdog.timed_out else None, self.run.step, out)
        self._failed_at = time.perf_counter()
        return failures.hang(seconds, self.run.step, out, in_job=self.group.spans_processes)

    def _save(self) -> None:
        self._safe, self._saved_at = self._fetch(), time.monotonic()
        if self.folder is not None and self._saved != self._progress:
            self.folder.flush()
            self.folder.checkpoints.start(self._safe, self.setup.references, self._metadata(self.folder, self._safe))
            self._saved = self._progress

    def _save_alone(self, snapshot: Snapshot | None = None) -> None:
        """Without the other processes. The watchdog's thread calls it when this one is stuck in a user's function."""
        if self.folder is not None:
            snapshot = snapshot or self._fetch()
            try:
                self.folder.flush()
                self.folder.checkpoints.rescue(snapshot, self.setup.references, self._metadata(self.folder, snapshot))
            except StorageError as failure:
                logger.warning("%s", failure)

    def _metadata(self, folder: Folder, snapshot: Snapshot) -> dict[str, Any]:
        return folder.stored(self.setup.plan, self.setup.steps_per_epoch, snapshot.progress.step)

    def _fall_back(self, devices: Sequence[Any]) -> None:
        """Take the state from one of `devices`, or if it was lost in mid-update, go back to the last safe one."""
        for device in devices:
            with contextlib.suppress(RuntimeError, ValueError):  # Donated, or the result of a failed computation.
                snapshot = self._fetch_in_time(device)
                if snapshot is not None and snapshot.learner.step == snapshot.progress.step:
                    self._safe = snapshot
                    break
        self._progress, self._best, self._learner = self._safe.progress, self._safe.best, None
        self._held = self._safe.held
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
        except StorageError as failure:
            logger.warning("%s", failure)
            return
        worth_saving = self._progress.step or isinstance(error, TrainingError)
        if worth_saving and not (self._diverged or isinstance(error, StorageError)):
            self._save_alone(self._safe)

    def _hand_over(self) -> Any:
        """Leave the run with its result, which is also returned as it is on the host."""
        run, adapters = self.run, {self._safe.progress.step: self._safe.learner.adapter}
        if self._best is not None and run.best_step:
            adapters[run.best_step] = self._best
        result = adapters.get(run.adapter_step, self._safe.learner.adapter)
        delivered = self._deliver(result)
        run._adapter, self._learner = lambda: delivered, None
        if self.folder is None and self._best is not None:  # No checkpoint holds the other one.
            run._kept = {step: with_format(each, self.setup.chat_format) for step, each in adapters.items()}
        return result

    def _deliver(self, adapter: Any) -> Any:
        # After a failure the default device may be the broken one.
        is_healthy = self.group == self.setup.group and self._failed_at is None
        return with_format(jax.device_put(adapter) if is_healthy else adapter, self.setup.chat_format)
