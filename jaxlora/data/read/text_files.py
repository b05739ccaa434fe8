"""The lines of a text file, however it was encoded, compressed or ended."""

import contextlib
import dataclasses
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.errors import InputError

# Almost any bytes decode as Windows-1252. Western text has no runs of accented letters, and no UTF-8 such as "Ã©".
_TRAILING = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_GARBLED = re.compile(f"[\xa1-\xff]{{4}}|[\xc2-\xdf][{_TRAILING}]|[\xe0-\xf4][{_TRAILING}]{{2}}")
_ASK = "Save it as UTF-8, or name its encoding, as in encoding='cp1251' (--encoding cp1251)."
_PIECE = 1 << 16


class Oversize(str):
    """Stands for a line that is over the size limit, and holds none of its text."""

    quotes: int  # How many the line had, which tells a table whether the line ends inside a cell.


@dataclasses.dataclass
class TextFile:
    path: Path
    encoding: str | None
    log: Log

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def lines(self) -> Iterator[str]:
        """Each line with its "\\n", if it has one, or an `Oversize` in its place."""
        pieces = self.pieces(2 * RECORD_CHARACTERS)
        for piece in pieces:
            if len(piece) <= RECORD_CHARACTERS:
                yield piece
                continue
            line = Oversize("?\n")
            line.quotes = piece.count('"')
            while not piece.endswith("\n") and (piece := next(pieces, "")):
                line.quotes += piece.count('"')
            yield line

    def read(self, limit: int) -> str | None:
        """All the text, or None if it has more than `limit` characters."""
        text = io.StringIO()
        for piece in self.pieces():
            text.write(piece)
            if text.tell() > limit:
                return None
        return text.getvalue()

    def pieces(self, size: int = _PIECE) -> Iterator[str]:
        """The text in lines, or in parts of them where they are longer than `size`."""
        number, fresh = 1, True
        try:
            encoding = self.encoding or self._detected
            with self._open() as raw, io.TextIOWrapper(raw, encoding) as file:
                while piece := file.readline(size):
                    if not piece.isascii():
                        piece = piece.lstrip("\ufeff") if fresh else piece  # Joined files keep their marks.
                        if encoding == "cp1252" and not self.encoding:
                            self._vouch_for(piece, number)
                    if "\0" in piece:
                        raise InputError(
                            f"{self.where(number)}: This is not a text file, since it holds a NUL character. "
                            "Remove that, or save the data as CSV, JSONL or Parquet."
                        )
                    fresh = piece.endswith("\n")
                    number += fresh
                    yield piece if fresh else piece.removesuffix("\x1a")
        except UnicodeError as error:
            # The decoder works ahead of the lines, and its error holds the bytes that it had in hand.
            number += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise InputError(
                f"{self.where(number)}: This is not {encoding} text, or the file mixes encodings. {_ASK}"
            ) from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is a damaged gzip file ({error}). Copy or download it again.") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self.path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw

    @functools.cached_property
    def _detected(self) -> str:
        """UTF-16 or UTF-32 if the first bytes show it, and otherwise what the first line that is not ASCII is in.

        A few accented letters cannot tell one legacy code page from another, so only the commonest is a candidate.
        """
        with self._open() as file:
            if (unicode := json.detect_encoding(file.peek(4)[:4])) != "utf-8":
                return unicode
            lines = iter(functools.partial(file.readline, RECORD_CHARACTERS), b"")
            if not (line := next(itertools.filterfalse(bytes.isascii, lines), b"")):
                return unicode
        import chardet  # Here, so that `bench gpu` runs on a machine that lacks it.

        # chardet reads only a text's start. It takes control characters, or a first word such as "BMI", for signs of a
        # binary format, and a last byte for a UTF-8 character that was cut short.
        text = b" %s " % re.sub(rb"[\0-\x1f]", b" ", line.lstrip(bytes(range(128))))
        found = chardet.detect(text, include_encodings=[unicode, "cp1252"], compat_names=False)
        return found["encoding"] or unicode

    def _vouch_for(self, piece: str, number: int) -> None:
        """Say that the file is read as Windows-1252, or refuse it if that garbles this piece."""
        if _GARBLED.search(piece):
            raise InputError(f"{self.where(number)}: This is not Western text, or the file mixes encodings. {_ASK}")
        self.log.warn(f"{self.path} is not UTF-8, so it is read as Windows-1252. If that is wrong: {_ASK}")
