"""Checking that what a turn says is in what the chat template wrote for it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxlora.data.text import reasoning
from jaxlora.data.text.template import Message

_LAYOUT = re.compile(r"\\[nrt]|[\s\\]")  # Templates trim, wrap and escape text, and that loses none of it.


class Loss(NamedTuple):
    turn: int
    kind: str  # "reasoning", "text" or "tool call"
    text: str


def losses(turn: int, message: Message, written: str) -> list[Loss]:
    """What `message` says that is not in `written`."""
    thoughts, words = reasoning.texts(message)
    wanted: list[tuple[str, Any]] = [("reasoning", text) for text in thoughts] + [("text", text) for text in words]
    for call in message.get("tool_calls", ()):
        wanted += [("tool call", leaf) for leaf in (call["function"]["name"], *_leaves(call["function"]["arguments"]))]
    # Each stretch of `written` vouches for one piece only, or an answer could stand in for the reasoning that it
    # repeats. The longest pieces choose first, since a short one may also be found inside them.
    order = {"tool call": 0, "text": 1, "reasoning": 2}
    wanted.sort(key=lambda each: (-len(str(each[1]).strip()), order[each[0]]))
    lost = []
    for kind, value in wanted:
        if (rest := _without(value, written)) is None:
            lost.append(Loss(turn, kind, str(value).strip()))
        else:
            written = rest
    return lost


def holds(written: str, text: str) -> bool:
    return _without(text, written) is not None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield key
            yield from _leaves(each)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif value is not None:
        yield value


def _spellings(value: Any) -> Iterator[str]:
    yield (text := str(value).strip())
    if isinstance(value, str):
        yield from (json.dumps(text, ensure_ascii=escape)[1:-1] for escape in (False, True))
        yield repr(text)[1:-1]
    elif isinstance(value, int | float):
        yield json.dumps(value)


def _without(value: Any, written: str) -> str | None:
    """`written` with one spelling of `value` taken out, or None if it holds none."""
    if not str(value).strip():
        return written
    for spelling in _spellings(value):
        if spelling in written:
            return written.replace(spelling, "\0", 1)
    bare = _LAYOUT.sub("", written)
    for spelling in (_LAYOUT.sub("", each) for each in _spellings(value)):
        if spelling in bare:
            return bare.replace(spelling, "\0", 1)
    return None
