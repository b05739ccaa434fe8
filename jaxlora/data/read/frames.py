"""The records in a JSON file that is one object: a wrapped list, or a table as pandas writes it."""

from collections.abc import Collection
from typing import Any

from jaxlora.data.read.text_files import TextFile
from jaxlora.data.read.unread import matters
from jaxlora.data.read.values import field_name

_WRAPPERS = ("data", "records", "rows", "examples", "items", "train")
_OF_ONE_RECORD = {"role", "from", "speaker", "messages"}  # The keys of a message, or of OpenAI's prompt.
_LISTS = {"answers", "responses", "completions", "ranked"}  # One record holds a list of texts in these.


def unpack(whole: dict[str, Any], file: TextFile, fields: Collection[str]) -> list[tuple[str, Any]] | None:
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
