"""A function's JSON schema, from its type hints and its Google-style docstring, as transformers writes it."""

import enum
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from jaxlora.errors import InputError

Schema = dict[str, Any]

_SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_SECTION = re.compile(r"\b(Args|Returns|Raises):")
_ENTRY = re.compile(r"([ \t]*)(\w+)[ \t]*(?:\([^()]*\))?:")
_CHOICES = re.compile(r"\(choices:(.*)\)\Z", re.IGNORECASE)


def schema_of(function: Callable[..., Any]) -> Schema:
    name = getattr(function, "__name__", None)
    if not (callable(function) and isinstance(name, str) and name.isidentifier()):
        raise InputError(f"The tool {function!r:.80} is not a function with a name. Define it with def.")
    try:
        return {"type": "function", "function": {"name": name, **_described(function)}}
    except InputError as error:
        raise InputError(f"The tool {name!r} cannot be described to the model. {error}") from error


def _described(function: Callable[..., Any]) -> Schema:
    if not (doc := inspect.getdoc(function)):
        raise InputError("Give it a docstring.")
    summary, *rest = _SECTION.split(doc)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    texts = _entries(sections.get("Args", ""))
    try:
        hints = typing.get_type_hints(function)
    except (NameError, TypeError) as error:
        raise InputError(f"Its type hints cannot be read: {error}.") from error
    parameters = inspect.signature(function).parameters
    properties = {name: _argument(name, hints, texts) for name in parameters}
    required = [name for name, each in parameters.items() if each.default is each.empty]
    found: Schema = {"description": summary.strip(), "parameters": {"type": "object", "properties": properties}}
    found["parameters"] |= {"required": required} if required else {}
    if "return" in hints and (returned := _of_type(hints["return"])) is not None:
        found["return"] = returned | ({"description": sections["Returns"].strip()} if "Returns" in sections else {})
    return found


def _entries(section: str) -> dict[str, str]:
    """The text after each "name:". It goes on to the next that is indented no deeper, such as a heading "Example:"."""
    lines: dict[str, list[str]] = {}
    own, depth = [""], math.inf
    for line in section.splitlines():
        if (entry := _ENTRY.match(line)) and len(entry[1]) <= depth:
            own, depth, line = lines.setdefault(entry[2], []), len(entry[1]), line[entry.end() :]
        own.append(line.strip())
    return {name: " ".join(filter(None, each)) for name, each in lines.items()}


def _argument(name: str, hints: dict[str, Any], texts: dict[str, str]) -> Schema:
    if name not in hints:
        raise InputError(f"Give its argument {name!r} a type hint.")
    if (found := _of_type(hints[name])) is None:
        raise InputError(
            f"Its argument {name!r} has the type {hints[name]}, which JSON does not have. Use str, int, float, bool, "
            "Literal or Enum, or a list, tuple, dict or union of those."
        )
    if name not in texts:
        raise InputError(f"Describe its argument {name!r} in the docstring, on a line '{name}: ...' under 'Args:'.")
    text = texts[name]
    if choices := _CHOICES.search(text):
        try:
            found["enum"] = [each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])]
        except (ValueError, TypeError) as error:
            raise InputError(f"Write the choices of its argument {name!r} as a JSON list.") from error
        text = text[: choices.start()].strip()
    return found | {"description": text}


def _of_type(hint: Any) -> Schema | None:
    """None for a type that JSON does not have."""
    origin: Any = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is Any:
        return {}
    if origin is typing.Literal or isinstance(origin, enum.EnumType):
        values = list(arguments) or [each.value for each in hint]
        kinds = list(dict.fromkeys(_SCALARS.get(type(each)) for each in values))
        return {"type": kinds if kinds[1:] else kinds[0], "enum": values} if kinds and all(kinds) else None
    is_union = origin in (typing.Union, types.UnionType)
    inner = [_of_type(each) for each in arguments if not (is_union and each is type(None))]
    if None in inner or not (is_union or origin in _TYPES):
        return None
    if is_union:
        return _one_of(inner) | ({"nullable": True} if type(None) in arguments else {})
    found: Schema = {"type": _TYPES[origin]}
    if inner:
        key = {list: "items", tuple: "prefixItems", dict: "additionalProperties"}[origin]
        found[key] = inner if origin is tuple else inner[-1]
    return found


def _one_of(schemas: list[Any]) -> Schema:
    if len(schemas) == 1:
        return schemas[0]
    if not all(list(each) == ["type"] for each in schemas):
        return {"anyOf": schemas}
    kinds = sorted({each["type"] for each in schemas})
    return {"type": kinds if kinds[1:] else kinds[0]}
