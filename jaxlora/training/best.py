"""Which figure chooses a run's best step, and so drives early stopping."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlora.errors import InputError, suggest
from jaxlora.training.config import TrainConfig


@dataclasses.dataclass(frozen=True)
class Criterion:
    name: str
    sign: int  # The figure times this is a cost, of which less is better.
    min_delta: float

    @classmethod
    def of(cls, config: TrainConfig) -> "Criterion":
        name = config.best_metric or "loss"
        greater = not name.endswith("loss") if config.greater_is_better is None else config.greater_is_better
        return cls(name, -1 if greater else 1, config.min_delta)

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

    def is_among(self, metrics: Iterable[str], sets: Iterable[str]) -> bool:
        return self.column.removeprefix("eval_") in _names(metrics, sets)

    def unknown(self, metrics: Iterable[str], sets: Iterable[str]) -> InputError:
        known = _names(metrics, sets)
        return InputError(
            f"best_metric is {self.name!r}, which nothing measures.{suggest(self.name, known)} "
            f"Choose one of {', '.join(known)}, add it to metrics (--metric), or log it from a callback."
        )


def _names(metrics: Iterable[str], sets: Iterable[str]) -> list[str]:
    prefixes = dict.fromkeys(prefix for name in sets for prefix in ("", f"{name}_" if name else ""))
    return [prefix + metric for metric in metrics for prefix in prefixes]
