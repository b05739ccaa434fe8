"""Drawing the histories of runs with matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.display import printable
from jaxlora.errors import InputError, import_extra, suggest

History = list[dict[str, Any]]


def curve(history: History, name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in history if name in record]


def main_figure(history: History) -> str:
    """The column that shows a run's progress. GRPO's loss stays near zero however well it goes."""
    return "reward" if history and "flat_groups" in history[-1] else "loss"


def draw(histories: Mapping[str | None, History], metric: str | Sequence[str] | None, ax: Any) -> Any:
    """Each history's `metric`, with its validation values. A list of several gets a list of axes, one for each."""
    pyplot = import_extra("matplotlib.pyplot", "plot", "Plotting")
    metric = main_figure(next(iter(histories.values()))) if metric is None else metric
    names: list[Any] = list(metric) if isinstance(metric, list | tuple) else [metric]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"metric is {metric!r}; give the name of a column of the history, or a list of names.")
    known = {name for history in histories.values() for record in history for name in record}
    for name in names:
        if known.isdisjoint([name, f"eval_{name}"]):
            raise InputError(f"The history has no {name!r}.{suggest(name, known)}")
    if ax is None:
        size = 6, 1.2 + 2 * len(names)
        ax = pyplot.subplots(len(names), sharex=True, figsize=size, layout="constrained")[1]
    axes = list(np.ravel(ax))
    if len(axes) not in (1, len(names)):
        raise InputError(f"There are {len(axes)} axes for {len(names)} names. Give one for each, or one for all.")
    is_shared = len(axes) < len(names)
    for name, own in zip(names, axes * len(names) if is_shared else axes, strict=True):
        labelled = {(f"{key} {name}" if key else name) if is_shared else key: x for key, x in histories.items()}
        _draw_one(labelled, name, own)
        own.set(ylabel="" if is_shared else _literally(name))
    return axes[0] if isinstance(metric, str) or is_shared else axes


def _draw_one(histories: Mapping[str | None, History], metric: str, ax: Any) -> None:
    """A history with a label has its training and validation values in one colour."""
    columns, has_legend = {"training": metric, "validation": f"eval_{metric}"}, list(histories) != [None]
    for label, history in histories.items():
        curves = {kind: points for kind, name in columns.items() if (points := curve(history, name))}
        style: dict[str, Any] = {}
        for kind, points in curves.items():
            name = kind if label is None else f"{label}, {kind}" if style else label
            marker = "o" if kind == "validation" or len(points) == 1 or metric.startswith("eval_") else None
            (line,) = ax.plot(*zip(*points, strict=True), label=_literally(name), marker=marker, **style)
            style = {} if label is None else {"color": line.get_color(), "linestyle": "--"}
            has_legend |= kind == "validation"
    ax.set(xlabel="step")
    ax.locator_params("x", integer=True)
    if has_legend:
        ax.legend()


def _literally(text: str) -> str:
    """matplotlib reads $...$ as mathematics, and leaves a label that starts with _ out of the legend."""
    return (" " * text.startswith("_") + printable(text)).replace("$", r"\$")
