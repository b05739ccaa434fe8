"""Telling whether a run is being resumed with what it started with."""

import dataclasses
import functools
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlora import __version__
from jaxlora.errors import logger
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.earlier_towers import tower_targets
from jaxlora.objectives.named import OBJECTIVES, built_in_name

_PLAIN = bool | int | float | str | None
# An optimiser is tried at these steps, so that its schedule shows, on gradients and weights of many sizes.
_COUNTS = np.array([0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000, 3000, 10**4, 10**5, 10**6], np.int32)
_GRADIENTS = np.resize(np.array([1e-7, 1e-7, 1e-3, 1, 100], np.float32), len(_COUNTS))
_WEIGHTS = np.resize(np.array([1, 0.01, 100], np.float32), len(_COUNTS))
_OPTIMIZER_TOLERANCE = 1e-3


def versions() -> dict[str, str]:
    return {"jaxlora": __version__} | {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "flax")}


def recipe(adapter: Any, objective: Any, optimizer: Any) -> dict[str, Any]:
    """The fingerprints that a run and a low-level state share."""
    return {
        "lora_config": adapter.config.to_dict() if isinstance(adapter, Adapter) else None,
        **tower_targets(adapter),
        "objective": of_objective(objective),
        "optimizer": of_optimizer(optimizer, adapter),
    }


def described(objective: Any) -> dict[str, Any]:
    name = built_in_name(objective) or getattr(objective, "__name__", type(objective).__name__.lower())
    return {"name": name} | _settings_of(objective)


def of_function(function: Any) -> dict[str, Any]:
    """The name of a user's function. What it does is compared by training/probes.py."""
    return {"name": getattr(function, "__name__", None)}


def of_objective(objective: Any) -> dict[str, Any]:
    """Its name and, if it is a dataclass, its settings. Other objects may hold counters and the like."""
    if built_in_name(objective):
        return described(objective)
    return (_settings_of(objective) if dataclasses.is_dataclass(objective) else {}) | of_function(objective)


def of_optimizer(optimizer: optax.GradientTransformation | None, adapter: Any) -> dict[str, Any] | None:
    """The updates that a user's optimiser makes of fixed gradients, in a few numbers."""
    if optimizer is None:
        return None
    leaves, structure = jax.tree.flatten(adapter)
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    with jax.default_matmul_precision("highest"):
        updates = np.nan_to_num(_updates(optimizer, structure, shapes)).tolist()
    return {"name": None, "updates": updates, "versions": versions()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _updates(optimizer: Any, structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> jax.Array:
    """[steps, 2]: the norm of each update, and its product with a fixed direction."""

    def noise(seed: Any, size: Any) -> Any:
        leaves = [(size * _noise(like, 64 * n + seed)).astype(like.dtype) for n, like in enumerate(shapes)]
        return jax.tree.unflatten(structure, leaves)

    def step(state: Any, trial: Any) -> tuple[Any, jax.Array]:
        number, count, gradient, weight = trial

        def at_count(path: Any, leaf: Any) -> Any:
            return jnp.full_like(leaf, count) if jax.tree_util.keystr(path[-1:], simple=True) == "count" else leaf

        state = jax.tree.map_with_path(at_count, state)
        updates, after = rule.update(noise(2 + number, gradient), state, noise(0, weight), value=jnp.float32(1))
        updates, direction = optax.tree.cast((updates, noise(1, 1)), jnp.float32)
        after = jax.tree.map(lambda new, old: new.astype(old.dtype) if new.dtype != old.dtype else new, after, state)
        return after, jnp.stack([optax.tree.norm(updates), optax.tree.vdot(updates, direction)])

    rule, trials = optax.with_extra_args_support(optimizer), (np.arange(len(_COUNTS)), _COUNTS, _GRADIENTS, _WEIGHTS)
    return jax.lax.scan(step, jax.tree.map(jnp.asarray, rule.init(noise(0, 1))), trials)[1]


def _noise(like: jax.ShapeDtypeStruct, seed: Any) -> jax.Array:
    """Numbers between -1 and 1 from an integer hash, which no setting or version of JAX changes."""
    bits = jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(seed + 1) * np.uint32(0x9E3779B9)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return ((bits >> 8).astype(jnp.float32) / 2**23 - 1).reshape(like.shape)


def _settings_of(objective: Any) -> dict[str, Any]:
    """The attributes of a callable object that are plain values."""
    if dataclasses.is_dataclass(objective):
        values = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    else:
        values = {name: value for name, value in getattr(objective, "__dict__", {}).items() if name[:1] != "_"}
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    return {name: value for name, value in values.items() if isinstance(value, _PLAIN)}


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """One phrase for each difference. Of the settings that the saved run did not know, an objective's had defaults."""
    found = []
    for name, old in saved.items():
        new: Any = given.get(name)
        if old == new:
            continue
        subject = name.replace("_", " ")
        if not (isinstance(old, dict) and isinstance(new, dict) and old.get("name") == new.get("name")):
            found.append(f"the {subject} differs")
        elif old.keys() == {"name", "code", "versions"}:
            logger.warning("Your %s is taken to be the same. An earlier jaxlora saved nothing to check it by.", subject)
        elif "updates" in old and "updates" in new:
            found += measured_differences(subject, old, agree(old["updates"], new["updates"], _OPTIMIZER_TOLERANCE))
        else:
            if name == "objective" and old.get("name") in OBJECTIVES:
                old = described(OBJECTIVES[old["name"]]()) | old
            found += [f"{key} was {old[key]!r} and is now {new.get(key)!r}" for key in old if old[key] != new.get(key)]
    return found


def agree(old: Any, new: Any, tolerance: float) -> bool:
    """Whether each row of numbers is the same, to `tolerance` of the largest in it."""
    return all(
        np.abs(np.subtract(a, b)).max() <= tolerance * np.abs([a, b]).max() for a, b in zip(old, new, strict=True)
    )


def measured_differences(subject: str, old: Mapping[str, Any], agrees: bool) -> list[str]:
    """An upgrade can change what the same code computes, as by drawing other random numbers. It strands no run."""
    if not agrees and (upgrades := differences({"versions": old["versions"]}, {"versions": versions()})):
        logger.warning(
            "Your %s gives other results than before. That is put down to the upgrade (%s), and the run goes on.",
            subject,
            "; ".join(upgrades),
        )
        return []
    return [] if agrees else [f"the {subject} differs"]
