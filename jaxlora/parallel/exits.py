"""How a process ends when its job breaks up: with a message as its last line, and an exit code.

When a peer dies, XLA's coordination service calls abort() from a thread of its own, and JAX has no setting for that.
A Python signal handler would never run, since abort() ends the process as soon as the C handler returns.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from typing import NoReturn

import jax

_LOST = (
    "Error: This process cannot go on, because another process of the job has ended, cannot be reached or never "
    "joined, or because XLA failed; the lines above say which. Start the job again, and it resumes from its last "
    "checkpoint."
)
_PARTING_SECONDS = 5  # How long a process that has failed waits for the others to fail with it.

_last_words = (_LOST, 1)
_ending = threading.Lock()


def _end() -> NoReturn:
    _ending.acquire()  # Two threads may get here, and only one of them should speak.
    message, code = _last_words
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # Nothing may keep the process from ending.
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode(errors="backslashreplace") if message else b"")
    os._exit(code)


_on_abort = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: _end())


def end_at_once(message: str, code: int) -> NoReturn:
    """End the process from any thread, whatever the others are waiting for."""
    global _last_words
    _last_words = message, code
    _end()


def explain_aborts() -> None:
    """From now on, an abort ends the process with a message and exit code 1."""
    if os.name == "posix":
        ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)


def leave_job(message: str, code: int) -> NoReturn:
    """End a process that has failed, without the long wait at JAX's exit for peers that may never come."""
    global _last_words
    _last_words = message, code
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher sends it as soon as any process has failed.

    def part() -> None:
        with contextlib.suppress(Exception):
            jax.distributed.shutdown()

    # If every process fails alike, as for bad input, they leave together and each gives its own message.
    parting = threading.Thread(target=part, daemon=True)
    parting.start()
    with contextlib.suppress(KeyboardInterrupt):
        parting.join(_PARTING_SECONDS)
    _end()
