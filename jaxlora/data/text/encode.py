"""From parsed records to tokens and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter

from jaxlora.data.events import Log
from jaxlora.data.images.marks import expanded_plain, filled, marked
from jaxlora.data.read.values import common_start
from jaxlora.data.text.chats import ChatRenderer
from jaxlora.data.text.sides import Chat, Plain, Rendered, Side, Tokens
from jaxlora.data.text.template import SetupFault
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.errors import InputError

_START, _END = itemgetter(0), itemgetter(1)
WINDOW, _OVERLAP = 1 << 16, 1 << 12  # Characters.
LONG = 2 * WINDOW  # A longer text is tokenised in windows, and only as far as it is needed.

Window = tuple[list[int], list[tuple[int, int]]]  # Ids, and the characters of the whole text that each stands for.


class Encoder:
    """`labels` is "answers", "last" or "all", or None where no labels are wanted.

    `needed` is the most tokens of a sequence that can be used. A longer one may come back with its end missing.
    `ending` is "eos" for an EOS after plain text, "none" for no EOS, or "prompt" for that and the header of an answer.
    Data `for_head` is only read and never generated, so it stays as the template writes it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        labels: str | None,
        needed: int | None,
        keep_reasoning: bool,
        log: Log,
        ending: str = "eos",
        for_head: bool = False,
    ) -> None:
        self._tokenizer, self._labels, self._needed, self._ending = tokenizer, labels, needed, ending
        as_generated = labels is not None and not for_head
        self._chats = (
            ChatRenderer(tokenizer, labels, keep_reasoning, log, as_generated=as_generated) if tokenizer else None
        )

    def render(self, sides: list[Side], *, alone: bool) -> list[Rendered | Tokens]:
        """A sequence for each of a record's sides. A conversation that is `alone` may need several."""
        chats = [side for side in sides if isinstance(side, Chat)]
        if self._chats and chats and self._ending != "prompt":
            return [*self._chats.render(chats, alone=alone)]
        return list(map(self._render_one, sides))

    def _render_one(self, side: Side) -> Rendered | Tokens:
        tokenizer = self._tokenizer
        if isinstance(side, Tokens):
            if tokenizer is not None and max(side.ids) >= tokenizer.vocab_size:
                raise InputError(
                    f"The token id {max(side.ids)} is outside the vocabulary of {tokenizer.vocab_size}. "
                    "Tokenise the data with this model's tokenizer."
                )
            return side
        if tokenizer is None or self._chats is None:
            raise SetupFault("This record holds text, which needs a tokenizer. Pass one from load_tokenizer.")
        return self._chats.render_prompt(side) if isinstance(side, Chat) else self._render_plain(side, tokenizer)

    def _render_plain(self, side: Plain, tokenizer: Tokenizer) -> Rendered:
        if tokenizer.eos_id is None:
            raise SetupFault(f"{tokenizer.name} names no EOS token. Set eos_token in its tokenizer_config.json.")
        # A BOS or EOS written out at either end is in its proper place.
        found = tokenizer.control_tokens.finditer(side.text)
        inner = next((match[0] for match in found if match.start() > 0 and match.end() < len(side.text)), None)
        if pictures := marked([side.text]):
            side = Plain(expanded_plain(side.text), len(expanded_plain(side.text[: side.answer])))
        return Rendered(side.text, [(side.answer, len(side.text))], True, inner, 0, pictures)

    def encode(self, sides: list[Rendered | Tokens]) -> list[Tokens]:
        """Tokenise whole texts, so that the ids are those of transformers, unless that would change a prompt's."""
        pieces = [_pieces(side) if isinstance(side, Rendered) else [] for side in sides]
        texts = [piece.text for own in pieces for piece in own if len(piece.text) <= LONG]
        encodings = iter(self._tokenizer.encode_many(texts) if self._tokenizer else ())

        def encoded(piece: Rendered) -> Tokens:
            if len(piece.text) > LONG:
                return self._encode_long(piece)
            encoding = next(encodings)
            return Tokens(encoding.ids, _labels(encoding.offsets, piece.spans))

        results = []
        for side, own in zip(sides, pieces, strict=True):
            if isinstance(side, Tokens):
                ids, trained = side
                if self._labels == "last":
                    start = trained.rfind(0, 0, max(trained.rfind(1), 0)) + 1
                    trained[:start] = bytes(start)
            else:
                ids, trained = encoded(own[0])
                for piece in own[1:]:
                    assert self._tokenizer is not None
                    rest, lead = encoded(piece), len(self._tokenizer.encode(piece.text[0], add_special_tokens=False))
                    ids, trained = ids + rest.ids[lead:], trained + rest.trained[lead:]
                if side.plain:
                    ids, trained = self._enclose(ids, trained)
            if self._labels in (None, "all"):
                trained = bytearray([self._labels == "all"]) * len(ids)
            if isinstance(side, Rendered) and side.pictures and self._tokenizer:
                ids, trained = filled(ids, trained, side.pictures, self._tokenizer.token_id)
            trained[:1] = bytes(min(1, len(ids)))  # Nothing comes before the first token to predict it.
            results.append(Tokens(ids, trained))
        return results

    def _encode_long(self, side: Rendered) -> Tokens:
        assert self._tokenizer is not None
        ids, trained = [], bytearray()
        for run, offsets in encode_windows(self._tokenizer, side.text):
            ids += run
            trained += _labels(offsets, side.spans)
            if self._needed is not None and len(ids) > self._needed:
                break
        return Tokens(ids, trained)

    def _enclose(self, ids: list[int], trained: bytearray) -> Tokens:
        assert self._tokenizer is not None and self._tokenizer.eos_id is not None
        start = self._tokenizer.missing_start(ids)
        end = [] if self._ending != "eos" or ids[-1:] == [self._tokenizer.eos_id] else [self._tokenizer.eos_id]
        return Tokens(start + ids + end, bytearray(len(start)) + trained + b"\1" * len(end))


def _pieces(side: Rendered) -> list[Rendered]:
    """A text that is cut has a second piece, whose first character stands in for all that comes before it.

    Tokenizers treat the start of a text in their own ways, and none joins a digit to anything but digits.
    """
    if not side.cut:
        return [side]
    rest, shift = side.text[side.cut :], side.cut - 1
    spans = [(max(start - shift, 1), end - shift) for start, end in side.spans if end > side.cut]
    lead = "\n" if rest[:1].isdigit() else "0"
    return [side._replace(text=side.text[: side.cut]), side._replace(text=lead + rest, spans=spans)]


def _labels(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> bytearray:
    trained = bytearray(len(offsets))
    for start, end in spans:
        # A token that straddles the start of an answer is a label: it holds the answer's first letters.
        first, last = bisect_right(offsets, start, key=_END), bisect_left(offsets, end, key=_START)
        trained[first:last] = b"\1" * (last - first)
    return trained


def start_together(sides: list[Rendered | Tokens], sequences: list[Tokens]) -> None:
    """Make the labels of answers to one prompt start at the same token.

    The end of a prompt can join the first token of one answer and not of another. Both are then scored from the last
    token that they share, so that their probabilities are of the same text given the same text.
    """
    prompts = {side.text[: side.spans[0][0]] if isinstance(side, Rendered) and side.spans else None for side in sides}
    firsts = [trained.find(1) for _, trained in sequences]
    if len(prompts) > 1 or None in prompts or min(firsts) < 0:
        return
    heads = [ids[: min(firsts)] for ids, _ in sequences]
    start = max(len(heads[0] if heads.count(heads[0]) == len(heads) else common_start(heads)), 1)
    for (_, trained), first in zip(sequences, firsts, strict=True):
        trained[start:first] = b"\1" * (first - start)


def encode_windows(tokenizer: Tokenizer, text: str) -> Iterator[Window]:
    """The tokens of `text` in consecutive runs. Text beyond the last run that is taken costs nothing.

    A tokenizer takes about 200 bytes for each character that it is given. Where it cuts a text depends only on what is
    near, so two windows that overlap agree away from their edges, and they are joined at a place where they do.
    """

    def encode(start: int, size: int) -> Window:
        (encoding,) = tokenizer.encode_many([text[start : start + size]])
        return encoding.ids, [(start + low, start + high) for low, high in encoding.offsets]

    start, size, given = 0, WINDOW, 0
    ids, offsets = encode(start, size)
    while (end := start + size) < len(text):
        # Starting where a token does keeps the two windows in step through a long run of one character.
        index = bisect_left(offsets, end - _OVERLAP, key=_START)
        next_start = offsets[index][0] if index < len(offsets) else end - _OVERLAP
        next_ids, next_offsets = encode(next_start, WINDOW)
        middle = end - 3 * _OVERLAP // 4, end - _OVERLAP // 4
        ours, theirs = (
            slice(*(bisect_left(each, at, key=_START) for at in middle)) for each in (offsets, next_offsets)
        )
        if ids[ours] and ids[ours] == next_ids[theirs] and offsets[ours] == next_offsets[theirs]:
            yield ids[given : ours.start], offsets[given : ours.start]
            start, size, given, ids, offsets = next_start, WINDOW, theirs.start, next_ids, next_offsets
        else:
            size *= 2
            ids, offsets = encode(start, size)
    yield ids[given:], offsets[given:]
