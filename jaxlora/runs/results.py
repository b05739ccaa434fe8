"""A run's exported adapter, and OUT/replaced, which keeps whatever a restart would otherwise overwrite.

OUT/.jaxlora-export.json is written last in an export, and notes the adapter's step, files and checksums.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlora.errors import InputError, logger
from jaxlora.lora import Adapter, save_adapter
from jaxlora.lora.card import CARD_FILE
from jaxlora.lora.chat_format import FORMAT_FILES, format_of
from jaxlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from jaxlora.storage import files, store

PLAIN_WEIGHTS = "weights.safetensors"  # For an adapter that is the user's own pytree.


class Export(NamedTuple):
    """What OUT/.jaxlora-export.json notes about the last export. Without it, OUT/adapter counts as the user's."""

    step: int
    ended: bool  # Whether the run had finished or stopped early.
    sha256: dict[str, str]  # Of each file but the card, which looks after its own edits.
    best_step: int | None = None
    cost: float | None = None  # The figure that made it the run's best adapter, if one did. Less is better.
    files: Sequence[str] = ()  # All that it consists of.


class Results:
    """Only the first process of a job writes through it. The operating system's errors are left to the caller."""

    def __init__(self, out: Path) -> None:
        self._out, self._adapter, self._replaced = out, out / "adapter", out / "replaced"
        self._note = out / ".jaxlora-export.json"
        self._scratch = out / ".jaxlora-export.partial"

    def tidy(self) -> None:
        """Remove what a kill left of a first export."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def exported(self) -> bool:
        """Whether OUT/adapter holds anything."""
        return files.is_present(self._adapter) and (self._adapter.is_file() or any(self._adapter.iterdir()))

    def may_be_after(self, step: int) -> bool:
        """Whether OUT/adapter may come from a later step than `step`."""
        last = self.last_export()
        return self.exported() and (last is None or last.step > step)

    def keep(self, paths: Iterable[Path]) -> Path:
        """Copy those of `paths` that exist into a new folder under OUT/replaced, and return it."""
        numbered = (self._replaced / f"{number:03d}" for number in itertools.count(1))
        kept = next(folder for folder in numbered if not files.is_present(folder))
        for path in filter(files.is_present, paths):
            with files.replacing(kept / path.relative_to(self._out)) as scratch:
                shutil.copyfile(path, scratch)
        return kept

    def keep_lines(self, lines: Iterable[bytes]) -> Path:
        """Add lines of metrics.jsonl to one file. Most kills drop a few, and a whole copy each time would add up."""
        self._replaced.mkdir(exist_ok=True)
        with (path := self._replaced / "metrics.jsonl").open("ab") as file:
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        return path

    def export(self, adapter: Any, card: Mapping[str, Any], export: Export) -> None:
        """Write OUT/adapter, unless it holds all of this adapter, or a later or better one.

        The note says that an export is whole, so one that a kill or a full disk cuts off is made again.
        """
        is_peft = isinstance(adapter, Adapter)
        tensors = adapter.tensors() if is_peft else store.flatten(adapter)
        names = (WEIGHTS_FILE, CONFIG_FILE, CARD_FILE) if is_peft else (PLAIN_WEIGHTS,)
        chat_format, last = format_of(adapter), self.last_export()
        others = dict.fromkeys([*FORMAT_FILES, *chat_format.files] if chat_format else ())

        def write(folder: Path) -> None:
            if is_peft:
                save_adapter(adapter, folder, settings=card)
            else:
                files.write_tensors(folder / PLAIN_WEIGHTS, tensors, {})
            present = [name for name in (*names, *others) if files.is_present(folder / name)]
            whole = export._replace(sha256=_checksums(folder / name for name in names), files=present)
            files.write_json(self._note, whole._asdict())

        if not files.is_present(self._adapter):  # It appears in one step, so that no program can load a part of it.
            try:
                write(self._scratch)
                self._scratch.rename(self._adapter)
            finally:
                self.tidy()
            return
        paths = [self._adapter / name for name in names]
        if files.is_present(paths[0]):
            is_same, found = holds(paths[0], tensors), _checksums(paths)
            ours = last if last is not None and last.sha256 == found else None
            is_whole = last and all(files.is_present(self._adapter / name) for name in (*names, *last.files))
            if is_same and is_whole and last and (last.step, last.ended) == (export.step, export.ended):
                return
            if ours and not export.ended and (reason := _reason_to_stay(ours, export)):
                logger.warning("%s %s, so it stays. Step %d is in the checkpoints.", self._adapter, reason, export.step)
                return
            is_config_ours = found.get(CONFIG_FILE) in (None, last and last.sha256.get(CONFIG_FILE))
            if not (is_same and is_config_ours) and (ours is None or _may_be_better(ours, export)):
                kept = self.keep([*paths, *(self._adapter / name for name in dict.fromkeys([*FORMAT_FILES, *others]))])
                logger.warning("The adapter that was in %s is kept in %s.", self._adapter, kept / self._adapter.name)
        write(self._adapter)

    def last_export(self) -> Export | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            last = Export(**json.loads(self._note.read_bytes()))
            return last if isinstance(last.step, int) else None
        return None


def _reason_to_stay(old: Export, unfinished: Export) -> str | None:
    if old.step > unfinished.step:
        return f"is from step {old.step}"
    return f"is the best of the first {old.step} steps" if old.ended and old.cost is not None else None


def _may_be_better(old: Export, new: Export) -> bool:
    is_worse = old.cost is not None and (new.cost is None or new.cost > old.cost)
    return is_worse or old.step > new.step or (old.ended and not new.ended)


def holds(path: Path, tensors: Mapping[str, Any]) -> bool:
    """Whether a safetensors file has exactly these tensors."""
    try:
        with files.open_tensors(path) as reader:
            found = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
    except InputError:
        return False
    return store.hash_tree(found) == store.hash_tree(dict(tensors))


def _checksums(paths: Iterable[Path]) -> dict[str, str]:
    found = {}
    for path in paths:
        if path.name != CARD_FILE and files.is_present(path):
            with path.open("rb") as file:
                found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
