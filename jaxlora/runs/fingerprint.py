"""Hashes that tell whether a run is being resumed with what it started with."""

import dataclasses
import dis
import functools
import hashlib
import json
import logging
import re
import sys
import types
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np

from jaxlora import __version__, store
from jaxlora.objectives.named import built_in_name

# Only the values that their functions hold are of interest, and not their code.
_LIBRARIES = ("jaxlora", "optax", "jax", "flax", "numpy")
_PLAIN = bool | int | float | str | None
_ARRAYS = np.ndarray | np.generic | jax.Array
_RULES = (re.Pattern, frozenset)

logger = logging.getLogger("jaxlora")


def of_code(thing: Any) -> dict[str, Any] | None:
    """A built-in objective's settings. For other objectives and optimisers, a hash of their bytecode and values.

    The hash changes with Python and the libraries, so it comes with the versions under which it can be compared.
    """
    if thing is None:
        return None
    if built_in_name(thing):
        return described(thing)
    return {
        "name": getattr(thing, "__name__", None),
        "code": hashlib.sha256(json.dumps(_outline(thing, ())).encode()).hexdigest(),
        "versions": {"python": "{}.{}".format(*sys.version_info)} | versions(),
    }


def of_reward(function: Any) -> dict[str, Any] | None:
    """`of_code`, with the regular expressions and the constant sets that rewards often depend on."""
    found = of_code(function)
    return found and found | {"code": hashlib.sha256(json.dumps(_outline(function, (), _RULES)).encode()).hexdigest()}


def versions() -> dict[str, str]:
    return {"jaxlora": __version__} | {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "flax")}


def described(objective: Any) -> dict[str, Any]:
    name = built_in_name(objective) or getattr(objective, "__name__", type(objective).__name__.lower())
    return {"name": name} | _settings_of(objective)


def _outline(thing: Any, parents: tuple[int, ...], also: tuple[type, ...] = ()) -> Any:
    if isinstance(thing, _PLAIN):
        return thing
    if isinstance(thing, also):
        return sorted(map(repr, thing)) if isinstance(thing, frozenset) else [repr(thing.pattern), thing.flags]  # type: ignore[attr-defined]
    if id(thing) in parents:
        return "itself"
    if isinstance(thing, _ARRAYS):
        return store.hash_tree(thing)
    return [_outline(part, (*parents, id(thing)), also) for part in _parts(thing, also)]


def _parts(thing: Any, also: tuple[type, ...]) -> list[Any]:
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
            used = (thing.__globals__.get(name) for name in dict.fromkeys(_globals_read(thing.__code__)))
            parts += [thing.__code__, *(each for each in used if _is_constant(each) or isinstance(each, also))]
        return parts
    if not callable(thing) or isinstance(thing, type):
        return []
    if hasattr(thing, "__wrapped__"):  # A jitted function, for one.
        return [thing.__wrapped__]
    return [type(thing).__name__, _settings_of(thing), type(thing).__call__ if _is_users(type(thing)) else None]


def _globals_read(code: types.CodeType) -> Iterator[str]:
    """`co_names` would add attributes, so that `x.mean()` depended on a notebook's variable `mean`."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _globals_read(instruction.argval)


def _is_constant(value: Any) -> bool:
    kinds = _PLAIN | _ARRAYS | tuple | types.FunctionType | functools.partial
    return isinstance(value, kinds) or (callable(value) and hasattr(value, "__wrapped__"))


def _settings_of(objective: Any) -> dict[str, Any]:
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
        new: Any = given.get(name)
        if old == new:
            continue
        if not (isinstance(old, dict) and isinstance(new, dict) and old.get("name") == new.get("name")):
            found.append(f"the {name.replace('_', ' ')} differs")
        elif "code" in old | new:
            found += _code_differences(name, old, new)
        else:
            found += [f"{key} was {old[key]!r} and is now {new.get(key)!r}" for key in old if old[key] != new.get(key)]
    return found


def _code_differences(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Hashes of code can be compared only under the same versions."""
    if "code" not in old or "code" not in new or old["versions"] == new["versions"]:
        return [f"the {name.replace('_', ' ')} differs"]
    if old["code"] != new["code"]:
        upgrades = "; ".join(differences({"versions": old["versions"]}, new))
        logger.warning("Your %s is taken to be the same, which cannot be checked: %s.", name, upgrades)
    return []
