"""Records from files whose names do not give their format, such as .txt: lines of text, a document or a table."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.data.read.tables import Header
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.values import TOO_LARGE, field_name
from jaxlora.errors import InputError

_NAME = re.compile(r"([\w#/()-]+( [\w#/()-]+){0,2})?")  # A column's name has a few words and no punctuation.
_CHOOSE = "To choose, pass text_as='lines', 'table' or 'documents' (--text-as)."


def read_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield file.where(number), InputError(TOO_LARGE) if isinstance(line, Oversize) else line.removesuffix("\n")


def read_document(file: TextFile) -> Iterator[tuple[str, Any]]:
    if (text := file.read(RECORD_CHARACTERS)) is None:
        yield str(file.path), InputError(TOO_LARGE)
    elif text.strip():
        yield str(file.path), text
    else:
        file.log.warn(f"{file.path} is empty, so it gives no document.")


def is_table(file: TextFile, header: Header, mapped: Collection[str]) -> bool:
    """Whether `header` really is one. Where the file could be read either way, a warning says how it was read."""
    top = [(number, line[:100_000]) for number, line in enumerate(itertools.islice(file.lines(), header.line + 20))]
    top = [(number, line) for number, line in top if line.strip()]
    tabs, first = header.delimiter == "\t", header.line == top[0][0]
    names = all(_NAME.fullmatch(cell.strip()) for cell in header.cells)
    spaced = not tabs and f"{header.delimiter} " in dict(top)[header.line]  # As commas are in a sentence.

    if header.known > 1 and (tabs or header.line == 0):  # A spreadsheet saves tab-separated text as .txt.
        table, sure = names or not spaced, first and (tabs or (names and not spaced))
    elif header.known and names:
        enough = any(field_name(cell) in ("text", *mapped) for cell in header.cells)
        table, sure = enough and first and len(header.cells) > 1 and not spaced, len(header.cells) == 1 and not first
    else:
        widths = {line.strip().count("\t") for _, line in top}
        table, sure = False, len(top) < 2 or len(widths) > 1 or widths == {0}
    if not sure:
        how = "as the header of a table" if table else "as text, like every other line, though it may head a table"
        file.log.warn(f"{file.where(header.line + 1)} is read {how}. {_CHOOSE}")
    return table
