"""A run's exported adapter, and OUT/replaced, which keeps whatever a restart would otherwise overwrite."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlora import files, store
from jaxlora.errors import InputError
from jaxlora.lora import Adapter, save_adapter
from jaxlora.lora.card import CARD_FILE
from jaxlora.lora.chat_format import FORMAT_FILES
from jaxlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE

PLAIN_WEIGHTS = "weights.safetensors"  # For an adapter that is the user's own pytree.

logger = logging.getLogger("jaxlora")


class Export(NamedTuple):
    """What OUT/.jaxlora-export.json notes about the last export. Without it, OUT/adapter counts as the user's."""

    step: int
    ended: bool  # Whether the run had finished or stopped early.
    sha256: dict[str, str]  # Of each file but the card, which looks after its own edits.
    best_step: int | None = None


class Results:
    """Only the first process of a job writes through it. The operating system's errors are left to the caller."""

    def __init__(self, out: Path) -> None:
        self._out, self._adapter, self._replaced = out, out / "adapter", out / "replaced"
        self._note = out / ".jaxlora-export.json"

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

    def export(self, adapter: Any, card: Mapping[str, Any], step: int, *, ended: bool, best_step: int | None) -> None:
        """Write OUT/adapter for a run that has come to `step`, unless it holds this adapter or a later one."""
        is_peft = isinstance(adapter, Adapter)
        tensors = adapter.tensors() if is_peft else store.flatten(adapter)
        names = (WEIGHTS_FILE, CONFIG_FILE, CARD_FILE) if is_peft else (PLAIN_WEIGHTS,)
        paths = [self._adapter / name for name in names]
        last, present = self.last_export(), list(map(files.is_present, paths))
        if all(present) and (last is None or last.step == step) and _holds(paths[0], tensors):
            return
        if present[0]:
            ours = last if last is not None and last.sha256 == _checksums(paths) else None
            if ours and ours.step > step and not ended:
                logger.warning(
                    "%s is from step %d, so it stays. Step %d is in the checkpoints.", self._adapter, ours.step, step
                )
                return
            if ours is None or ours.step > step or (ours.ended and not ended):
                kept = self.keep([*paths, *(self._adapter / name for name in FORMAT_FILES)]) / self._adapter.name
                logger.warning("The adapter that was in %s is kept in %s.", self._adapter, kept)
        if is_peft:
            save_adapter(adapter, self._adapter, settings=card)
        else:
            files.write_tensors(paths[0], tensors, {})
        files.write_json(self._note, Export(step, ended, _checksums(paths), best_step)._asdict())

    def last_export(self) -> Export | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            last = Export(**json.loads(self._note.read_bytes()))
            return last if isinstance(last.step, int) else None
        return None


def _holds(path: Path, tensors: Mapping[str, Any]) -> bool:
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
