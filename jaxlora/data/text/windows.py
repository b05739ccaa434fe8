"""Tokenising a long text a window at a time, with the ids that the whole text would give.

A tokenizer takes about 200 bytes for each character that it is given. Where it cuts a text depends only on what is
near, so two windows that overlap agree away from their edges, and they are joined at a place where they do.
"""

from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter

from jaxlora.data.text.tokenizer import Tokenizer

WINDOW = 1 << 16  # Characters.
_OVERLAP = 1 << 12
_START = itemgetter(0)

Window = tuple[list[int], list[tuple[int, int]]]  # Ids, and the characters of the whole text that each stands for.


def encode_windows(tokenizer: Tokenizer, text: str) -> Iterator[Window]:
    """The tokens of `text` in consecutive runs. Text beyond the last run that is taken costs nothing."""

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
