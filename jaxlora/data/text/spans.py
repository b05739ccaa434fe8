"""Finding the assistant's turns in a rendered conversation.

Rendering ever longer prefixes is not enough: Qwen 3 rewrites a turn once a later question exists, and Mistral moves
the system prompt to the last question. So the whole conversation is rendered again with a placeholder for each
answer. What surrounds the placeholders is then found in the real text, and the answers are what lies between.
"""

import functools
import re
from typing import Any

from jaxlora.data.read.values import common_start
from jaxlora.data.text.reasoning import shared_header
from jaxlora.data.text.template import CLOSE, OPEN, Message, SetupFault, Template
from jaxlora.errors import InputError

Span = tuple[int, int]
_HOLE = "\ufdd2answer\ufdd2"
_QUESTION = "\ufdd2question\ufdd2"


class TurnsNotFound(InputError):
    """What a template wrote cannot be divided among the messages."""


def marked_spans(marked: str, text: str) -> list[Span] | None:
    """The ranges of `text` that `marked` has between OPEN and CLOSE, or None unless it is `text` with such marks."""
    blocks = list(re.finditer(f"{OPEN}[^{CLOSE}]*{CLOSE}", marked))
    if len(marked) != len(text) + 2 * len(blocks) or marked.replace(OPEN, "").replace(CLOSE, "") != text:
        return None
    return [(block.start() - 2 * count, block.end() - 2 * count - 2) for count, block in enumerate(blocks)]


class Spans:
    """A span starts after the header that generation starts from, and takes in the token that ends the turn."""

    def __init__(self, template: Template, control_tokens: re.Pattern[str]) -> None:
        self._template, self._control = template, control_tokens
        try:
            written = template.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "86420"}])
        except InputError:
            return
        if "86420" not in written:
            raise SetupFault(f"The chat template from {template.origin} does not write an answer's text. Pass another.")

    def find(self, messages: list[Message], tools: Any, turns: list[int], text: str) -> list[Span]:
        """The character ranges in `text`, the rendered `messages`, of the assistant's messages numbered `turns`."""
        if not turns:
            return []
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._by_marks(messages, tools, text)
        if len(spans) != len(answers):
            if turns == [len(messages) - 1] and (last := self._by_prefixes(messages, tools, turns, text)):
                return last
            spans = self._by_holes(messages, tools, answers, text)
        if spans:
            by_turn = dict(zip(answers, spans, strict=True))
            return [by_turn[turn] for turn in turns]
        if spans := self._by_prefixes(messages, tools, turns, text, any_tags=True):
            return spans
        if turns == [len(messages) - 1] and (spans := self._by_last_hole(messages, tools, text)):
            return spans
        raise TurnsNotFound(
            "The assistant's turns cannot be told from the rest of what the chat template writes. Pass a "
            "chat_template that puts each answer in a {% generation %} block, or train on everything with labels='all'."
        )

    def _by_prefixes(
        self, messages: list[Message], tools: Any, turns: list[int], text: str, *, any_tags: bool = False
    ) -> list[Span]:
        """Sound whenever each shorter conversation is a prefix of the text, or with `any_tags` is so up to its tags."""
        spans = []
        for turn in turns:
            try:
                before = self._template.render(messages[:turn], tools, prompt=True)
                through = text if turn == len(messages) - 1 else self._template.render(messages[: turn + 1], tools)
            except InputError:
                return []
            if any_tags and not through.startswith(before):
                before = before.removesuffix(self._template.markup.tags_before(before))
            if not (text.startswith(through) and through.startswith(before) and len(through) > len(before)):
                return []
            spans.append((len(before), len(through)))
        return spans

    def _by_marks(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        if not self._template.marks_answers:
            return []
        return marked_spans(self._template.render(messages, tools, marks=True), text) or []

    def _by_holes(self, messages: list[Message], tools: Any, answers: list[int], text: str) -> list[Span]:
        hole = {"role": "assistant", "content": _HOLE}
        try:
            leads, tail = self._edges
            gaps = self._template.render([hole if m["role"] == "assistant" else m for m in messages], tools).split(
                _HOLE
            )
        except (InputError, ValueError):
            return []
        # Some templates write a tool's result inside the turn that called it, so it goes when that turn does.
        results = [message["content"].strip() for message in messages if message["role"] == "tool"]
        if len(gaps) != len(answers) + 1 or any(each in text and each not in "".join(gaps) for each in results):
            return []
        for index, gap in enumerate(gaps):
            gap = gap.removeprefix(tail) if index else gap
            if index < len(answers):
                gap = gap.removesuffix(next((lead for lead in leads if gap.endswith(lead)), ""))
            gaps[index] = gap
        if answers[-1] == len(messages) - 1:
            gaps[-1] = ""
        if not (text.startswith(gaps[0]) and text.endswith(gaps[-1])):
            return []

        spans, start = [], len(gaps[0])
        for turn, gap in zip(answers[:-1], gaps[1:-1], strict=True):
            # An answer may quote the very text that follows it, so the search starts past the answer's own words.
            own = messages[turn]["content"].strip()
            found = text.find(own, start, start + len(own) + len(leads[0]) + 2)
            end = text.find(gap, start if found < 0 else found + len(own))
            if end < 0:
                return []
            spans.append((start, end))
            start = end + len(gap)
        end = len(text) - len(gaps[-1])
        return [*spans, (start, end)] if start <= end else []

    def _by_last_hole(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """For a template that needs the earlier turns as they are, such as the call before a tool's result."""
        try:
            leads, _ = self._edges
            holed = self._template.render([*messages[:-1], {"role": "assistant", "content": _HOLE}], tools)
        except (InputError, ValueError):
            return []
        before = holed.partition(_HOLE)[0]
        before = before.removesuffix(next((lead for lead in leads if before.endswith(lead)), ""))
        return [(len(before), len(text))] if _HOLE in holed and text.startswith(before) else []

    @functools.cached_property
    def _edges(self) -> tuple[list[str], str]:
        """What the template writes as part of a turn: before its content, longest form first, and after it."""
        exchange = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _HOLE}]
        header = self._template.render(exchange[:1], prompt=True).rpartition(_QUESTION)[2]
        _, early, after, late, ending = re.split(f"{_QUESTION}|{_HOLE}", self._template.render(exchange * 2))
        leads = [between[len(shared_header([between, header])) :] for between in (early, late)]
        tail = common_start([after, ending])
        if token := self._control.search(after):
            rest = tail[token.end() :]
            if len(tail) >= token.end() or (self._control.search(ending) and not after[: token.start()].strip()):
                tail = after[: token.end() + len(rest) - len(rest.lstrip())]
            else:
                tail = tail[: token.start()]
        return sorted(leads, key=len, reverse=True), tail
