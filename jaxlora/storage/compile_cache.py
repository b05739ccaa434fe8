"""The cache of compiled programs on disk: turning it on, and repairing what a kill or a full disk left in it.

JAX writes an entry in place and never replaces one, so it would warn about a broken entry on every later run.
"""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_FOLDER, _SIZE = "JAX_COMPILATION_CACHE_DIR", "JAX_COMPILATION_CACHE_MAX_SIZE"
_CACHE_BYTES = 2 * 10**9
_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]+)': (.*)")

logger = logging.getLogger("jaxlora")


def use_compile_cache() -> None:
    """Keep compiled programs on disk from now on, so that a later script or notebook need not compile them again.

    It is the cache that the commands use, in `~/.cache/jaxlora/compiled` or under `JAXLORA_CACHE`. If JAX already has a
    cache, that stays. The setting is JAX's own, so it applies to all that this process compiles.

    Example:
        >>> jl.use_compile_cache()
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = _own_folder()
    if not (settings := _settings(folder)):
        logger.warning("%s cannot be written to, so compiled programs are not kept. Set JAXLORA_CACHE.", folder)
        return
    for name, value in settings.items():
        jax.config.update(name.lower(), value)
    compilation_cache.reset_cache()
    _repair(folder, has_limit=jax.config.values["jax_compilation_cache_max_size"] != -1)
    warnings.showwarning = _dropping_broken_entries(folder)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """For a command, which has yet to import JAX. In a folder that the user chose, only empty entries are removed."""
    show = warnings.showwarning
    if "jax" not in sys.modules:
        if _FOLDER not in os.environ:
            os.environ.update({name: str(value) for name, value in _settings(_own_folder()).items()})
            warnings.showwarning = _dropping_broken_entries(_own_folder())
        if folder := os.environ.get(_FOLDER):
            _repair(Path(folder), has_limit=os.environ.get(_SIZE, "-1") != "-1")
    try:
        yield
    finally:
        warnings.showwarning = show


def _own_folder() -> Path:
    from jaxlora.storage.files import cache_folder

    return cache_folder("compiled")


def _settings(folder: Path) -> dict[str, Any]:
    """JAX's settings for a cache in `folder`, less those that the user has made. None if it cannot be written to."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return {}
    limits = {_SIZE: _CACHE_BYTES, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    return {_FOLDER: str(folder)} | {name: value for name, value in limits.items() if name not in os.environ}


def _repair(folder: Path, *, has_limit: bool) -> None:
    """Remove empty entries, and give an entry the file for its time of use, without which JAX can add no other."""
    with contextlib.suppress(OSError):
        names = set(os.listdir(folder))
        for key in (name.removesuffix("-cache") for name in names if name.endswith("-cache")):
            with contextlib.suppress(OSError):  # Another process may be using the cache.
                if (folder / f"{key}-cache").stat().st_size == 0:
                    _remove(folder, key)
                elif has_limit and f"{key}-atime" not in names:
                    (folder / f"{key}-atime").touch()


def _remove(folder: Path, key: str) -> None:
    for suffix in ("cache", "atime"):
        with contextlib.suppress(OSError):
            (folder / f"{key}-{suffix}").unlink()


def _dropping_broken_entries(folder: Path) -> Callable[..., None]:
    """A `showwarning` that acts when JAX warns of a torn entry. Finding one beforehand would mean unpacking all."""
    show, reported = warnings.showwarning, False

    def repair_or_show(message: Any, *args: Any, **options: Any) -> None:
        nonlocal reported
        if not (complaint := _COMPLAINT.match(str(message))):
            show(message, *args, **options)
            return
        action, program, reason = complaint.groups()
        # The warning names the program and not its key. After a failed read, JAX compiles it and saves it afresh.
        for entry in folder.glob(f"{program}-*-cache"):
            if action == "reading" or not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                _remove(folder, entry.name.removesuffix("-cache"))
        if action == "writing" and not reported:
            reported = True
            logger.warning("Compiled programs cannot be kept in %s (%s), so the next run compiles too.", folder, reason)

    return repair_or_show
