"""Users' own functions, such as metrics, rewards and tools: importing one from its file, and calling it."""

import asyncio
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxlora.errors import InputError, first_line, suggest

_running: list[str] = []
# The modules that were imported from beside users' files: each one's file, and what that held then.
_imported: dict[str, tuple[Path, bytes]] = {}


@contextlib.contextmanager
def calling(subject: str) -> Iterator[None]:
    """Within this, `running` gives `subject`, such as "the reward 'short'"."""
    _running.append(subject)
    try:
        yield
    finally:
        _running.remove(subject)


def running() -> str | None:
    """The user's function that is being called, for the message about a hang. Any thread may ask."""
    return next(iter(_running[-1:]), None)


def names_a_function(given: object) -> bool:
    return isinstance(given, str) and given.rpartition(":")[0].endswith(".py")


def function_in_file(given: str, role: str) -> Callable[..., Any]:
    """The function that FILE.py:FUNCTION names."""
    file, _, name = given.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"The {role} {given!r} names {path}, which is not a file. Check the path.")
    try:
        names = vars(_import_file(path))
    except (Exception, SystemExit) as error:  # The user's file can raise anything.
        raise InputError(f"Running {path} raised {type(error).__name__}: {first_line(error)}. Correct it.") from error
    if not callable(names.get(name)):
        raise InputError(f"{path} has no function {name!r}.{suggest(name, names)}")
    return names[name]


def arguments_of(subject: str, function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Those of the `offered` arguments that `function` takes."""
    signature, offered = inspect.signature(function), list(offered)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [each for each in offered if takes_all or each in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise InputError(
            f"{subject} cannot be called ({error}). Its arguments must be among {', '.join(offered)}."
        ) from error
    return taken


def started(work: Awaitable[Any]) -> Future[Any]:
    """Start what an async function returned. All share one event loop, to which their clients and locks are tied."""

    async def wait() -> Any:
        return await work

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop(os.getpid()))


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """On a thread of its own, since a notebook's thread already runs one."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Whoever awaits the task gets it as well.
                loop.run_forever()

    threading.Thread(target=run, name="jaxlora-rewards", daemon=True).start()
    return loop


def _import_file(path: Path) -> ModuleType:
    """An ordinary module, which can import the files beside it. It is run again only after it or one is edited."""
    path = path.resolve()
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _forget_stale(root, path.parent)
    folders, before = list(dict.fromkeys(map(str, (root, path.parent)))), set(sys.modules)
    paths, caches = sys.path[:], sys.dont_write_bytecode
    sys.path[:0], sys.dont_write_bytecode = folders, True  # Cached bytecode misses an edit within the same second.
    importlib.invalidate_caches()
    try:
        return _import(".".join(parts), path, root)
    finally:
        sys.dont_write_bytecode = caches
        for folder in folders:  # Last, so that later imports find it but no file in it hides a library.
            if folder in sys.path:
                sys.path.remove(folder)
            sys.path += [] if folder in paths else [folder]
        for name in sys.modules.keys() - before:
            file, top = _file_of(name), name.partition(".")[0]
            if file and (top not in before or top in _imported) and _is_beside(file, top, folders, path):
                _imported[name] = file, file.read_bytes()


def _import(name: str, path: Path, root: Path) -> ModuleType:
    """Under its own name, by which a process pool finds its functions, unless another module has that name."""
    top = name.partition(".")[0]
    if "." not in path.stem and top not in sys.stdlib_module_names:
        file = _file_of(top)
        if top not in sys.modules or (file and file in (path, root / top / "__init__.py")):
            spec = None if file else importlib.util.find_spec(top)
            if file or (spec and spec.origin and Path(spec.origin) in (path, root / top / "__init__.py")):
                return importlib.import_module(name)
    name = f"_jaxlora_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def _is_beside(file: Path, top: str, folders: list[str], path: Path) -> bool:
    places = [Path(folder, top) for folder in folders]
    return file == path or any(file.is_relative_to(place) or file == place.with_suffix(".py") for place in places)


def _forget_stale(*folders: Path) -> None:
    """Forget every module if one was edited, and otherwise those of other folders whose names these folders use."""
    edited = any(not file.is_file() or file.read_bytes() != source for file, source in _imported.values())
    for name, (file, _) in list(_imported.items()):
        places = [folder / name.partition(".")[0] for folder in folders]
        rivals = [each for place in places for each in (place, place.with_suffix(".py")) if each.exists()]
        if edited or (rivals and not any(map(file.is_relative_to, rivals))):
            del _imported[name]
            sys.modules.pop(name, None)
