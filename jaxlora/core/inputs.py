"""Checking what is to be trained, and finding its examples and its devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.config import TrainConfig
from jaxlora.data import Dataset
from jaxlora.data.arrays import ArraySource
from jaxlora.data.source import Source, TextSource
from jaxlora.errors import InputError, logger
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.models.model import Model
from jaxlora.objectives import Objective
from jaxlora.parallel.group import Group


def check_base(model: Any, config: TrainConfig) -> None:
    for path, leaf in jax.tree.leaves_with_path(model):
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | bool | int | float):
            raise InputError(
                f"model{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. "
                "Give a model from load_model, an NNX module or a pytree of arrays."
            )
    if not isinstance(model, Model):
        if config.remat:
            raise InputError(
                "remat applies to models from load_model; for your own, use jax.checkpoint in the objective."
            )
    elif config.reproducible and not model.kernels.deterministic:
        raise InputError(
            "reproducible needs a deterministic model. Leave out deterministic=False (--no-deterministic)."
        )
    elif config.reproducible and model.mesh is not None:
        raise InputError(
            "reproducible and shard cannot be used together: a sharded step is one program for all its devices, and "
            "rounds differently on another number of them. Leave one out. On the same devices, a run resumes "
            "exactly without reproducible."
        )


def check_trainable(adapter: Any) -> None:
    leaves = jax.tree.leaves_with_path(adapter)
    if not leaves:
        raise InputError("There is nothing to train. Give an adapter from init_adapter or load_adapter.")
    for path, leaf in leaves:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise InputError(
                f"adapter{jax.tree_util.keystr(path)} is not a floating-point array. "
                "Give an adapter from init_adapter or load_adapter, or a pytree of such arrays."
            )


def check_data(model: Any, adapter: Any, objective: Objective, data: Dataset) -> None:
    """For data whose batches are packed as it stands."""
    objective.check(model, adapter, data)
    if objective.prepare_data(data).fingerprint != data.fingerprint:
        raise InputError(
            "The data numbers its classes in another way than the objective. Use data.with_classes(classes) in its "
            "place, or give the objective to Trainer(objective=...)."
        )


def source_of(model: Any, objective: Objective | None, data: Any, name: str = "data") -> Source:
    if not isinstance(data, Dataset):
        return ArraySource.of(data, name)
    if taken := sorted(data.extras.keys() & (objective.added_extras if objective else {}).keys()):
        raise InputError(f"Training computes an extra named {taken[0]!r} itself. Give that field another name.")
    if not (shares := can_share_prefixes(model, data.longest)):
        logger.info("Examples share no prefixes, because some are long enough for long RoPE.")
    return TextSource(objective.prepare_data(data) if objective else data, shares)


def devices_for(model: Any, config: TrainConfig) -> Group:
    """The devices that a run uses. For a sharded model, they are those that it was loaded on."""
    if not isinstance(model, Model) or model.mesh is None:
        return Group.of(config.devices)
    group = Group(tuple(model.mesh.devices.flat))
    if config.devices is not None and Group.of(config.devices) != group:
        raise InputError(
            f"The model is sharded over {group.size} devices, and devices names others. "
            "Leave it out, or give load_model the same."
        )
    return group
