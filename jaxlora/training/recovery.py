"""Running the loop to its end, through interrupts, hangs and devices that fail, and keeping the work done so far."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax

from jaxlora.errors import StorageError, TrainingError, logger
from jaxlora.parallel import health
from jaxlora.parallel.group import Group
from jaxlora.runs import failures
from jaxlora.runs.signals import Abandoned
from jaxlora.runs.watchdog import Watchdog
from jaxlora.training.loop import Loop

_LAST_FETCH_SECONDS = 5  # How long a device gets to hand over the state, once something has hung.


class Recovery:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._state, self._job, self._trainer = loop, loop.state, loop.job, loop.job.trainer
        self._in_job, seconds = self._trainer.group.spans_processes, loop.job.hang_seconds
        self._watchdog = Watchdog(seconds, loop.stop, self._hang, loop.state.save_alone, in_job=self._in_job)

    def complete(self) -> Any:
        """Train to the end or to a stop, save, and return the resulting adapter on the host."""
        state, watchdog = self._state, self._watchdog
        try:
            with watchdog:
                if not self._job.is_saved:
                    with watchdog.watching():
                        state.save()
                state.run.status = self._train()
                if state.progress.skipped == state.progress.step:  # A checkpoint may hold such a run's last step.
                    state.check_divergence()
                with watchdog.watching():
                    state.save()
                    if self._job.folder is not None:
                        self._job.folder.checkpoints.settle()
        except BaseException as error:
            state.run.status = "failed"
            self._rescue(error)
            raise
        finally:
            adapter = state.hand_over()
        return adapter

    def _train(self) -> str:
        while True:
            try:
                return self._state.ending() or self._loop.run(self._watchdog)
            except KeyboardInterrupt:
                if self._in_job:  # The others are in mid-update, and cannot join a save.
                    raise
                self._fall_back(self._trainer.group.local)
                return "interrupted"
            except Abandoned:
                if self._watchdog.timed_out or self._in_job:
                    raise self._hang() from None
                logger.warning("The run stops without the scores of %s, which was running.", self._watchdog.culprit)
                self._fall_back(self._trainer.group.local)
                return "interrupted"
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not health.is_device_error(error):
                    raise
                if self._watchdog.fired:  # Its error was raised inside XLA, which wrapped it.
                    raise self._hang() from error
                self._leave_out_failed_devices(error)

    def _hang(self) -> TrainingError:
        state, seconds = self._state, self._job.hang_seconds
        if culprit := self._watchdog.culprit:
            return failures.unanswered(
                culprit, seconds if self._watchdog.timed_out else None, state.run.step, state.out
            )
        state.failed_at = time.perf_counter()
        return failures.hang(seconds, state.run.step, state.out, in_job=self._in_job)

    def _fall_back(self, devices: Sequence[Any]) -> None:
        """Take the state from one of `devices`, or if it was lost in mid-update, go back to the last safe one."""
        state, seconds = self._state, _LAST_FETCH_SECONDS if self._watchdog.fired else self._job.hang_seconds
        for device in devices:
            with contextlib.suppress(RuntimeError, ValueError):  # Donated, or the result of a failed computation.
                fetch = functools.partial(state.snapshot, device)
                snapshot = fetch() if seconds is None else health.within(seconds, fetch)
                if snapshot is not None and snapshot.learner.step == snapshot.progress.step:
                    state.safe = snapshot
                    break
        state.go_back()

    def _leave_out_failed_devices(self, error: Exception) -> None:
        """Those are the ones that fail their probe. It raises if going on without them cannot help."""
        state = self._state
        state.failed_at, found = time.perf_counter(), health.probe(self._trainer.group.local)
        working = tuple(each.device for each in found if each.ok)
        failed = "; ".join(f"{each.device} ({each.problem})" for each in found if not each.ok)
        self._fall_back(working)
        if not (failed and working) or self._in_job or getattr(self._job.model, "mesh", None) is not None:
            raise failures.device_failure(error, failed, state.run.step, state.out, in_job=self._in_job) from error
        logger.warning("Going on from step %d on %d device(s), without %s.", state.run.step, len(working), failed)
        self._trainer.release(Group(working))

    def _rescue(self, error: BaseException) -> None:
        """Keep the work done so far, without hiding `error`."""
        try:
            self._fall_back(self._trainer.group.local)
        except StorageError as failure:
            logger.warning("%s", failure)
            return
        worth_saving = self._state.progress.step or isinstance(error, TrainingError)
        if worth_saving and not (self._state.is_hopeless or isinstance(error, StorageError)):
            self._state.save_alone(self._state.safe)
