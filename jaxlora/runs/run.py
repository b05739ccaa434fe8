"""What `train` returns, and what callbacks are given along the way."""

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlora.display import Summarised
from jaxlora.errors import InputError
from jaxlora.runs.checkpoints import kept_steps
from jaxlora.runs.learning import idle_steps
from jaxlora.runs.plots import curve, draw, main_figure
from jaxlora.runs.samples import Samples


class Run(Summarised):
    """A training run.

    `history` has a flat dict for each update, ready for `pandas.DataFrame`. `status` is "running", "finished",
    "stopped early", "stopped" (by a callback), "interrupted" or "failed", or from `load_run` "unfinished".
    `settings` is what settings.json records, and `samples` has some of the answers that GRPO sampled.
    """

    def __init__(
        self,
        steps: int,
        settings: dict[str, Any],
        adapter: Callable[[], Any],
        folder: Path | None,
        saved_adapter: Callable[[int], Any],
    ) -> None:
        self.history: list[dict[str, Any]] = []
        self.settings = settings
        self.status = "running"
        self.step = 0
        self.steps = steps
        self.best_step: int | None = None
        self.folder = folder
        self.samples = Samples(folder)
        self._adapter, self._saved_adapter = adapter, saved_adapter
        self._kept: dict[int, Any] = {}  # Without a folder: the best adapter and the last, by step.
        self._logged: dict[str, float] | None = None  # What the callbacks that are being called have logged.
        self._stopping = False

    @property
    def adapter(self) -> Any:
        """The adapter so far. When a run with `patience` or `best_metric` has ended, the best one."""
        return self._adapter()

    @property
    def adapter_step(self) -> int:
        """The step that `adapter` is from."""
        train = self.settings["train"]
        is_best = (train.get("patience") or train.get("best_metric")) and self.status in ("finished", "stopped early")
        return self.best_step if is_best and self.best_step else self.step

    @property
    def checkpoints(self) -> list[int]:
        """The steps whose checkpoints are kept."""
        return kept_steps(self.folder / "checkpoints") if self.folder else []

    def adapter_at(self, step: int) -> Any:
        """Read the adapter as it was after a step whose checkpoint is kept.

        Args:
            step: One of `checkpoints`. A run with `patience` or `best_metric` and no folder has its best and its last.

        Example:
            >>> best = run.adapter_at(run.best_step)
        """
        if step in self._kept:
            return self._kept[step]
        if self.folder is None:
            raise InputError("This run has no folder, and so no checkpoints. Set out in its TrainConfig.")
        return self._saved_adapter(step)

    def log(self, metrics: Mapping[str, Any] | None = None, **named: Any) -> None:
        """From a callback: add figures to this step's line of the history and of metrics.jsonl.

        If a callback raises in a run that logs figures, a resume calls the callbacks again for that step.

        Args:
            metrics: Numbers by name. `best_metric` can name any of them.
            **named: The same, as keywords.

        Example:
            >>> jl.train(model, adapter, data, callbacks=[lambda run: run.log(bleu=measure(run.adapter))])
        """
        if self._logged is None:
            raise InputError("run.log adds to the step that has just been made, so call it from a callback.")
        if not isinstance(metrics, Mapping | None):
            raise InputError("run.log takes numbers by name, as in run.log(bleu=0.4) or run.log({'bleu': 0.4}).")
        for name, given in {**(metrics or {}), **named}.items():
            if not isinstance(name, str) or not re.fullmatch(r"[\w./@ -]+", name):
                raise InputError(f"A logged metric has the name {name!r}; use letters, digits, spaces and _ . / @ -.")
            if name in self.history[-1].keys() - self._logged.keys() or name == "eval_loss":
                raise InputError(f"The history already has a column {name!r}. Log the metric under another name.")
            value = given.item() if getattr(given, "shape", None) == () else given
            if not isinstance(value, numbers.Real):
                raise InputError(f"The logged metric {name!r} is {given!r:.60}; it must be one number.")
            self._logged[name] = self.history[-1][name] = float(value)

    def stop(self) -> None:
        """From a callback: save and end the run after this update.

        Example:
            >>> jl.train(model, adapter, data, callbacks=[lambda run: run.stop() if run.step == 10 else None])
        """
        self._stopping = True

    def plot(self, metric: str | Sequence[str] | None = None, *, ax: Any = None, label: str | None = None) -> Any:
        """Draw a column of the history against the step, with its validation values, and give the matplotlib axes.

        Args:
            metric: The column's name, such as "loss", "grad_norm" or "exact_match". By default the loss, or for GRPO
                the reward. A list of names gives a list of axes, one under the other, unless `ax` is one for all.
            ax: The axes to draw on. The default is a new figure. Either way it needs matplotlib.
            label: The run's name in the legend, for axes that show several. `plot_runs` draws several at once.

        Example:
            >>> run.plot(["loss", "grad_norm"])
        """
        return draw({None if label is None else str(label): self.history}, metric, ax)

    def _summary(self) -> Mapping[str, object]:
        facts: dict[str, object] = {"status": self.status, "step": f"{self.step} of {self.steps}"}
        measured = [f"eval_{name}" for name in self.settings.get("metrics", ())]
        main = main_figure(self.history)
        for name in (main, f"eval_{main}", "eval_accuracy", *measured):
            if points := curve(self.history, name):
                facts[name] = f"{points[0][1]:.4g} to {points[-1][1]:.4g}" if points[1:] else f"{points[0][1]:.4g}"
        skipped = self.history[-1].get("skipped") if self.history else None
        others: dict[str, Any] = {
            "skipped": skipped or None,
            "steps that learnt nothing": len(idle_steps(self.history)) or None,
        }
        others |= {"best step": self.best_step, "adapter": self.best_step and f"step {self.adapter_step}"}
        others["out"] = self.settings["train"]["out"]
        return facts | {name: value for name, value in others.items() if value is not None}
