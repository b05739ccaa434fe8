"""Users' functions of answers, such as metrics and rewards: finding one by name, and the arguments that it takes."""

import contextlib
import inspect
import runpy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxlora.errors import InputError, first_line, suggest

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
        names = runpy.run_path(str(path))
    except Exception as error:  # The user's file can raise anything.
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
