"""Turning on JAX's cache of compiled programs on disk."""

import contextlib
import os
from typing import Any

from jaxlora.errors import logger

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_LIMITS = {"JAX_COMPILATION_CACHE_MAX_SIZE": 2 * 10**9, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}


def use_compile_cache() -> None:
    """Keep compiled programs on disk from now on, so that a later script or notebook need not compile them again.

    It is the cache that the commands use, in `~/.cache/jaxlora/compiled` or under `JAXLORA_CACHE`. If JAX already has a
    cache, that stays. The setting is JAX's own, so it applies to all that this process compiles.

    JAX_COMPILATION_CACHE_DIR names another folder, and JAX_ENABLE_COMPILATION_CACHE=false turns the cache off. If a
    kill or a full disk has left an entry broken, JAX warns and compiles that program at each run, until you delete the
    folder.

    Example:
        >>> jl.use_compile_cache()
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    for name, value in _settings().items():
        jax.config.update(name.lower(), value)
    compilation_cache.reset_cache()


def use_before_importing_jax() -> None:
    """The same for a command, through the environment, so that one that needs no JAX does not wait for it."""
    if _FOLDER not in os.environ:
        os.environ.update({name: str(value) for name, value in _settings().items()})


def _settings() -> dict[str, Any]:
    """JAX's settings for the cache, less those that the user has made. None if its folder cannot be written to."""
    from jaxlora.storage.files import cache_folder

    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # A kill or a full disk can leave an entry without the file for its time of use. JAX could then add no other.
        names = set(os.listdir(folder))
        for name in {name.replace("-cache", "-atime") for name in names} - names:
            (folder / name).touch()
    if not os.access(folder, os.W_OK):
        logger.warning("%s cannot be written to, so compiled programs are not kept. Set JAXLORA_CACHE.", folder)
        return {}
    return {_FOLDER: str(folder)} | {name: value for name, value in _LIMITS.items() if name not in os.environ}
