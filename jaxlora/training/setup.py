"""What is settled before a run's first update."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlora.lora.chat_format import ChatFormat
from jaxlora.parallel.group import Group
from jaxlora.runs.checkpoints import Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.run import Run
from jaxlora.training.config import TrainConfig
from jaxlora.training.step import UpdateRule
from jaxlora.training.task import Plan, Task

_HANG_SECONDS = 1800


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is settled before the first update of a process."""

    task: Task
    config: TrainConfig
    group: Group
    plan: Plan
    rule: UpdateRule
    settings: dict[str, Any]
    references: dict[str, np.ndarray]  # Filled as sequences are met.
    start: Snapshot
    folder: Folder | None
    to_export: Callable[[Any, Run], Any]  # What goes to OUT/adapter, given the adapter that was trained.
    chat_format: ChatFormat | None
    is_saved: bool = True  # Whether the folder holds `start`, or need not. A new branch starts from another's.

    @property
    def steps(self) -> int:
        return int(self.rule.optimizer.steps)

    @property
    def steps_per_epoch(self) -> int:
        return self.task.data.steps_per_epoch(self.config.batch_size)

    @property
    def ended(self) -> bool:
        """Whether the run had nothing left to do when this process took it up."""
        return self.start.progress.ending(self.steps, self.config.patience) is not None

    @property
    def hang_seconds(self) -> float | None:
        """A lone CPU never waits for another device, and one long example can keep it busy for an hour."""
        can_hang = self.group.spans_processes or self.group.local[0].platform != "cpu"
        return self.config.hang_timeout or (_HANG_SECONDS if can_hang else None)
