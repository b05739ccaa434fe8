"""Cutting one update's examples into rows, at the least cost in slots."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxlora.data.forest import Example, forest_size, overlaps, shared

ROW_COST = 40  # What a row costs apart from its slots, in slots: mostly reading the weights once more.
_KIN = 32  # Examples whose overlaps with a row differ by less than this are equally welcome in it.
_SEARCHED = 4  # The last rows of an update, over which the choice of lengths is searched.
_EFFORT = 60  # Micro-batches that the search may try after its first complete answer.
_BLOCK = 64  # A huge update is packed in blocks of at least this many examples, which keeps the time linear.


class Capacity(NamedTuple):
    """What a row has space for besides tokens."""

    labels: int
    sequences: int
    pairs: int


class Item(NamedTuple):
    example: Example
    slots: int  # In a row of its own.
    overlap: int  # Tokens shared with the item before. The overlap of any two is the least of those between them.


class Round(NamedTuple):
    """The rows of one micro-batch."""

    length: int
    rows: list[list[Example]]


def to_items(examples: Sequence[Example], *, share: bool) -> list[Item]:
    """`examples`, ordered so that those which start alike are neighbours."""
    if not share:
        return [Item(example, sum(map(len, example.held)) // 4, 0) for example in examples]
    stems = [held[0] if len(held := e.held) == 1 else held[0][: 4 * shared(min(held), max(held))] for e in examples]
    order = sorted(range(len(examples)), key=stems.__getitem__)
    common = overlaps([stems[index] for index in order])
    sizes = [len(e.held[0]) // 4 if len(e.held) == 1 else forest_size(e.held) for e in examples]
    return [Item(examples[index], sizes[index], overlap) for index, overlap in zip(order, common, strict=True)]


def total_slots(items: Sequence[Item]) -> int:
    return sum([item.slots - item.overlap for item in items])


@dataclasses.dataclass(frozen=True)
class Packer:
    usual: tuple[int, ...]  # Row lengths to choose from, longest first.
    long: tuple[int, ...]  # Further lengths, shortest first, for examples that fit none of those.
    width: int  # Rows in a micro-batch.
    capacity: Callable[[int], Capacity]
    images: bool = False  # Whether every batch has `images`, so that those without any run the same program.

    def cost(self, rounds: Sequence[Round]) -> int:
        return self.width * sum(each.length + ROW_COST for each in rounds)

    def pack(self, items: list[Item]) -> list[Round]:
        rounds: list[Round] = []
        block: list[Item] = []
        enough = _SEARCHED * self.width * self.usual[0]
        for start in range(0, len(items), _BLOCK):
            block += items[start : start + _BLOCK]
            if start + _BLOCK >= len(items) or total_slots(block) > 4 * enough:
                block[0] = block[0]._replace(overlap=0)
                while total_slots(block) > enough:
                    made, block = self._round(block, self._lengths(block)[0])
                    rounds.append(made)
                rounds += self._search(block)
                block = []
        return rounds

    def _lengths(self, items: list[Item]) -> list[int]:
        """The lengths that the next micro-batch may have. It takes the largest example."""
        largest = max([item.slots for item in items])
        fitting = [length for length in self.usual if length >= largest]
        return fitting or [next(length for length in self.long if length >= largest)]

    def _search(self, items: list[Item]) -> list[Round]:
        """Branch and bound over the micro-batches' lengths, the most promising first."""
        best: list[Round] = []
        least, effort = math.inf, _EFFORT
        grain = math.gcd(*self.usual, *self.long)

        def bound(rest: list[Item]) -> int:
            slots = -(-total_slots(rest) // (self.width * grain)) * grain
            rounds = -(-slots // self._lengths(rest)[0]) if rest else 0
            return self.width * (max(slots, rounds * self.usual[-1]) + rounds * ROW_COST)

        def extend(done: list[Round], rest: list[Item]) -> None:
            nonlocal best, least, effort
            if not rest:
                best, least = done, self.cost(done)
                return
            options = []
            for length in reversed(self._lengths(rest)):
                made, left = self._round(rest, length)
                effort -= bool(best)
                floor = self.cost([*done, made]) + bound(left)
                options.append((floor, self.width * length + total_slots(left), -length, made, left))
                if not left:
                    break
            for floor, _, _, made, left in sorted(options):
                if floor < least and (effort > 0 or not left):
                    extend([*done, made], left)

        while len(items) > _BLOCK * _SEARCHED * self.width:  # Rows that fill up with labels before tokens.
            made, items = self._round(items, self._lengths(items)[-1])
            best.append(made)
        early, best = best, []
        extend([], items)
        return early + best

    def _round(self, items: list[Item], length: int) -> tuple[Round, list[Item]]:
        rows: list[list[Example]] = []
        while items and len(rows) < self.width:
            taken = _fill(items, length, self.capacity(length))
            rows.append([item.example for item, inside in zip(items, taken, strict=True) if inside])
            items = _without(items, taken)
        return Round(length, rows), items


def _fill(items: list[Item], length: int, capacity: Capacity) -> list[bool]:
    """Which items make the fullest row around the largest one, taking first those that share the most with it."""
    labels, sequences, pairs = capacity
    taken, tried = [False] * len(items), [False] * len(items)
    chosen = [max(range(len(items)), key=lambda index: items[index].slots)]
    while chosen:
        for index in chosen:
            example, tried[index] = items[index].example, True
            if example.labels <= labels and len(example.held) <= sequences and len(example.pairs) <= pairs:
                taken[index] = True
                labels, sequences = labels - example.labels, sequences - len(example.held)
                pairs -= len(example.pairs)
        used, saving = _measure(items, taken)
        free = length - used
        fitting = [i for i, item in enumerate(items) if not tried[i] and item.slots - saving[i] <= free]
        if not fitting or not sequences:
            break
        floor = max([saving[index] for index in fitting]) - _KIN
        chosen = _fullest([(items[i].slots - saving[i], i) for i in fitting if saving[i] > floor], free)
    return taken


def _measure(items: list[Item], taken: list[bool]) -> tuple[int, list[int]]:
    """The slots that the taken items need, and the tokens that each other item shares with them."""
    used, run, saving = 0, 0, []
    for (_, slots, overlap), inside in zip(items, taken, strict=True):
        run = overlap if overlap < run else run
        saving.append(run)
        if inside:
            used, run = used + slots - run, slots
    run = 0
    for index in range(len(items) - 1, -1, -1):
        if run > saving[index]:
            saving[index] = run
        overlap = items[index].overlap
        run = overlap if taken[index] or overlap < run else run
    return used, saving


def _fullest(weights: list[tuple[int, int]], capacity: int) -> list[int]:
    """From (weight, index), the subset nearest to `capacity`. Of equals, it keeps small items back for later rows."""
    weights.sort(reverse=True)
    mask, reachable = (2 << capacity) - 1, [1]  # Bit n says that a sum of n can be made.
    for weight, _ in weights:
        reachable.append((reachable[-1] | reachable[-1] << weight) & mask)
        if reachable[-1] >> capacity:
            break
    total, chosen = reachable[-1].bit_length() - 1, [index for weight, index in weights if not weight]
    for count in range(len(reachable) - 2, -1, -1):
        if not reachable[count] >> total & 1:
            total -= weights[count][0]
            chosen.append(weights[count][1])
    return chosen


def _without(items: list[Item], taken: list[bool]) -> list[Item]:
    rest, run = [], 0
    for item, inside in zip(items, taken, strict=True):
        run = item.overlap if item.overlap < run else run
        if not inside:
            rest.append(item if run == item.overlap else Item(item.example, item.slots, run))
            run = item.slots
    return rest
