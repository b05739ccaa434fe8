"""The errors that jaxlora raises on purpose, its logger, and the wording they share."""

import difflib
import importlib
import logging
import math
import numbers
import operator
import re
import sys
from collections.abc import Iterable
from typing import Any

INT32_MAX = 2**31 - 1  # Steps, positions and other counters are 32-bit integers on the devices.

_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with the characters that a terminal would obey written as escapes. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _escape_record(record: logging.LogRecord) -> bool:
    """Warnings quote users' text too, and any handler may send them to a terminal."""
    message = record.getMessage()
    if (shown := printable(message)) != message:
        record.msg, record.args = shown, ()
    return True


logger = logging.getLogger("jaxlora")
logger.addFilter(_escape_record)


class JaxloraError(Exception):
    """Base of every error raised on purpose. The message names the cause and the fix."""

    run: Any = None  # When `train` raised it: the run as far as it got, with its adapter.

    def __str__(self) -> str:
        return printable(super().__str__())  # A message may quote the user's data, and ends up in a terminal.


class InputError(JaxloraError, ValueError):
    """A file, record, argument or setting cannot be used as given."""


class HubError(InputError):
    """A name is not a local folder, and the Hugging Face Hub did not supply it."""


class StorageError(JaxloraError):
    """Saved data is damaged or cannot be read, or a save failed."""


class DamageError(StorageError):
    """Saved data is not what was written. An error in reading it is a plain StorageError, since that may pass."""


class MissingFileError(DamageError):
    """A file of a save is not there. It may be lost, or only have been moved."""


class TrainingError(JaxloraError):
    """A run cannot go on. `recoverable` says whether running it again resumes from a checkpoint."""

    def __init__(self, message: str, *, recoverable: bool = False) -> None:
        super().__init__(message)
        self.recoverable = recoverable


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that only one of the package's extras installs. `purpose` begins the error that names it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(needs_extra(extra, purpose)) from error


def needs_extra(extra: str, purpose: str) -> str:
    return f"{purpose} needs jaxlora's extra {extra}. In its clone: pip install '.[{extra}]'."


def suggest(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the known name nearest to `name`, or '' when none is near."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def check_choice(field: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a `value` that is not among `choices`."""
    options = list(choices)
    if value not in options:
        raise InputError(f"{field} is {value!r}; choose one of {', '.join(map(repr, options))}.")


def check_number(
    field: str,
    value: object,
    *,
    whole: bool = False,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse a `value` that is not a finite number within the bounds given."""
    given = {"at least": least, "above": above, "at most": most, "below": below}
    bounds = {word: bound for word, bound in given.items() if bound is not None}
    if (
        isinstance(value, numbers.Integral if whole else numbers.Real)
        and not isinstance(value, bool)
        and not (isinstance(value, int) and abs(value) > sys.float_info.max)  # math.isfinite would overflow.
        and math.isfinite(value)
        and all(_COMPARISONS[word](value, bound) for word, bound in bounds.items())
    ):
        return
    limits = " and ".join(f"{word} {bound}" for word, bound in bounds.items())
    raise InputError(
        f"{field} is {value!r}; it must be a {'whole' if whole else 'finite'} number {limits}".strip() + "."
    )
