"""Turning Ctrl-C, a notebook's interrupt and SIGTERM into a request to stop after the current update."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from jaxlora.inference.functions import running

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_entered: list["StopRequest"] = []
_forking = threading.local()


class Abandoned(BaseException):
    """Raised inside a reward or metric that the run will not wait for. Its `except Exception` cannot catch this."""


class StopRequest:
    """While entered, notes the first such signal. A second Ctrl-C raises KeyboardInterrupt as usual.

    Unless it `defers` them, signals act as they did before, and it serves only to `interrupt_with` an error.
    """

    def __init__(self, *, defers: bool = True) -> None:
        self._defers = defers
        self.signal: int | None = None
        self.during: str | None = None  # The user's function that was running when a signal came.
        self._error: BaseException | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            _entered.append(self)
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self in _entered:
            _entered.remove(self)

    def interrupt_with(self, error: BaseException) -> None:
        """From another thread: raise `error` in the main one, if that has our handlers. A signal ends most waits."""
        if self._previous and hasattr(signal, "pthread_kill"):
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, next(iter(self._previous)))

    def _note(self, number: int, _: FrameType | None) -> None:
        error, self._error = self._error, None
        if isinstance(error, Abandoned) and not running():  # It has returned after all.
            return
        if error is not None:
            raise error
        if not self._defers:
            self.__exit__()
            return signal.raise_signal(number)
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal, self.during = number, self.during or running()

    def terminate(self) -> None:
        """Pass a SIGTERM on, so that a script does not carry on as if training had finished."""
        handler = self._previous.get(signal.SIGTERM)
        if callable(handler):
            handler(signal.SIGTERM, None)
        else:
            raise SystemExit(128 + signal.SIGTERM)


def _before_fork() -> None:
    """Signals wait until the child has its own handlers. Python would drop one that came sooner."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _entered else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A process that a reward or a callback starts is no run, and must end when it is told to."""
    while _entered:
        _entered[-1].__exit__()
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
