"""From parsed records to tokens and labels."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

from jaxlora.data.messages import tool_name
from jaxlora.data.records import Chat, Plain, Side, Tokens
from jaxlora.data.spans import Span, Spans
from jaxlora.data.template import SetupFault, Template
from jaxlora.data.tokenizer import Tokenizer
from jaxlora.data.values import as_text
from jaxlora.errors import InputError

_START, _END = itemgetter(0), itemgetter(1)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # The characters that are labels.
    plain: bool  # No template has written its BOS and EOS.
    control: str | None  # A control token that the record's own text holds.
    left_out: bool = False  # The template did not write the system prompt or the tools.


class Encoder:
    """`labels` is "answers", "last" or "all", or None where no labels are wanted."""

    def __init__(self, tokenizer: Tokenizer | None, labels: str | None) -> None:
        self._tokenizer, self._labels = tokenizer, labels
        self._spans: dict[Template, Spans] = {}

    def render(self, side: Side) -> Rendered | Tokens:
        tokenizer = self._tokenizer
        if isinstance(side, Tokens):
            if tokenizer is not None and max(side.ids) >= tokenizer.vocab_size:
                raise InputError(
                    f"The token id {max(side.ids)} is outside the vocabulary of {tokenizer.vocab_size}. "
                    "Tokenise the data with this model's tokenizer."
                )
            return side
        if tokenizer is None:
            raise SetupFault("This record holds text, which needs a tokenizer. Pass one from load_tokenizer.")
        if isinstance(side, Chat):
            return self._render_chat(side, tokenizer)
        return self._render_plain(side, tokenizer)

    def _render_plain(self, side: Plain, tokenizer: Tokenizer) -> Rendered:
        if tokenizer.eos_id is None:
            raise SetupFault(f"{tokenizer.name} names no EOS token. Set eos_token in its tokenizer_config.json.")
        # A BOS or EOS written out at either end is in its proper place.
        found = tokenizer.control_tokens.finditer(side.text)
        inner = next((match[0] for match in found if match.start() > 0 and match.end() < len(side.text)), None)
        return Rendered(side.text, [(side.answer, len(side.text))], True, inner)

    def _render_chat(self, side: Chat, tokenizer: Tokenizer) -> Rendered:
        messages, template = side.messages, tokenizer.template(side.tools)
        text = as_text(template.render(messages, side.tools), "messages")
        if not text:
            raise InputError("The chat template writes nothing for this conversation.")
        control, answers = None, []
        for index, message in enumerate(messages):
            control = control or tokenizer.control_tokens.search(message["content"])
            if message["role"] == "assistant" and index >= side.answer:
                answers.append(index)
            for call in message.get("tool_calls", ()):
                if call["function"]["name"] not in text:
                    raise InputError("The chat template leaves tool calls out. Pass a chat_template that writes them.")

        spans = []
        if self._labels in ("answers", "last"):
            if not answers:
                raise InputError("The conversation has no message from the assistant. Add one, or pass labels='all'.")
            turns = [turn for turn in answers[-1 if self._labels == "last" else 0 :] if "weight" not in messages[turn]]
            if template not in self._spans:
                self._spans[template] = Spans(template, tokenizer.control_tokens)
            spans = self._spans[template].find(messages, side.tools, turns, text)
        wanted = [each["content"].strip() for each in messages[:1] if each["role"] == "system"]
        wanted += [tool_name(tool) for tool in side.tools or ()]
        return Rendered(text, spans, False, control[0] if control else None, not all(map(text.__contains__, wanted)))

    def encode(self, sides: list[Rendered | Tokens]) -> list[Tokens]:
        """Tokenise whole texts, never their parts, so that the ids are those that transformers gives."""
        texts = [side.text for side in sides if isinstance(side, Rendered)]
        encodings = iter(self._tokenizer.encode_many(texts) if self._tokenizer else ())
        results = []
        for side in sides:
            if isinstance(side, Tokens):
                ids, trained = side
                if self._labels == "last":
                    start = trained.rfind(0, 0, max(trained.rfind(1), 0)) + 1
                    trained[:start] = bytes(start)
            else:
                encoding = next(encodings)
                ids, offsets = encoding.ids, encoding.offsets
                trained = bytearray(len(ids))
                for start, end in side.spans:
                    # A token that straddles the start of an answer is a label: it holds the answer's first letters.
                    first, last = bisect_right(offsets, start, key=_END), bisect_left(offsets, end, key=_START)
                    trained[first:last] = b"\1" * (last - first)
                if side.plain:
                    ids, trained = self._enclose(ids, trained)
            if self._labels in (None, "all"):
                trained = bytearray([self._labels == "all"]) * len(ids)
            trained[:1] = bytes(min(1, len(ids)))  # Nothing comes before the first token to predict it.
            results.append(Tokens(ids, trained))
        return results

    def _enclose(self, ids: list[int], trained: bytearray) -> Tokens:
        assert self._tokenizer is not None and self._tokenizer.eos_id is not None
        start = self._tokenizer.missing_start(ids)
        end = [] if ids[-1:] == [self._tokenizer.eos_id] else [self._tokenizer.eos_id]
        return Tokens(start + ids + end, bytearray(len(start)) + trained + b"\1" * len(end))
