"""Tools and the calls of them, in the one form that chat templates expect."""

from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.read.unread import report_keys
from jaxlora.data.read.values import describe, field_name, from_json
from jaxlora.errors import InputError

_ARGUMENTS = ("arguments", "parameters", "args", "params", "input")


class Decoded(dict[str, Any]):
    """Arguments that came as JSON text, in which a null is meant, because Arrow cannot pad inside a string."""


def tool_name(tool: Any) -> str:
    return _function(tool, "Each of the tools")["name"]


def _function(item: Any, subject: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{subject} must be an object with a function's name, not {describe(item)} without one.")
    return function


def read_calls(value: Any, field: str, log: Log) -> list[dict[str, Any]]:
    calls = from_json(value, field)
    calls = calls if isinstance(calls, list) else [calls]
    return [_call(from_json(call, f"{field}[{index}]"), f"{field}[{index}]", log) for index, call in enumerate(calls)]


def _call(call: Any, field: str, log: Log) -> dict[str, Any]:
    function = _function(call, f"The field {field!r}")
    others = {field_name(key): value for key, value in (call | function).items() if value is not None}
    for key in ("name", "type", "function"):
        others.pop(key, None)
    identity = {"id": others.pop("id")} if "id" in others else {}
    key = next((key for key in _ARGUMENTS if others.get(key)), "arguments")
    arguments = _arguments(others.pop(key, None) or {}, f"{field}.{key}", log)
    report_keys(log, others, field, "a tool call", "Put the call's arguments under 'arguments', or remove it.")
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _arguments(value: Any, field: str, log: Log) -> Any:
    # OpenAI stores the arguments as JSON text, and each careless export encodes that text again.
    arguments = from_json(value, field)
    while isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"')):
        arguments = from_json(arguments, field)
    if not isinstance(arguments, dict):
        log.flag("odd_arguments", field, "Write them as an object, such as {'city': 'Oslo'}.")
        return arguments
    return Decoded(arguments) if isinstance(value, str) else arguments


def without_padding(messages: list[dict[str, Any]], tools: Any, log: Log) -> tuple[list[dict[str, Any]], Any]:
    """The messages and tools without the nulls that are surely padding. Other null arguments are reported.

    Arrow gives each object in a column the keys of all the others, as nulls, and `Dataset.to_json` writes them out.
    """
    if _is_padded(tools):
        tools = _without_nulls(tools)
        log.flag("padded_tools")
    schemas = {tool_name(tool): _function(tool, "A tool").get("parameters") for tool in tools or ()}

    def cleaned(call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not isinstance(arguments, Decoded):
            arguments = _meant(arguments, schemas.get(name), name, log)
        return call | {"function": {"name": name, "arguments": arguments}}

    calling = [m | {"tool_calls": list(map(cleaned, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
    return calling, tools


def _is_padded(value: Any) -> bool:
    """Whether a schema has a property that is null, as no real one has."""
    if isinstance(value, dict):
        properties = value.get("properties")
        return (isinstance(properties, dict) and None in properties.values()) or _is_padded(list(value.values()))
    return isinstance(value, list) and any(map(_is_padded, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _meant(value: Any, schema: Any, path: str, log: Log) -> Any:
    """`value` without the null arguments that `schema` does not have."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_meant(each, schema.get("items"), path, log) for each in value]
    if not isinstance(value, dict):
        return value
    declared, kept = schema["properties"] if isinstance(schema.get("properties"), dict) else {}, {}
    for key, each in value.items():
        if each is None and declared and key not in declared:
            log.flag("padded_tools", f"the argument {key!r} of {path}")
            continue
        if each is None and not any(word in str(declared.get(key)) for word in ("'null", "'default': None")):
            advice = "If the null only pads the arguments, remove it. If it is meant, allow it in the tool's schema."
            log.flag("null_arguments", f"the argument {key!r} of {path}", advice)
        kept[key] = _meant(each, declared.get(key), f"{path}.{key}", log)
    return kept
