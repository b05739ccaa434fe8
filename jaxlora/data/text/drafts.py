"""A conversation as a chat template writes it, with the place of each trained turn and whatever was left out."""

import functools
import re
from typing import Any, NamedTuple

from jaxlora.data.limits import TEMPLATE_CHARACTERS
from jaxlora.data.read.values import as_text
from jaxlora.data.text import reasoning
from jaxlora.data.text.conservation import Loss, losses
from jaxlora.data.text.messages import MARKED
from jaxlora.data.text.spans import Span, Spans, marked_spans
from jaxlora.data.text.template import Message, Template
from jaxlora.errors import InputError


class Draft(NamedTuple):
    text: str
    turns: dict[int, Span]  # The characters of each trained turn, by its number among the messages.
    masks: list[Span]  # The characters of masked parts.
    losses: list[Loss]

    def labels(self) -> list[Span]:
        spans = list(self.turns.values())
        for low, high in self.masks:
            sides = (side for start, end in spans for side in ((start, min(end, low)), (max(start, high), end)))
            spans = [(start, end) for start, end in sides if start < end]
        return spans


class Drafter:
    """Writes conversations with one template.

    With `keep`, reasoning is written even where the template leaves it out. Unless `exact`, nothing depends on where
    the turns are, so a conversation whose turns cannot be found is no error.
    """

    def __init__(self, template: Template, control_tokens: re.Pattern[str], *, keep: bool, exact: bool) -> None:
        self.template, self._control, self._keep, self._exact = template, control_tokens, keep, exact

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans(self.template, self._control)

    def drafts(self, messages: list[Message], tools: Any, turns: list[int], *, split: bool) -> list[Draft]:
        """One draft, or with `split` as many as it takes to train the reasoning of each of the `turns` once.

        Many templates write reasoning only in the latest turn, and their models never see it in an earlier one. So
        a turn that loses its reasoning is trained in a copy of the conversation that ends there.
        """
        if not self._keep:
            return [self._draft(messages, tools, turns)]
        drafts: list[Draft] = []
        size = 0
        while True:
            draft = self._draft(messages, tools, turns)
            lost = sorted({loss.turn for loss in draft.losses if loss.kind == "reasoning"})
            earlier = [turn for turn in lost if split and turn < len(messages) - 1]
            if lost != earlier:
                draft = self._restored(messages, tools, turns, [turn for turn in lost if turn not in earlier]) or draft
            if len(earlier) < len(turns) or not earlier:
                kept = {turn: span for turn, span in draft.turns.items() if turn not in earlier}
                drafts.append(draft._replace(turns=kept, losses=[each for each in draft.losses if each.turn in kept]))
            if not earlier:
                return drafts[::-1]
            if (size := size + len(draft.text)) > TEMPLATE_CHARACTERS:
                raise InputError(
                    f"An example for each turn would take more than {TEMPLATE_CHARACTERS:,} characters, which is the "
                    "limit. Split the conversation."
                )
            messages, turns = messages[: earlier[-1] + 1], earlier

    def given(self, messages: list[Message]) -> list[Message]:
        """The messages as the template is to get them."""
        if self._keep and self.template.reasoning_field is None:
            return [reasoning.inlined(message) for message in messages]
        return self.template.adapted(messages)

    def _draft(self, messages: list[Message], tools: Any, turns: list[int]) -> Draft:
        simple = max(map(len, messages)) == 2  # Nothing but roles and contents.
        given = messages if simple else self.given(messages)
        text = as_text(self.template.render(given, tools), "messages")
        if not text:
            raise InputError("The chat template writes nothing for this conversation.")
        for call in () if simple else (call for message in messages for call in message.get("tool_calls", ())):
            if call["function"]["name"] not in text:
                raise InputError("The chat template leaves tool calls out. Pass a chat_template that writes them.")
        spans = self._find(given, tools, turns, text, simple)
        masked = not simple and self._exact and any(MARKED in messages[turn] for turn in turns)
        masks = self._masks(messages, tools, text) if masked else []
        return Draft(text, spans, masks, _losses(messages, text, spans))

    def _find(self, given: list[Message], tools: Any, turns: list[int], text: str, simple: bool) -> dict[int, Span]:
        if self._exact or self._keep or not simple or any(map(reasoning.has_reasoning, given)):
            try:
                return dict(zip(turns, self._spans.find(given, tools, turns, text), strict=True))
            except InputError:
                if self._exact:
                    raise
        return dict.fromkeys(turns, (0, len(text)))

    def _masks(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        marked = self.template.render(self.given([message | message.get(MARKED, {}) for message in messages]), tools)
        if (masks := marked_spans(marked, text)) is None:
            raise InputError(
                "The chat template rewrites a message that has a masked part, so the part cannot be found. Give it a "
                "message of its own with 'weight': 0."
            )
        # A token holds the space before its word, so a space that stayed a label would make the word one.
        return [(start - (text[start - 1 : start] == " "), end) for start, end in masks]

    def _restored(self, messages: list[Message], tools: Any, turns: list[int], lost: list[int]) -> Draft | None:
        """A draft in which the reasoning of the `lost` turns is put at their starts, behind the template's back."""
        blocks, bare = {}, list(messages)
        for turn in lost:
            if MARKED not in messages[turn]:
                blocks[turn], bare[turn] = reasoning.taken_out(messages[turn])
        text, spans, masks, _ = self._draft(bare, tools, turns)
        for turn, block in blocks.items():
            if not spans[turn][0] or not (place := reasoning.placed(block, text, *spans[turn])):
                return None
            start, end, block = place
            text, growth = text[:start] + block + text[end:], len(block) - (end - start)
            spans = {each: (a + growth * (a > start), b + growth * (b > start)) for each, (a, b) in spans.items()}
            masks = [(a + growth, b + growth) if b > start else (a, b) for a, b in masks]
        return Draft(text, spans, masks, _losses(messages, text, spans))


def _losses(messages: list[Message], text: str, spans: dict[int, Span]) -> list[Loss]:
    found = []
    for turn, (start, end) in spans.items():
        message = messages[turn]
        if len(message) > 2 or text.find(message["content"], start, end) < 0:
            found += losses(turn, message, text[start:end])
    return found
