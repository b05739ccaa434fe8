"""What a run records about itself, and what must be the same for it to resume."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.config import FREE_SETTINGS, JUDGING_SETTINGS
from jaxlora.core import fingerprint
from jaxlora.data.source import has_images
from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.lora.earlier_towers import without_tower
from jaxlora.models.model import Model
from jaxlora.objectives.base import as_given
from jaxlora.objectives.named import OBJECTIVES
from jaxlora.objectives.teacher import teacher_of
from jaxlora.rl.grpo import RolloutSource
from jaxlora.rl.rewards import RewardModel, Term
from jaxlora.storage import store
from jaxlora.training.best import Criterion, is_greater_better
from jaxlora.training.job import Job

# A branch may change these too, and how the best step is chosen.
_STEPPING = {"learning_rate", "schedule", "warmup", "weight_decay", "betas", "epsilon", "lr_ratio", "max_grad_norm"}
# And these of an objective that samples. Validation then draws other answers too.
_SAMPLING = {"generations", "max_new_tokens", "temperature", "top_k", "top_p", "sampled_at_once", "max_turns"}
_SAMPLING |= {"tool_timeout", "tool_threads"}


def describe(job: Job, notes: Mapping[str, Any] | None, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The settings of a run, as JSON values."""
    settings = {
        "model": job.model.name if isinstance(job.model, Model) else None,
        "objective": fingerprint.described(as_given(job.objective)),
        "lora": job.trainer.start.config.to_dict() if isinstance(job.trainer.start, Adapter) else None,
        "train": job.config.to_dict(),
        "steps": job.steps,
        "metrics": list(job.metric_functions),
        "inputs": inputs or {},
        "notes": notes or {},
        "versions": fingerprint.versions(),
    }
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must hold only values that JSON can: {error}.") from error


def fingerprints(job: Job) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    sets = [f"{name}={data.fingerprint}".removeprefix("=") for name, data in sorted(job.eval_sets.items())]
    judge, has_pictures = _metric_named(job), has_images([job.source, *job.eval_sets.values()])
    settings = {name: value for name, value in job.config.to_dict().items() if name not in FREE_SETTINGS}
    return {
        "base_model": job.model.fingerprint if isinstance(job.model, Model) else store.hash_tree(job.model),
        "starting_adapter": store.hash_tree(job.trainer.start),
        "training_data": job.source.fingerprint,
        "evaluation_data": " ".join(sets) or None,
        **fingerprint.recipe(job.trainer.start, as_given(job.objective), job.trainer.rule.optimizer.custom),
        "config": _with_direction(settings),
        **({"vision_tower": job.model.tower_fingerprint} if has_pictures else {}),
        **({"teacher": teacher.fingerprint} if (teacher := teacher_of(job.objective)) else {}),
        **({"metric_function": fingerprint.of_function(job.metric_functions[judge])} if judge else {}),
        **(_of_rewards(job.source.rewards.terms, has_pictures) if isinstance(job.source, RolloutSource) else {}),
        **({"list_of_tools": box.described()} if (box := getattr(job.source, "toolbox", None)) else {}),
    }


def is_users(function: Any) -> bool:
    """Whether a reward or a metric is not built in."""
    return not (inspect.isfunction(function) and str(function.__module__).startswith("jaxlora."))


def judging_metric(job: Job) -> str | None:
    """The name of the user's own metric that chooses the best step, if one does."""
    name = _metric_named(job)
    return name if name and is_users(job.metric_functions[name]) else None


def _metric_named(job: Job) -> str | None:
    criterion = Criterion.of(job.config)
    return next((name for name in job.metric_functions if criterion.is_among([name], job.eval_sets)), None)


def _with_direction(settings: dict[str, Any]) -> dict[str, Any]:
    """Spelling out the direction that a run already went by is no change."""
    if not (name := settings["best_metric"]):
        return settings
    return settings | {"greater_is_better": is_greater_better(name, settings.get("greater_is_better"))}


def _of_rewards(terms: Sequence[Term], has_pictures: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"list_of_rewards": [[term.name, term.weight] for term in terms]}
    for name, judge, _ in terms:
        if isinstance(judge, Adapter):
            used = judge if has_pictures else without_tower(judge)
            found[f"reward {name}"] = [store.hash_tree(used), used.config.to_dict()]
        elif isinstance(judge, RewardModel):
            own = judge.model
            found[f"reward {name}"] = [own.fingerprint, own.config.pad_token_id, judge.tokenizer.fingerprint]
            if has_pictures and own.tower_sites:
                found[f"reward {name}"] += [own.tower_fingerprint, repr(judge.tokenizer.image_processor())]
        elif hasattr(judge, "score_many"):
            found[f"reward {name}"] = store.hash_tree(getattr(judge, "params", None))
        else:
            found[f"reward {name}"] = fingerprint.of_function(judge) if is_users(judge) else judge.__name__
    return found


def as_saved(found: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's fingerprints. A run from before there was a best_metric went by its loss."""
    return {**found, "config": _with_direction({"best_metric": None, **found["config"]})}


def sampling_in(found: Mapping[str, Any]) -> dict[str, Any]:
    """Among fingerprints, the settings of sampling and the tools."""
    own = found["objective"] if found["objective"].get("name") in OBJECTIVES else {}
    own = fingerprint.described(OBJECTIVES[own["name"]]()) | own if own else {}
    return {name: value for name, value in own.items() if name in _SAMPLING} | {"tools": found.get("list_of_tools")}


def for_branching(saved: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a run's fingerprints that a branch must share, and those that it must share to keep the best step."""
    free = ("evaluation_data", "metric_function", "list_of_rewards", "reward ", "list_of_tools")
    judging = {name: value for name, value in saved.items() if name.startswith(free)}
    fixed = {name: value for name, value in saved.items() if name not in judging}
    fixed["objective"] = saved["objective"] | {k: x for k, x in sampling_in(given).items() if k in _SAMPLING}
    if saved["optimizer"]:  # A user's own holds its learning rate. Restoring its state checks the rest.
        del fixed["optimizer"]
    fixed["config"] = {
        name: value for name, value in saved["config"].items() if name not in (*_STEPPING, *JUDGING_SETTINGS)
    }
    return fixed, judging | {
        "config": {name: value for name, value in saved["config"].items() if name in JUDGING_SETTINGS}
    }
