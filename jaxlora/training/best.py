"""Which figure chooses a run's best step, and so drives early stopping."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlora.errors import InputError, suggest
from jaxlora.training.config import TrainConfig

# The figures of which more is surely better. Any other name may be that of an error, a length or a cost.
_GREATER = re.compile(
    r"accuracy|margin|reward|rewards/[\w.-]+|exact_match|stop_rate|f1|precision|recall|auc|bleu|chrf|rouge[\dL]?",
    re.IGNORECASE,
)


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


def _names(metrics: Iterable[str], sets: Iterable[str]) -> list[str]:
    prefixes = dict.fromkeys(prefix for name in sets for prefix in ("", f"{name}_" if name else ""))
    return [prefix + metric for metric in metrics for prefix in prefixes]
