"""Records from JSON lines, from a JSON array, and from indented objects one after another."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxlora.data.limits import JSON_SIZE, NESTING, RECORD_CHARACTERS
from jaxlora.data.read.frames import unpack
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.values import JSON, TOO_DEEP, TOO_LARGE, plain_value
from jaxlora.errors import InputError

_GAP = re.compile(r"\s*,?\s*")
# Common slips, by the character before the fault and those at it.
_SLIPS = {
    ".```": "a Markdown code fence",
    ".(//|/\\*|#)": "a comment",
    ",[]}]|.,\\s?[]}]": "a comma with nothing after it",
}


def read_json(file: TextFile, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The content decides the layout, since files of either kind go by either name."""
    records = _by_line(file) if _has_lines(file) else _whole(file)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):
        head = head if (inner := unpack(only, file, fields)) is None else inner
    return itertools.chain(head, records)


def _has_lines(file: TextFile) -> bool:
    """Whether there is a record on each line, which lets a broken one be skipped."""
    head = list(itertools.islice(filter(str.strip, file.pieces()), 2))
    if len(head) < 2:
        return not head or not head[0].lstrip().startswith("[")
    first, second = (piece.strip() for piece in head)
    if first.startswith("["):
        return head[0].endswith("\n") and first.endswith("]") and second.startswith("[")
    indented = first.startswith("{") and not first.endswith("}") and head[0].endswith("\n")
    return not indented or (first != "{" and second.startswith("{") and not head[1][0].isspace())


def _fault(error: Exception, column: int = 0) -> InputError:
    if isinstance(error, InputError):
        return error
    if isinstance(error, RecursionError):
        return InputError(TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"This is not valid JSON ({error}). Correct it.")
    around = (error.doc[: error.pos].rstrip()[-1:] or " ") + error.doc[error.pos : error.pos + 3]
    slip = next((slip for pattern, slip in _SLIPS.items() if re.match(pattern, around)), None)
    advice = f", because of {slip}. Remove it." if slip else ". Correct it."
    return InputError(f"This is not valid JSON ({error.msg.removesuffix(' at')} at column {column}){advice}")


def _within_limits(value: Any, text: str) -> Any:
    """`value`, which was decoded from `text`, or the error if it is too large or too deep."""
    if len(text) > RECORD_CHARACTERS:
        return InputError(TOO_LARGE)
    try:
        return plain_value(value) if text.count("[") + text.count("{") > NESTING else value
    except InputError as error:
        return error


def _by_line(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, Oversize):
            yield file.where(number), InputError(TOO_LARGE)
        elif text := line.strip().removesuffix(","):
            try:
                value = _within_limits(JSON.decode(text), text)
            except (ValueError, RecursionError) as error:
                value = _fault(error, getattr(error, "pos", 0) + 1 + len(line) - len(line.lstrip()))
            yield file.where(number), value


def _whole(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Each value in the file, and each item of an array. They are decoded singly, so that an error has a place."""
    if file.path.stat().st_size > JSON_SIZE or (text := file.read(JSON_SIZE)) is None:
        raise InputError(
            f"{file.path} is larger than {JSON_SIZE:,} bytes, which is the limit for JSON that is not in lines. "
            "Save it with one record on each line, or as Parquet."
        )
    line, start, end = 1, 0, 0
    item = 0  # The number of the next record of an array, and 0 outside one.
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if text[start] == ("]" if item else "["):
            item, end = 0 if item else 1, start + 1
            continue
        where = file.where(line) + (f", record {item}" if item else "")
        if item > 1 and "," not in gap[0]:
            raise InputError(f"{where}: A comma is missing, so this is not valid JSON. Correct it.")
        try:
            value, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{file.where(error.lineno)}: {_fault(error, error.colno)}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: {_fault(error)}") from error
        yield where, _within_limits(value, text[start:end])
        item += bool(item)
    if item:
        raise InputError(f"{file.where(line)}: The file ends before its closing ], so it is cut short. Correct it.")
