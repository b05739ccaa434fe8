"""`plot_runs`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.errors import InputError
from jaxlora.runs import plots
from jaxlora.runs.run import Run
from jaxlora.runs.saved import load_run
from jaxlora.storage.files import PathLike


def plot_runs(
    runs: Sequence[Run | PathLike] | Mapping[Any, Run | PathLike], metric: str = "loss", *, ax: Any = None
) -> Any:
    """Draw a column of several runs' histories on one pair of axes, with a legend, and give those axes.

    Args:
        runs: Runs or their folders, in a dict by label, or in a list. Those in a list are labelled with their folders.
        metric, ax: As for `Run.plot`. Validation values are dashed beside training ones. It needs matplotlib.

    Example:
        >>> jl.plot_runs({"lr 1e-4": "runs/a", "lr 1e-3": run}, "loss")
    """
    given = list(runs.values()) if isinstance(runs, Mapping) else runs
    if not (isinstance(given, list | tuple) and given and all(isinstance(x, Run | str | os.PathLike) for x in given)):
        raise InputError("runs must be a list of runs or of their folders, or a dict of those by label.")
    loaded = [each if isinstance(each, Run) else load_run(each) for each in given]
    labels = [run.folder.name if run.folder else f"run {number}" for number, run in enumerate(loaded, 1)]
    if isinstance(runs, Mapping):
        labels = list(map(str, runs))
    labels = [f"{label} ({number})" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)]
    return plots.draw({label: run.history for label, run in zip(labels, loaded, strict=True)}, metric, ax)
