"""Ending a run when a device, another process, or a user's reward or metric stops answering without any error."""

import atexit
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from jaxlora.errors import TrainingError
from jaxlora.inference.functions import running
from jaxlora.parallel import exits
from jaxlora.runs.signals import Abandoned, StopRequest

# How long the training thread has to notice its error. Some waits, of XLA and of other C code, cannot be interrupted.
GRACE_SECONDS = 15
_JOB_SECONDS = 10  # After SIGTERM, how long a job waits for a user's function. Its processes stop best together.
_TICK_SECONDS, _RETRY_SECONDS = 0.25, 2


class Watchdog:
    """Within `watching`, work must end or `beat` every `seconds`. If not, `failure()` is raised in the caller.

    A user's function is given up on then, and also after a signal to stop: `Abandoned` is raised in it. If even that
    does not end it, `rescue` is called from another thread.
    """

    def __init__(
        self,
        seconds: float | None,
        stop: StopRequest,
        failure: Callable[[], TrainingError],
        rescue: Callable[[], None] = lambda: None,
        *,
        in_job: bool = False,
    ) -> None:
        self.fired = False  # Whether a device or a peer has hung.
        self.timed_out = False  # Whether anything has.
        self._seconds, self._stop, self._in_job = seconds, stop, in_job
        self._failure, self._rescue = failure, rescue
        self._last_beat: float | None = None  # None while nothing is watched.
        self._abandoned: str | None = None
        self._done, self._rescuing = threading.Event(), threading.Lock()

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, name="jaxlora-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @property
    def culprit(self) -> str | None:
        """The user's function whose result is not to be used. A signal may have ended its child processes as well."""
        return self._abandoned or (None if self._in_job else self._stop.during)

    def beat(self) -> None:
        if self._last_beat is not None:
            self._last_beat = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._last_beat = time.monotonic()
        try:
            yield
        finally:
            self._last_beat = None

    @contextlib.contextmanager
    def calling_users(self) -> Iterator[None]:
        """Around work that calls users' functions, which may catch what is raised in them and return all the same."""
        try:
            yield
        finally:
            if self.culprit:
                with self._rescuing:
                    raise Abandoned from None

    def _watch(self) -> None:
        waited = 0.0
        while not self._done.wait(_TICK_SECONDS):
            subject, beat, number = running(), self._last_beat, self._stop.signal
            self.timed_out = bool(self._seconds and beat and time.monotonic() - beat > self._seconds)
            is_awaited = subject and (number == signal.SIGTERM if self._in_job else number)
            waited = waited + _TICK_SECONDS if is_awaited else 0
            if subject and (self.timed_out or waited > (_JOB_SECONDS if self._in_job else 1)):
                return self._abandon(subject)
            if self.timed_out:
                return self._fire()

    def _fire(self) -> None:
        self.fired, error = True, self._failure()
        atexit.register(exits.end_at_once, "", 1)  # JAX's own exit would wait for the computation that hangs.
        self._stop.interrupt_with(error)
        if not self._done.wait(GRACE_SECONDS) and self._last_beat is not None:
            exits.end_at_once(f"Error: {error}", 1)

    def _abandon(self, subject: str) -> None:
        self._abandoned, deadline = subject, time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            if running():
                self._stop.interrupt_with(Abandoned())
            if self._done.wait(_RETRY_SECONDS):
                return
        with self._rescuing:
            if running():
                self._rescue()
                if self.timed_out or self._stop.signal == signal.SIGTERM:  # A notebook's interrupt ends no process.
                    exits.end_at_once(f"Error: {self._failure()}", 1 if self.timed_out else 128 + signal.SIGTERM)
