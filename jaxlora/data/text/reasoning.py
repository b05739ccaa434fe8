"""An assistant's reasoning: the tags with which a template marks it, and where a message holds it.

Qwen 3 writes reasoning only in the latest turns, and DeepSeek R1 in none. Such reasoning is trained in a copy of the
conversation that ends with its turn, or is put back in place where there are no copies. If the template leaves it out
even there, it goes at the start of the answer. A template with tags of its own, such as gpt-oss's or Gemma 4's, gets
those even if the data has <think> tags.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxlora.data.read.values import common_start

_ANY_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_BEGUN_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")
_NEAR = 80  # Characters before an answer in which a tag can belong to its header.
REASONING = "reasoning_content"  # The field's name here. A template is given it under the name that it reads.
FIELDS = (REASONING, "reasoning", "thinking")
TAG = re.compile("</?think>")


class Markup(NamedTuple):
    """A turn is `opening`, its reasoning, `closing` and its answer, or else `lead` and its answer."""

    opening: str
    closing: str
    lead: str = ""

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        """The tag at which reasoning ends. In a format with channels, the header of the answer follows it."""
        return found[0] if (found := _ANY_TAG.search(self.closing)) else self.closing.strip()

    def around(self, thought: str) -> str:
        return self.opening + thought + self.closing

    def tags_before(self, text: str, place: int | None = None) -> str:
        """The opening, the closing or the empty pair of them that `text` has just before `place`, if any."""
        place = len(text) if place is None else place
        start, end = re.escape(self.start), re.escape(self.end)
        # A channel's closing also ends other messages, so it counts only after its opening.
        pattern = rf"{start}\s*({end}\s*)?\Z" + ("" if self.lead else rf"|{end}\s*\Z")
        return found[0] if (found := re.search(pattern, text[max(place - _NEAR, 0) : place])) else ""

    def split(self, text: str, *, is_open: bool = False) -> tuple[str | None, str | None]:
        """The reasoning that a turn starts with, and the rest. One is None if it has not begun."""
        bare = text.lstrip()
        if not (is_open or bare.startswith((self.start, self.end))):
            return None, text.removeprefix(self.lead)
        thought, tag, rest = bare.removeprefix(self.start).partition(self.end)
        if not tag:
            return thought.strip(), None
        header = self.closing.partition(self.end)[2].removesuffix(self.lead).strip()
        if (header + self.lead).startswith(rest := rest.lstrip()):
            return thought.strip(), ""
        return thought.strip(), rest.removeprefix(header).removeprefix(self.lead)

    def may_become_a_tag(self, text: str) -> bool:
        """Whether the start of a turn is too short to tell if it has reasoning."""
        return any(tag.startswith(text.lstrip()) for tag in (self.start, self.end, self.lead.strip()))


THINK = Markup("<think>\n", "\n</think>\n\n")
# A template may show these in no conversation that can be made up, since it only removes them.
PAIRS = (THINK, Markup("<|channel>thought\n", "\n<channel|>"))


def shared_header(texts: list[str]) -> str:
    """What `texts` start with, short of a tag that they go on to spell differently."""
    common = common_start(texts)
    return common if common in texts else _BEGUN_TAG.sub("", common)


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
