"""A run's folder: its lock, settings.json and metrics.jsonl, and the checks before a run starts in it."""

import contextlib
import dataclasses
import errno
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxlora.core import fingerprint
from jaxlora.display import json_line
from jaxlora.errors import DamageError, InputError, MissingFileError, StorageError, logger
from jaxlora.lora.chat_format import ChatFormat, write_format
from jaxlora.lora.sources import RUN_TOKENIZER
from jaxlora.parallel.group import Group
from jaxlora.runs import checkpoints, config_file
from jaxlora.runs.results import Export, Results
from jaxlora.runs.run import Run
from jaxlora.storage import files

_FORMAT, _VERSION = "jaxlora run", 1
_PRIVATE = ("out", "report_to", "project", "run_name")
_USE_THE_SAME = "Use the same model, data and settings to resume it, or choose another out."


class Folder:
    """OUT. Every process reads it, and only the first writes its logs and exports."""

    def __init__(self, out: files.PathLike, keep: int, group: Group, identity: dict[str, Any]) -> None:
        self.path = Path(os.path.realpath(Path(out).expanduser()))
        self.identity, self._group = identity, group
        self.checkpoints = checkpoints.Checkpoints(self.path / "checkpoints", keep, group)
        self._results = Results(self.path)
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
            raise InputError(
                f"Another run is using {self.path}. Wait for it to end, or choose another out. "
                "Processes that are meant to be one job need --distributed, or start_distributed()."
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):  # The disk is at fault, and not the setting.
                raise self._cannot_write(error) from error
            raise InputError(f"Cannot use {self.path} as out: {error.strerror}. Choose a writable folder.") from error

    def check_same(self, saved: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> None:
        self.refuse(fingerprint.differences(saved, given or self.identity))

    def refuse(self, changed: Sequence[str], advice: str = _USE_THE_SAME) -> None:
        if changed:
            raise InputError(f"{self.path} holds another run: {'; '.join(changed)}. {advice}")

    def check_free(self, damaged: Mapping[int, DamageError], steps: int) -> None:
        """With no checkpoint to go by, refuse to start over results that are finished or not this same run's."""
        adapter, exported = self.path / "adapter", self._results.exported()
        settings = files.read_json(self._settings) if files.is_present(self._settings) else None
        for step, error in damaged.items():
            if exported and step >= steps and isinstance(error, MissingFileError):
                raise StorageError(
                    f"{checkpoints.without_advice(error)} The run has finished, its adapter is in {adapter}, and "
                    "nothing has been changed. Put the missing file back or, to start over, choose another out."
                )
        if settings is not None and settings.get("format") == _FORMAT:
            if exported or self.checkpoints.steps():
                self.check_same(settings.get("fingerprints", {}))
            if exported and not self.checkpoints.ever_saved():
                raise InputError(
                    f"{self.path} has no checkpoints left to resume from, and starting over would overwrite its "
                    f"adapter. Choose another out; to train further, start from {adapter}."
                )
        elif settings is not None or exported or files.is_present(self._metrics):
            raise InputError(
                f"{self.path} holds an adapter, settings.json or metrics.jsonl that a run would overwrite, "
                "and no checkpoint to resume from. Choose another out."
            )

    def begin(
        self,
        settings: Mapping[str, Any],
        history: list[dict[str, Any]],
        damaged: Mapping[int, DamageError],
        chat_format: ChatFormat | None,
        *,
        ended: bool,
    ) -> None:
        """Make the folder agree with the checkpoint that the run goes on from. One that has `ended` keeps its files."""
        if not self._group.leads:
            return
        with self._writing():
            for folder in (self.path, self.path / "adapter", self.path / RUN_TOKENIZER):
                files.remove_partial_files(folder)
            self._results.tidy()
            # After a plain kill only a few steps are repeated. Here the run has lost ground that it had saved.
            set_back = bool(damaged) or self._results.may_be_after(len(history))
            self.write_history(history, keep_whole=set_back)
            if not (ended and files.is_present(self._settings)):
                if not (history or set_back or self._same_settings()):
                    logger.info("The settings of the run before are kept in %s.", self._results.keep([self._settings]))
                header = {"format": _FORMAT, "version": _VERSION}
                files.write_json(self._settings, {**header, **settings, "fingerprints": self.identity})
                if settings.get("inputs"):  # A sweep has none, nor has a model or data that no command reads.
                    config_file.write(self.path, {**settings, "fingerprints": self.identity})
                if chat_format is not None:
                    write_format(chat_format, self.path / RUN_TOKENIZER)
            self.checkpoints.tidy(damaged)

    def recorded_settings(self) -> dict[str, Any]:
        with contextlib.suppress(InputError):  # A checkpoint holds all that a resume needs.
            return files.read_json(self._settings)
        return {}

    def _same_settings(self) -> bool:
        """Whether settings.json is absent or this run's. A run that saved nothing may be followed by another."""
        return not files.is_present(self._settings) or (
            files.read_json(self._settings).get("fingerprints") == json.loads(json.dumps(self.identity))
        )

    def read_history(self, steps: int) -> list[dict[str, Any]]:
        """The lines for steps 1 to `steps`. Later ones are from work that no checkpoint holds."""
        records = read_records(self._metrics)
        history = [records[step] for step in range(1, steps + 1) if step in records]
        if len(history) < steps:
            logger.warning("%s lacks %d of the %d steps so far.", self._metrics, steps - len(history), steps)
        return history

    def write_history(self, history: list[dict[str, Any]], *, keep_whole: bool = False) -> None:
        """Make metrics.jsonl hold `history`. The lines that this drops are kept first, or the whole file is."""
        if not self._group.leads:
            return
        text = "".join(f"{json_line(record)}\n" for record in history)
        with self._writing():
            if files.is_present(self._metrics) and self._metrics.read_bytes() == text.encode():
                return
            staying = set(text.encode().splitlines())
            dropped = [line for line in _lines(self._metrics) if line not in staying]
            if dropped and keep_whole:
                kept = self._results.keep([self._metrics, self._settings])
                logger.warning("The run goes back to an earlier step. Its metrics so far are kept in %s.", kept)
            elif dropped:
                kept = self._results.keep_lines(dropped)
                logger.info("%d line(s) of metrics that no checkpoint holds are kept in %s.", len(dropped), kept)
            files.write_text(self._metrics, text)

    def log(self, record: Mapping[str, Any]) -> None:
        if self._group.leads:
            with self._writing(), self._metrics.open("a", encoding="utf-8") as file:
                file.write(f"{json_line(record)}\n")

    def amend(self, logged: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        """Put `record` in the place of the last line, `logged`, which no checkpoint relies on yet."""
        if not self._group.leads:
            return
        with self._writing(), self._metrics.open("rb+") as file:
            old = f"{json_line(logged)}\n".encode()
            file.seek(max(file.seek(0, os.SEEK_END) - len(old), 0))
            if file.read() == old:
                file.seek(-len(old), os.SEEK_END)
            file.write(f"{json_line(record)}\n".encode())
            file.truncate()

    def flush(self) -> None:
        """Make the log durable, before a checkpoint that relies on it is."""
        if self._group.leads:
            with self._writing(), self._metrics.open("a") as file:
                os.fsync(file.fileno())

    def export(self, adapter: Any, run: Run, *, ended: bool, cost: float | None) -> None:
        """Export the run's result. `cost` is the figure that made it the best, if one did."""
        if not self._group.leads:
            return
        # A card gets published, so it names no folders of this machine.
        settings = run.settings
        train = {name: value for name, value in settings["train"].items() if name not in _PRIVATE}
        card = {"objective": settings["objective"], "trained_steps": run.adapter_step, **train}
        export = Export(run.step, ended, {}, run.best_step, cost)
        with self._writing():
            self._results.export(adapter, card | {"versions": settings["versions"]}, export)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot write in {self.path}: {error}. The last checkpoint is kept. "
            "Free some space or check the permissions, and run it again."
        )

    def stored(self, plan: Any, steps_per_epoch: int, step: int) -> dict[str, Any]:
        """A checkpoint's metadata, beside its progress."""
        position = dict(zip(("epoch", "update"), divmod(step, steps_per_epoch), strict=True))
        return {"position": position, "plan": dataclasses.asdict(plan), "fingerprints": self.identity}


def read_settings(run: Path) -> dict[str, Any]:
    settings = files.read_json(run / "settings.json") if (run / "settings.json").is_file() else {}
    if settings.get("format") != _FORMAT or not {"train", "model", "lora"} <= settings.keys():
        raise InputError(f"{run} is not a run's folder: it has no settings.json that train wrote. Give the run's out.")
    if settings.get("version") != _VERSION:
        raise InputError(f"{run} has version {settings.get('version')!r}, not {_VERSION}. Upgrade jaxlora.")
    return settings


def read_records(metrics: Path) -> dict[int, dict[str, Any]]:
    """The lines of a metrics.jsonl, by step."""
    records = {}
    for line in _lines(metrics):
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # A kill can tear the last one.
            record = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
            records[int(record["step"])] = record
    return records


def _lines(path: Path) -> list[bytes]:
    with files.reading(path):
        return path.read_bytes().splitlines() if files.is_present(path) else []
