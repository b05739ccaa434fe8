"""A run's checkpoints: what one holds, and keeping a folder of them.

Older checkpoints are removed only after a save has succeeded in every process. The first process alone writes a step
that is saved a second time, or by a failing job.

A checkpoint's `jaxlora.json` has these fields:

- `layout` is 1, `kind` is "checkpoint", and `version` is 3, or 1 from `save_state`. A newer version is refused.
- `folder` names the Orbax folder, and `arrays` has each array's name, shape, dtype and SHA-256. Orbax knows them as
  `a0`, `a1`, ..., in this order.
- `metadata.step` counts the updates done, `metadata.position` is the epoch and the update that come next, and
  `metadata.parts` is the number of parts. With several processes, process K puts its share of the arrays in
  `step-N.part-K`.
- `metadata.progress` has the counts of skipped updates, and the state of early stopping.
- `metadata.plan` has the `remat`, `row_length` and `rows_per_device` in use and, from version 2, `max_shapes` and the
  `kernels`. Resuming with other kernels brings a warning.
- `metadata.fingerprints` has the settings, and hashes of the base model, the starting adapter and the data. For a
  user's own optimiser, it has the updates of fixed gradients.
- `sha256` is the checksum of all the above.

The arrays have these names:

- `learner/adapter/...`, `learner/moments/...`, `learner/step` and `learner/skipped` are the adapter and the optimiser's
  state.
- In float16, `learner/loss_scale/exponent` is the loss scale as a power of two, and `learner/loss_scale/good_steps`
  counts the updates since it last changed.
- Between two of GRPO's updates on one batch, `rollout/...` has its answers, rewards and log-probabilities.
- From version 3, `probes` is JSON as bytes, with the inputs and results by which a user's own code is checked.
- With `patience` or `best_metric`, `best/...` is the best adapter.
- For DPO and KTO, `reference/data`, `reference/eval_data` and `reference/eval_data:NAME` have each sequence's reference
  log-probability, or NaN until the run first meets it.
- From `save_state` only, `pending/...` has the accumulated sums and, for DPO, `start/...` the starting adapter.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlora.errors import DamageError, InputError, StorageError, logger
from jaxlora.parallel.group import Group
from jaxlora.storage import files, store
from jaxlora.storage.checkpoint_files import FORMAT, IncompleteError, check_part, part_path, read

_NAME = re.compile(r"step-(\d+)(\.part-\d+)?")
_SET_ASIDE = re.compile(r"(?:damaged|incomplete)-[0-9a-f]{8}-" + _NAME.pattern)
_LITTER = re.compile(r"\.step-\d+(\.part-\d+)?\.[0-9a-f]{8}\.(partial|removed)")


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where the host loop is. The step is also the position in the data."""

    step: int = 0
    unfinished: dict[str, Any] | None = None  # This step's line of history, until it has been evaluated and logged.
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_loss: float | None = None  # The best figure, negated if more of it is better.
    stale: int = 0  # Evaluations since the best one.
    trials: list[list[Any]] | None = None  # In a sweep with patience, the last three for each trial.

    def ending(self, steps: int, patience: int | None) -> str | None:
        """The status of a run that has nothing left to do."""
        if self.unfinished is not None:
            return None
        if self.step >= steps:
            return "finished"
        return "stopped early" if patience and self.stale >= patience else None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at the edge of an update, on the host."""

    progress: Progress
    learner: Any  # The adapter and the optimiser's state.
    best: Any = None  # The adapter at `best_step`, when early stopping may have to go back to it.
    rollout: Mapping[str, np.ndarray] | None = None  # Sampled answers that the next update will use again.
    probes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # What the user's own code gave, as JSON.


def probes_in(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return json.loads(arrays["probes"].tobytes()) if "probes" in arrays else {}


def without_advice(error: DamageError) -> str:
    """What is wrong with a checkpoint, for a message that gives advice of its own."""
    return str(error).partition(" Restore it")[0]


def step_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / _step_name(step)


def _step_name(step: int) -> str:
    return f"step-{step:08d}"


def kept_steps(folder: Path) -> list[int]:
    """The steps of which `folder` has a checkpoint's first part."""
    return [int(match[1]) for match, _ in _entries(folder) if not match[2]]


def _entries(folder: Path, pattern: re.Pattern[str] = _NAME) -> list[tuple[re.Match[str], Path]]:
    with files.reading(folder):
        found = sorted(folder.iterdir()) if files.is_present(folder) else []
    return [(match, entry) for entry in found if (match := pattern.fullmatch(entry.name))]


class Checkpoints:
    """The folder OUT/checkpoints. With several processes each saves a part, and only the first moves or removes."""

    def __init__(self, folder: Path, keep: int, group: Group) -> None:
        self.folder, self._keep, self._group = folder, keep, group
        self._pending: Future[None] | None = None
        self._saving: Progress | None = None  # Of the save that the processes have begun and not yet settled.
        self._whole: int | None = None  # The newest step that is known to have a whole checkpoint.

    def path(self, step: int) -> Path:
        return self.folder / _step_name(step)

    def steps(self) -> list[int]:
        return sorted({int(match[1]) for match, _ in _entries(self.folder)})

    def ever_saved(self) -> bool:
        """Whether there is a checkpoint, whole or damaged."""
        return bool(_entries(self.folder) or _entries(self.folder, _SET_ASIDE))

    def newest(self) -> tuple[tuple[store.Arrays, dict[str, Any]] | None, dict[int, DamageError]]:
        """The newest checkpoint that is whole, and what is wrong with each one after it. Nothing is changed.

        A checkpoint that cannot be read may well be whole, so its StorageError is raised and it is not passed over.
        """
        damaged = {}
        for step in reversed(self.steps()):
            try:
                check_part(self.path(step))
                arrays, metadata = read(self.path(step))
            except DamageError as error:
                damaged[step] = error
                continue
            if "progress" not in metadata:
                raise InputError(f"{self.path(step)} was written by save_state, not by train. Choose another out.")
            self._whole = step
            return (arrays, metadata), damaged
        if len(damaged) > 1:  # More likely a fault of the disk, the permissions or the installation.
            raise StorageError(
                f"None of the {len(damaged)} checkpoints in {self.folder} can be read, and nothing has been changed. "
                f"To start over, choose another out. The newest: {damaged[max(damaged)]}"
            )
        return None, damaged

    def tidy(self, damaged: Mapping[int, DamageError]) -> None:
        """Set damaged checkpoints aside, and remove what a kill left half written or half removed."""
        for step, error in damaged.items():
            name = f"{'incomplete' if isinstance(error, IncompleteError) else 'damaged'}-{uuid.uuid4().hex[:8]}"
            # The first part goes last, so that a kill in between leaves the same fault to be found again.
            parts = [entry for match, entry in reversed(_entries(self.folder)) if int(match[1]) == step]
            moved = [entry.rename(entry.with_name(f"{name}-{entry.name}")) for entry in parts]
            logger.warning("%s It has been set aside as %s.", without_advice(error), moved[-1].name)
        for _, entry in _entries(self.folder, _LITTER):
            shutil.rmtree(entry, ignore_errors=True)

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def start(self, snapshot: Snapshot, references: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Begin a save in the background. Every process must call it."""
        self.settle()
        # Parts cannot all be replaced in one move, so a step that has a checkpoint is saved again by the first process
        # alone. Every process holds the whole state.
        if self._group.spans_processes and snapshot.progress.step != self._whole:
            self._pending = self._write(snapshot, references, metadata, jax.process_index(), jax.process_count())
        elif self._group.leads:
            self._pending = self._write(snapshot, references, metadata, 0, 1)
        self._saving = snapshot.progress

    def settle(self) -> None:
        """Wait for the save in progress, and only when it has succeeded everywhere remove older checkpoints."""
        if (saved := self._saving) is None:
            return
        with self._group.together():
            if self._pending is not None:
                self._pending.result()
        self._pending, self._saving, self._whole = None, None, saved.step
        if self._group.leads:
            self._prune(saved)

    def rescue(self, snapshot: Snapshot, references: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Save the whole of a run that is failing, without the other processes, which may be gone."""
        self.abandon()
        if self._group.leads:
            self._write(snapshot, references, metadata, 0, 1).result()

    def abandon(self) -> None:
        """Let the save in progress end, so that nothing is being written once the folder is unlocked."""
        if self._pending is not None:
            with contextlib.suppress(StorageError):
                self._pending.result()
        self._pending, self._saving = None, None

    def _write(
        self, snapshot: Snapshot, references: Mapping[str, Any], metadata: Mapping[str, Any], part: int, parts: int
    ) -> Future[None]:
        sections = {"learner": snapshot.learner, "best": snapshot.best, "rollout": snapshot.rollout}
        arrays = store.flatten(sections | {"reference": dict(references)})
        step = snapshot.progress.step
        described = {"step": step, "parts": parts, "progress": dataclasses.asdict(snapshot.progress), **metadata}
        own = dict(list(arrays.items())[part::parts])
        if snapshot.probes and not part:  # Only the first process calls the rewards.
            own["probes"] = np.frombuffer(json.dumps(snapshot.probes).encode(), np.uint8)
        return store.save_async(part_path(self.path(step), part), own, described, **FORMAT)

    def _prune(self, saved: Progress) -> None:
        # Another process may already have written its part of the next checkpoint, which must not count as one.
        older = [step for step in self.steps() if step <= saved.step][: -self._keep]
        for match, entry in _entries(self.folder):
            if int(match[1]) in older and int(match[1]) != saved.best_step:
                # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
                doomed = entry.with_name(f".{entry.name}.{uuid.uuid4().hex[:8]}.removed")
                with contextlib.suppress(OSError):
                    shutil.rmtree(entry.rename(doomed))
