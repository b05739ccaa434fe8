"""Reading runs' folders back: their histories, their adapters, and the checkpoint to branch from."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util

from jaxlora.errors import InputError, check_number
from jaxlora.kernels import default_device
from jaxlora.lora.folders import load_adapter
from jaxlora.lora.sources import checkpoint_arrays, find_source
from jaxlora.models.loading import outline_model
from jaxlora.models.model import Model
from jaxlora.runs import plots
from jaxlora.runs.checkpoints import Progress, kept_steps, step_path
from jaxlora.runs.folder import read_records, read_settings
from jaxlora.runs.results import PLAIN_WEIGHTS, Results
from jaxlora.runs.run import Run
from jaxlora.storage import checkpoint_files, files, store


def load_run(folder: files.PathLike, *, model: Any = None) -> Run:
    """Read a run from its folder, whether it has ended or is still going. Nothing in the folder changes.

    Args:
        folder: The run's `out`.
        model: The base, for the run's adapters. By default only the recorded base's config.json is read, when an
            adapter is first asked for. It is needed for a Flax model.

    Returns:
        The run, with its `history`, `settings`, `adapter` and `checkpoints`. One that has not reached its end has the
        status "unfinished".

    Example:
        >>> run = jl.load_run("runs/a")
        >>> earlier = run.adapter_at(run.checkpoints[0])
    """
    path = Path(folder).expanduser().resolve()
    recorded = read_settings(path)
    settings = {name: x for name, x in recorded.items() if name not in ("format", "version", "fingerprints")}
    history = [record for _, record in sorted(read_records(path / "metrics.jsonl").items())]
    step, kept = history[-1]["step"] if history else 0, kept_steps(path / "checkpoints")
    metadata = store.read_metadata(step_path(path, kept[-1]), **checkpoint_files.FORMAT) if kept else {}
    progress, export = Progress(**metadata.get("progress", {})), Results(path).last_export()
    # Older runs did not record their length, which is known if it was given in steps or the run has ended.
    steps = settings.get("steps") or settings["train"].get("steps") or step
    ended = bool(settings.get("steps") or settings["train"].get("steps") or (export and export.ended))
    read_adapter = functools.partial(adapter_in, path, settings, model)

    run = Run(steps, settings, functools.cache(lambda: read_adapter(None)), path, read_adapter)
    run.history, run.step, run.best_step = history, step, progress.best_step
    run.status = (ended and progress.ending(steps, settings["train"].get("patience"))) or "unfinished"
    if export and export.ended and export.step == step and run.status != "unfinished":
        run.best_step = export.best_step or progress.best_step
    return run


def shapes_of(model: Any) -> Any:
    """Enough of a model to read its adapters with. A run that held its weights would keep them in memory."""
    return dataclasses.replace(model, weights={}) if isinstance(model, Model) else model


def adapter_in(run: Any, settings: dict[str, Any], model: Any, step: int | None) -> Any:
    """The adapter of a checkpoint or, for no `step`, the run's result: the exported one if it is up to date."""
    kept, export = kept_steps(run / "checkpoints"), Results(run).last_export()
    if step is None and Results(run).exported() and (export is None or export.step >= max(kept, default=0)):
        source = run / "adapter"
    else:
        step = max(kept, default=0) if step is None else step
        check_number("step", step, whole=True, least=0)
        if step not in kept:
            raise InputError(
                f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, kept)) or 'none'}. "
                "Set save_every and keep for more."
            )
        source = step_path(run, step)
    if settings["lora"] is None:
        return _own_pytree(source)
    if model is None:
        if settings["model"] is None:
            raise InputError(f"{run} adapts a model of your own. Pass it as load_run(folder, model=...).")
        try:
            revision = find_source(source).revision
            model = outline_model(settings["model"], default_device(), dtype=None, quantize=None, revision=revision)
        except InputError as error:
            raise InputError(f"{error} Or pass the run's base as load_run(folder, model=...).") from error
    return load_adapter(source, model)


def _own_pytree(source: Path) -> Any:
    """Nested dicts, since the files do not say of which types a user's own pytree was."""
    if (source / PLAIN_WEIGHTS).exists():
        with files.open_tensors(source / PLAIN_WEIGHTS) as reader:
            arrays = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
    else:
        arrays = checkpoint_arrays(source)[0]
    return jax.device_put(arrays[""] if "" in arrays else traverse_util.unflatten_dict(arrays, sep="/"))


def branch_point(source: files.PathLike) -> tuple[Path, Path]:
    """The run's folder and the checkpoint that `source` names, which for a run's folder is its newest."""
    path = Path(source).expanduser().resolve()
    if (path / store.MANIFEST).exists():
        return path.parent.parent, path
    if not (kept := kept_steps(path / "checkpoints") if path.is_dir() else []):
        raise InputError(f"branch_from is {source}, which holds no checkpoint. Give a run's folder or a checkpoint.")
    return path, step_path(path, kept[-1])


def plot_runs(
    runs: Sequence[Run | files.PathLike] | Mapping[Any, Run | files.PathLike],
    metric: str | Sequence[str] | None = None,
    *,
    ax: Any = None,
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
