"""Choosing the few row lengths that a run compiles."""

import functools
import itertools
import math
import statistics

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset, permutation
from jaxlora.data.packing import Item, Packer, Room, to_items, total_slots

GRAIN = 64
_SAMPLE = 192  # Examples that the choice is tried on.
_RUN = 200  # The fewest updates that a run is taken to have.
_SHAPES = 6  # At most, when some examples need long rows.
_STEPS_DOWN = [(0, 2), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3), (0, 1, 3, 4), (0, 2, 3, 5)]
_COMPILE_COST = 600  # Compiling one more shape takes about as long as training on this many slots.


def _round_up(value: float, grain: int) -> int:
    return max(1, math.ceil(value / grain)) * grain


def plan(data: Dataset, batch_size: int, layout: Layout) -> Packer:
    """A packer for `data`. With `fixed_rows` it does not depend on the devices."""
    width = 1 if layout.fixed_rows else layout.devices * layout.rows_per_device
    grain = min(GRAIN, layout.row_length)
    room = functools.cache(functools.partial(_room, data, _label_density(data)))
    updates = _sample(data, batch_size, layout.share_prefixes)

    # Every row repeats the shared prompt, so a long one calls for longer rows.
    prefix = statistics.median([item.overlap for update in updates for item in update[1:]] or [0])
    top = min(max(layout.row_length, _round_up(6 * prefix, grain)), 4 * layout.row_length) // grain * grain
    slots = data.each("slots" if layout.share_prefixes or data.kind == "sft" else "tokens")
    # Where long examples are common, their rows may as well be the usual ones: that takes fewer shapes.
    top = max(top, min(2 * top, _round_up(np.quantile(slots, 0.9) if len(slots) else 0, grain)))
    needed = max([(total_slots(update) - prefix) / width + prefix for update in updates], default=1)
    top = min(top, _round_up(max(needed, slots[slots <= top].max(initial=0)), grain))

    long = _long_lengths(slots[slots > top], grain)
    options = [Packer(usual, long, width, room) for usual in _menus(top, grain, max(2, min(4, _SHAPES - len(long))))]
    if len(options) == 1:
        return options[0]
    scale = max(_RUN, len(data) / batch_size) / len(updates)

    def cost(packer: Packer) -> float:
        return scale * sum(packer.cost(packer.pack(update)) for update in updates) + _COMPILE_COST * len(packer.usual)

    return min(options, key=cost)


def _menus(top: int, grain: int, most: int) -> list[tuple[int, ...]]:
    """Sets of lengths to try. Lengths close together add up to any total; spread ones suit updates of a row or two."""
    menus = {
        tuple(top - step * count for count in counts[:most] if top > step * count)
        for step, counts in itertools.product([grain, _round_up(top / 12, grain)], _STEPS_DOWN)
    }
    return sorted(menus, key=lambda lengths: (len(lengths), lengths))


def _sample(data: Dataset, batch_size: int, share: bool) -> list[list[Item]]:
    """Typical updates. They do not depend on the run's seed, so neither do the shapes."""
    size = min(batch_size, len(data))
    order = permutation(len(data), 0, 2, 0)[: max(_SAMPLE, size)].tolist()
    starts = range(0, len(order) - size + 1, size) if size else ()
    return [to_items([data[index] for index in order[start : start + size]], share=share) for start in starts]


def _long_lengths(slots: np.ndarray, grain: int) -> tuple[int, ...]:
    """Lengths for the examples that outgrow the usual row: the longest, and up to three more that pay their way."""
    sizes, counts = np.unique(-(-slots // grain) * grain, return_counts=True)
    chosen = sizes[-1:].tolist()

    def padded(lengths: list[int]) -> int:
        ordered = np.sort(lengths)
        return int(ordered[np.searchsorted(ordered, sizes)] @ counts)

    while 0 < len(chosen) < 4:
        extra = min(sizes.tolist(), key=lambda size: padded([*chosen, size]))
        if padded(chosen) - padded([*chosen, extra]) < 2 * _COMPILE_COST:  # Other examples fill about half the gap.
            break
        chosen.append(extra)
    return tuple(sorted(chosen))


def _label_density(data: Dataset) -> int:
    """Labels to a slot, rounded up. It passes 1 where shared tokens are labels."""
    items = to_items([data[index] for index in range(0, len(data), len(data) // 16 + 1)], share=True)
    return min(4, math.ceil(sum(item.example.labels for item in items) / max(1, total_slots(items))))


def _room(data: Dataset, density: int, length: int) -> Room:
    fits = data.each("slots") <= length
    labels, sequences, pairs = (int(data.each(name)[fits].max(initial=0)) for name in Room._fields)
    return Room(
        labels=_round_up(max(density * length, labels), min(GRAIN, length)),
        sequences=max(length // 4, sequences, 1),
        pairs=max(length // 4, pairs, 1) if data.kind == "preference" else 1,
    )
