"""Making each trained answer follow the very prompt that generation starts from.

Many templates write a turn in one way when they ask for it, and in another once it is there: they open the reasoning
for the model, close it for the model, or move the system prompt. A model that is trained on the second form is served
with a prompt that it has never seen.

- DeepSeek R1 and OLMo 3 Think open the reasoning in the prompt. It is followed by the reasoning, which may be empty.
- Gemma 4 closes the reasoning in the prompt. It is followed by the answer.
- Qwen 3.6 ends the prompt in text that the tokenizer would join to the answer. The two are tokenised apart.
- Qwen 3.6, and Mistral with a system prompt, rewrite a turn once a later one exists. That turn is trained in a copy of
  the conversation that ends there.

Data for a reward model or a classifier stays as the template writes it.
"""

import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

from jaxlora.data.text import reasoning
from jaxlora.data.text.reasoning import Markup
from jaxlora.data.text.spans import Span
from jaxlora.data.text.template import Message, SetupFault, Template
from jaxlora.errors import InputError

Joins = Callable[[str, int], bool]  # Whether a text's tokens up to a place differ from those of that start alone.
_REMEMBERED = 4096


class Prompts:
    """The prompts from which one template has answers generated."""

    def __init__(self, template: Template, joins: Joins) -> None:
        self._template, self.joins = template, joins
        self._kinds: dict[tuple[object, ...], int] = {}
        self._gaps: dict[tuple[int, ...], int | None] = {}  # From a turn's first label to its prompt's end.

    def before(self, messages: list[Message], tools: Any, turn: int) -> str | None:
        """None if the template takes no conversation that ends there."""
        try:
            return self._template.render(self._template.adapted(messages[:turn]), tools, prompt=True) if turn else None
        except SetupFault:
            raise
        except InputError:
            return None

    def followed(self, messages: list[Message], tools: Any, text: str, spans: dict[int, Span]) -> dict[int, Span]:
        """Those of the turns' `spans` whose prompts `text` starts with, token for token.

        Rendering every prompt would take a time that grows with the square of the turns. So a turn is taken to be like
        an earlier one that had the same kinds of message around it.
        """
        kinds = list(map(self._kind, messages))
        before = [0, *itertools.accumulate(kinds, operator.or_)]
        after = [*itertools.accumulate(reversed(kinds), operator.or_, initial=0)][::-1]
        since, found = 0, {}
        if len(self._gaps) > _REMEMBERED:
            self._gaps.clear()
        for turn, message in enumerate(messages):
            if turn in spans:
                start = spans[turn][0]
                key = before[turn], since, kinds[turn - 1], kinds[turn], after[turn + 1], kinds[-1], bool(tools)
                if key not in self._gaps:
                    prompt = self.before(messages, tools, turn)
                    self._gaps[key] = 0 if prompt is None else len(prompt) - start if text.startswith(prompt) else None
                if (gap := self._gaps[key]) is not None and not self.joins(text, start + gap):
                    found[turn] = from_prompt(text, spans[turn], start + gap)
            since = 0 if message["role"] == "user" else since | kinds[turn]
        return found

    def _kind(self, message: Message) -> int:
        content = message["content"]
        has = reasoning.REASONING in message, "</think>" in content, "tool_calls" in message, bool(content.strip())
        return self._kinds.setdefault((message["role"], *has), 1 << len(self._kinds))


def from_prompt(text: str, span: Span, prompt: int) -> Span:
    """`span`, with any space between the prompt and it. A template may not mark that, yet the model must write it."""
    return (prompt, span[1]) if text[prompt : span[0]].isspace() else span


def fitted(markup: Markup, tags: str, turn: str, *, has_reasoning: bool) -> tuple[int, str]:
    """How to make `turn` follow a prompt that ends in `tags`: the characters to take off it, and what to put first."""
    if not tags:
        return 0, ""
    if turn.startswith(tags):
        return len(tags), ""
    own = re.match(rf"\s*({re.escape(markup.start)}\s*)?({re.escape(markup.end)}\s*)?", turn)
    assert own is not None
    reasons = not own[2] and (own[1] or has_reasoning) and markup.end in turn
    if markup.end in tags:
        if reasons:
            raise InputError("The chat template's prompt closes the reasoning, and this answer has some.")
        return own.end() if own[2] else 0, ""
    if own[1]:
        return own.end(1), ""
    return 0, "" if own[2] or reasons else markup.closing
