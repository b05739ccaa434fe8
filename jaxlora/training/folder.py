"""A run's folder: its lock, settings.json, metrics.jsonl and the exported adapter."""

import contextlib
import dataclasses
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxlora import files, store
from jaxlora.errors import InputError, StorageError
from jaxlora.lora import Adapter, save_adapter
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group
from jaxlora.training import checkpoints, fingerprint
from jaxlora.training.config import TrainConfig
from jaxlora.training.task import Task

_FORMAT, _VERSION = "jaxlora run", 1
# What may change when a run is resumed. Under `reproducible`, the plan may not, and is checked by itself.
_FREE = {"epochs", "steps", "max_skipped", "out", "save_every", "keep", "progress", "tensorboard"}
_FREE |= {"devices", "all_reduce", "remat", "row_length", "rows_per_device"}

logger = logging.getLogger("jaxlora")


def describe(task: Task, config: TrainConfig, notes: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings of a run, as JSON values."""
    settings = {
        "model": task.model.name if isinstance(task.model, Model) else None,
        "objective": fingerprint.described(task.objective),
        "lora": task.adapter.config.to_dict() if isinstance(task.adapter, Adapter) else None,
        "train": config.to_dict(),
        "notes": notes or {},
        "versions": fingerprint.versions(),
    }
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must hold only values that JSON can: {error}.") from error


def fingerprints(task: Task, config: TrainConfig, optimizer: Any) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    return {
        "base_model": task.model.fingerprint if isinstance(task.model, Model) else fingerprint.of_arrays(task.model),
        "starting_adapter": fingerprint.of_arrays(task.adapter),
        "training_data": task.data.fingerprint,
        "evaluation_data": None if task.eval_data is None else task.eval_data.fingerprint,
        **checkpoints.recipe(task.adapter, task.objective, optimizer),
        "config": {name: value for name, value in config.to_dict().items() if name not in _FREE},
    }


class Folder:
    """OUT. Every process reads it, and only the first writes its logs and exports."""

    def __init__(self, config: TrainConfig, group: Group, identity: dict[str, Any]) -> None:
        assert config.out is not None
        self.path = Path(config.out).expanduser().resolve()
        self.identity, self._group = identity, group
        self.checkpoints = checkpoints.Checkpoints(self.path / "checkpoints", config.keep, group)
        self._metrics, self._settings = self.path / "metrics.jsonl", self.path / "settings.json"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The operating system drops the lock when the process dies, so it never goes stale."""
        lock = filelock.FileLock(self.path / ".jaxlora-run.lock")
        try:
            with self._group.together():
                if self._group.leads:
                    self._acquire(lock)
            yield
        finally:
            self.checkpoints.abandon()
            lock.release()

    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it to end, or choose another out.") from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as out: {error.strerror}. Choose a writable folder.") from error

    def check_same(self, saved: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> None:
        if changed := fingerprint.differences(saved, given or self.identity):
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changed)}. "
                "Use the same model, data and settings to resume it, or choose another out."
            )

    def check_free(self) -> None:
        """With no checkpoint to go by, refuse to start over results that are not this same run's."""
        adapter = self.path / "adapter"
        exported = adapter.is_file() or any(adapter.glob("*"))
        settings = files.read_json(self._settings) if self._settings.exists() else None
        if settings is not None and settings.get("format") == _FORMAT:
            if exported or self.checkpoints.steps():
                self.check_same(settings.get("fingerprints", {}))
            if exported and not self.checkpoints.ever_saved():
                raise InputError(
                    f"{self.path} has no checkpoints left to resume from, and starting over would overwrite its "
                    f"adapter. Choose another out; to train further, start from {adapter}."
                )
        elif settings is not None or exported or self._metrics.exists():
            raise InputError(
                f"{self.path} holds an adapter, settings.json or metrics.jsonl that a run would overwrite, "
                "and no checkpoint to resume from. Choose another out."
            )

    def begin(self, settings: Mapping[str, Any], damaged: Mapping[int, StorageError]) -> None:
        if self._group.leads:
            header = {"format": _FORMAT, "version": _VERSION}
            files.write_json(self._settings, {**header, **settings, "fingerprints": self.identity})
            with self._writing():
                self.checkpoints.tidy(damaged)

    def read_history(self, steps: int) -> list[dict[str, Any]]:
        """The lines for steps 1 to `steps`. Later ones are from work that no checkpoint holds."""
        records = {}
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else []:
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # A kill can tear the last one.
                record = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
                records[record["step"]] = record
        history = [records[step] for step in range(1, steps + 1) if step in records]
        if len(history) < steps:
            logger.warning("%s lacks %d of the %d steps so far.", self._metrics, steps - len(history), steps)
        return history

    def write_history(self, history: list[dict[str, Any]]) -> None:
        if self._group.leads:
            files.write_text(self._metrics, "".join(map(_line, history)))

    def log(self, record: Mapping[str, Any]) -> None:
        if self._group.leads:
            with self._writing(), self._metrics.open("a", encoding="utf-8") as file:
                file.write(_line(record))

    def flush(self) -> None:
        """Make the log durable, before a checkpoint that relies on it is."""
        if self._group.leads:
            with self._writing(), self._metrics.open("a") as file:
                os.fsync(file.fileno())

    def export(self, adapter: Any, settings: Mapping[str, Any], step: int) -> None:
        if not self._group.leads:
            return
        if not isinstance(adapter, Adapter):
            files.write_tensors(self.path / "adapter" / "weights.safetensors", store.flatten(adapter), {})
            return
        # A card gets published, so it names no folders of this machine.
        train = {name: value for name, value in settings["train"].items() if name != "out"}
        card = {"objective": settings["objective"], "trained_steps": step, **train, "versions": settings["versions"]}
        save_adapter(adapter, self.path / "adapter", settings=card)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot write in {self.path}: {error}. The last checkpoint is kept; free some space and run again."
            ) from error

    def stored(self, plan: Any, steps_per_epoch: int, step: int) -> dict[str, Any]:
        """A checkpoint's metadata, beside its progress."""
        position = dict(zip(("epoch", "update"), divmod(step, steps_per_epoch), strict=True))
        return {"position": position, "plan": dataclasses.asdict(plan), "fingerprints": self.identity}


def _line(record: Mapping[str, Any]) -> str:
    """Strict JSON, which has null in place of NaN."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()}) + "\n"
