"""Users' functions of answers, such as metrics and rewards: finding one by name, and calling it."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from jaxlora.errors import InputError, first_line, suggest
from jaxlora.rl.modules import import_file

_running: list[str] = []


@contextlib.contextmanager
def calling(subject: str) -> Iterator[None]:
    """Within this, `running` gives `subject`, such as "the reward 'short'"."""
    _running.append(subject)
    try:
        yield
    finally:
        _running.remove(subject)


def running() -> str | None:
    """The user's function that is being called, for the message about a hang. Any thread may ask."""
    return next(iter(_running[-1:]), None)


def names_a_function(given: object) -> bool:
    return isinstance(given, str) and given.rpartition(":")[0].endswith(".py")


def function_in_file(given: str, role: str) -> Callable[..., Any]:
    """The function that FILE.py:FUNCTION names."""
    file, _, name = given.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"The {role} {given!r} names {path}, which is not a file. Check the path.")
    try:
        names = vars(import_file(path))
    except (Exception, SystemExit) as error:  # The user's file can raise anything.
        raise InputError(f"Running {path} raised {type(error).__name__}: {first_line(error)}. Correct it.") from error
    if not callable(names.get(name)):
        raise InputError(f"{path} has no function {name!r}.{suggest(name, names)}")
    return names[name]


def arguments_of(subject: str, function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Those of the `offered` arguments that `function` takes."""
    signature, offered = inspect.signature(function), list(offered)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [each for each in offered if takes_all or each in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise InputError(
            f"{subject} cannot be called ({error}). Its arguments must be among {', '.join(offered)}."
        ) from error
    return taken


def started(work: Awaitable[Any]) -> Future[Any]:
    """Start what an async function returned. All share one event loop, to which their clients and locks are tied."""

    async def wait() -> Any:
        return await work

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop(os.getpid()))


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """On a thread of its own, since a notebook's thread already runs one."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Whoever awaits the task gets it as well.
                loop.run_forever()

    threading.Thread(target=run, name="jaxlora-rewards", daemon=True).start()
    return loop
