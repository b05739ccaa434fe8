"""Ending a run when a device or another process stops answering without raising any error."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from jaxlora.errors import TrainingError
from jaxlora.parallel import exits
from jaxlora.runs.signals import StopRequest

# How long the training thread has to notice its error. Some of XLA's waits cannot be interrupted at all.
GRACE_SECONDS = 15


class Watchdog:
    """Within `watching`, work must end or `beat` every `seconds`. If not, `failure()` is raised in the caller."""

    def __init__(self, seconds: float | None, stop: StopRequest, failure: Callable[[], TrainingError]) -> None:
        self.fired = False
        self._seconds, self._stop, self._failure = seconds, stop, failure
        self._last_beat = time.monotonic()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._seconds is None:
            yield
            return
        self.beat()
        done = threading.Event()
        threading.Thread(target=self._watch, args=(self._seconds, done), name="jaxlora-watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, seconds: float, done: threading.Event) -> None:
        while (left := self._last_beat + seconds - time.monotonic()) > 0:
            if done.wait(left):
                return
        self.fired, error = True, self._failure()
        atexit.register(exits.end_at_once, "", 1)  # JAX's own exit would wait for the computation that hangs.
        self._stop.interrupt_with(error)
        if not done.wait(GRACE_SECONDS):
            exits.end_at_once(f"Error: {error}", 1)
