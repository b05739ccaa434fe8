"""Which figure chooses a run's best step, and so drives early stopping."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlora.config import TrainConfig
from jaxlora.errors import InputError, suggest
from jaxlora.runs.checkpoints import Progress

# The figures of which more is surely better. Any other name may be that of an error, a length or a cost.
_GREATER = re.compile(
    r"accuracy|margin|reward|rewards/[\w.-]+|exact_match|stop_rate|f1|precision|recall|auc|bleu|chrf|rouge[\dL]?",
    re.IGNORECASE,
)
# What an update's line of history has besides the objective's metrics.
_COLUMNS = {"step", "epoch", "loss", "grad_norm", "skipped", "learning_rate", "examples", "seconds", "tokens", "labels"}
_COLUMNS |= {"tokens_per_second", "sync_seconds", "sync_share", "recovery_seconds", "devices", "sampling_seconds"}

Judged = tuple[Progress, Any]  # With the best adapter so far, if the run keeps it.


def is_greater_better(name: str, given: bool | None) -> bool:
    return not name.endswith("loss") if given is None else given


def unclear_direction(config: TrainConfig, sets: Iterable[str]) -> str | None:
    """What to ask, if neither the config nor the name of `best_metric` says which way is better."""
    if config.best_metric is None or config.best_metric.endswith("loss") or config.greater_is_better is not None:
        return None
    name = config.best_metric.removeprefix("eval_")
    if any(_GREATER.fullmatch(name.removeprefix(prefix)) for prefix in ("", *(f"{each}_" for each in sets))):
        return None
    return (
        f"best_metric is {config.best_metric!r}, and its name does not say whether more is better. "
        "Set greater_is_better to True or False (--greater-is-better or --less-is-better)."
    )


@dataclasses.dataclass(frozen=True)
class Criterion:
    name: str
    sign: int  # The figure times this is a cost, of which less is better.
    min_delta: float

    @classmethod
    def of(cls, config: TrainConfig) -> "Criterion":
        name = config.best_metric or "loss"
        return cls(name, -1 if is_greater_better(name, config.greater_is_better) else 1, config.min_delta)

    @property
    def column(self) -> str:
        """Its name in the history, if it is measured on validation data."""
        return f"eval_{self.name.removeprefix('eval_')}"

    def cost(self, values: Mapping[str, Any], *, logged: bool = False) -> float | None:
        """The cost in a line of history, or among the values that callbacks `logged`. None if it is not there."""
        value = values.get(self.name if logged else self.column)
        return None if value is None else self.sign * value

    def improves(self, cost: float | None, best: float | None) -> bool:
        return cost is not None and cost < (math.inf if best is None else best - self.min_delta)

    def is_best(self, record: Mapping[str, Any], best: float | None) -> bool:
        return self.improves(self.cost(record), best)

    def is_among(self, metrics: Iterable[str], sets: Iterable[str]) -> bool:
        return self.column.removeprefix("eval_") in _names(metrics, sets)

    def unknown(self, metrics: Iterable[str], sets: Iterable[str]) -> InputError:
        known = _names(metrics, sets)
        return InputError(
            f"best_metric is {self.name!r}, which nothing measures.{suggest(self.name, known)} "
            f"Choose one of {', '.join(known)}, add it to metrics (--metric), or log it from a callback."
        )


class Judge:
    """Keeps track of the best step, for a `Job` and its `RunState`."""

    def __init__(self, job: Any, *, may_be_logged: bool) -> None:
        self.job, self.criterion, self._may_be_logged = job, Criterion.of(job.config), may_be_logged
        self.is_logged: bool | None = None  # Whether the criterion is left to callbacks. The first update shows.

    def check_criterion(self, record: Mapping[str, Any], state: Any) -> None:
        """The objective's own metrics are known only once an update has been made."""
        if self.is_logged is None:
            job = self.job
            names = [*job.measured, *(name for name in record if name not in _COLUMNS)]
            self.is_logged = bool(job.config.best_metric) and not self.criterion.is_among(names, job.eval_sets)
            if self.is_logged and not self._may_be_logged:
                state.is_hopeless = True
                raise self.criterion.unknown(names, job.eval_sets)

    def after_evaluation(self, state: Any, record: Mapping[str, Any], *, is_scheduled: bool) -> Judged:
        """The extra evaluation at a run's end can be the best, but uses up none of a longer run's patience."""
        cost = self.criterion.cost(record)
        counts = cost is not None and (is_scheduled or self.criterion.is_best(record, state.progress.best_loss))
        return self._judged(state, cost) if counts else (state.progress, state.best)

    def after_callbacks(self, state: Any, logged: Mapping[str, float]) -> Judged:
        cost = self.criterion.cost(logged, logged=True)
        counts = self.is_logged and self.job.trainer.group.any(cost is not None)[0]  # Only one process may measure it.
        return self._judged(state, cost) if counts else (state.progress, state.best)

    def _judged(self, state: Any, cost: float | None) -> Judged:
        progress, trainer = state.progress, self.job.trainer
        improves = self.criterion.improves(cost, progress.best_loss)
        if not (trainer.group.any(improves)[0] if self.is_logged else improves):
            return dataclasses.replace(progress, stale=progress.stale + 1), state.best
        best = trainer.group.fetch(trainer.placed_adapter) if self.job.config.keeps_best else None
        return dataclasses.replace(progress, best_step=progress.step, best_loss=cost, stale=0), best


def _names(metrics: Iterable[str], sets: Iterable[str]) -> list[str]:
    prefixes = dict.fromkeys(prefix for name in sets for prefix in ("", f"{name}_" if name else ""))
    return [prefix + metric for metric in metrics for prefix in prefixes]
