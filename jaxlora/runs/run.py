"""What `train` returns, and what callbacks are given along the way."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxlora.display import Summarised
from jaxlora.errors import InputError, suggest


class Run(Summarised):
    """A training run.

    `history` has a flat dict for each update, ready for `pandas.DataFrame`. `status` is "running", "finished",
    "stopped early", "stopped" (by a callback), "interrupted" or "failed". `settings` is what settings.json records.
    """

    def __init__(self, steps: int, settings: dict[str, Any], adapter: Callable[[], Any]) -> None:
        self.history: list[dict[str, Any]] = []
        self.settings = settings
        self.status = "running"
        self.step = 0
        self.steps = steps
        self.best_step: int | None = None
        self._adapter = adapter
        self._stopping = False

    @property
    def adapter(self) -> Any:
        """The adapter so far. When a run with `patience` has ended, the one with the best validation loss."""
        return self._adapter()

    def stop(self) -> None:
        """From a callback: save and end the run after this update.

        Example:
            >>> jl.train(model, adapter, data, callbacks=[lambda run: run.stop() if run.step == 10 else None])
        """
        self._stopping = True

    def plot(self, metric: str = "loss", *, ax: Any = None) -> Any:
        """Draw a column of the history against the step, with its validation values. It needs matplotlib.

        Args:
            metric: The column's name, such as "loss" or "grad_norm".
            ax: The matplotlib axes to draw on. The default is a new figure.

        Returns:
            The matplotlib axes.

        Example:
            >>> run.plot("loss")
        """
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise InputError("Plotting needs matplotlib: pip install matplotlib.") from error
        curves = {"training": curve(self.history, metric), "validation": curve(self.history, f"eval_{metric}")}
        if not any(curves.values()):
            known = {name for record in self.history for name in record}
            raise InputError(f"The history has no {metric!r}.{suggest(metric, known)}")
        ax = ax or pyplot.subplots(figsize=(6, 3.2), layout="constrained")[1]
        for label, points in curves.items():
            if points:
                marker = "o" if label == "validation" or len(points) == 1 else None
                ax.plot(*zip(*points, strict=True), label=label, marker=marker)
        ax.set(xlabel="step", ylabel=metric.replace("$", r"\$"))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if curves["validation"]:
            ax.legend()
        return ax

    def _summary(self) -> Mapping[str, object]:
        facts: dict[str, object] = {"status": self.status, "step": f"{self.step} of {self.steps}"}
        for name in ("loss", "eval_loss", "eval_accuracy"):
            if points := curve(self.history, name):
                facts[name] = f"{points[0][1]:.4g} to {points[-1][1]:.4g}" if points[1:] else f"{points[0][1]:.4g}"
        skipped = self.history[-1].get("skipped") if self.history else None
        others = {"skipped": skipped or None, "best step": self.best_step, "out": self.settings["train"]["out"]}
        return facts | {name: value for name, value in others.items() if value is not None}


def curve(history: list[dict[str, Any]], name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in history if name in record]
