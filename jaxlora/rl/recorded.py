"""Built-in rewards in an adapter's record of its objective, and that objective read back."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.errors import InputError
from jaxlora.lora.chat_format import FORMAT_FILE, ChatFormat
from jaxlora.objectives import Teacher
from jaxlora.objectives.named import resolve
from jaxlora.rl.matching import BUILT_IN, built_in

PLAYED_WITH = "played_with"  # In the record, the names of the tools and environments. They are only for messages.


def with_rewards(chat_format: ChatFormat | None, objective: Any, played_with: Sequence[str] = ()) -> ChatFormat | None:
    """`chat_format` with the objective's rewards, if all are built in."""
    if chat_format and chat_format.objective and played_with:
        chat_format = dataclasses.replace(chat_format, objective={**chat_format.objective, PLAYED_WITH: [*played_with]})
    if chat_format and chat_format.objective and (rewards := _built_in_rewards(getattr(objective, "reward", None))):
        return dataclasses.replace(chat_format, objective={**chat_format.objective, "reward": rewards})
    return chat_format


def trained_objective(settings: Mapping[str, Any]) -> Any:
    """The objective that `ChatFormat.objective` describes."""
    values = {name: value for name, value in settings.items() if name != PLAYED_WITH}
    default = resolve(values.pop("name", "sft"))
    if unknown := sorted(values.keys() - {field.name for field in dataclasses.fields(default)}):
        raise InputError(f"The objective in {FORMAT_FILE} has the unknown setting {unknown[0]!r}. Upgrade jaxlora.")
    if named := sorted(values.keys() & {"tools", "environment"}):
        raise InputError(f"The objective in {FORMAT_FILE} names {named[0]}, and a folder never says what code to run.")
    if "reward" in values and not _built_in_rewards(values["reward"]):  # A folder never says what code to run.
        raise InputError(f"The objective in {FORMAT_FILE} has a reward that is not built in. Remove it there.")
    if (teacher := values.get("teacher")) is not None:
        is_whole = isinstance(teacher, dict) and teacher.keys() == {"source", "quantize", "revision"}
        if not (is_whole and isinstance(teacher["revision"], str | None)):
            raise InputError(f"The objective in {FORMAT_FILE} has the teacher {teacher!r:.80}. Remove it there.")
        values["teacher"] = Teacher(**teacher)
    return dataclasses.replace(default, **values)


def _built_in_rewards(given: Any) -> list[Any] | dict[str, Any] | None:
    """Each reward as [name, weight], in a list or a dict as they were given. None unless all are built in."""
    if isinstance(given, Mapping):
        named = {key: _name_and_weight(each) for key, each in given.items()}
        return named if all(named.values()) else None
    if alone := _name_and_weight(given):
        return [alone]
    listed = [_name_and_weight(each) for each in given] if isinstance(given, list | tuple) else []
    return listed if listed and all(listed) else None


def _name_and_weight(given: Any) -> list[Any] | None:
    reward, weight = given if isinstance(given, list | tuple) and len(given) == 2 else (given, 1)
    name = reward if isinstance(reward, str) else getattr(built_in(reward), "__name__", None)
    return [name, float(weight)] if name in BUILT_IN and isinstance(weight, numbers.Real) else None
