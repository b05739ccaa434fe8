"""Images as records give them. Each is checked once and then left on disk, in its own file or in a temporary one."""

import base64
import contextlib
import hashlib
import io
import os
import re
import tempfile
import threading
import unicodedata
import urllib.parse
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxlora.data.images.decoding import as_shown, decode, measure
from jaxlora.data.limits import IMAGE_BYTES
from jaxlora.data.read.values import describe
from jaxlora.errors import InputError, StorageError

if TYPE_CHECKING:
    from PIL.Image import Image

_HOLDERS = ("bytes", "data", "base64", "image", "image_url", "source", "path", "url")  # Keys that wrap an image.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{30,}")  # How JPEG, PNG, GIF and WebP start.
_SPOOL_BYTES = 1 << 30  # Of one temporary file, whose room is given back when none of its images is in use.
_PATHS = 4  # Remembered for one content.
_TOO_LARGE = f"has more than {IMAGE_BYTES:,} bytes, which is the limit. Scale it down."

_lock = threading.RLock()
_originals: "weakref.WeakValueDictionary[str, Original]" = weakref.WeakValueDictionary()
_spools: "weakref.WeakValueDictionary[int, _Spool]" = weakref.WeakValueDictionary()  # Each process's newest.


class _Spool:
    """A file without a name, which goes with the process however that ends."""

    def __init__(self) -> None:
        self.file, self.size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Spooled(NamedTuple):
    spool: _Spool
    start: int
    size: int

    def read(self) -> bytes:
        with _lock:
            self.spool.file.seek(self.start)
            return self.spool.file.read(self.size)


def _spooled(content: bytes) -> _Spooled:
    try:
        with _lock:
            if (spool := _spools.get(os.getpid())) is None or spool.size > _SPOOL_BYTES:
                spool = _spools[os.getpid()] = _Spool()
            spool.file.seek(spool.size)
            spool.file.write(content)
            spool.file.flush()
            spool.size += len(content)
            return _Spooled(spool, spool.size - len(content), len(content))
    except OSError as error:
        raise StorageError(
            f"Cannot write images to {tempfile.gettempdir()}: {error}. Free some space or set TMPDIR."
        ) from error


class Original:
    """One content, however many records and files hold it. `size` is its upright height and width."""

    __slots__ = ("__weakref__", "digest", "name", "paths", "size", "spooled")

    def __init__(self, digest: str, size: tuple[int, int], name: str) -> None:
        self.digest, self.size, self.name = digest, size, name
        self.paths: tuple[str, ...] = ()
        self.spooled: _Spooled | None = None

    def image(self) -> "Image":
        if self.spooled:
            return decode(self.spooled.read(), self.name)
        for path in self.paths:
            with contextlib.suppress(InputError):
                if hashlib.sha256(content := _read(path)).hexdigest() == self.digest:
                    return decode(content, path)
        raise InputError(
            f"The image {self.paths[0]} has changed or gone since the data was read. Put it back, or start again."
        )


def is_pillow_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def read_original(source: Any, folder: Path | None, field: str) -> Original:
    """`source` is a path, which starts at `folder`, or bytes, a data URL, a PIL image, or an object around one."""
    name = f"in {field!r}"
    while isinstance(source, dict) and (key := next((key for key in _HOLDERS if source.get(key)), None)):
        if key == "bytes" and isinstance(source.get("path"), str):
            name = f"{source['path'][:200]!r} {name}"
        source = source[key]
    if isinstance(source, Original):
        return source
    if is_pillow_image(source):
        # Pillow keeps the pixels that it has once read, so a file that is only open is read apart from it.
        if not (getattr(source, "tile", None) and os.path.isfile(source.filename) and not source.tell()):
            return _from_pixels(as_shown(source, name), name)
        source, folder = Path(os.fsdecode(source.filename)), None
    if isinstance(source, str) and (re.match(r"\s*data:", source) or _BASE64.fullmatch(source)):
        source = _from_base64(source, name)
    if isinstance(source, bytes | bytearray | memoryview):
        if len(source) > IMAGE_BYTES:
            raise InputError(f"The image {name} {_TOO_LARGE}")
        return _from_bytes(bytes(source), name, None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The field {field!r} must hold a path, bytes, a data URL or a PIL image, not {describe(source)}."
        )
    path = _find(os.fspath(source), folder)
    return _from_bytes(_read(path), path, path)


def _from_base64(text: str, name: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(urllib.parse.unquote(text.rpartition(",")[2]) + "==")
    except ValueError as error:
        raise InputError(f"The image {name} is not valid base64 ({error}). Encode it again.") from error


def _find(given: str, folder: Path | None) -> str:
    """The file that `given` names, also where that is padded or spelt as another system spells it."""
    text = given.strip()
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    elif re.match(r"\w[\w+.-]+://", text):
        raise InputError(f"The image {text[:200]} is a URL, and jaxlora fetches none. Download it, and give its path.")
    slashed = text.replace("\\", "/")
    spellings = text, given, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    paths = [os.path.join((folder or Path()).absolute(), os.path.expanduser(each)) for each in spellings]
    if found := next(filter(os.path.isfile, paths), None):
        return found
    fault = "is not a file" if os.path.exists(paths[0]) else "does not exist"
    start = "the data file's folder" if folder else "the current folder"
    advice = "Correct the path." if os.path.isabs(text) else f"A relative path starts at {start}."
    raise InputError(f"The image {paths[0][:400]} {fault}. {advice}")


def _read(path: str) -> bytes:
    try:
        if os.path.getsize(path) > IMAGE_BYTES:
            raise InputError(f"The image {path} {_TOO_LARGE}")
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}.") from error


def _from_bytes(content: bytes, name: str, path: str | None) -> Original:
    digest = hashlib.sha256(content).hexdigest()
    original = _originals.get(digest) or Original(digest, measure(content, name), name)
    with _lock:
        original = _originals.setdefault(digest, original)
        original.name = name
        if path:
            original.paths = (path, *(each for each in original.paths if each != path))[:_PATHS]
        elif not original.spooled:
            original.spooled = _spooled(content)
    return original


def _from_pixels(image: "Image", name: str) -> Original:
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    if (original := _originals.get(digest)) is None:
        image.save(content := io.BytesIO(), "PNG", compress_level=1)
        original = Original(digest, image.size[::-1], name)
        original.spooled = _spooled(content.getvalue())
    with _lock:
        return _originals.setdefault(digest, original)
