"""An assistant's reasoning, which a message holds in a field of its own or between <think> tags in its content."""

import re
from collections.abc import Iterable
from typing import Any

REASONING = "reasoning_content"  # The field's name here. A template is given it under the name that it reads.
FIELDS = (REASONING, "reasoning", "thinking")
TAG = re.compile("</?think>")
_EMPTY = re.compile(r"(<think>)?\s*</think>\s*")
_NEAR = 40  # Characters before an answer in which a tag can belong to its header.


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
    block = text if "</think>" in text else f"<think>\n{text.strip()}\n</think>\n\n"
    return _without_field(message) | {"content": block + message["content"]}


def taken_out(message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """All of a message's reasoning between its tags, and the message without it."""
    message = inlined(message)
    content = message["content"]
    answer = content.rpartition("</think>")[2].lstrip()
    block = content[: len(content) - len(answer)].lstrip()
    return block if "<think>" in block else f"<think>\n{block}", message | {"content": answer}


def placed(block: str, text: str, start: int, end: int) -> tuple[int, int, str] | None:
    """Which characters of `text` to replace, and with what, so that the answer text[start:end] opens with `block`.

    None if the header of the answer has already closed the reasoning, as it does where thinking is switched off.
    """
    header = text[max(start - _NEAR, 0) : start].rstrip()
    if header.endswith("</think>"):
        return None
    start = end - len(text[start:end].lstrip())
    if header.endswith("<think>"):
        block = block.removeprefix("<think>").lstrip()
    return start, empty.end() if (empty := _EMPTY.match(text, start, end)) else start, block


def _without_field(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != REASONING}
