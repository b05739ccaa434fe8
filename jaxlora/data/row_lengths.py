"""Choosing the few row lengths that a run compiles."""

import functools
import math
import statistics

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset, permutation
from jaxlora.data.packing import Item, Packer, Room, to_items, total_slots

GRAIN = 64
_SAMPLE = 192  # Examples that the choice is tried on.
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
    needed = max([(total_slots(update) - prefix) / width + prefix for update in updates], default=1)
    top = min(top, _round_up(max(needed, slots[slots <= top].max(initial=0)), grain))

    long = _long_lengths(slots[slots > top], grain)
    usual = sorted({_round_up(top * share, grain) for share in (1, 0.75, 0.625, 0.25)}, reverse=True)
    return Packer(tuple(usual), long, width, room)


def _sample(data: Dataset, batch_size: int, share: bool) -> list[list[Item]]:
    """Typical updates. They do not depend on the run's seed, so neither do the shapes."""
    size = min(batch_size, len(data))
    order = np.concatenate([permutation(len(data), 0, 2, 0)[: max(_SAMPLE, size)]]).tolist()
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
