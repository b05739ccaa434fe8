"""Taking up a run's folder: from the start, from its newest checkpoint, or from a checkpoint of another run."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlora.config import TrainConfig
from jaxlora.core import fingerprint
from jaxlora.core.optimizer import default_rate
from jaxlora.errors import DamageError, InputError, JaxloraError, TrainingError, logger
from jaxlora.models.model import Model
from jaxlora.objectives import Objective
from jaxlora.planning.choices import Plan
from jaxlora.runs import checkpoints, failures
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder, read_records
from jaxlora.runs.saved import branch_point
from jaxlora.runs.signals import Abandoned, StopRequest
from jaxlora.runs.watchdog import Watchdog
from jaxlora.storage import checkpoint_files, files, store
from jaxlora.training import probes
from jaxlora.training.best import Criterion
from jaxlora.training.earlier_tokens import why_data_changed
from jaxlora.training.identity import as_saved, for_branching, sampling_in
from jaxlora.training.job import Job

History = list[dict[str, Any]]

_AFTER_A_CHANGE = "Undo the change to resume it, or go on with the change in a branch (branch_from, --branch-from)."


def with_run_kernels(model: Any, config: TrainConfig, branch_from: files.PathLike | None = None) -> Any:
    """`model`, with the kernels that the run's checkpoint records, if it goes on from one."""
    if not isinstance(model, Model):
        return model
    own, parent = (_recorded(source).get("plan", {}).get("kernels") for source in (config.out, branch_from))
    kernels = model.kernels.as_recorded(own or parent)
    return model if kernels == model.kernels else dataclasses.replace(model, kernels=kernels)


def with_run_rate(config: TrainConfig, objective: Objective, optimizer: Any = None) -> TrainConfig:
    """`config` with a learning rate: its own, or that of the run that it resumes, or else the objective's default."""
    if config.learning_rate is not None:
        return config
    saved = _recorded(config.out).get("fingerprints", {}).get("config", {}) if optimizer is None else {}
    return config.with_default_rate(saved.get("learning_rate", default_rate(objective, optimizer)))


def _recorded(source: files.PathLike | None) -> Mapping[str, Any]:
    """The metadata of a checkpoint, or of a run's newest. Taking up the folder says what is wrong with it."""
    if not source:
        return {}
    with contextlib.suppress(JaxloraError):
        path = Path(source).expanduser()
        kept = [checkpoints.step_path(path, step) for step in checkpoints.kept_steps(path / "checkpoints")]
        for checkpoint in kept[::-1] or [path]:
            with contextlib.suppress(DamageError):
                return store.read_metadata(checkpoint, **checkpoint_files.FORMAT)
    return {}


def opened(job: Job, folder: Folder, branch_from: files.PathLike | None) -> History:
    """Set the job's start, and give its history. Nothing in the folder changes until every check has passed."""
    with job.trainer.group.together(), files.reading(folder.path):
        found, damaged = folder.checkpoints.newest()
        history = None
        if found is not None:
            _check_same_tokens(job, folder, found[1]["fingerprints"])
            folder.check_same(as_saved(found[1]["fingerprints"]))
            _resume(job, folder, *found)
            _keep_branch(job, folder, branch_from)
        else:
            folder.check_free(damaged, job.steps)
            if branch_from is not None:
                history = _branch(job, folder, branch_from)
        progress = job.start.progress
        if history is None:
            history = folder.read_history(progress.step - (progress.unfinished is not None))
    if not job.trainer.group.agree(progress.step):
        raise InputError(f"The processes find different checkpoints in {folder.path}; out must be on a shared disk.")
    if found is not None:
        folder.refuse(_rescored(job, folder), _AFTER_A_CHANGE)
        _count_last_evaluation(job, history)
    elif branch_from is not None and _rescored(job, folder, may_fail=True):
        _forget_best(job)
    job.fit(job.trainer.plan if progress.step > 0 or found is not None else None)
    if job.trainer.group.any(bool(probes.objective_differences(job.start.probes, job)))[0]:
        if found is None:
            raise _cannot_branch(branch_from, ["the objective differs"])
        folder.refuse(["the objective differs"])
    with job.trainer.group.together():
        folder.begin(job.settings, history, damaged, job.chat_format, ended=job.ended)
    if found is not None:
        logger.info("Resuming from step %d in %s.", progress.step, folder.path)
    elif branch_from is not None:
        logger.info("Branching from step %d of %s.", progress.step, job.settings["branch"]["run"])
    elif damaged:
        logger.warning("%s has no earlier checkpoint, so the run starts over.", folder.path)
    return history


def _check_same_tokens(job: Job, folder: Folder, saved: Mapping[str, Any]) -> None:
    """The same records give other tokens where the rules for writing conversations have changed."""
    hashes = {name: saved.get(name) for name in ("training_data", "evaluation_data")}
    data = [source.dataset for source in (job.source, *job.eval_sets.values())]
    if (changed := fingerprint.differences(hashes, folder.identity)) and (why := why_data_changed(folder.path, *data)):
        folder.refuse(changed, why)


def _rescored(job: Job, folder: Folder, *, may_fail: bool = False) -> list[str]:
    """The rewards and metrics that have changed. Only the first process calls them, and the others take its word."""
    seconds, step, changed = job.hang_seconds, job.start.progress.step, []

    def hang() -> TrainingError:
        return failures.unanswered(watchdog.culprit or "scoring saved answers", seconds, step, folder.path)

    with job.trainer.group.together(), StopRequest(defers=False) as stop, Watchdog(seconds, stop, hang) as watchdog:
        try:
            with watchdog.watching(), watchdog.calling_users():
                if job.trainer.group.leads:
                    changed = probes.score_differences(job.start.probes, job, watchdog.beat)
        except Abandoned:
            raise hang() from None
        except InputError as error:
            if not may_fail:
                raise InputError(f"The saved answers of {folder.path} could not be scored again. {error}") from error
            changed = [str(error)]
    return (changed or ["a reward or a metric differs"]) if job.trainer.group.any(bool(changed))[0] else []


def _forget_best(job: Job) -> None:
    """For a branch that judges in another way than the run that it leaves."""
    progress = dataclasses.replace(job.start.progress, best_step=None, best_loss=None, stale=0)
    kept = {name: probe for name, probe in job.start.probes.items() if name == "objective"}
    job.start = dataclasses.replace(job.start, progress=progress, best=None, probes=kept)


def _count_last_evaluation(job: Job, history: History) -> None:
    """Before version 3, a checkpoint did not note that the extra evaluation at a run's end had been the best."""
    start, last, criterion = job.start, history[-1] if history else {}, Criterion.of(job.config)
    is_own = last.get("step") == start.progress.step > job.settings.get("branch", {}).get("step", 0)
    if not (is_own and criterion.is_best(last, start.progress.best_loss)):
        return
    progress = dataclasses.replace(start.progress, best_step=last["step"], best_loss=criterion.cost(last), stale=0)
    best = start.learner.adapter if job.config.keeps_best else None
    job.start = dataclasses.replace(start, progress=progress, best=best)


def _resume(job: Job, folder: Folder, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    config, progress = job.config, Progress(**metadata["progress"])
    earlier = Plan(**metadata["plan"])
    plan = dataclasses.replace(job.trainer.work.first_plan(earlier), kernels=earlier.kernels)
    if config.reproducible:
        folder.check_same({"plan": metadata["plan"]}, {"plan": dataclasses.asdict(plan)})
    if progress.step > job.steps:
        raise InputError(
            f"The run in {folder.path} is already at step {progress.step}, past the {job.steps} asked for. "
            "Ask for at least as many, or choose another out."
        )
    learner = checkpoint_files.section(arrays, "learner", job.start.learner)
    best = (
        checkpoint_files.section(arrays, "best", learner.adapter) if config.keeps_best and progress.best_step else None
    )
    for name, table in checkpoint_files.section(arrays, "reference", job.references).items():
        job.references[name][:] = table
    rollout = {name.removeprefix("rollout/"): x for name, x in arrays.items() if name.startswith("rollout/")} or None
    job.trainer.use(plan)
    job.start = Snapshot(progress, learner, best, rollout, checkpoints.probes_in(arrays))


def _keep_branch(job: Job, folder: Folder, branch_from: files.PathLike | None) -> None:
    """A branch that has its own checkpoints resumes from them, whatever has become of the run that it left."""
    branch = folder.recorded_settings().get("branch")
    if branch_from is not None:
        asked = Path(branch_from).expanduser().resolve()
        if not branch or asked not in (Path(branch["run"]), checkpoints.step_path(Path(branch["run"]), branch["step"])):
            raise InputError(
                f"{folder.path} holds a run that did not branch from {branch_from}. Choose another out for a new "
                "branch, or leave out branch_from to resume this run."
            )
    job.settings |= {"branch": branch} if branch else {}


def _branch(job: Job, folder: Folder, source: files.PathLike) -> History:
    run, checkpoint = branch_point(source)
    arrays, metadata = checkpoint_files.read(checkpoint)
    if "progress" not in metadata:
        raise InputError(f"{checkpoint} was written by save_state, not by train. Give one of a run's checkpoints.")
    fixed, judging = for_branching(as_saved(metadata["fingerprints"]), folder.identity)
    if changed := fingerprint.differences(fixed, folder.identity):
        raise _cannot_branch(checkpoint, changed)
    progress = Progress(**metadata["progress"])
    if progress.step >= job.steps:
        raise InputError(
            f"{checkpoint} is at step {progress.step}, which leaves the branch none of its {job.steps}. "
            "Ask for more steps or epochs, counted from the start of the first run, or give an earlier checkpoint."
        )
    if "rollout/rewards" in arrays and judging["list_of_rewards"] != folder.identity["list_of_rewards"]:
        raise InputError(
            f"{checkpoint} lies between two updates on one batch, which was scored by other rewards. Keep their names "
            "and weights, or branch from a step that is a multiple of iterations."
        )
    samples_otherwise = sampling_in(metadata["fingerprints"]) != sampling_in(folder.identity)
    if "rollout/rewards" in arrays and samples_otherwise:
        raise InputError(
            f"{checkpoint} lies between two updates on one batch, which was sampled with other settings. Keep those, "
            "or branch from a step that is a multiple of iterations."
        )
    if judges_otherwise := samples_otherwise or fingerprint.differences(judging, folder.identity):
        progress = dataclasses.replace(progress, best_step=None)  # The checkpoint may hold no best adapter.
        arrays |= {f"reference/{name}": table for name, table in job.references.items() if name != "data"}
        known = {f"reference/{name}" for name in job.references}
        arrays = {name: x for name, x in arrays.items() if name in known or not name.startswith("reference/")}
    elif progress.ending(job.steps, job.config.patience):
        progress = dataclasses.replace(progress, stale=0)
    _resume(job, folder, arrays, metadata | {"progress": dataclasses.asdict(progress)})
    if judges_otherwise:
        _forget_best(job)
    job.settings, job.is_saved = job.settings | {"branch": {"run": str(run), "step": progress.step}}, False
    logged = progress.step - (progress.unfinished is not None)
    return [record for step, record in sorted(read_records(run / "metrics.jsonl").items()) if step <= logged]


def _cannot_branch(source: object, changed: list[str]) -> InputError:
    return InputError(
        f"Cannot branch from {source}: {'; '.join(changed)}. A branch may change the optimiser's settings, the "
        "length, the rewards, the sampling and the evaluation. For anything else, start a new run from that "
        "checkpoint's adapter."
    )
