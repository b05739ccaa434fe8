"""The trials of a sweep: their settings going in, and the ranked table coming out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.config import TrainConfig
from jaxlora.display import escaped
from jaxlora.errors import InputError, TrainingError, check_number, suggest
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.config import LoraConfig
from jaxlora.runs.run import Run


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One adapter of a sweep, after training."""

    settings: dict[str, Any]  # learning_rate, r, lora_alpha and seed.
    adapter: Adapter
    eval_loss: float
    metrics: dict[str, float]  # The objective's other validation figures, such as accuracy.
    diverged: bool
    losses: list[float] = dataclasses.field(repr=False)  # The training loss of each update.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The trials, from the lowest validation loss up, with those that diverged last.

    `best` is the first of `trials`, and is an error if all diverged. `run` is the run that they share. In its
    `history`, `loss` and `eval_loss` are the lowest among the trials. Each trial also has `K/loss` and `eval_K/loss`,
    where K is its position in the argument `trials`, from 0.

    A trial has its `settings`, `adapter`, `eval_loss`, the objective's other `metrics`, its training `losses` and
    `diverged`. It has diverged if `max_skipped` updates in a row, or its validation loss, were not finite.
    """

    trials: list[Trial]
    run: Run  # Its `status`, and a `history` in which trial K's columns start with "K/" or "eval_K/".

    @property
    def best(self) -> Trial:
        if self.trials[0].diverged:
            raise TrainingError("Every trial diverged. Try lower learning rates, or add warm-up.")
        return self.trials[0]

    @property
    def table(self) -> list[dict[str, Any]]:
        """A flat dict for each trial, ready for `pandas.DataFrame`."""
        return [
            {**trial.settings, "eval_loss": trial.eval_loss}
            | {f"eval_{name}": value for name, value in trial.metrics.items()}
            | {"diverged": trial.diverged}
            for trial in self.trials
        ]

    def _cells(self) -> list[list[str]]:
        rows = self.table
        cells = ([row.get(name, "") for name in rows[0]] for row in rows)
        return [list(rows[0]), *([f"{x:.5g}" if isinstance(x, float) else str(x) for x in row] for row in cells)]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<td>{escaped(cell)}</td>" if index else f"<th>{escaped(cell)}</th>" for cell in row)
            for index, row in enumerate(self._cells())
        ]
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def read_trials(trials: Sequence[Mapping[str, Any]], lora: LoraConfig, config: TrainConfig) -> list[dict[str, Any]]:
    """Each trial's four settings, with those it leaves out taken from the configs."""
    if not isinstance(trials, list | tuple) or not trials or not all(isinstance(trial, Mapping) for trial in trials):
        raise InputError('trials must be a list of dicts, such as [{"learning_rate": 1e-3}, {"r": 16}].')
    shared = {"learning_rate": config.learning_rate, "r": lora.r, "lora_alpha": lora.lora_alpha, "seed": config.seed}
    for index, trial in enumerate(trials):
        for name, value in trial.items():
            if name not in shared:
                raise InputError(
                    f"trials[{index}] sets {name!r}, but a trial can set only {', '.join(shared)}."
                    f"{suggest(str(name), shared)}"
                )
            least = {"r": 1, "lora_alpha": None}.get(name, 0)
            check_number(f"trials[{index}][{name!r}]", value, whole=name in ("r", "seed"), least=least)
    return [shared | dict(trial) for trial in trials]
