"""`train`: checking the inputs, starting or resuming a run, and ending it well whatever happens."""

import contextlib
import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxlora.device_memory import advising
from jaxlora.errors import InputError, JaxloraError
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.objectives.base import Loss
from jaxlora.objectives.rollout_source import RolloutSource
from jaxlora.parallel import health
from jaxlora.parallel.group import Group
from jaxlora.parallel.startup import fix_cpu_threads
from jaxlora.runs import failures, report
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.run import Run
from jaxlora.runs.signals import StopRequest
from jaxlora.storage import files
from jaxlora.training.best import Criterion, unclear_direction
from jaxlora.training.config import TrainConfig, checked_config, total_steps
from jaxlora.training.earlier_tokens import as_begun
from jaxlora.training.evaluation import reference_tables
from jaxlora.training.executor import Executor, losses
from jaxlora.training.formats import run_format
from jaxlora.training.identity import describe, fingerprints
from jaxlora.training.inputs import describe_inputs
from jaxlora.training.loop import Loop
from jaxlora.training.loss_scale import first_scale
from jaxlora.training.optimizer import make_optimizer
from jaxlora.training.resuming import fitted, opened, with_run_kernels
from jaxlora.training.setup import Setup
from jaxlora.training.step import Learner, UpdateRule
from jaxlora.training.task import (
    Task,
    checked,
    checked_objective,
    choose_plan,
    devices_for,
    make_loader,
    prepared,
    with_metrics,
)
from jaxlora.training.task_metrics import Metrics
from jaxlora.training.tokens import with_token_rows

logger = logging.getLogger("jaxlora")


def train(
    model: Any,
    adapter: Any,
    data: Any,
    config: TrainConfig | None = None,
    *,
    objective: Any = "sft",
    eval_data: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callable[[Run], object]] = (),
    notes: Mapping[str, Any] | None = None,
    metrics: Metrics = (),
    branch_from: files.PathLike | None = None,
) -> Run:
    """Train a copy of `adapter`. With `config.out` set, the same call resumes from the newest checkpoint.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: From `init_adapter` or `load_adapter`. It is not changed.
        data: From `load_data`. With your own objective, a pytree of arrays with examples along the first axis.
        config: How long and how fast to train, on which devices, and where to save.
        objective: "sft", "dpo", "reward", "kto", "classify", an object from `jaxlora.objectives` such as `GRPO`, or
            your own function.
        eval_data: Validation data like `data`, or a dict of such data sets by name.
        optimizer: An optax transformation in place of AdamW.
        callbacks: Functions that are given the run after each update. They can `log` figures and `stop` it.
        notes: JSON values to record with the settings.
        metrics: What to measure on answers generated for `eval_data`: "exact_match", "stop_rate", or a function that
            takes any of `prompts`, `completions`, `references` and `finish_reasons`, and returns a number for each
            answer or one for all. Give a list, or a dict by name.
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
    objective = checked_objective(objective).for_data(adapter, data)
    given = prepared(model, adapter, objective, config.seed)
    adapter = with_token_rows(model, given, data, [config.out, branch_from])
    if adapter is not given:  # So that a new run from these settings adds the rows in the same way.
        notes = {**(notes or {}), "trainable_token_indices": given.config.trainable_token_indices}
    task = checked(model, adapter, objective, data, eval_data)
    task = with_metrics(task, metrics, eval_data, config)
    if branch_from is not None and not config.out:
        raise InputError("branch_from needs a new folder for the branch; set out.")
    group = start_devices(task, config, callbacks)
    steps = total_steps(config, task.data.steps_per_epoch(config.batch_size))
    rule = UpdateRule(make_optimizer(config, steps, task.adapter, optimizer), first_scale=first_scale(model))
    chat_format = run_format(model, task.adapter, data, task.objective)
    inputs = describe_inputs(task, data, eval_data, chat_format)
    return launch(
        task, config, group, rule, chat_format, callbacks=callbacks, notes=notes, branch_from=branch_from, inputs=inputs
    )


def start_devices(task: Task, config: TrainConfig, callbacks: Any = ()) -> Group:
    """Check the options that go with a task, and find its devices."""
    may_be_logged = config.best_metric not in (None, "loss", "eval_loss") and callbacks
    for name in ("eval_every",) if may_be_logged else ("eval_every", "patience", "best_metric"):
        if getattr(config, name) and not task.eval_sets:
            raise InputError(f"{name} needs data to evaluate on; pass eval_data.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes the run.")
    if config.tensorboard:
        report.tensorboard_writer()
    if config.reproducible:
        fix_cpu_threads()
    return devices_for(task.model, config)


def launch(
    task: Task,
    config: TrainConfig,
    group: Group,
    rule: UpdateRule,
    chat_format: ChatFormat | None,
    *,
    callbacks: Sequence[Callable[[Run], object]],
    notes: Mapping[str, Any] | None,
    branch_from: files.PathLike | None = None,
    inputs: Mapping[str, Any] | None = None,
    must_match: Mapping[str, Any] | None = None,
    to_export: Callable[[Any, Run], Any] = lambda adapter, run: adapter,
) -> Run:
    """Start or resume the loop, and end it well whatever happens. A resume must also agree on `must_match`."""
    folder = None
    if config.out:
        identity = fingerprints(task, config, rule.optimizer.custom) | dict(must_match or {})
        folder = Folder(config.out, config.keep, group, identity)
    _check_best_metric(task, config, group, folder, may_be_logged=bool(callbacks))
    for source in (task.data, *task.eval_sets.values()):
        source.max_steps = int(rule.optimizer.steps)
    with advising("making the optimiser's state", group.local[0], "use a smaller adapter", "quantise the model"):
        plan, start = choose_plan(task, config, group), Snapshot(Progress(), _first_learner(task.adapter, rule))
    settings, references = describe(task, config, int(rule.optimizer.steps), notes, inputs), reference_tables(task)
    setup = Setup(task, config, group, plan, rule, settings, references, start, folder, to_export, chat_format)

    with contextlib.ExitStack() as stack:
        history: list[dict[str, Any]] = []
        if folder is None:
            setup = fitted(setup, resumed=False)
        else:
            stack.enter_context(folder.locked())
            setup, history = opened(setup, folder, branch_from)
        stop = stack.enter_context(StopRequest())
        loop = Loop(setup, history, callbacks, stop)
        if group.leads:
            report.announce(task.model, task.adapter, group)
            if config.progress:
                loop.watchers.append(stack.enter_context(report.progress(loop.run)))
            if config.tensorboard and folder is not None and not setup.ended:
                loop.watchers.append(stack.enter_context(report.tensorboard(folder.path / "tensorboard", loop.run)))
        try:
            loop.complete()
        except JaxloraError as error:
            error.run = loop.run  # A full disk should not cost a notebook its adapter.
            raise
        except Exception as error:  # The last save waits for the other processes too.
            if not health.is_device_error(error):
                raise
            out = folder.path if folder else None
            failure = failures.device_failure(error, "", loop.run.step, out, in_job=group.spans_processes)
            failure.run = loop.run
            raise failure from error
    if loop.run.status == "interrupted":
        advice = f"Run it again to resume from {folder.path}." if folder else "The adapter so far is run.adapter."
        logger.warning("Interrupted at step %d of %d. %s", loop.run.step, setup.steps, advice)
    if loop.terminated or stop.signal == signal.SIGTERM:  # It may have come during the last save.
        stop.terminate()
    if config.raise_on_interrupt and (loop.run.status == "interrupted" or stop.signal == signal.SIGINT):
        interrupt = KeyboardInterrupt()
        interrupt.run = loop.run  # type: ignore[attr-defined]
        raise interrupt
    return loop.run


def _check_best_metric(
    task: Task, config: TrainConfig, group: Group, folder: Folder | None, *, may_be_logged: bool
) -> None:
    criterion, names = Criterion.of(config), ["loss", *task.metric_functions]
    if config.best_metric and not may_be_logged and not criterion.is_among(names, task.eval_sets):
        reported = _objectives_metrics(task, config, group)
        if reported is not None and not criterion.is_among(reported, task.eval_sets):
            raise criterion.unknown([*names, *reported], task.eval_sets)
    if question := unclear_direction(config, task.eval_sets):
        if folder is None or not folder.checkpoints.steps():
            raise InputError(question)
        logger.warning("%s Until then, the run in %s goes on as if more were.", question, folder.path)


def _objectives_metrics(task: Task, config: TrainConfig, group: Group) -> list[str] | None:
    """Their names, from tracing the objective. Those of GRPO are not known beforehand, since a reward can log any."""
    if isinstance(task.data, RolloutSource):
        return None
    executor = Executor(group, task.model, task.objective)
    batch = make_loader(task.data, config, choose_plan(task, config, group), group.size).largest_batch()
    lowered = executor.placement.lower(losses, task.objective, group.replicate(task.adapter), group.split(batch))
    return list(jax.tree.leaves(lowered.out_info, is_leaf=lambda node: isinstance(node, Loss))[0].metrics)


def _first_learner(adapter: Any, rule: UpdateRule) -> Learner:
    """It stays on the host as the state to fall back on, so its zeros are held in no memory."""

    def compact(leaf: jax.Array) -> np.ndarray:
        host = np.asarray(leaf)
        return host if host.reshape(-1).view(np.uint8).any() else np.broadcast_to(np.zeros((), host.dtype), host.shape)

    return jax.tree.map(compact, jax.jit(type(rule).start)(rule, adapter))
