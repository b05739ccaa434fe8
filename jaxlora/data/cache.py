"""Tokenised files kept on disk, and memory-mapped from there.

An entry is a folder of raw little-endian columns and a manifest, written last, that holds their checksums. It can
always be rebuilt, so one that is damaged or of a later version is treated as absent. An entry of an earlier version
opens, but the version is part of an entry's name, so a load never takes tokens or warnings from older rules.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers

import jaxlora
from jaxlora.data.dataset import Dataset, Store, column_codes
from jaxlora.data.events import Provenance
from jaxlora.errors import StorageError, logger
from jaxlora.storage import files

VERSION = 5  # Raise it when the layout changes, or the tokens, labels or warnings that a record gives.
WORTH_KEEPING = 1 << 20  # Bytes of source. Less is tokenised in a second or two.
MOST_BYTES = 10**10  # Beyond this, the entries that were used longest ago are removed.
_MANIFEST = "manifest.json"


def cached(paths: list[Path], describe: Callable[[], object], make: Callable[[], Dataset]) -> Dataset:
    """`make()`, or what it gave before for the same contents of `paths` and the same `describe()`."""
    try:
        before = _stamps(paths)
        if sum(size for size, _ in before) < WORTH_KEEPING:
            return make()
        contents = [(str(path), _digest(path)) for path in paths]
    except OSError:
        return make()  # It says what is wrong with the file.
    key = json.dumps([VERSION, jaxlora.__version__, tokenizers.__version__, contents, describe()], sort_keys=True)
    folder = files.cache_folder("data") / hashlib.sha256(key.encode()).hexdigest()[:32]
    if (data := load(folder)) is not None:
        with contextlib.suppress(OSError):  # The time of last use.
            os.utime(folder)
        return data
    data = make()
    try:
        # An image can change though the file that names it does not. Reading them all is most of the work anyway.
        if len(data) and not data.origin.prompts.get("images") and _stamps(paths) == before:
            _make_room(folder.parent, sum(values.nbytes for values in data.store.columns.values()))
            save(data, folder)
            return load(folder) or data
    except (StorageError, OSError) as error:
        logger.warning("The tokens were not cached. %s", error)
        shutil.rmtree(folder, ignore_errors=True)  # Half an entry would take the room that checkpoints need.
    return data


def _make_room(cache: Path, needed: int) -> None:
    """Remove entries until `needed` more bytes fit. A process that has one mapped keeps its contents."""
    entries = []
    for entry in cache.glob("[0-9a-f]" * 32):
        with contextlib.suppress(OSError):  # Another process may be removing it.
            entries.append((entry.stat().st_mtime_ns, sum(path.stat().st_size for path in entry.iterdir()), entry))
    for _, size, entry in sorted(entries, reverse=True):
        if (needed := needed + size) > MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def _stamps(paths: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def save(data: Dataset, folder: Path) -> None:
    for name, values in data.store.columns.items():
        with files.replacing(folder / f"{name}.bin") as scratch:
            scratch.write_bytes(values.data)
    content = {"kind": data.kind, "digests": data.store.digests, "origin": dataclasses.asdict(data.origin)}
    files.write_json(folder / _MANIFEST, {"version": VERSION, "sha256": _seal(content), "content": content})


def load(folder: Path) -> Dataset | None:
    try:
        manifest = files.read_json(folder / _MANIFEST)
        content, columns = manifest["content"], {}
        if manifest["version"] not in range(1, VERSION + 1) or manifest["sha256"] != _seal(content):
            return None
        for name, code in column_codes(len(content["origin"].get("extras", ()))).items():
            path = folder / f"{name}.bin"
            if _digest(path) != content["digests"][name]:
                return None
            columns[name] = np.asarray(np.memmap(path, code, "r")) if path.stat().st_size else np.empty(0, code)
        return Dataset(Store(content["kind"], columns, content["digests"]), Provenance(**content["origin"]))
    except (OSError, ValueError, KeyError):
        return None
