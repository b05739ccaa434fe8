"""Records from JSON: lines, an array, indented objects, or one object that wraps a list or a table from pandas."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxlora.data.limits import JSON_SIZE, NESTING, RECORD_CHARACTERS
from jaxlora.data.read.shapes import ROLE_FIELDS
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.unread import matters
from jaxlora.data.read.values import JSON, TOO_DEEP, TOO_LARGE, field_name, plain_value
from jaxlora.errors import InputError

_GAP = re.compile(r"\s*,?\s*")
# Common slips, by the character before the fault and those at it.
_SLIPS = {
    ".```": "a Markdown code fence",
    ".(//|/\\*|#)": "a comment",
    ",[]}]|.,\\s?[]}]": "a comma with nothing after it",
}
_WRAPPERS = ("data", "records", "rows", "examples", "items", "train")
_OF_ONE_RECORD = {*ROLE_FIELDS, "messages"}  # The keys of a message, or of OpenAI's prompt.
_LISTS = {"answers", "responses", "completions", "ranked"}  # One record holds a list of texts in these.


def read_json(file: TextFile, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The content decides the layout, since files of either kind go by either name."""
    records = _by_line(file) if _has_lines(file) else _whole(file)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):
        head = head if (inner := _unpack(only, file, fields)) is None else inner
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


def _unpack(whole: dict[str, Any], file: TextFile, fields: Collection[str]) -> list[tuple[str, Any]] | None:
    """The (place, record) pairs that `whole` holds, or None if it is itself a record."""
    for key in _WRAPPERS:
        if _all(whole.get(key), dict):
            _report_others(whole, (key,), file)
            return [(f"{file.path}, {key}[{index}]", each) for index, each in enumerate(whole[key])]
    rows = _rows(whole, file, fields)
    return None if rows is None else [(f"{file.path}, row {name}", row) for name, row in rows.items()]


def _all(items: Any, kind: Any) -> bool:
    return isinstance(items, list) and all(isinstance(each, kind) for each in items)


def _rows(whole: dict[str, Any], file: TextFile, fields: Collection[str]) -> dict[Any, Any] | None:
    names, rows = whole.get("columns"), whole.get("data")
    if names and rows and _all(names, str) and _all(rows, list) and {len(row) for row in rows} == {len(set(names))}:
        _report_others(whole, ("columns", "data", "index"), file)  # orient="split"
        return {index: dict(zip(names, row, strict=True)) for index, row in enumerate(rows)}

    values = list(whole.values())
    known = {field_name(name): value for name, value in whole.items() if field_name(name) in fields}
    if values and _all(values, dict):
        inner = dict.fromkeys(name for value in values for name in value)
        if not known:  # orient="index"
            return whole if any(field_name(name) in fields for name in inner) else None
        if not _OF_ONE_RECORD & set(map(field_name, inner)):  # orient="columns", which is the default.
            return {row: {name: column.get(row) for name, column in whole.items()} for row in inner}
    # `to_dict("list")` gives a list for each column. A record's own lists hold messages, ids or answers.
    columns = [column for name, column in known.items() if name != "history" and column and _all(column, str | list)]
    if columns and _all(values, list) and len(set(map(len, values))) == 1 and not known.keys() & _LISTS:
        return {index: dict(zip(whole, row, strict=True)) for index, row in enumerate(zip(*values, strict=True))}
    return None


def _report_others(whole: dict[str, Any], read: tuple[str, ...], file: TextFile) -> None:
    for key, value in whole.items():
        if key not in read:
            file.log.unused(key)
            if value and (_all(value, dict | list) or matters(key)):
                file.log.warn(f"{file.path}: Only the records under {read[0]!r} are read, and {key[:60]!r} is not.")
