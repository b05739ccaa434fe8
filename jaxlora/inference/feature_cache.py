"""A frozen tower's results on disk. An entry can always be made again, so a damaged one counts as absent."""

import contextlib
import functools
import os
import shutil
import threading
import zlib
from pathlib import Path

import numpy as np

from jaxlora.errors import StorageError, logger
from jaxlora.storage import files

MOST_BYTES = 2 * 10**10
_KEY = "[0-9a-f]" * 32
_SHARE_OF_DISK = 0.25  # Of the room that is left. Checkpoints need the rest.


class FeatureCache:
    """Room is made by removing the entries that were used longest ago, but none that this process has used.

    An epoch goes through all the images in turn, so removing those would leave none for the next.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._earlier: list[tuple[int, int, Path]] | None = None  # Other runs' entries, from the newest to the oldest.
        self._used: set[str] = set()
        self._room, self._has_warned = 0, False

    def get(self, key: str, dtype: np.dtype) -> np.ndarray | None:
        """The values, in one dimension."""
        try:
            content = memoryview((self._folder / key).read_bytes())
        except OSError:
            return None
        if _seal(key, content[:-4]) != content[-4:]:
            return None
        self._used.add(key)
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return np.frombuffer(content[:-4], dtype)

    def put(self, key: str, values: np.ndarray) -> None:
        content = values.tobytes()
        with self._lock:
            try:
                if not self._make_room(len(content) + 4):
                    return self._warn(f"{self._folder} is full.")
                with files.replacing(self._folder / key) as scratch:
                    scratch.write_bytes(content + _seal(key, content))
            except (StorageError, OSError) as error:
                return self._warn(str(error))
            self._used.add(key)

    def _make_room(self, needed: int) -> bool:
        if self._earlier is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            entries = []
            for entry in (*self._folder.glob(_KEY), *self._folder.glob(f".{_KEY}.*.partial")):  # A kill leaves those.
                with contextlib.suppress(OSError):  # Another process may be removing it.
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry))
            self._earlier, taken = sorted(entries, reverse=True), sum(size for _, size, _ in entries)
            self._room = min(MOST_BYTES, int(_SHARE_OF_DISK * (shutil.disk_usage(self._folder).free + taken))) - taken
        while self._room < needed and self._earlier:
            _, size, entry = self._earlier.pop()
            if entry.name not in self._used:
                entry.unlink(missing_ok=True)
                self._room += size
        if fits := self._room >= needed:
            self._room -= needed
        return fits

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            logger.warning("Some images will go through the vision tower each time that they are read: %s", reason)
        self._has_warned = True


def _seal(key: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)


_in_folder = functools.cache(FeatureCache)


def feature_cache() -> FeatureCache:
    return _in_folder(files.cache_folder("images"))
