"""Hashes that tell whether a run is being resumed with what it started with."""

import dataclasses
import functools
import hashlib
import json
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# Their code changes from one release to the next, which must not strand a checkpoint.
_LIBRARIES = ("jaxlora", "optax", "jax", "flax", "numpy")
_PLAIN = bool | int | float | str | None


def of_arrays(tree: Any) -> str:
    """A hash of every leaf's path, shape, type and bytes."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        digest.update(repr((name, array.shape, array.dtype.name)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def of_code(thing: Any) -> str:
    """A hash of an objective or optimiser: the user's own bytecode, and the values it was made with."""
    return hashlib.sha256(json.dumps(_outline(thing, ())).encode()).hexdigest()


def _outline(thing: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(thing, _PLAIN):
        return thing
    if id(thing) in parents:
        return "itself"
    if isinstance(thing, np.ndarray | np.generic | jax.Array):
        return of_arrays(thing)
    return [_outline(part, (*parents, id(thing))) for part in _parts(thing)]


def _parts(thing: Any) -> list[Any]:
    """What `thing` is made of. Lists and unknown objects are left out: they may be logs that change as it runs."""
    if isinstance(thing, tuple):
        return list(thing)
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.CodeType):
        return [thing.co_code.hex(), thing.co_names, thing.co_consts]
    if isinstance(thing, types.FunctionType):
        parts = [thing.__name__, thing.__defaults__, thing.__kwdefaults__, *map(_held, thing.__closure__ or ())]
        if _is_users(thing):
            used = (thing.__globals__.get(name) for name in thing.__code__.co_names)
            parts += [thing.__code__, *(value for value in used if isinstance(value, _PLAIN | types.FunctionType))]
        return parts
    if not callable(thing) or isinstance(thing, type):
        return []
    if hasattr(thing, "__wrapped__"):  # A jitted function, for one.
        return [thing.__wrapped__]
    return [type(thing).__name__, settings_of(thing), type(thing).__call__ if _is_users(type(thing)) else None]


def settings_of(objective: Any) -> dict[str, Any]:
    """The attributes of a callable object that are plain values."""
    if dataclasses.is_dataclass(objective):
        values = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    else:
        values = {name: value for name, value in getattr(objective, "__dict__", {}).items() if name[:1] != "_"}
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    return {name: value for name, value in values.items() if isinstance(value, _PLAIN)}


def _held(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A variable that has not been assigned yet.
        return None


def _is_users(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] not in _LIBRARIES


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """One phrase for each difference. A setting that the saved run did not know is no difference."""
    found = []
    for name, old in saved.items():
        new = given.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key} was {old[key]!r} and is now {new.get(key)!r}" for key in old if old[key] != new.get(key)]
        elif old != new:
            found.append(f"the {name.replace('_', ' ')} differs")
    return found
