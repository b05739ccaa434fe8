"""OpenAI and ShareGPT messages, in the one form that chat templates expect."""

from typing import Any

from jaxlora.data.limits import MESSAGES
from jaxlora.data.template import Message
from jaxlora.data.values import as_list, as_number, as_text, describe, field_name, from_json
from jaxlora.errors import InputError, suggest

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_KEYS = {"from": "role", "speaker": "role", "value": "content", "text": "content"}


def read_messages(value: Any, field: str) -> list[Message]:
    """One message or a list of them. A message that is not to be trained on keeps `weight: 0`."""
    value = from_json(value, field)
    items = [value] if isinstance(value, dict) else as_list(value, field)
    if len(items) > MESSAGES:
        raise InputError(f"The field {field!r} has {len(items):,} messages; the limit is {MESSAGES:,}. Split it.")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(items)]


def tool_name(tool: Any) -> str:
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"Each of the tools must be an object with a function's name, not {describe(tool)}.")
    return function["name"]


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"The field {field!r} must be an object with a role and content, not {describe(item)}.")
    if len(item) == 2 and item.get("role") in ("user", "assistant", "system") and type(item.get("content")) is str:
        return {"role": item["role"], "content": as_text(item["content"], f"{field}.content")}

    # Arrow fills absent keys with null, and templates test for a key's presence.
    message = {field_name(key): value for key, value in item.items() if value is not None}
    for alias, key in _KEYS.items():
        if alias in message and key not in message:
            message[key] = message.pop(alias)
    if "role" not in message:
        raise InputError(f"The field {field!r} has no role. Add one: system, user, assistant or tool.")
    role = field_name(message["role"])
    if role not in _ROLES:
        raise InputError(
            f"The field '{field}.role' is {describe(message['role'])}; use system, user, assistant or tool."
            + suggest(role, _ROLES)
        )
    message["role"] = _ROLES[role]

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        calls = calls or message.pop("content", None)
    if calls:
        calls = from_json(calls, f"{field}.tool_calls")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    elif "content" not in message:
        raise InputError(f"The field '{field}.content' is missing or null. Give the message its text.")
    message["content"] = _content(message.get("content", ""), f"{field}.content")

    weight = as_number(message.pop("weight", 1), f"{field}.weight")
    if weight not in (0, 1):
        raise InputError(f"The field '{field}.weight' is {weight}; it must be 0 (do not train on this message) or 1.")
    return message if weight else message | {"weight": 0}


def _content(value: Any, field: str) -> str:
    if not isinstance(value, list):
        return as_text(value, field)
    texts = []
    for index, part in enumerate(value):
        if isinstance(part, dict):
            if (kind := part.get("type") or "text") not in ("text", "input_text", "output_text"):
                raise InputError(f"The field '{field}[{index}]' is of type {describe(kind)}; only text can be trained.")
            part = part.get("text")
        texts.append(as_text(part, f"{field}[{index}].text"))
    return "".join(texts)


def _call(call: Any, field: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"The field {field!r} must be an object with a function's name and arguments.")
    # OpenAI stores the arguments as JSON text, which a template would encode a second time.
    arguments = from_json(function.get("arguments") or {}, f"{field}.arguments")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
