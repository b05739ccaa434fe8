"""Records from JSON lines, from a JSON array, and from indented objects one after another."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxlora.data.limits import NESTING, RECORD_CHARACTERS
from jaxlora.data.read.frames import unpack
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.values import JSON, TOO_DEEP, TOO_LARGE, plain_value
from jaxlora.errors import InputError

_SPACE = re.compile(r"\s*")
# Common slips, by the character before the fault and those at it.
_SLIPS = {
    ".```": "a Markdown code fence",
    ".(//|/\\*|#)": "a comment",
    ",[]}]|.,\\s?[]}]": "a comma with nothing after it",
}
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]]*+')


def read_json(file: TextFile, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The content decides the layout, since files of either kind go by either name."""
    records = _by_line(file) if _has_lines(file) else _Stream(file).records()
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
    detail = f"{error.msg.removesuffix(' at')} at column {column}" if isinstance(error, json.JSONDecodeError) else error
    if isinstance(error, json.JSONDecodeError):
        before, rest = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 3]
        for pattern, slip in _SLIPS.items():
            if re.match(pattern, f"{before or ' '}{rest}"):
                return InputError(f"This is not valid JSON ({detail}), because of {slip}. Remove it.")
    return InputError(f"This is not valid JSON ({detail}). Correct it.")


def _checked(value: Any, text: str) -> Any:
    return plain_value(value) if text.count("[") + text.count("{") > NESTING else value


def _by_line(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, Oversize):
            yield file.where(number), InputError(TOO_LARGE)
        elif text := line.strip().removesuffix(","):
            try:
                value = _checked(JSON.decode(text), text)
            except (ValueError, RecursionError) as error:
                value = _fault(error, getattr(error, "pos", 0) + 1 + len(line) - len(line.lstrip()))
            yield file.where(number), value


class _Stream:
    """Decodes one value at a time, so that a large array is never in memory whole."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.pieces = file, file.pieces()
        self.text, self.at, self.line = "", 0, 1

    def records(self) -> Iterator[tuple[str, Any]]:
        while self.next_character():
            if self.text[self.at] != "[":
                yield self.file.where(self.line), self.value()
                self.skip(",")
                continue
            self.skip("[")
            for count in itertools.count(1):
                if self.skip("]"):
                    break
                yield f"{self.file.where(self.line)}, record {count}", self.value()
                if not self.skip(",") and self.next_character() != "]":
                    fault = "A comma is missing" if self.next_character() else "The file ends before its closing ]"
                    raise InputError(f"{self.file.where(self.line)}: {fault}, so this is not valid JSON. Correct it.")

    def more(self) -> bool:
        """At least double the unread text, if the file has more."""
        parts, size = [self.text[self.at :]], 0
        for piece in self.pieces:
            parts.append(piece)
            if (size := size + len(piece)) > max(len(parts[0]), 1 << 16):
                break
        self.text, self.at = "".join(parts), 0
        return size > 0

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        while True:
            self.advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]

    def skip(self, character: str) -> bool:
        found = self.next_character() == character
        self.at += found
        return found

    def pass_over(self) -> None:
        """Move to the end of a value that is too large to decode, holding little of it at a time."""
        where, depth, quoted = self.file.where(self.line), 0, False
        while True:
            self.advance((_IN_STRING if quoted else _OUTSIDE_STRING).match(self.text, self.at).end())  # type: ignore[union-attr]
            character = self.text[self.at : self.at + 1]
            if character in ("", "\\"):
                if not self.more():
                    raise InputError(f"{where}: {TOO_LARGE}")
                continue
            self.at += 1
            quoted ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if not (depth or quoted):
                return

    def value(self) -> Any:
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > RECORD_CHARACTERS:
                    self.pass_over()
                    return InputError(TOO_LARGE)
                if not (cut_short and self.more()):
                    raise InputError(f"{self.file.where(line)}: {_fault(error, error.colno)}") from error
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.file.where(self.line)}: {_fault(error)}") from error
        text = self.text[self.at : end]
        self.advance(end)
        try:
            return InputError(TOO_LARGE) if len(text) > RECORD_CHARACTERS else _checked(value, text)
        except InputError as error:
            return error
