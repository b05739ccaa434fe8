"""Turning Ctrl-C, a notebook's interrupt and SIGTERM into a request to stop after the current update."""

import signal
import threading
from types import FrameType
from typing import Any


class StopRequest:
    """While entered, notes the first such signal. A second Ctrl-C raises KeyboardInterrupt as usual."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._error: Exception | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def interrupt_with(self, error: Exception) -> None:
        """From another thread: raise `error` in the main one, if that has our handlers. A signal ends most waits."""
        if self._previous and hasattr(signal, "pthread_kill"):
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, next(iter(self._previous)))

    def _note(self, number: int, _: FrameType | None) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number

    def terminate(self) -> None:
        """Pass a SIGTERM on, so that a script does not carry on as if training had finished."""
        handler = self._previous.get(signal.SIGTERM)
        if callable(handler):
            handler(signal.SIGTERM, None)
        else:
            raise SystemExit(128 + signal.SIGTERM)
