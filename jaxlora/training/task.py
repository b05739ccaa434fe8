"""What a run works on: checked inputs, and how their updates are cut up for the devices."""

import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.batch import Layout
from jaxlora.data import Dataset, Loader
from jaxlora.errors import InputError
from jaxlora.kernels import kernels_for
from jaxlora.models.model import Model
from jaxlora.objectives.named import resolve
from jaxlora.parallel.group import Group
from jaxlora.training.arrays import ArrayData, ArrayLoader
from jaxlora.training.config import TrainConfig

PLAN_SETTINGS = ("remat", "row_length", "rows_per_device")  # What a TrainConfig may fix of a plan.
_REPRODUCIBLE_BLOCKS = 8  # An update of array data is cut in this many, however many devices there are.
_EVALUATION_EXAMPLES = 256  # Packed together, which wastes fewer slots than a training batch does.


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, a starting adapter, an objective and data that go together."""

    model: Any
    adapter: Any
    objective: Any
    data: Any
    eval_sets: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # By name. A lone set has the name "".

    @property
    def needs_reference(self) -> bool:
        return getattr(self.objective, "needs_reference", False)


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
    objective = checked_objective(objective)
    for path, leaf in jax.tree.leaves_with_path(model):
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | bool | int | float):
            raise InputError(
                f"model{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. "
                "Give a model from load_model, an NNX module or a pytree of arrays."
            )

    def usable(given: Any, name: str) -> Any:
        if hasattr(objective, "check"):
            objective.check(model, adapter, given)
        return given if isinstance(given, Dataset) else ArrayData.of(given, name)

    data, eval_sets = (
        usable(data, "data"),
        {name: usable(each, "eval_data") for name, each in _named(eval_data).items()},
    )
    return Task(model, adapter, objective, data, eval_sets)


def _named(eval_data: Any) -> Mapping[str, Any]:
    """The validation sets by name. A dict of arrays is one set."""
    if not isinstance(eval_data, Mapping) or not any(isinstance(each, Dataset) for each in eval_data.values()):
        return {} if eval_data is None else {"": eval_data}
    for name in eval_data:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"A validation set has the name {name!r}; use letters, digits, '_', '-' and '.'.")
    return eval_data


def checked_objective(objective: Any) -> Any:
    objective = resolve(objective)
    if isinstance(objective, type):
        raise InputError(f"objective is the class {objective.__name__}; give an instance: {objective.__name__}().")
    if not isinstance(objective, Hashable):
        raise InputError("The objective must be hashable; make it a function or a frozen dataclass.")
    return objective


def prepared(model: Any, adapter: Any, objective: Any, seed: int) -> Any:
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
    return objective.prepare(model, adapter, seed) if hasattr(objective, "prepare") else adapter


def choose_plan(task: Task, config: TrainConfig, group: Group, earlier: Plan | None = None) -> Plan:
    """The user's choices; for the rest, those of the run being resumed, or else automatic ones."""
    if config.remat and not isinstance(task.model, Model):
        raise InputError("remat applies to models from load_model; for your own, use jax.checkpoint in the objective.")
    kernels = kernels_for(group.local[0])
    if isinstance(task.data, ArrayData):
        if config.rows_per_device:
            raise InputError("For array data, row_length sets how many examples a device takes; drop rows_per_device.")
        row_length = -(-config.batch_size // _REPRODUCIBLE_BLOCKS) if config.reproducible else None
    else:
        row_length = kernels.row_length
    plan = earlier or Plan(
        task.model.remat if isinstance(task.model, Model) else None, row_length, 1, kernels.max_shapes
    )
    chosen = {name: getattr(config, name) for name in PLAN_SETTINGS}
    return dataclasses.replace(plan, **{name: value for name, value in chosen.items() if value is not None})


def kernel_choice(task: Task, group: Group) -> str | None:
    return task.model.for_device(group.local[0]).kernels.stored_name if isinstance(task.model, Model) else None


def planned(model: Any, plan: Plan) -> Any:
    return dataclasses.replace(model, remat=plan.remat) if isinstance(model, Model) and plan.remat else model


def make_loader(data: Any, config: TrainConfig, plan: Plan, devices: int) -> Any:
    """Gives `steps_per_epoch`, and `update(step)` cut for this many devices."""
    order: dict[str, Any] = {"batch_size": config.batch_size, "seed": config.seed, "shuffle": config.shuffle}
    if isinstance(data, ArrayData):
        return ArrayLoader(data, block=plan.row_length or -(-config.batch_size // devices), devices=devices, **order)
    assert plan.row_length is not None
    layout = Layout(plan.row_length, plan.rows_per_device, devices, config.reproducible, max_shapes=plan.max_shapes)
    return Loader(data, layout=layout, **order)


def make_eval_loader(data: Any, config: TrainConfig, plan: Plan, devices: int) -> Any:
    """A loader whose first epoch holds every example once, in order."""
    size, data = (config.batch_size, data) if isinstance(data, ArrayData) else (_EVALUATION_EXAMPLES, data.unweighted())
    return make_loader(data, dataclasses.replace(config, batch_size=size, shuffle=False), plan, devices)
