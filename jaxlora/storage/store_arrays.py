"""Host arrays in an Orbax folder, and what its failures mean. The only place that names Orbax."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlora.errors import first_line

Arrays = dict[str, np.ndarray]

# TensorStore, which reads for Orbax, raises ValueError with one of these status codes in the text.
_READ_FAILED = re.compile(r"\b(PERMISSION_DENIED|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED)\b")
_NOT_FOUND = re.compile(r"\bNOT_FOUND\b")
_OUR_FOLDER = re.compile(r"\w-[0-9a-f]{12}(/|\.orbax-checkpoint-tmp)")

_AFTERMATH_SECONDS = 60

_under_way: list[Path] = []
_failed_at: list[float] = []


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback for each array of a failed save or load, some only later. Our one error says it all."""
    return not (record.levelno >= logging.ERROR and (_under_way or _OUR_FOLDER.search(record.getMessage())))


class _WithoutClosedLoops:
    """An unraisable hook. After one array of a save or a load has failed, the others find Orbax's loop closed."""

    def __init__(self, hook: Callable[[Any], object]) -> None:
        self._hook = hook

    def __call__(self, unraisable: Any) -> None:
        is_ours = _under_way or any(time.monotonic() - moment < _AFTERMATH_SECONDS for moment in _failed_at)
        if not (is_ours and str(unraisable.exc_value) == "Event loop is closed"):
            self._hook(unraisable)


@contextlib.contextmanager
def _quietly(folder: Path) -> Iterator[None]:
    orbax()  # It imports absl, which must be the one to make its logger.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    if not isinstance(sys.unraisablehook, _WithoutClosedLoops):
        sys.unraisablehook = _WithoutClosedLoops(sys.unraisablehook)
    _under_way.append(folder)
    try:
        yield
    except Exception:
        _failed_at[:] = [time.monotonic()]
        raise
    finally:
        _under_way.remove(folder)


def orbax() -> Any:
    import orbax.checkpoint.experimental.v1 as ocp  # Takes seconds, which only those who save or load should pay.

    return ocp


def _alone() -> dict[str, Any]:
    """Orbax's options for waiting on no other process. In a job of several, each saves to folders of its own."""
    own = jax.process_index()
    return {"primary_host": own, "active_processes": {own}, "barrier_sync_key_prefix": f"jaxlora-{own}"}


def save_arrays(target: Path, arrays: Arrays) -> None:
    if jax.process_count() == 1:
        with _quietly(target):
            orbax().save(target, arrays)
        return
    # The v1 API would run a collective, behind the back of the training loop. And Orbax writes host arrays from the
    # first process only, so they go as bytes in a global array of which each process writes its own replica.
    import orbax.checkpoint as ocp

    options = ocp.options.MultiprocessingOptions(**_alone())
    replica = ocp.type_handlers.ArrayHandler(primary_host=None, replica_id=None, use_replica_parallel=False)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, replica))
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, type_handler_registry=registry)
    hosts = {device.process_index: device for device in jax.devices("cpu")}
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(list(hosts.values())), "hosts"), jax.P())
    flat = {name: array.reshape(-1).view(np.uint8) for name, array in arrays.items()}
    placed = {name: jax.make_array_from_callback(x.shape, everywhere, x.__getitem__) for name, x in flat.items()}
    with _quietly(target), ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(target, placed)


def load_arrays(source: Path) -> Arrays:
    """Flat arrays by their stored names."""
    # When a read fails in Orbax, its other threads go on to print tracebacks. So unreadable files are found first.
    read_through(source, whole=False)
    context = orbax().Context()
    if jax.process_count() > 1:
        for name, value in _alone().items():
            setattr(context.multiprocessing, name, value)
    with _quietly(source), context:
        stored = orbax().metadata(source).metadata
        arrays = orbax().load(source, {name: np.empty(like.shape, like.dtype) for name, like in stored.items()})
    return {name: np.asarray(array).reshape(-1) for name, array in arrays.items()}


def read_through(source: Path, *, whole: bool = True) -> None:
    """Read every file in `source`, to raise the OSError that Orbax may have hidden behind an error of its own."""
    for name in os.listdir(source):
        if (path := source / name).is_dir():
            read_through(path, whole=whole)
            continue
        with path.open("rb") as file:
            while whole and file.read(2**20):
                pass


def is_read_error(error: BaseException) -> bool:
    """Whether the machine failed to deliver a file, which says nothing about the file's contents."""
    return any(
        (isinstance(each, OSError) and not isinstance(each, FileNotFoundError)) or _READ_FAILED.search(str(each))
        for each in _causes(error)
    )


def is_missing_file(error: BaseException) -> bool:
    return any(isinstance(each, FileNotFoundError) or _NOT_FOUND.search(str(each)) for each in _causes(error))


def root_cause(error: BaseException) -> str:
    """Why a save or a load failed: in the operating system's words, if it had any."""
    for each in _causes(error):
        if isinstance(each, OSError) and each.strerror:
            return each.strerror
        if code := re.search(r"os_error_code='(\d+)'", str(each)):
            return os.strerror(int(code[1]))
    return first_line(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
