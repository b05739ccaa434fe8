"""Drawing the histories of runs with matplotlib."""

from collections.abc import Mapping
from typing import Any

from jaxlora.display import printable
from jaxlora.errors import InputError, suggest

History = list[dict[str, Any]]


def curve(history: History, name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in history if name in record]


def draw(histories: Mapping[str | None, History], metric: str, ax: Any) -> Any:
    """Each history's `metric`, with its validation values. One with a label has both in one colour."""
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise InputError("Plotting needs matplotlib: pip install matplotlib.") from error
    columns = {"training": metric, "validation": f"eval_{metric}"}
    known = {name for history in histories.values() for record in history for name in record}
    if not known & set(columns.values()):
        raise InputError(f"The history has no {metric!r}.{suggest(metric, known)}")
    ax = ax or pyplot.subplots(figsize=(6, 3.2), layout="constrained")[1]
    for label, history in histories.items():
        curves = {kind: points for kind, name in columns.items() if (points := curve(history, name))}
        style: dict[str, Any] = {}
        for kind, points in curves.items():
            name = kind if label is None else f"{label}, {kind}" if style else label
            marker = "o" if kind == "validation" or len(points) == 1 or metric.startswith("eval_") else None
            (line,) = ax.plot(*zip(*points, strict=True), label=_literally(name), marker=marker, **style)
            style = {} if label is None else {"color": line.get_color(), "linestyle": "--"}
    ax.set(xlabel="step", ylabel=_literally(metric))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if columns["validation"] in known or list(histories) != [None]:
        ax.legend()
    return ax


def _literally(text: str) -> str:
    """matplotlib reads $...$ as mathematics, and leaves a label that starts with _ out of the legend."""
    return (" " * text.startswith("_") + printable(text)).replace("$", r"\$")
