"""Saying that a run learns little or nothing, which a progress bar that reaches its end would hide."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.errors import logger
from jaxlora.runs.checkpoints import Progress

History = Sequence[Mapping[str, Any]]

_FEWEST, _RECENT = 5, 20  # While a run goes on, it is judged by this many of its latest steps.


def idle_steps(history: History) -> list[Mapping[str, Any]]:
    """GRPO's steps in which no reward moved the adapter. With a KL term, even flat groups have a gradient."""
    return [each for each in history if "flat_groups" in each and (each["flat_groups"] == 1 or each["grad_norm"] == 0)]


class IdleWarning:
    """A watcher that warns when most recent steps are idle, and again whenever the run is four times as long."""

    def __init__(self, history: History) -> None:
        self._history, self._next = history, _FEWEST

    def __call__(self, _: object) -> None:
        if len(self._history) >= self._next and _warn_if_idle(self._history[-_RECENT:], "the last"):
            self._next = 4 * len(self._history)


def warn_if_little_was_learnt(progress: Progress, history: History, start: Any, result: Any) -> None:
    """At the end of a run."""
    if progress.skipped:
        logger.warning("%d of the %d updates were skipped.", progress.skipped, progress.step)
    is_explained = _warn_if_idle(history, "the run's")
    if all(map(np.array_equal, jax.tree.leaves(start), jax.tree.leaves(result))):
        advice = "" if is_explained else " Check the learning rate, the warm-up and the objective."
        logger.warning("Training left the adapter unchanged.%s", advice)


def _warn_if_idle(history: History, which: str) -> bool:
    idle = idle_steps(history)
    if is_idle := 2 * len(idle) > len(history):
        logger.warning("In %d of %s %d steps, nothing was learnt. %s", len(idle), which, len(history), _why(idle[-1]))
    return is_idle


def _why(record: Mapping[str, Any]) -> str:
    if math.isnan(record["reward"]):
        return "The rewards returned None for every answer. Check the fields that they read."
    if record["flat_groups"] == 1:
        return (
            f"All answers to a prompt had the same reward, {record['reward']:.3g} on average. If that is the highest, "
            "use harder prompts. If not, use easier prompts, partial credit or more generations."
        )
    if record["truncated"] > 0.5:
        return "The answers were cut off, and mask_truncated leaves such answers out. Raise max_new_tokens."
    return "The gradient was 0, as it is when the model always gives the same answer. Raise the temperature."
