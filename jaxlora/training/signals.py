"""Turning Ctrl-C, a notebook's interrupt and SIGTERM into a request to stop after the current update."""

import signal
import threading
from types import FrameType
from typing import Any


class StopRequest:
    """While entered, notes the first such signal. A second Ctrl-C raises KeyboardInterrupt as usual."""

    def __init__(self) -> None:
        self.signal: int | None = None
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

    def _note(self, number: int, _: FrameType | None) -> None:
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
