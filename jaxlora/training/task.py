"""What a run works on: checked inputs, and how their updates are cut up for the devices."""

import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.batch import Layout
from jaxlora.data import Dataset
from jaxlora.data.arrays import ArraySource
from jaxlora.data.pack.row_lengths import LONG_RUN
from jaxlora.data.source import Order, Source, TextSource, Updates
from jaxlora.errors import InputError
from jaxlora.kernels import kernels_for
from jaxlora.models.model import Model
from jaxlora.objectives.base import CustomObjective, Objective
from jaxlora.objectives.named import resolve
from jaxlora.parallel.group import Group
from jaxlora.training.config import TrainConfig
from jaxlora.training.task_metrics import Metric, Metrics, TaskMetrics, read_metrics

PLAN_SETTINGS = ("remat", "row_length", "rows_per_device")  # What a TrainConfig may fix of a plan.


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, a starting adapter, an objective and data that go together."""

    model: Any
    adapter: Any
    objective: Objective
    data: Source
    eval_sets: Mapping[str, Source] = dataclasses.field(default_factory=dict)  # By name. A lone set has the name "".
    reference: Any = None  # The adapter of the reference policy.
    metrics: Mapping[str, TaskMetrics] = dataclasses.field(default_factory=dict)  # For each validation set, or none.

    @property
    def metric_functions(self) -> Mapping[str, Metric]:
        return next((each.functions for each in self.metrics.values()), {})


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that change speed, memory and rounding, but not the maths."""

    remat: str | None
    row_length: int | None  # For array data, examples in a block; None is an equal share for each device.
    rows_per_device: int
    max_shapes: int | None = None  # As in `Layout`.
    kernels: str | None = dataclasses.field(default=None, compare=False)  # Their stored name.


def checked(model: Any, adapter: Any, objective: Any, data: Any, eval_data: Any = None) -> Task:
    """Refuse what does not go together, before anything is compiled or written."""
    objective = checked_objective(objective).for_data(adapter, data)
    for path, leaf in jax.tree.leaves_with_path(model):
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | bool | int | float):
            raise InputError(
                f"model{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. "
                "Give a model from load_model, an NNX module or a pytree of arrays."
            )

    def source(given: Any, name: str) -> Source:
        objective.check(model, adapter, given)
        return objective.source(model, adapter, given) if isinstance(given, Dataset) else ArraySource.of(given, name)

    training = source(data, "data")
    eval_sets = {name: source(each, "eval_data") for name, each in _named(eval_data).items()}
    return Task(model, adapter, objective, training, eval_sets, reference=adapter)


def with_metrics(task: Task, metrics: Metrics, eval_data: Any, config: TrainConfig) -> Task:
    """`task`, with what is to be measured on the answers to each validation set."""
    options = config.eval_max_new_tokens, config.eval_temperature, config.eval_samples
    if not (functions := read_metrics(metrics)):
        if any(options):
            raise InputError("The settings for generating answers have no effect without metrics (--metric). Add one.")
        return task
    if not task.eval_sets:
        raise InputError("metrics need data to evaluate on; pass eval_data (--eval-data or --eval-fraction).")
    measures = {name: TaskMetrics(functions, data, *options, config.seed) for name, data in _named(eval_data).items()}
    for each in measures.values():
        each.check(task.model, task.adapter)
    return dataclasses.replace(task, metrics=measures)


def _named(eval_data: Any) -> Mapping[str, Any]:
    """The validation sets by name. A dict of arrays is one set."""
    if not isinstance(eval_data, Mapping) or not any(isinstance(each, Dataset) for each in eval_data.values()):
        return {} if eval_data is None else {"": eval_data}
    for name in eval_data:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"A validation set has the name {name!r}; use letters, digits, '_', '-' and '.'.")
    return eval_data


def checked_objective(objective: Any) -> Objective:
    given = objective = resolve(objective)
    if isinstance(objective, type):
        raise InputError(f"objective is the class {objective.__name__}; give an instance: {objective.__name__}().")
    if not isinstance(objective, Hashable):
        raise InputError("The objective must be hashable; make it a function or a frozen dataclass.")
    return objective if isinstance(objective, Objective) else CustomObjective(given)


def prepared(model: Any, adapter: Any, objective: Objective, seed: int) -> Any:
    """The adapter that training starts from."""
    leaves = jax.tree.leaves_with_path(adapter)
    if not leaves:
        raise InputError("There is nothing to train. Give an adapter from init_adapter or load_adapter.")
    for path, leaf in leaves:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise InputError(
                f"adapter{jax.tree_util.keystr(path)} is not a floating-point array. "
                "Give an adapter from init_adapter or load_adapter, or a pytree of such arrays."
            )
    return objective.prepare(model, adapter, seed)


def devices_for(model: Any, config: TrainConfig) -> Group:
    """The devices that a run uses. For a sharded model, they are those that it was loaded on."""
    if config.reproducible and isinstance(model, Model) and not model.kernels.deterministic:
        raise InputError(
            "reproducible needs a deterministic model. Leave out deterministic=False (--no-deterministic)."
        )
    if not isinstance(model, Model) or model.mesh is None:
        return Group.of(config.devices)
    if config.reproducible:
        raise InputError(
            "reproducible and shard cannot be used together: a sharded step is one program for all its devices, and "
            "rounds differently on another number of them. Leave one out. On the same devices, a run resumes "
            "exactly without reproducible."
        )
    group = Group(tuple(model.mesh.devices.flat))
    if config.devices is not None and Group.of(config.devices) != group:
        raise InputError(
            f"The model is sharded over {group.size} devices, and devices names others. "
            "Leave it out, or give load_model the same."
        )
    return group


def choose_plan(task: Task, config: TrainConfig, group: Group, earlier: Plan | None = None) -> Plan:
    """The user's choices; for the rest, those of the run being resumed, or else automatic ones."""
    if config.remat and not isinstance(task.model, Model):
        raise InputError("remat applies to models from load_model; for your own, use jax.checkpoint in the objective.")
    kernels = kernels_for(group.local[0])
    if config.rows_per_device and task.data.slots is None:
        raise InputError("For array data, row_length sets how many examples a device takes; drop rows_per_device.")
    row_length = task.data.usual_row_length(kernels.row_length, config.batch_size, reproducible=config.reproducible)
    # This goes by the data and not by the number of steps, so that a run that is made longer keeps its rows.
    is_short = isinstance(task.data, TextSource) and task.data.steps_per_epoch(config.batch_size) < LONG_RUN
    remat = task.model.remat if isinstance(task.model, Model) else None
    plan = earlier or Plan(remat, row_length, 1, 2 if is_short else kernels.max_shapes)
    chosen = {name: getattr(config, name) for name in PLAN_SETTINGS}
    return dataclasses.replace(plan, **{name: value for name, value in chosen.items() if value is not None})


def kernel_choice(task: Task, group: Group) -> str | None:
    return task.model.for_device(group.local[0]).kernels.stored_name if isinstance(task.model, Model) else None


def planned(model: Any, plan: Plan) -> Any:
    return dataclasses.replace(model, remat=plan.remat) if isinstance(model, Model) and plan.remat else model


def make_loader(source: Source, config: TrainConfig, plan: Plan, devices: int, order: Order | None = None) -> Updates:
    """The updates of `source`, cut for this many devices. `order` takes the place of the config's."""
    order = order or Order(config.batch_size, config.seed, config.shuffle)
    row_length = plan.row_length or -(-order.batch_size // devices)
    layout = Layout(row_length, plan.rows_per_device, devices, config.reproducible, max_shapes=plan.max_shapes)
    return source.loader(order, layout)
