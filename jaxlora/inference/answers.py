"""From the tokens that a model makes to an answer's text, and why it ended."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlora.data import Tokenizer


@dataclasses.dataclass(frozen=True)
class Answer:
    """One answer, from `generate(..., details=True)`.

    `finish_reason` is "stop" if a stop token or a stop string ended it, and "length" if `max_new_tokens` did.
    `token_ids` leaves out the stop token, and `text` is None without a tokenizer.
    """

    text: str | None
    finish_reason: str
    token_ids: list[int]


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
        assert self.tokenizer is not None
        # A stop string may hold special tokens, or have one that is hidden in its midst.
        texts = [answer_text(self.tokenizer, self.prompt, tokens, hidden) for hidden in (self.hidden, frozenset())]
        return any(stop in text for stop in self.stop_strings for text in texts)

    def text(self) -> str:
        assert self.tokenizer is not None
        text = answer_text(self.tokenizer, self.prompt, self.tokens, self.hidden)
        return text[: min((text.find(stop) for stop in self.stop_strings if stop in text), default=None)]

    def settled_text(self) -> str:
        """As much of the text as later tokens cannot change."""
        # A character can span tokens, and reads as U+FFFD until its last byte comes.
        text = self.text().rstrip("\ufffd")
        begun = [n for stop in self.stop_strings for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)]

    @property
    def finish_reason(self) -> str:
        return "stop" if self.stopped or len(self.tokens) < self.max_new_tokens else "length"

    def answer(self) -> Answer:
        return Answer(self.text() if self.tokenizer else None, self.finish_reason, self.tokens)


class Stream(Iterator[Any]):
    """The pieces of one answer. Once they have all been read, `finish_reason` is "stop" or "length"."""

    def __init__(self, transcript: Transcript, tokens: Iterator[int]) -> None:
        self.finish_reason: str | None = None
        self._pieces = self._read(transcript, tokens)

    def __next__(self) -> Any:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    def _read(self, transcript: Transcript, tokens: Iterator[int]) -> Any:
        shown = 0
        for token in tokens:
            transcript.add([token])
            if transcript.tokenizer is None:
                yield token
            elif transcript.stopped:
                break
            elif len(text := transcript.settled_text()) > shown:
                yield text[shown:]
                shown = len(text)
        if transcript.tokenizer is not None and len(text := transcript.text()) > shown:
            yield text[shown:]
        self.finish_reason = transcript.finish_reason
