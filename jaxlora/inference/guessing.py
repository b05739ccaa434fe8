"""Prompt lookup: guessing that an answer goes on as an earlier copy of its last tokens did, and when to try that.

Every choice follows from the tokens and the shapes. None depends on a timing, on what has been compiled or on how many
tokens the caller takes at a time, so the same programs give the same bits each time, in every process.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlora.inference.decode_loop import NO_TOKEN
from jaxlora.models.cache import room_for_several
from jaxlora.models.layers import Mlp
from jaxlora.models.model import Model

WIDTH = 16  # The tokens of a row in one pass: its last, and the guesses.
_MOST_ROWS = 16  # More would need much memory for their logits.
_LEAST_GAIN = 2.5  # Guessing is not tried where even right guesses would gain less than this.
# The length of match that a row needs after a pass that paid, and after one that did not while the row is ahead.
_AFTER_GAIN, _AHEAD = 2, 4
# The least and the most that it needs for its first pass, which may have to be compiled.
_EARLY, _SURE = 8, 24
_SAVED_PASSES = 4  # What a row has saved counts for at most so many passes that gain nothing.


def pass_cost(model: Model, rows: int) -> float | None:
    """How many plain steps a pass with guesses costs, or None if guessing cannot pay or the layers do not allow it.

    With experts, each further token has further weights to read.
    """
    is_dense = all(isinstance(block.mlp, Mlp) for block in model.config.blocks)
    if rows > _MOST_ROWS or not (is_dense and room_for_several(model.config, WIDTH)):
        return None
    plain, wide = (model.kernels.step_cost(rows * each, compact=model.is_compact) for each in (1, WIDTH))
    return wide / plain if wide / plain * _LEAST_GAIN <= WIDTH else None


class Match(NamedTuple):
    length: int  # So many of the last tokens also stand earlier,
    end: int  # just before this place.


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, since strings are quick to search. An image's ids all stand for `NO_TOKEN`."""
    return "".join(chr((max(token, NO_TOKEN) - NO_TOKEN) % 0x110000) for token in tokens)


@dataclasses.dataclass
class _Row:
    text: str  # The prompt and the answer so far.
    prompt_length: int
    saved: float = 0.0  # Plain steps, less what its passes have cost.
    gain: float | None = None  # What its latest pass saved.

    def match(self) -> Match:
        """The longest that lies within the answer, as far as its length matters."""
        found, most = Match(0, len(self.text)), min(len(self.text) - self.prompt_length, _SURE + self._needed)
        while found.length < most:
            length = (found.length + most + 1) // 2
            if (start := self.text.find(self.text[-length:], 0, -1)) < 0:
                most = length - 1
            else:
                found = Match(length, start + length)
        return found

    @property
    def _needed(self) -> int:
        """After the first pass. A row that has lost by guessing needs ever more to try again."""
        if self.saved > 0:
            return _AFTER_GAIN if self.gain and self.gain > 0 else _AHEAD
        return _EARLY + math.ceil(-2 * self.saved)

    def shortfall(self, match: Match) -> int:
        """How many more tokens must match before a guess is likely to pay."""
        if self.gain is not None:
            return self._needed - match.length
        # An answer that copies starts to do so soon. One that only repeats its question runs out of prompt to copy.
        unmatched = len(self.text) - self.prompt_length - match.length
        has_source = match.length < _EARLY or match.end + 2 * WIDTH <= self.prompt_length
        return (min(_EARLY + unmatched // 4, _SURE) if has_source else _SURE) - match.length

    def guesses(self, match: Match) -> list[int]:
        """What followed the match. If that reaches the end, the answer is repeating itself, and so does this."""
        following = (self.text[match.end : match.end + WIDTH] * WIDTH).ljust(WIDTH, "\0")
        return [ord(each) + NO_TOKEN for each in following[: WIDTH - 1]]


class Guesser:
    """It follows the answers in the rows of a cache. A pass with guesses `cost`s so many plain steps."""

    def __init__(self, rows: int, cost: float) -> None:
        self.cost, self._count = cost, rows
        self.wait = 0  # The plain steps that are to come before `guesses` is asked again.
        self._rows: dict[int, _Row] = {}
        self._tried: set[int] = set()  # The rows that the latest pass was for.

    def start(self, row: int, tokens: Sequence[int], made: int) -> None:
        """The last `made` of these tokens are the row's answer so far."""
        self._rows[row], self.wait = _Row(_as_text(tokens), len(tokens) - made), 0

    def add(self, row: int, tokens: Sequence[int]) -> None:
        self._rows[row].text += _as_text(tokens)

    def guesses(self, left: np.ndarray, *, is_crowded: bool) -> np.ndarray | None:
        """[rows, WIDTH - 1] for rows that may add so many tokens, or else None, after setting `wait`.

        Enough rows must be ready for the pass to pay. A batch is as slow as its slowest answer, so each of the others
        must have saved what it now loses, unless it `is_crowded` with prompts that wait for the rows.
        """
        going = {row: self._rows[row] for row in np.flatnonzero(left).tolist()}
        matches = {row: each.match() for row, each in going.items()}
        waits = {row: each.shortfall(matches[row]) for row, each in going.items()}
        waits |= {row: int(left[row]) for row in going if left[row] < 2 * self.cost}
        enough = sorted(waits.values())[math.ceil(len(waits) * min(2 * self.cost / WIDTH, 1)) - 1]
        behind = [waits[row] for row, each in going.items() if each.saved < self.cost - 1 and not is_crowded]
        self.wait = max(0, enough, *behind)
        if self.wait:
            return None
        self._tried, guesses = {row for row in going if waits[row] <= 0}, np.full((self._count, WIDTH - 1), NO_TOKEN)
        for row, each in going.items():
            guesses[row] = each.guesses(matches[row])
        return guesses.astype(np.int32)

    def note(self, counts: np.ndarray) -> None:
        """Take in how many tokens each row got from the pass."""
        for row in np.flatnonzero(counts).tolist():
            each, gain = self._rows[row], int(counts[row]) - self.cost
            if row in self._tried or gain > 0:
                each.saved, each.gain = min(each.saved + gain, _SAVED_PASSES * self.cost), gain
            elif each.saved > 0:  # It was carried along, which says nothing against its guesses.
                each.saved = max(each.saved + gain, 0)
