"""The lines of a text file, however it was encoded, compressed or ended."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.data.values import TOO_LARGE
from jaxlora.errors import InputError

logger = logging.getLogger("jaxlora")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # How surrogateescape passes on a byte that is not UTF-8.
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_OTHER_SCRIPT = re.compile("[\udca1-\udcff]{4}")  # Western text has no such runs of accented letters.
_ASK = "Save it as UTF-8, or name its encoding, as in encoding='cp1251'."
_PIECE = 1 << 16


@dataclasses.dataclass
class TextFile:
    path: Path
    encoding: str | None
    _warned: bool = False

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def lines(self) -> Iterator[str]:
        """Each line with its "\\n", if it has one."""
        parts, size, number = [], 0, 1
        for piece in self.pieces():
            if (size := size + len(piece)) > RECORD_CHARACTERS:
                raise InputError(f"{self.where(number)}: {TOO_LARGE}")
            parts.append(piece)
            if piece.endswith("\n"):
                yield "".join(parts)
                parts, size, number = [], 0, number + 1
        if parts:
            yield "".join(parts)

    def pieces(self) -> Iterator[str]:
        """The text in lines, or in parts of them where they are long."""
        number, found, fresh = 1, None, True
        try:
            with self._open() as (file, guessed):
                while piece := file.readline(_PIECE):
                    if not piece.isascii():
                        piece = piece.lstrip("\ufeff") if fresh else piece  # Joined files keep their marks.
                        if guessed and not piece.isascii():
                            piece, found = self._recode(piece, found, number)
                    if "\0" in piece:
                        raise InputError(
                            f"{self.where(number)}: This is not a text file. Save it as CSV, JSONL or Parquet."
                        )
                    fresh = piece.endswith("\n")
                    number += fresh
                    yield piece if fresh else piece.removesuffix("\x1a")
        except UnicodeError as error:
            raise InputError(f"{self.path} cannot be decoded at or after line {number} ({error}). {_ASK}") from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is a damaged gzip file ({error}). Copy or download it again.") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[io.TextIOWrapper, bool]]:
        """The file, and whether it may yet turn out to be Windows-1252."""
        with self.path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = file.read(4)
            file.seek(0)
            encoding = self.encoding or next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
            if not encoding and head.count(0) == 2 and b"\0\0" in (head[::2], head[1::2]):
                encoding = "utf-16-le" if head[0] else "utf-16-be"
            with io.TextIOWrapper(file, encoding or "utf-8", "strict" if encoding else "surrogateescape") as text:
                yield text, not encoding

    def _recode(self, piece: str, found: str | None, number: int) -> tuple[str, str]:
        """A piece that is not ASCII, and its encoding, which must be the one `found` earlier in the file."""
        encoding = "cp1252" if _UNDECODED.search(piece) else "utf-8"
        if encoding == "cp1252" and _OTHER_SCRIPT.search(piece):
            raise InputError(f"{self.where(number)}: The text is neither UTF-8 nor Windows-1252. {_ASK}")
        if encoding != (found or encoding) or (encoding == "cp1252" and _DECODED.search(piece)):
            raise InputError(f"{self.where(number)}: The file mixes UTF-8 with another encoding. {_ASK}")
        if encoding == "utf-8":
            return piece, encoding
        if not self._warned:
            self._warned = True
            logger.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong: %s", self.path, _ASK)
        return piece.encode("utf-8", "surrogateescape").decode("cp1252"), encoding
