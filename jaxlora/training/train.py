"""`train`: checking the inputs, starting or resuming a run, and ending it well whatever happens."""

import contextlib
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from jaxlora.config import TrainConfig, checked_config
from jaxlora.core import Trainer, programs
from jaxlora.errors import InputError, JaxloraError, logger
from jaxlora.lora import Adapter
from jaxlora.lora.chat_format import with_format
from jaxlora.objectives import Loss
from jaxlora.objectives.named import checked_objective
from jaxlora.other_names import naming_ours
from jaxlora.parallel import health
from jaxlora.rl.grpo import RolloutSource
from jaxlora.runs import failures, learning, report
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.run import Run
from jaxlora.runs.signals import StopRequest
from jaxlora.runs.trackers import TRACKERS
from jaxlora.runs.tracking import tracking
from jaxlora.storage import files
from jaxlora.training.best import Criterion, unclear_direction
from jaxlora.training.earlier_tokens import adapter_as_begun, as_begun
from jaxlora.training.identity import describe, fingerprints
from jaxlora.training.inputs import describe_inputs
from jaxlora.training.job import Job
from jaxlora.training.loop import Loop
from jaxlora.training.recovery import Recovery
from jaxlora.training.resuming import opened, with_run_kernels, with_run_rate
from jaxlora.training.run_state import RunState
from jaxlora.training.task_metrics import Metrics


@naming_ours
def train(
    model: Any,
    adapter: Any,
    data: Any,
    config: TrainConfig | None = None,
    *,
    objective: Any = None,
    eval_data: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callable[[Run], object]] = (),
    notes: Mapping[str, Any] | None = None,
    metrics: Metrics = (),
    branch_from: files.PathLike | None = None,
) -> Run:
    """Train a copy of `adapter`. With `config.out` set, the same call resumes from the newest checkpoint.

    A restart can end behind what its folder already holds. An adapter from a later step, or the best one of a run that
    is being extended, then stays in place until the run ends. Metrics, settings, and an adapter that is later, better,
    edited or of an unknown step are copied to OUT/replaced before they are replaced. Those copies are never removed.

    OUT/run.yaml has the flags with which `jaxlora train --config` repeats the run, except those for several hosts. A
    run with your own objective or optimiser cannot be repeated in this way, and a sweep or a run on your own model or
    arrays writes no such file.

    After an XLA error, the run goes on with the devices that pass a probe, from their state or else from the last save.
    It cannot if all devices fail the probe or none does, if the base is sharded, or if the job has several processes.

    If standard error can no longer be written, as when `tee` has ended, the run goes on without its log.

    `hang_timeout` counts compiling and other processes' callbacks, but not this process's own callbacks. After a hang,
    the process exits with 1 even if you catch the error. Where a wait cannot be interrupted, it prints the message and
    exits 15 seconds later.

    After a signal, a running reward or metric has about a second to finish. After SIGTERM in a job of several processes
    it has ten, and the job then exits with 1. The run is saved without those scores, and a resume scores the batch
    again. If the function is stuck in C code that has released Python's global lock, another thread saves 15 seconds
    later, and ends the process unless the signal was Ctrl-C. Processes that your code forks get back the signal
    handlers from before `train`, so `terminate()` ends them.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: From `init_adapter` or `load_adapter`. It is not changed.
        data: From `load_data`. With your own objective, a pytree of arrays with examples along the first axis.
        config: How long and how fast to train, on which devices, and where to save.
        objective: "sft", "dpo", "reward", "kto", "classify", an object from `jaxlora.objectives` such as `GRPO`, or
            your own function. By default, the one that `data` was read for, or "dpo" for pairs, or else "sft".
        eval_data: Validation data like `data`, or a dict of such data sets by name.
        optimizer: An optax transformation in place of AdamW. Clipping still comes first. The transformation gets the
            loss as `value` but no `value_fn`, so line searches do not work.
        callbacks: Functions that are given the run after each update. They can `log` figures and `stop` it.
        notes: JSON values to record with the settings.
        metrics: What to measure on answers generated for `eval_data`: "exact_match", "stop_rate", or a function that
            takes any of `prompts`, `completions`, `references` and `finish_reasons` or a field of the records, and
            returns a number for each answer or one for all. Give a list, or a dict by name. For a classifier, the
            arguments are `predictions`, `references` and `probabilities`.
        branch_from: Another run's folder, or one of its checkpoints. This run goes on from there in its own `out`, with
            that optimiser state, step and place in the data. The optimiser's settings and the evaluation may differ.

    Returns:
        The run, with its `adapter`, `history` and `status`.

    Example:
        >>> run = jl.train(model, adapter, data, jl.TrainConfig(epochs=2, out="runs/a"), eval_data=held_out)
    """
    config = checked_config(config)
    model = with_run_kernels(model, config, branch_from)
    data, eval_data = as_begun(data, eval_data, [config.out, branch_from])
    adapter = adapter_as_begun(adapter, [config.out, branch_from])
    if branch_from is not None and not config.out:
        raise InputError("branch_from needs a new folder for the branch; set out.")
    objective = checked_objective(objective, data, adapter)
    config = with_run_rate(config, objective, optimizer)
    trainer = Trainer(model, adapter, config.for_trainer(), objective=objective, optimizer=optimizer)
    trainer.prepare(data, [config.out, branch_from], fit=False)
    if (
        isinstance(adapter, Adapter)
        and (rows := adapter.config.trainable_token_indices) != trainer.start.config.trainable_token_indices
    ):
        notes = {**(notes or {}), "trainable_token_indices": rows}  # A new run from these settings adds them alike.
    job = Job(trainer, config, eval_data, metrics)
    job.chat_format = job.trained_format()
    job.settings = describe(job, notes, describe_inputs(job, data, eval_data, adapter))
    return launch(job, callbacks, branch_from)


def launch(
    job: Job,
    callbacks: Sequence[Callable[[Run], object]],
    branch_from: files.PathLike | None = None,
    must_match: Mapping[str, Any] | None = None,
) -> Run:
    """Start or resume the loop, and end it well whatever happens. A resume must also agree on `must_match`."""
    config, trainer, group = job.config, job.trainer, job.trainer.group
    _check_options(job, callbacks)
    if config.out:
        job.folder = Folder(config.out, config.keep, group, fingerprints(job) | dict(must_match or {}))
    _check_best_metric(job, may_be_logged=bool(callbacks))
    job.start, folder = Snapshot(Progress(), trainer.first_learner()), job.folder

    with contextlib.ExitStack() as stack:
        if folder is None:
            job.fit()
        else:
            stack.enter_context(folder.locked())
        state = RunState(job, [] if folder is None else opened(job, folder, branch_from))
        run, stop = state.run, stack.enter_context(StopRequest())
        loop = Loop(state, callbacks, stop)
        if group.leads:
            report.announce(job.model, trainer.start, group)
            loop.watchers.append(learning.IdleWarning(run.history))
            if config.progress:
                loop.watchers.append(stack.enter_context(report.progress(run)))
            if config.trackers:
                trackers = tracking(config, run, folder and folder.identity, job.latest_answers, ended=job.ended)
                loop.watchers.append(stack.enter_context(trackers))
        try:
            _export(state, Recovery(loop).complete())
        except JaxloraError as error:
            error.run = run  # A full disk should not cost a notebook its adapter.
            raise
        except Exception as error:  # The last save waits for the other processes too.
            if not health.is_device_error(error):
                raise
            failure = failures.device_failure(error, "", run.step, state.out, in_job=group.spans_processes)
            failure.run = run
            raise failure from error
    if run.status == "interrupted":
        advice = f"Run it again to resume from {folder.path}." if folder else "The adapter so far is run.adapter."
        logger.warning("Interrupted at step %d of %d. %s", run.step, job.steps, advice)
    if loop.terminated or stop.signal == signal.SIGTERM:  # It may have come during the last save.
        stop.terminate()
    if config.raise_on_interrupt and (run.status == "interrupted" or stop.signal == signal.SIGINT):
        interrupt = KeyboardInterrupt()
        interrupt.run = run  # type: ignore[attr-defined]
        raise interrupt
    return run


def _export(state: RunState, adapter: Any) -> None:
    job, run, progress, ended = state.job, state.run, state.progress, state.ending() is not None
    if ended and job.trainer.group.leads:
        learning.warn_if_little_was_learnt(progress, run.history, job.trainer.start, adapter)
        if job.config.best_metric and run.best_step is None:
            logger.warning("No step has a value of best_metric, %r, so the result is the last.", job.config.best_metric)
    exported = with_format(job.exported(adapter, run, progress), job.chat_format)
    if job.folder is not None:
        job.folder.export(
            exported, run, ended=ended, cost=progress.best_loss if ended and job.config.keeps_best else None
        )


def _check_options(job: Job, callbacks: Any) -> None:
    may_be_logged = job.config.best_metric not in (None, "loss", "eval_loss") and callbacks
    for name in ("eval_every",) if may_be_logged else ("eval_every", "patience", "best_metric"):
        if getattr(job.config, name) and not job.eval_sets:
            raise InputError(f"{name} needs data to evaluate on; pass eval_data.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes the run.")
    for name in job.config.trackers:
        TRACKERS[name].imported()


def _check_best_metric(job: Job, *, may_be_logged: bool) -> None:
    criterion, names, sets = Criterion.of(job.config), job.measured, job.eval_sets
    if job.config.best_metric and not may_be_logged and not criterion.is_among(names, sets):
        reported = _objectives_metrics(job)
        if reported is not None and not criterion.is_among(reported, sets):
            raise criterion.unknown([*names, *reported], sets)
    if question := unclear_direction(job.config, sets):
        if job.folder is None or not job.folder.checkpoints.steps():
            raise InputError(question)
        logger.warning("%s Until then, the run in %s goes on as if more were.", question, job.folder.path)


def _objectives_metrics(job: Job) -> list[str] | None:
    """Their names, from tracing the objective. Those of GRPO are not known beforehand, since a reward can log any."""
    if isinstance(job.source, RolloutSource):
        return None
    trainer, group = job.trainer, job.trainer.group
    batch = trainer.blank(trainer.work.loader(trainer.plan).largest_batch(), job.objective)
    traced = trainer.placed.trace(programs.losses, job.objective, group.replicate(trainer.start), group.split(batch))
    return list(jax.tree.leaves(traced.out_info, is_leaf=lambda node: isinstance(node, Loss))[0].metrics)
