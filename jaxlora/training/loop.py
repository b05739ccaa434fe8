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
from jaxlora.errors import InputError, JaxloraError
from jaxlora.parallel import health, use_deterministic_kernels
from jaxlora.parallel.group import Group
from jaxlora.training import checkpoints, failures, report
from jaxlora.training.checkpoints import Progress, Snapshot
from jaxlora.training.config import TrainConfig, checked_config, total_steps
from jaxlora.training.evaluation import reference_tables
from jaxlora.training.folder import Folder, describe, fingerprints
from jaxlora.training.memory import fit_plan
from jaxlora.training.optimizer import Optimizer, make_optimizer
from jaxlora.training.run import Run
from jaxlora.training.session import Session, Setup
from jaxlora.training.signals import StopRequest
from jaxlora.training.step import Learner, new_learner
from jaxlora.training.task import Plan, checked, checked_objective, choose_plan, prepared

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

    `objective` is "sft", "dpo", "reward", an object from `jaxlora.objectives` or your own function. With your own,
    `model` may be any pytree or NNX module, and `data` a pytree of arrays whose first axis runs over the examples.
    `optimizer` takes the place of AdamW. Each callback is given the run after each update. `notes` are recorded with
    the settings.
    """
    config = checked_config(config)
    objective = checked_objective(objective)
    task = checked(model, prepared(model, adapter, objective, config.seed), objective, data, eval_data)
    _check_options(config, eval_data, callbacks)
    group = Group.of(config.devices)
    steps = total_steps(config, -(-len(task.data) // config.batch_size))
    rule = make_optimizer(config, steps, task.adapter, optimizer)
    settings = describe(task, config, notes)
    folder = Folder(config, group, fingerprints(task, config, optimizer)) if config.out else None
    references = reference_tables(task)
    start = Snapshot(Progress(), _first_learner(task.adapter, rule))
    setup = Setup(task, config, group, choose_plan(task, config, group), rule, settings, references, start, folder)

    with contextlib.ExitStack() as stack:
        history: list[dict[str, Any]] = []
        if folder is None:
            setup = _fitted(setup, resumed=False)
        else:
            stack.enter_context(folder.locked())
            setup, history = _open(setup, folder)
        stop = stack.enter_context(StopRequest())
        session = Session(setup, history, callbacks, stop)
        if group.leads:
            report.announce(task, group)
            if config.progress:
                session.watchers.append(stack.enter_context(report.progress(session.run)))
            if config.tensorboard and folder is not None and not setup.ended:
                session.watchers.append(
                    stack.enter_context(report.tensorboard(folder.path / "tensorboard", session.run))
                )
        try:
            session.complete()
        except JaxloraError as error:
            error.run = session.run  # A full disk should not cost a notebook its adapter.
            raise
        except Exception as error:  # The last save waits for the other processes too.
            if not health.is_device_error(error):
                raise
            out = folder.path if folder else None
            failure = failures.device_failure(error, "", session.run.step, out, in_job=group.spans_processes)
            failure.run = session.run
            raise failure from error
    if session.run.status == "interrupted":
        advice = f"Run it again to resume from {folder.path}." if folder else "The adapter so far is run.adapter."
        logger.warning("Interrupted at step %d of %d. %s", session.run.step, steps, advice)
    if session.terminated or stop.signal == signal.SIGTERM:  # It may have come during the last save.
        stop.terminate()
    return session.run


def _first_learner(adapter: Any, optimizer: Optimizer) -> Learner:
    """It stays on the host as the state to fall back on, so its zeros are held in no memory."""

    def compact(leaf: jax.Array) -> np.ndarray:
        host = np.asarray(leaf)
        return host if host.reshape(-1).view(np.uint8).any() else np.broadcast_to(np.zeros((), host.dtype), host.shape)

    return jax.tree.map(compact, jax.jit(new_learner)(adapter, optimizer))


def _check_options(config: TrainConfig, eval_data: Any, callbacks: Any) -> None:
    for name in ("eval_every", "patience"):
        if getattr(config, name) and eval_data is None:
            raise InputError(f"{name} needs data to evaluate on; pass eval_data.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes the run.")
    if config.tensorboard:
        report.tensorboard_writer()
    if config.reproducible:
        use_deterministic_kernels()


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
