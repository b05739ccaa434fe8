"""A conversation as a chat template writes it, with the place of each trained turn and whatever was left out."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxlora.data.limits import TEMPLATE_CHARACTERS
from jaxlora.data.read.values import as_text, common_start
from jaxlora.data.text import reasoning
from jaxlora.data.text.messages import MARKED
from jaxlora.data.text.prompted import Joins, Prompts, fitted, from_prompt
from jaxlora.data.text.reasoning import THINK
from jaxlora.data.text.spans import Span, Spans, TurnsNotFound, marked_spans
from jaxlora.data.text.template import Message, Template
from jaxlora.errors import InputError

_KEPT = frozenset({"kept_reasoning"})
_LAYOUT = re.compile(r"\\[nrt]|[\s\\]")  # Templates trim, wrap and escape text, and that loses none of it.


class Loss(NamedTuple):
    turn: int
    kind: str  # "reasoning", "text" or "tool call"
    text: str


class Draft(NamedTuple):
    text: str
    turns: dict[int, Span]  # The characters of each trained turn, by its number among the messages.
    masks: list[Span]  # The characters of masked parts.
    losses: list[Loss]
    cut: int = 0  # If not 0, the end of the last answer's prompt, which a token would otherwise run over.
    changes: frozenset[str] = frozenset()  # The events for what was not left as the template writes it.

    def labels(self) -> list[Span]:
        spans = list(self.turns.values())
        for low, high in self.masks:
            sides = (side for start, end in spans for side in ((start, min(end, low)), (max(start, high), end)))
            spans = [(start, end) for start, end in sides if start < end]
        return spans


class Drafter:
    """Writes conversations with one template.

    With `keep`, reasoning is written even where the template leaves it out. With `joins`, answers follow the prompts
    that generation starts from. Unless `exact`, a conversation whose turns cannot be found is no error.
    """

    def __init__(
        self, template: Template, control_tokens: re.Pattern[str], *, keep: bool, exact: bool, joins: Joins | None
    ) -> None:
        self.template, self._control, self._keep, self._exact = template, control_tokens, keep, exact
        self._prompts = Prompts(template, joins) if joins else None

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans(self.template, self._control)

    def drafts(self, messages: list[Message], tools: Any, turns: list[int], *, split: bool) -> list[Draft]:
        """One draft, or with `split` as many as it takes to train each of the `turns` once, as it is generated.

        Many templates write a turn in another way once a later one exists, and above all drop its reasoning. Such a
        turn is trained in a copy of the conversation that ends there.
        """
        drafts: list[Draft] = []
        size = 0
        while True:
            draft = self._latest(messages, tools, turns, split)
            earlier = [turn for turn in turns if turn not in draft.turns]
            if draft.turns or not earlier:
                drafts.append(draft)
            if not earlier:
                return drafts[::-1]
            if (size := size + len(draft.text)) > TEMPLATE_CHARACTERS:
                raise InputError(
                    f"A copy for each turn would take more than {TEMPLATE_CHARACTERS:,} characters, which is the "
                    "limit. Split the conversation."
                )
            messages, turns = messages[: earlier[-1] + 1], earlier

    def _latest(self, messages: list[Message], tools: Any, turns: list[int], split: bool) -> Draft:
        """The whole conversation. With `split`, its turns are only those that it can train as they are generated."""
        final = len(messages) - 1
        try:
            draft = self._draft(messages, tools, turns)
        except TurnsNotFound:
            if not split or turns == [final]:
                raise
            draft = self._draft(messages, tools, turns := [final] if final in turns else [])
        lost = {loss.turn for loss in draft.losses if loss.kind == "reasoning"} if self._keep else set()
        apart = lost - {final} if split else set()
        if lost - apart:
            draft = self._restored(messages, tools, turns, sorted(lost - apart)) or draft
        if self._prompts and final in turns:
            draft = self._after_prompt(self._prompts, draft, messages, tools, split)
        if self._prompts and split and (others := {turn: x for turn, x in draft.turns.items() if turn != final}):
            followed = self._prompts.followed(messages, tools, draft.text, others)
            apart |= others.keys() - followed.keys()
            draft = _with_spans(draft, followed)
        kept = {turn: span for turn, span in draft.turns.items() if turn not in apart}
        return draft._replace(turns=kept, losses=[each for each in draft.losses if each.turn in kept])

    def _after_prompt(self, prompts: Prompts, draft: Draft, messages: list[Message], tools: Any, split: bool) -> Draft:
        """`draft`, with the prompt of its last turn in place of all that comes before that turn."""
        final, text, markup = len(messages) - 1, draft.text, self.template.markup
        start, end = draft.turns[final]
        if not start or (prompt := prompts.before(messages, tools, final)) is None:
            return draft
        if not text.startswith(prompt):
            tags = markup.tags_before(prompt)
            context = prompt.removesuffix(tags)
            start = len(context) if text.startswith(context) else start - len(markup.tags_before(text, start))
            same = len(common_start([text, context]))
            turns = {turn: span for turn, span in draft.turns.items() if turn != final and span[1] <= same}
            if not split and len(turns) < len(draft.turns) - 1:  # The earlier answers can be trained nowhere else.
                prompt, turns, same = text[:start] + tags, dict(draft.turns), start
            taken, added = fitted(markup, tags, text[start:end], has_reasoning=reasoning.has_reasoning(messages[final]))
            text = prompt + added + text[start + taken :]
            growth = len(text) - len(draft.text)
            masks = [(a, b) for a, b in draft.masks if b <= same]
            masks += [(a + growth, b + growth) for a, b in draft.masks if b > start + taken]
            turns[final] = len(prompt), end + growth
            changes = draft.changes | ({"reprompted"} if text != draft.text else set())
            draft = Draft(text, turns, masks, draft.losses, 0, changes)
        draft = _with_spans(draft, {final: from_prompt(text, draft.turns[final], len(prompt))})
        if prompts.joins(text, len(prompt)):
            return draft._replace(cut=len(prompt), changes=draft.changes | {"reprompted"})
        return draft

    def given(self, messages: list[Message]) -> list[Message]:
        """The messages as the template is to get them."""
        template = self.template
        if self._keep and template.markup.end != THINK.end:
            messages = list(map(reasoning.separated, messages))
        elif self._keep and template.reasoning_field is None:
            return list(map(reasoning.inlined, messages))
        return template.adapted(messages)

    def _draft(self, messages: list[Message], tools: Any, turns: list[int], *, locate: bool = False) -> Draft:
        simple = max(map(len, messages)) == 2  # Nothing but roles and contents.
        reasons = any(map(reasoning.has_reasoning, messages))
        given = messages if simple and not reasons else self.given(messages)
        text = as_text(self.template.render(given, tools), "messages")
        if not text:
            raise InputError("The chat template writes nothing for this conversation.")
        for call in () if simple else (call for message in messages for call in message.get("tool_calls", ())):
            if call["function"]["name"] not in text:
                raise InputError("The chat template leaves tool calls out. Pass a chat_template that writes them.")
        spans = self._find(given, tools, turns, text, locate or reasons or not simple)
        masked = not simple and self._exact and any(MARKED in messages[turn] for turn in turns)
        masks = self._masks(messages, tools, text) if masked else []
        is_moved = reasons and self._keep and given != self.template.adapted(messages)
        return Draft(text, spans, masks, _losses(messages, text, spans), 0, _KEPT if is_moved else frozenset())

    def _find(self, given: list[Message], tools: Any, turns: list[int], text: str, locate: bool) -> dict[int, Span]:
        if self._exact or self._prompts or locate:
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
        blocks, bare, markup = {}, list(messages), self.template.markup
        for turn in lost:
            if MARKED not in messages[turn]:
                blocks[turn], bare[turn] = reasoning.taken_out(messages[turn], markup)
        text, spans, masks, *_ = self._draft(bare, tools, turns, locate=True)
        for turn, block in blocks.items():
            if not spans[turn][0] or not (place := reasoning.placed(block, text, *spans[turn], markup)):
                return None
            start, end, block = place
            text, growth = text[:start] + block + text[end:], len(block) - (end - start)
            spans = {each: (a + growth * (a > start), b + growth * (b > start)) for each, (a, b) in spans.items()}
            masks = [(a + growth, b + growth) if b > start else (a, b) for a, b in masks]
        return Draft(text, spans, masks, _losses(messages, text, spans), 0, _KEPT)


def _with_spans(draft: Draft, spans: dict[int, Span]) -> Draft:
    turns = draft.turns | spans
    return draft if turns == draft.turns else draft._replace(turns=turns, changes=draft.changes | {"reprompted"})


def _losses(messages: list[Message], text: str, spans: dict[int, Span]) -> list[Loss]:
    found = []
    for turn, (start, end) in spans.items():
        message = messages[turn]
        if len(message) > 2 or text.find(message["content"], start, end) < 0:
            found += _lost_from(turn, message, text[start:end])
    return found


def _lost_from(turn: int, message: Message, written: str) -> list[Loss]:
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
