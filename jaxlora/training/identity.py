"""What a run records about itself, and what must be the same for it to resume."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.models.model import Model
from jaxlora.objectives.rollout_source import RolloutSource
from jaxlora.rl.rewards import Term
from jaxlora.runs import checkpoints, fingerprint
from jaxlora.storage import store
from jaxlora.training.best import Criterion, is_greater_better
from jaxlora.training.config import TrainConfig
from jaxlora.training.task import Task

# What may change when a run is resumed. Under `reproducible`, the plan may not, and is checked by itself.
_FREE = {"epochs", "steps", "max_skipped", "out", "save_every", "keep", "progress", "tensorboard"}
_FREE |= {"devices", "all_reduce", "remat", "row_length", "rows_per_device", "hang_timeout", "raise_on_interrupt"}
# What may change in a branch as well: the optimiser's settings, and how the best step is chosen.
_STEPPING = {"learning_rate", "schedule", "warmup", "weight_decay", "betas", "epsilon", "lr_ratio", "max_grad_norm"}
_JUDGING = {"eval_every", "patience", "min_delta", "best_metric", "greater_is_better"}
_JUDGING |= {"eval_max_new_tokens", "eval_temperature", "eval_samples"}


def describe(
    task: Task, config: TrainConfig, steps: int, notes: Mapping[str, Any] | None, inputs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The settings of a run, as JSON values."""
    settings = {
        "model": task.model.name if isinstance(task.model, Model) else None,
        "objective": fingerprint.described(task.objective.given),
        "lora": task.adapter.config.to_dict() if isinstance(task.adapter, Adapter) else None,
        "train": config.to_dict(),
        "steps": steps,
        "metrics": list(task.metric_functions),
        "inputs": inputs or {},
        "notes": notes or {},
        "versions": fingerprint.versions(),
    }
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must hold only values that JSON can: {error}.") from error


def fingerprints(task: Task, config: TrainConfig, optimizer: Any) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    sets = [f"{name}={data.fingerprint}".removeprefix("=") for name, data in sorted(task.eval_sets.items())]
    judge = _metric_named(task, config)
    settings = {name: value for name, value in config.to_dict().items() if name not in _FREE}
    return {
        "base_model": task.model.fingerprint if isinstance(task.model, Model) else store.hash_tree(task.model),
        "starting_adapter": store.hash_tree(task.adapter),
        "training_data": task.data.fingerprint,
        "evaluation_data": " ".join(sets) or None,
        **checkpoints.recipe(task.adapter, task.objective.given, optimizer),
        "config": _with_direction(settings),
        **({"metric_function": fingerprint.of_function(task.metric_functions[judge])} if judge else {}),
        **(_of_rewards(task.data.rewards.terms) if isinstance(task.data, RolloutSource) else {}),
    }


def is_users(function: Any) -> bool:
    """Whether a reward or a metric is not built in."""
    return not (inspect.isfunction(function) and str(function.__module__).startswith("jaxlora."))


def judging_metric(task: Task, config: TrainConfig) -> str | None:
    """The name of the user's own metric that chooses the best step, if one does."""
    name = _metric_named(task, config)
    return name if name and is_users(task.metric_functions[name]) else None


def _metric_named(task: Task, config: TrainConfig) -> str | None:
    criterion = Criterion.of(config)
    return next((name for name in task.metric_functions if criterion.is_among([name], task.eval_sets)), None)


def _with_direction(settings: dict[str, Any]) -> dict[str, Any]:
    """Spelling out the direction that a run already went by is no change."""
    if not (name := settings["best_metric"]):
        return settings
    return settings | {"greater_is_better": is_greater_better(name, settings.get("greater_is_better"))}


def _of_rewards(terms: Sequence[Term]) -> dict[str, Any]:
    found: dict[str, Any] = {"list_of_rewards": [[term.name, term.weight] for term in terms]}
    for name, judge, _ in terms:
        if isinstance(judge, Adapter):
            found[f"reward {name}"] = [store.hash_tree(judge), judge.config.to_dict()]
        elif hasattr(judge, "score_many"):
            found[f"reward {name}"] = store.hash_tree(getattr(judge, "params", None))
        else:
            found[f"reward {name}"] = fingerprint.of_function(judge) if is_users(judge) else judge.__name__
    return found


def as_saved(found: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's fingerprints. A run from before there was a best_metric went by its loss."""
    return {**found, "config": _with_direction({"best_metric": None, **found["config"]})}


def for_branching(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a run's fingerprints that a branch must share, and those that it must share to keep the best step."""
    free = ("evaluation_data", "metric_function", "list_of_rewards", "reward ")
    judging = {name: value for name, value in saved.items() if name.startswith(free)}
    fixed = {name: value for name, value in saved.items() if name not in judging}
    if saved["optimizer"]:  # A user's own holds its learning rate. Restoring its state checks the rest.
        del fixed["optimizer"]
    fixed["config"] = {name: value for name, value in saved["config"].items() if name not in _STEPPING | _JUDGING}
    return fixed, judging | {"config": {name: value for name, value in saved["config"].items() if name in _JUDGING}}
