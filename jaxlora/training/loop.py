"""The loop of `train` and `sweep`. `Trainer.step` is the update itself."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxlora.runs.report import Watcher
from jaxlora.runs.run import Run
from jaxlora.runs.signals import StopRequest
from jaxlora.runs.watchdog import Watchdog
from jaxlora.training import probes
from jaxlora.training.run_state import RunState


class Loop:
    """One process's part of a run. Work is done while the watchdog is `watching`, so that a hang ends the run."""

    def __init__(self, state: RunState, callbacks: Sequence[Callable[[Run], object]], stop: StopRequest) -> None:
        self.job, self.state, self.callbacks, self.stop = state.job, state, callbacks, stop
        self.judge = self.job.judge_type(self.job, may_be_logged=bool(callbacks))
        self.watchers: list[Watcher] = []  # The progress bar and the trackers.
        self.terminated = False  # Whether any process has had a SIGTERM.
        self._has_logged = False

    def run(self, watchdog: Watchdog) -> str:
        """Train from the last safe state until the run ends or is told to stop, and return its status."""
        job, state, trainer = self.job, self.state, self.job.trainer
        with watchdog.watching():
            state.place(watchdog.beat)
        with contextlib.closing(trainer.updates(job.source)) as updates:
            while True:
                with watchdog.watching():
                    # A run that stopped between an update and its evaluation goes on with the evaluation.
                    if state.progress.unfinished is None:
                        started = time.perf_counter()
                        with watchdog.calling_users():
                            answers = job.answered(next(updates), state)  # GRPO samples and scores its rows here.
                        stats = job.summary(trainer.step(answers.update))
                        state.note_update(answers, stats, started)
                    unlogged = state.progress, state.best
                    record = self._evaluate_and_log(watchdog)
                for watcher in self.watchers:
                    watcher(record)
                self._call_back(record, unlogged, watchdog)
                with watchdog.watching():
                    if status := self._save_and_check():
                        return status

    def _evaluate_and_log(self, watchdog: Watchdog) -> dict[str, Any]:
        """Evaluate if that is due, and write the step's line of history."""
        job, state, step = self.job, self.state, self.state.progress.step
        record, judged = dict(state.progress.unfinished or {}), (state.progress, state.best)
        self.judge.check_criterion(record, state)
        is_scheduled = step % (job.config.eval_every or job.steps_per_epoch) == 0
        if job.eval_sets and (is_scheduled or step == job.steps):
            with watchdog.calling_users():
                record |= {f"eval_{name}": value for name, value in job.validate(state).items()}
            state.probes = probes.with_answers(state.probes, job)
            judged = self.judge.after_evaluation(state, record, is_scheduled=is_scheduled)
        state.log(record, *judged)
        return record

    def _call_back(self, record: dict[str, Any], unlogged: tuple[Any, Any], watchdog: Watchdog) -> None:
        """Call the callbacks, and add what they log to the step's line. They may take as long as they like."""
        state, written, run = self.state, dict(record), self.state.run
        logged: dict[str, float] = {}
        run._logged = logged
        try:
            for callback in self.callbacks:
                callback(run)
        except BaseException:
            if self._has_logged or logged or self.judge.is_logged:  # A resume calls them again, so no figure is lost.
                state.progress, state.best = unlogged
            raise
        finally:
            run._logged = None
        if logged and self.job.folder is not None:
            self.job.folder.amend(written, written | logged)
        self._has_logged |= bool(logged)
        with watchdog.watching():
            state.progress, state.best = self.judge.after_callbacks(state, logged)
            run.best_step = state.progress.best_step
        for watcher in self.watchers if logged else ():
            watcher({"step": record["step"], **logged})

    def _save_and_check(self) -> str | None:
        """Save if that is due, and say why the run ends here if it does."""
        state, folder, number = self.state, self.job.folder, self.stop.signal
        state.check_divergence()
        # Clocks, signals and disks differ between processes, and all must act alike.
        is_due, is_busy, self.terminated, interrupted, stopped = self.job.trainer.group.any(
            state.is_save_due(),
            folder is not None and folder.checkpoints.busy,
            number == signal.SIGTERM,
            number is not None,
            state.run._stopping,
        )
        if is_due:
            state.save()
        elif folder is not None and not is_busy:
            folder.checkpoints.settle()
        return state.ending() or ("interrupted" if interrupted else "stopped" if stopped else None)
