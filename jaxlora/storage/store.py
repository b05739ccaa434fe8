"""Named host arrays and JSON metadata, saved atomically and checked on loading.

A save is a folder. `jaxlora.json` holds the kind, the version, the metadata and each array's shape, dtype and SHA-256,
under a checksum of its own, and names the Orbax folder beside it that holds the arrays. Orbax alone would restore
flipped bytes in silence. Replacing that one file is what commits a later save, so a good copy exists at every moment.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxlora.arrays import key_bits
from jaxlora.errors import DamageError, InputError, MissingFileError, StorageError, first_line
from jaxlora.storage import store_arrays
from jaxlora.storage.files import PathLike, is_present, reading, unreadable, write_json
from jaxlora.storage.store_arrays import Arrays, is_missing_file, is_read_error, read_through, root_cause
from jaxlora.storage.stored_names import named_leaves

MANIFEST = "jaxlora.json"
_LOCK = ".jaxlora.lock"
_LAYOUT = 1  # Of the folder itself. What the arrays mean is versioned by the caller.


def save(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any], *, kind: str, version: int) -> None:
    """Write to `path`, which must be absent, empty or an earlier save of this `kind`."""
    _write(*_prepare(path, arrays, metadata, kind, version))


def save_async(
    path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any], *, kind: str, version: int
) -> Future[None]:
    """Start a `save` of copies, so the caller may change what it gave at once. Take the result before exiting."""
    prepared = _prepare(path, arrays, metadata, kind, version)
    store_arrays.orbax()  # Importing it in the background could deadlock with the caller's own imports.
    pool = ThreadPoolExecutor(1, thread_name_prefix="jaxlora-save")
    future = pool.submit(_write, *prepared)
    pool.shutdown(wait=False)
    return future


def load(path: PathLike, *, kind: str, version: int) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and metadata in `path`.

    Damage raises DamageError, a failure to read a plain StorageError, and another kind or a newer version InputError.
    """
    folder = _absolute(path)
    with reading(folder):
        if not is_present(folder) or folder.is_file():
            raise InputError(f"{folder} is not a folder. Give the folder that the {kind} was saved to.")
        if not any(entry.name == MANIFEST or _holds_arrays(entry, kind) for entry in folder.iterdir()):
            raise InputError(f"{folder} holds no {MANIFEST}. Give the folder that the {kind} was saved to.")
    manifest = _read_manifest(folder)
    _check_format(folder, manifest, kind, version)
    store_arrays.orbax()  # A broken installation is not damage.
    try:
        return _read_arrays(folder, manifest), manifest["metadata"]
    except DamageError:  # It is believed only if every file can be read, and a second try ends the same way.
        with reading(folder):
            if is_present(folder / manifest["folder"]):
                read_through(folder / manifest["folder"])
    return _read_arrays(folder, manifest), manifest["metadata"]


def read_metadata(path: PathLike, *, kind: str, version: int) -> dict[str, Any]:
    """The metadata in `path`, without reading or checking its arrays."""
    manifest = _read_manifest(_absolute(path))
    _check_format(_absolute(path), manifest, kind, version)
    return manifest["metadata"]


def _read_arrays(folder: Path, manifest: Mapping[str, Any]) -> Arrays:
    entries, arrays = manifest["arrays"], {}
    try:
        any_stored = any(0 not in entry["shape"] for entry in entries.values())
        stored = store_arrays.load_arrays(folder / manifest["folder"]) if any_stored else {}
        for index, (name, entry) in enumerate(entries.items()):
            flat = np.empty(0, entry["dtype"]) if 0 in entry["shape"] else stored[f"a{index}"].view(entry["dtype"])
            arrays[name] = flat.reshape(entry["shape"])
    except MemoryError:
        raise
    except Exception as error:  # Orbax reports truncation as a bare Exception.
        if is_read_error(error):
            raise unreadable(folder, root_cause(error)) from error
        raise damaged(folder, f"its arrays do not load: {first_line(error)}", missing=is_missing_file(error)) from error
    if changed := [name for name, array in arrays.items() if _describe(array) != entries[name]]:
        raise damaged(folder, f"the checksum fails for {', '.join(changed[:10])}")
    return arrays


def flatten(tree: Any) -> Arrays:
    """The leaves of a pytree as host arrays, named by their paths, such as 'moments/0/mu'."""
    return {name: np.asarray(leaf) for name, leaf in _named_leaves(tree).items()}


def hash_tree(tree: Any) -> str:
    """A hash of each leaf's path, shape, type and bytes. A weight that is packed without loss is one leaf."""
    digest = hashlib.sha256()
    for name, leaf in named_leaves(tree, is_leaf=lambda node: getattr(type(node), "lossless", False)):
        array = np.asarray(key_bits(leaf))
        digest.update(repr((name, array.shape, array.dtype.name)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def restore(template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `flatten`. `template` has arrays or ShapeDtypeStructs as leaves; every mismatch is named in one error."""
    leaves = _named_leaves(template)
    faults = [f"{name} is not expected" for name in arrays if name not in leaves]
    for name, leaf in leaves.items():
        wanted = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        if name not in arrays:
            faults.append(f"{name} is missing")
        elif (arrays[name].shape, arrays[name].dtype) != (wanted.shape, wanted.dtype):
            found = arrays[name]
            faults.append(f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}")
    if faults:
        more = f"; and {len(faults) - 10} more" if len(faults) > 10 else ""
        raise InputError(
            f"The saved arrays do not fit: {'; '.join(faults[:10])}{more}. Use the settings they were saved with."
        )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in leaves])


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = named_leaves(tree)
    named = dict(leaves)
    if len(named) < len(leaves):
        raise InputError("Two leaves of the tree have the same path; rename the keys that contain '/'.")
    return named


def _absolute(path: PathLike) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))  # Path.resolve raises RuntimeError for a loop of links.


def _prepare(
    path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any], kind: str, version: int
) -> tuple[Path, Arrays, dict[str, Any]]:
    """The absolute folder, copies of the arrays, and the manifest less its checksums."""
    folder = _absolute(path)
    try:
        metadata = json.loads(json.dumps(dict(metadata)))
    except (TypeError, ValueError) as error:
        raise InputError(f"The metadata for {folder} cannot be written as JSON: {error}.") from error
    with reading(folder):
        _check_replaceable(folder, kind, version)
    name = f"{_prefix(kind)}{uuid.uuid4().hex[:12]}"
    manifest = {"layout": _LAYOUT, "kind": kind, "version": version, "folder": name, "metadata": metadata}
    return folder, {name: np.array(array, order="C") for name, array in arrays.items()}, manifest


def _check_replaceable(folder: Path, kind: str, version: int) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new or empty folder.")
    for entry in folder.iterdir():
        # File browsers leave hidden files about. They are neither in the way nor ever removed.
        litter = entry.name in (_LOCK, ".DS_Store") or entry.name.startswith(f".{MANIFEST}.")
        if not (litter or entry.name == MANIFEST or _holds_arrays(entry, kind)):
            raise InputError(f"{folder} holds {entry.name}, which is no part of a saved {kind}. Choose a new folder.")
    if is_present(folder / MANIFEST):
        try:
            _check_format(folder, _read_manifest(folder), kind, version)
        except DamageError:  # A damaged save may be replaced, provided the name of its arrays shows its kind.
            if not any(_holds_arrays(entry, kind) for entry in folder.iterdir()):
                raise InputError(f"{folder / MANIFEST} is not that of a saved {kind}. Choose a new folder.") from None


def _write(folder: Path, arrays: Arrays, manifest: dict[str, Any]) -> None:
    try:
        if folder.exists():
            with filelock.FileLock(folder / _LOCK):  # Or one writer would clear away the arrays of another.
                _commit(folder, arrays, manifest)
            return
        scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            scratch.mkdir(parents=True)
            _commit(scratch, arrays, manifest)
            scratch.rename(folder)
            _sync(folder.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise StorageError(
            f"Cannot save to {folder} ({root_cause(error)}). Any earlier save is kept. "
            "Free some space or choose another place."
        ) from error


def _commit(folder: Path, arrays: Arrays, manifest: dict[str, Any]) -> None:
    """Write the arrays, point the manifest at them, and only then remove the arrays of earlier saves."""
    target = folder / manifest["folder"]
    # Orbax refuses empty arrays and gives some characters in names a meaning, so names live in the manifest.
    stored = {f"a{index}": np.atleast_1d(array) for index, array in enumerate(arrays.values()) if array.size}
    manifest = {**manifest, "arrays": {name: _describe(array) for name, array in arrays.items()}}
    try:
        if stored:
            store_arrays.save_arrays(target, stored)
            for entry in [*target.rglob("*"), target, folder]:
                _sync(entry)
        write_json(folder / MANIFEST, {**manifest, "sha256": _checksum(manifest)})
    except Exception:
        for entry in folder.glob(f"{target.name}*"):
            shutil.rmtree(entry, ignore_errors=True)
        raise
    _sync(folder)
    for entry in folder.iterdir():
        if entry != target and _holds_arrays(entry, manifest["kind"]):
            shutil.rmtree(entry, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_present(folder: Path) -> None:
    """Raise MissingFileError unless the save in `folder` has a manifest."""
    with reading(folder):
        if not is_present(folder / MANIFEST):
            os.listdir(folder)  # The folder itself may be a link to a disk that is away.
            raise damaged(folder, f"{MANIFEST} is missing", missing=True)


def _read_manifest(folder: Path) -> dict[str, Any]:
    check_present(folder)
    with reading(folder):
        data = (folder / MANIFEST).read_bytes()
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not valid JSON: {first_line(error)}") from error
    if not isinstance(manifest, dict) or manifest.pop("sha256", None) != _checksum(manifest):
        raise damaged(folder, f"the checksum fails for {MANIFEST}")
    return manifest


def _check_format(folder: Path, manifest: Mapping[str, Any], kind: str, version: int) -> None:
    if manifest["layout"] > _LAYOUT or (manifest["kind"] == kind and manifest["version"] > version):
        raise InputError(f"{folder} was saved in a newer format than this jaxlora reads. Upgrade jaxlora.")
    if manifest["kind"] != kind:
        raise InputError(f"{folder} holds a saved {manifest['kind']!r}, not a {kind!r}. Give another folder.")


def _prefix(kind: str) -> str:
    return re.sub(r"\W", "-", kind) + "-"


def _holds_arrays(entry: Path, kind: str) -> bool:
    """Whether `entry` is the Orbax folder of a save of this kind, finished or cut off."""
    return bool(re.fullmatch(_prefix(kind) + r"[0-9a-f]{12}(\.orbax-checkpoint-tmp.*)?", entry.name))


def _describe(array: np.ndarray) -> dict[str, Any]:
    digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    return {"shape": list(array.shape), "dtype": array.dtype.name, "sha256": digest}


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def damaged(folder: PathLike, reason: str, *, missing: bool = False) -> DamageError:
    kind = MissingFileError if missing else DamageError
    return kind(f"{folder} is damaged ({reason}). Restore it from a backup or use an earlier save.")
