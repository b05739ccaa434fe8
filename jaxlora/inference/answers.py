"""From the tokens that a model makes to an answer's text, its reasoning, and why it ended."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlora.data import Tokenizer
from jaxlora.data.text.reasoning import THINK, Markup
from jaxlora.errors import InputError


@dataclasses.dataclass(frozen=True)
class Answer:
    """One answer, from `generate(..., details=True)`.

    `finish_reason` is "stop" if a stop token or a stop string ended it, and "length" if `max_new_tokens` did.
    `token_ids` leaves out the stop token, and `text` is None without a tokenizer. `reasoning` is what the model thought
    before `text`, or None. `written` is `text` with any reasoning that the model wrote between <think> tags left in.

    With tools or an environment, `messages` has every turn and result after the prompt, `token_ids` has all their
    tokens, and the texts are those of the last turn. `finish_reason` is "tool_calls" if `max_turns` left a call unmade.
    """

    text: str | None
    finish_reason: str
    token_ids: list[int]
    reasoning: str | None = None
    written: str | None = None
    messages: list[dict[str, Any]] | None = dataclasses.field(default=None, kw_only=True)


def answer_text(
    tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int], hidden: frozenset[int] | None = None
) -> str:
    """The text of `tokens` after `prompt`. The `hidden` tokens, by default all the special ones, are left out."""

    def decode(ids: Sequence[int]) -> str:
        unseen = tokenizer.special_ids if hidden is None else hidden
        return tokenizer.decode([each for each in ids if each not in unseen], skip_special_tokens=False)

    # SentencePiece drops a text's leading space, so the answer is read after the prompt's last token.
    before, after = decode(prompt[-1:]), decode([*prompt[-1:], *tokens])
    return after[len(before) :] if after.startswith(before) and "\ufffd" not in before else decode(tokens)


@dataclasses.dataclass
class Transcript:
    """Gathers one answer as its tokens come."""

    tokenizer: Tokenizer | None
    prompt: Sequence[int]
    max_new_tokens: int
    stop_strings: tuple[str, ...] = ()
    hidden: frozenset[int] | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    stopped: bool = False  # By a stop string.

    def add(self, tokens: Sequence[int]) -> None:
        """Take `tokens`, up to the one that completes a stop string."""
        if self.stopped:
            return
        count = len(self.tokens)
        self.tokens += tokens
        if self.stop_strings and self._holds_stop(self.tokens):
            end = next(n for n in range(count + 1, len(self.tokens) + 1) if self._holds_stop(self.tokens[:n]))
            self.tokens, self.stopped = self.tokens[:end], True

    def _holds_stop(self, tokens: Sequence[int]) -> bool:
        # A stop string may hold special tokens, or have one that is hidden in its midst.
        texts = [self._parts(tokens, hidden)[1] for hidden in (self.hidden, frozenset())]
        return any(stop in text for stop in self.stop_strings for text in texts)

    @functools.cached_property
    def _markup(self) -> tuple[Markup, bool] | None:
        """How reasoning is marked, and whether the prompt opens it. Text that no template wrote is just continued."""
        assert self.tokenizer is not None
        try:
            template = self.tokenizer.template()
        except InputError:
            return None
        prompt = "".join(self.tokenizer.decode(self.prompt, skip_special_tokens=False).split())
        if not (header := "".join(template.header.split())) or header not in prompt:
            return None
        return template.markup, prompt.endswith("".join(template.markup.start.split()))

    def _parts(
        self, tokens: Sequence[int], hidden: frozenset[int] | None, *, is_whole: bool = False
    ) -> tuple[str, str]:
        """The reasoning and the answer. Until it `is_whole`, what may yet turn out to be a tag is in neither."""
        assert self.tokenizer is not None
        if self._markup is None:
            return "", answer_text(self.tokenizer, self.prompt, tokens, hidden)
        (markup, is_open), text = self._markup, answer_text(self.tokenizer, self.prompt, tokens, frozenset())
        if not (is_open or is_whole) and markup.may_become_a_tag(text):
            return "", ""
        thought, answer = markup.split(text, is_open=is_open)
        if answer == text:
            return "", answer_text(self.tokenizer, self.prompt, tokens, hidden)
        if answer is None and is_whole and is_open and self.finish_reason == "stop":
            thought, answer = None, text  # It answered at once, and did not close what the prompt had opened.
        elif answer is None and not is_whole:
            thought = _settled(thought or "", [markup.end]).rstrip()
        return self._visible(thought or "", hidden), self._visible(answer or "", hidden)

    def _visible(self, text: str, hidden: frozenset[int] | None) -> str:
        assert self.tokenizer is not None
        unseen, token_id = self.tokenizer.special_ids if hidden is None else hidden, self.tokenizer.token_id

        def shown(token: re.Match[str]) -> str:
            return "" if token_id(token[0]) in unseen else token[0]

        return self.tokenizer.control_tokens.sub(shown, text)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.find(stop) for stop in self.stop_strings if stop in text), default=None)]

    def text(self) -> str:
        """The answer, without its reasoning."""
        return self._before_stop(self._parts(self.tokens, self.hidden, is_whole=True)[1])

    def unhidden_text(self) -> str:
        """The same with its special tokens."""
        return self._parts(self.tokens, frozenset(), is_whole=True)[1]

    def settled(self) -> tuple[str, str]:
        """As much of the reasoning and of the answer as later tokens cannot change."""
        thought, text = self._parts(self.tokens, self.hidden)
        return thought, _settled(self._before_stop(text), self.stop_strings)

    @property
    def finish_reason(self) -> str:
        return "stop" if self.stopped or len(self.tokens) < self.max_new_tokens else "length"

    def answer(self) -> Answer:
        if self.tokenizer is None:
            return Answer(None, self.finish_reason, self.tokens)
        thought, whole = self._parts(self.tokens, self.hidden, is_whole=True)
        written = text = self._before_stop(whole)
        if self._markup and self._markup[0].end == THINK.end:
            tags = {self.tokenizer.token_id(tag) for tag in (THINK.start, THINK.end)}
            hidden = (self.tokenizer.special_ids if self.hidden is None else self.hidden).difference(tags)
            written = answer_text(self.tokenizer, self.prompt, self.tokens, hidden).removesuffix(whole[len(text) :])
        return Answer(text, self.finish_reason, self.tokens, thought or None, written)


def _settled(text: str, stops: Sequence[str]) -> str:
    """`text` without what may be the start of one of `stops`."""
    # A character can span tokens, and reads as U+FFFD until its last byte comes.
    text = text.rstrip("\ufffd")
    begun = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
    return text[: len(text) - max(begun, default=0)]


class Stream(Iterator[Any]):
    """The pieces of one answer. Once they have all been read, `finish_reason` is "stop" or "length".

    `reasoning` is what the model has thought so far, or None. `with_reasoning()` gives that in pieces too.
    With tools, it also gives ("message", message) for each turn and result before the answer. `messages` has them all.
    """

    messages: Any = None

    def __init__(self, transcript: Transcript, tokens: Iterator[int]) -> None:
        self.finish_reason: str | None = None
        self.reasoning: str | None = None
        self._pieces = self._read(transcript, tokens)

    def __next__(self) -> Any:
        return next(piece for kind, piece in self._pieces if kind == "text")

    def with_reasoning(self) -> Iterator[tuple[str, Any]]:
        """The pieces as ("reasoning", piece) and then ("text", piece)."""
        return self._pieces

    def close(self) -> None:
        self._pieces.close()

    def _read(self, transcript: Transcript, tokens: Iterator[int]) -> Any:
        shown = {"reasoning": 0, "text": 0}

        def unshown(thought: str | None, text: str | None) -> Iterator[tuple[str, str]]:
            self.reasoning = thought or None
            for kind, whole in zip(shown, (thought, text), strict=True):
                if piece := (whole or "")[shown[kind] :]:
                    shown[kind] += len(piece)
                    yield kind, piece

        for token in tokens:
            transcript.add([token])
            if transcript.tokenizer is None:
                yield "text", token
            elif transcript.stopped:
                break
            else:
                yield from unshown(*transcript.settled())
        answer = transcript.answer()
        yield from unshown(answer.reasoning, answer.text)
        self.finish_reason = answer.finish_reason
