"""`train`: checking the inputs, starting or resuming a run, and ending it well whatever happens."""

import contextlib
import dataclasses
import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxlora import files
from jaxlora.device_memory import advising
from jaxlora.errors import InputError, JaxloraError
from jaxlora.parallel import health, use_deterministic_kernels
from jaxlora.parallel.group import Group
from jaxlora.runs import checkpoints, failures, report
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.run import Run
from jaxlora.runs.signals import StopRequest
from jaxlora.training.config import TrainConfig, checked_config, total_steps
from jaxlora.training.evaluation import reference_tables
from jaxlora.training.identity import describe, fingerprints
from jaxlora.training.loop import Loop, Setup
from jaxlora.training.memory import fit_plan
from jaxlora.training.optimizer import make_optimizer
from jaxlora.training.step import Learner, UpdateRule
from jaxlora.training.task import Plan, Task, checked, checked_objective, choose_plan, devices_for, prepared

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
) -> Run:
    """Train a copy of `adapter`. With `config.out` set, the same call resumes from the newest checkpoint.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: From `init_adapter` or `load_adapter`. It is not changed.
        data: From `load_data`. With your own objective, a pytree of arrays with examples along the first axis.
        config: How long and how fast to train, on which devices, and where to save.
        objective: "sft", "dpo", "reward", an object from `jaxlora.objectives`, or your own function.
        eval_data: Validation data like `data`, or a dict of such data sets by name.
        optimizer: An optax transformation in place of AdamW.
        callbacks: Functions that are given the run after each update.
        notes: JSON values to record with the settings.

    Returns:
        The run, with its `adapter`, `history` and `status`.

    Example:
        >>> run = jl.train(model, adapter, data, jl.TrainConfig(epochs=2, out="runs/a"), eval_data=held_out)
    """
    config = checked_config(config)
    objective = checked_objective(objective)
    task = checked(model, prepared(model, adapter, objective, config.seed), objective, data, eval_data)
    group = start_devices(task, config, callbacks)
    steps = total_steps(config, -(-len(task.data) // config.batch_size))
    rule = UpdateRule(make_optimizer(config, steps, task.adapter, optimizer))
    return launch(task, config, group, rule, callbacks=callbacks, notes=notes)


def start_devices(task: Task, config: TrainConfig, callbacks: Any = ()) -> Group:
    """Check the options that go with a task, and find its devices."""
    for name in ("eval_every", "patience"):
        if getattr(config, name) and not task.eval_sets:
            raise InputError(f"{name} needs data to evaluate on; pass eval_data.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes the run.")
    if config.tensorboard:
        report.tensorboard_writer()
    if config.reproducible:
        use_deterministic_kernels()
    return devices_for(task.model, config)


def launch(
    task: Task,
    config: TrainConfig,
    group: Group,
    rule: UpdateRule,
    *,
    callbacks: Sequence[Callable[[Run], object]],
    notes: Mapping[str, Any] | None,
    must_match: Mapping[str, Any] | None = None,
    to_export: Callable[[Any, Run], Any] = lambda adapter, run: adapter,
) -> Run:
    """Start or resume the loop, and end it well whatever happens. A resume must also agree on `must_match`."""
    folder = None
    if config.out:
        identity = fingerprints(task, config, rule.optimizer.custom) | dict(must_match or {})
        folder = Folder(config.out, config.keep, group, identity)
    with advising("making the optimiser's state", group.local[0], "use a smaller adapter", "quantise the model"):
        plan, start = choose_plan(task, config, group), Snapshot(Progress(), _first_learner(task.adapter, rule))
    settings, references = describe(task, config, notes), reference_tables(task)
    setup = Setup(task, config, group, plan, rule, settings, references, start, folder, to_export)

    with contextlib.ExitStack() as stack:
        history: list[dict[str, Any]] = []
        if folder is None:
            setup = _fitted(setup, resumed=False)
        else:
            stack.enter_context(folder.locked())
            setup, history = _open(setup, folder)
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
    return loop.run


def _first_learner(adapter: Any, rule: UpdateRule) -> Learner:
    """It stays on the host as the state to fall back on, so its zeros are held in no memory."""

    def compact(leaf: jax.Array) -> np.ndarray:
        host = np.asarray(leaf)
        return host if host.reshape(-1).view(np.uint8).any() else np.broadcast_to(np.zeros((), host.dtype), host.shape)

    return jax.tree.map(compact, jax.jit(type(rule).start)(rule, adapter))


def _fitted(setup: Setup, *, resumed: bool) -> Setup:
    """`setup` with a plan that fits in memory. Finding it compiles the step, so a finished run is left as it is."""
    if setup.ended:
        return setup
    earlier, step = setup.plan if resumed else None, setup.start.progress.step
    return dataclasses.replace(setup, plan=fit_plan(setup.task, setup.config, setup.group, earlier, step=step))


def _open(setup: Setup, folder: Folder) -> tuple[Setup, list[dict[str, Any]]]:
    """The setup and the history to go on from. Nothing in the folder changes until every check has passed."""
    with setup.group.together(), files.reading(folder.path):
        found, damaged = folder.checkpoints.newest()
        if found is None:
            folder.check_free(damaged, setup.steps)
        else:
            setup = _resumed(setup, folder, *found)
        progress = setup.start.progress
        history = folder.read_history(progress.step - (progress.unfinished is not None))
    if not setup.group.agree(progress.step):
        raise InputError(f"The processes find different checkpoints in {folder.path}; out must be on a shared disk.")
    setup = _fitted(setup, resumed=found is not None)
    with setup.group.together():
        folder.begin(setup.settings, history, damaged, ended=setup.ended)
    if found is not None:
        logger.info("Resuming from step %d in %s.", progress.step, folder.path)
    elif damaged:
        logger.warning("%s has no earlier checkpoint, so the run starts over.", folder.path)
    return setup, history


def _resumed(setup: Setup, folder: Folder, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> Setup:
    folder.check_same(metadata["fingerprints"])
    config, progress = setup.config, Progress(**metadata["progress"])
    plan = choose_plan(setup.task, config, setup.group, Plan(**metadata["plan"]))
    if config.reproducible:
        folder.check_same({"plan": metadata["plan"]}, {"plan": dataclasses.asdict(plan)})
    if progress.step > setup.steps:
        raise InputError(
            f"The run in {folder.path} is already at step {progress.step}, past the {setup.steps} asked for. "
            "Ask for at least as many, or choose another out."
        )
    learner = checkpoints.section(arrays, "learner", setup.start.learner)
    best = checkpoints.section(arrays, "best", learner.adapter if config.patience and progress.best_step else None)
    references = jax.tree.map(lambda table: table.copy(), checkpoints.section(arrays, "reference", setup.references))
    return dataclasses.replace(setup, plan=plan, references=references, start=Snapshot(progress, learner, best))
