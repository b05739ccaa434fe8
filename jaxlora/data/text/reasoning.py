"""An assistant's reasoning, which a message holds in a field of its own or between <think> tags in its content."""

import re
from collections.abc import Iterable
from typing import Any

from jaxlora.data.text.markup import THINK, Markup

REASONING = "reasoning_content"  # The field's name here. A template is given it under the name that it reads.
FIELDS = (REASONING, "reasoning", "thinking")
TAG = re.compile("</?think>")


def has_reasoning(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and (bool(_separate(message)) or "</think>" in message["content"])


def _separate(message: dict[str, Any]) -> str:
    text = message.get(REASONING)
    return text if message["role"] == "assistant" and isinstance(text, str) and text.strip() else ""


def texts(message: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The stretches of a message's reasoning and those of its answer, without the tags."""
    thought, tag, answer = message["content"].rpartition("</think>")
    return [*TAG.split(_separate(message)), *TAG.split(thought)], TAG.split(answer) if tag else [answer]


def renamed(message: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """`message` with its reasoning in each of the fields `names`, and in no other."""
    return _without_field(message) | dict.fromkeys(names, text) if (text := _separate(message)) else message


def inlined(message: dict[str, Any]) -> dict[str, Any]:
    """`message` with its reasoning at the start of its content."""
    if not (text := _separate(message)):
        return message
    block = text if THINK.end in text else THINK.around(text.strip())
    return _without_field(message) | {"content": block + message["content"]}


def separated(message: dict[str, Any]) -> dict[str, Any]:
    """`message` with the reasoning that its content starts with in the field, for a template that has other tags."""
    if message["role"] != "assistant" or _separate(message):
        return message
    thought, answer = THINK.split(message["content"])
    return message if thought is None or answer is None else message | {REASONING: thought, "content": answer}


def taken_out(message: dict[str, Any], markup: Markup) -> tuple[str, dict[str, Any]]:
    """All of a message's reasoning between the tags of `markup`, and the message without it."""
    message = inlined(message)
    content = message["content"]
    answer = content.rpartition("</think>")[2].lstrip()
    block = content[: len(content) - len(answer)].lstrip()
    if markup.end != THINK.end:
        block = markup.around(TAG.sub("", block).strip())
    return block if markup.start in block else markup.opening + block, message | {"content": answer}


def placed(block: str, text: str, start: int, end: int, markup: Markup) -> tuple[int, int, str] | None:
    """Which characters of `text` to replace, and with what, so that the answer text[start:end] opens with `block`.

    None if the header of the answer has already closed the reasoning, as it does where thinking is switched off.
    """
    if markup.end in (tags := markup.tags_before(text, start)):
        return None
    if markup.lead and text.startswith(markup.lead, start):
        return start, start + len(markup.lead), block
    start = end - len(text[start:end].lstrip())
    if tags:
        block = block.removeprefix(markup.start).lstrip()
    empty = re.compile(rf"({re.escape(markup.start)})?\s*{re.escape(markup.end)}\s*").match(text, start, end)
    return start, empty.end() if empty else start, block


def _without_field(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != REASONING}
