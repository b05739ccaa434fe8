"""OpenAI and ShareGPT messages, in the one form that chat templates expect."""

import re
from typing import Any, NamedTuple

from jaxlora.data.events import Log
from jaxlora.data.images.marks import SLOT
from jaxlora.data.limits import MESSAGES
from jaxlora.data.read.unread import report_keys
from jaxlora.data.read.values import as_list, as_number, as_text, describe, field_name, from_json
from jaxlora.data.text.reasoning import FIELDS, REASONING, TAG
from jaxlora.data.text.template import CLOSE, OPEN, Message
from jaxlora.data.text.tool_calls import read_calls
from jaxlora.errors import InputError, suggest

# In a message with masked parts, this key holds its texts again, with OPEN and CLOSE around those parts.
MARKED = "masked parts"
# Until images are placed, this key has for each SLOT in the content its image, its number in the record, or None.
IMAGES = "image parts"
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_path")
MASK_ADVICE = "To leave a turn out of training, give it 'weight': 0; otherwise remove the key."

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_KEYS = {"from": "role", "speaker": "role", "value": "content", "text": "content"}
# Other trainers' ways to say whether a turn is trained, each with the value that says yes.
_SWITCHES = {
    **dict.fromkeys(["train", "training", "trainable", "loss", "loss_weight", "loss_mask", "step_loss_mask"], True),
    "masked": False,
}
_TRUTH = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
_PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text"], "content"),
    **dict.fromkeys(["reasoning", "thinking", "reasoning_text", "reasoning_content"], REASONING),
    **dict.fromkeys(["tool_call", "tool_use", "function_call"], "tool_calls"),
}
_WRAPPED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class _Part(NamedTuple):
    key: str  # The key of the message that it belongs under.
    value: Any
    trained: bool
    images: tuple[Any, ...] = ()


def read_messages(value: Any, field: str, log: Log) -> list[Message]:
    """One message or a list of them. A message that is not to be trained on keeps `weight: 0`."""
    value = from_json(value, field)
    items = [value] if isinstance(value, dict) else as_list(value, field)
    if len(items) > MESSAGES:
        raise InputError(f"The field {field!r} has {len(items):,} messages; the limit is {MESSAGES:,}. Split it.")
    return [_message(item, f"{field}[{index}]", log) for index, item in enumerate(items)]


def _message(item: Any, field: str, log: Log) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"The field {field!r} must be an object with a role and content, not {describe(item)}.")
    if len(item) == 2 and item.get("role") in ("user", "assistant", "system") and type(item.get("content")) is str:
        return {"role": item["role"], "content": as_text(item["content"], f"{field}.content")}

    message = _by_name(item, field)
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
    if len(message) == 2 and role != "function_call" and type(message.get("content")) is str:
        return {"role": message["role"], "content": as_text(message["content"], f"{field}.content")}

    answer, trained = message["role"] == "assistant", _trained(message, field)
    if trained and not answer:
        log.warn(
            f"{log.where}: {field} is marked to be trained, and only the assistant's turns are. To train on every "
            "token, pass labels='all' (--labels all).",
            "trained question",
        )
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call" and not calls:
        message["content"], calls = _words_and_calls(message.get("content"))
    parts = _reasoning(message, field) if answer else []
    if message.get("content") is not None:
        parts += _content(message["content"], f"{field}.content", answer, log)
    elif not calls and not parts:
        raise InputError(f"The field '{field}.content' is missing or null. Give the message its text.")
    if calls:
        parts.append(_Part("tool_calls", read_calls(calls, f"{field}.tool_calls", log), True))
    message |= _joined(parts)
    if images := [source for part in parts for source in part.images]:
        message[IMAGES] = images
    if trained is False or (parts and not any(part.trained for part in parts)):
        return message | {"weight": 0}
    if answer and not all(part.trained for part in parts):
        message[MARKED] = _marked(parts, field)
    return message


def _by_name(item: dict[Any, Any], field: str) -> dict[str, Any]:
    # Arrow fills absent keys with null, and templates test for a key's presence.
    named: dict[str, Any] = {}
    for key, value in item.items():
        if value is not None and named.setdefault(field_name(key), value) not in (value,):
            raise InputError(f"The field {field!r} has two keys named {field_name(key)!r}. Keep one.")
    return named


def _trained(item: dict[str, Any], field: str) -> bool | None:
    """Whether a message or a part says that it is trained, or None if it does not say. The keys read are removed."""
    votes = []
    if "weight" in item:
        if (weight := as_number(item.pop("weight"), f"{field}.weight")) not in (0, 1):
            raise InputError(f"The field '{field}.weight' is {weight}; it must be 0 (do not train on this) or 1.")
        votes.append(weight == 1)
    for key in item.keys() & _SWITCHES:
        if isinstance(item[key], str | int | float) and (word := str(item[key]).strip().lower()) in _TRUTH:
            votes.append(_TRUTH[word] == _SWITCHES[key])
            del item[key]
    return all(votes) if votes else None


def _words_and_calls(value: Any) -> tuple[str | None, Any]:
    """Split a ShareGPT function_call turn, whose JSON may follow reasoning or be wrapped in tags."""
    if not isinstance(value, str) or value.lstrip().startswith(("{", "[")):
        return None, value
    thought, tag, rest = value.partition("</think>") if "</think>" in value else ("", "", value)
    if calls := _WRAPPED_CALL.findall(rest):
        return (thought + tag + _WRAPPED_CALL.sub("", rest)).rstrip(), calls
    start = found.start() if (found := re.search(r"(\[\s*)?\{", rest)) else 0
    return (thought + tag + rest[:start]).rstrip() or None, rest[start:]


def _reasoning(message: Message, field: str) -> list[_Part]:
    """Take the reasoning out of `message`, whichever of its names it has."""
    keys = [key for key in FIELDS if isinstance(message.get(key), str) and message[key].strip()]
    texts = [as_text(message.pop(key), f"{field}.{key}") for key in keys]
    if len({text.strip() for text in texts}) > 1:
        raise InputError(f"The field {field!r} has different reasoning in {' and '.join(map(repr, keys))}. Keep one.")
    return [_Part(REASONING, text, True) for text in texts[:1]]


def _content(value: Any, field: str, answer: bool, log: Log) -> list[_Part]:
    if isinstance(value, list):
        return [_part(part, f"{field}[{index}]", answer, log) for index, part in enumerate(value)]
    return [_Part("content", as_text(value, field), True)]


def _part(item: Any, field: str, answer: bool, log: Log) -> _Part:
    if not isinstance(item, dict):
        return _Part("content", as_text(item, field), True)
    part = _by_name(item, field)
    kind = field_name(part.pop("type", "") or next((name for name in _IMAGE_PARTS if name in part), "text"))
    if kind in _IMAGE_PARTS and not answer:
        source = next(filter(None, map(part.get, (*_IMAGE_PARTS, "url", "path", "base64", "source", "value"))), None)
        return _Part("content", SLOT, True, (part.get("index") if source is None else source,))
    if (key := _PARTS.get(kind)) is None or (key != "content" and not answer):
        raise InputError(
            f"The field {field!r} is of type {describe(kind)}; only text can be trained, with the assistant's "
            "reasoning and tool calls, and the user's images. Remove the part."
        )
    trained = _trained(part, field) is not False
    holder = next((name for name in ("text", "value", "content", kind, *FIELDS) if name in part), None)
    if key == "tool_calls" and holder is None:
        return _Part(key, read_calls(part, field, log), trained)
    if holder is None:
        raise InputError(f"The field {field!r} has no text. Give it under 'text' or 'value'.")
    value = part.pop(holder)
    report_keys(log, part, field, "a part", MASK_ADVICE.replace("turn", "part"))
    if key == "tool_calls":
        return _Part(key, read_calls(value, f"{field}.{holder}", log), trained)
    # Mistral's reasoning is itself a list of text parts.
    inner = _content(value, f"{field}.{holder}", False, log)
    return _Part(key, "".join(each.value for each in inner), trained and all(each.trained for each in inner))


def _joined(parts: list[_Part]) -> Message:
    message: Message = {"content": ""}
    for key in dict.fromkeys(part.key for part in parts):
        values = [part.value for part in parts if part.key == key]
        message[key] = [call for calls in values for call in calls] if key == "tool_calls" else "".join(values)
    return message


def _marked(parts: list[_Part], field: str) -> Message:
    if any(part.key == "tool_calls" and not part.trained for part in parts):
        raise InputError(f"The field {field!r} masks a tool call alone. Give the call a message of its own.")

    def mark(text: str) -> str:
        # A template may trim a text or split it at its tags, so the marks go inside both.
        pieces = re.split(f"({TAG.pattern})", text)
        pieces[::2] = [p.replace(core, OPEN + core + CLOSE, 1) if (core := p.strip()) else p for p in pieces[::2]]
        return "".join(pieces)

    return _joined([part if part.trained else part._replace(value=mark(part.value)) for part in parts])
