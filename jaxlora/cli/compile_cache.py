"""The commands' cache of compiled programs: turning it on, and repairing what a kill or a full disk left in it.

JAX writes an entry in place and never replaces one, so it would warn about a broken entry on every later run.
"""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CACHE_BYTES = 2 * 10**9
_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]+)': (.*)")

logger = logging.getLogger("jaxlora")


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """JAX reads the cache's settings when it is imported. In a folder that the user chose, only empty entries go."""
    if "jax" in sys.modules:
        yield
    elif "JAX_COMPILATION_CACHE_DIR" in os.environ:
        if chosen := os.environ["JAX_COMPILATION_CACHE_DIR"]:
            _repair(Path(chosen))
        yield
    else:
        from jaxlora.files import cache_folder

        folder = cache_folder("compiled")
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            _repair(folder)
        with _dropping_broken_entries(folder):
            yield


def _repair(folder: Path) -> None:
    """Remove empty entries, and give an entry the file for its time of use, without which JAX can add no other."""
    has_limit = os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", "-1") != "-1"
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


@contextlib.contextmanager
def _dropping_broken_entries(folder: Path) -> Iterator[None]:
    """Finding a torn entry beforehand would mean unpacking them all, so this acts when JAX warns about one."""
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

    warnings.showwarning = repair_or_show
    try:
        yield
    finally:
        warnings.showwarning = show
