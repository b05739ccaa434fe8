"""Choosing the few row lengths that a run compiles."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset, permutation
from jaxlora.data.pack.packing import Capacity, Item, Packer, to_items, total_slots

GRAIN = 64
_SAMPLE = 192  # Examples that the choice is tried on.
LONG_RUN = 200  # With this many updates, it pays to compile more than two lengths.
_SHAPES = 6  # At most, when some examples need long rows.
_STEPS_DOWN = [(0, 2), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3), (0, 1, 3, 4), (0, 2, 3, 5)]
_COMPILE_COST = 600  # Compiling one more shape takes about as long as training on this many slots.
# For a run with few shapes: a short one, or one on a GPU.
_SHORT_ROW = 512  # Up to this length an update has many rows, so their exact lengths matter little.
_STRETCH = 1.5  # A run's only length takes examples up to so many times as long, if that saves compiling another.
_SECOND_LENGTH = 0.7  # As a share of the first.
_ESTIMATED_UPDATES, _ESTIMATED_EXAMPLES = 256, 2**16
_CALL_COST = 64  # What a micro-batch costs apart from its slots, in slots a row.
_SECOND_SHAPE_COST = 0.02  # The share of the work that a second length must save.


def round_up(value: float, grain: int) -> int:
    return max(1, math.ceil(value / grain)) * grain


def _width(layout: Layout) -> int:
    return 1 if layout.fixed_rows else layout.devices * layout.rows_per_device


def plan(data: Dataset, batch_size: int, layout: Layout) -> Packer:
    """A packer for `data`. With `fixed_rows` it does not depend on the devices."""
    width = _width(layout)
    grain = min(GRAIN, layout.row_length)
    capacity = functools.cache(functools.partial(_capacity, data, batch_size, _label_density(data)))
    updates = _sample(data, batch_size, layout.share_prefixes)

    # Every row repeats the shared prompt, so a long one calls for longer rows.
    prefix = statistics.median([item.overlap for update in updates for item in update[1:]] or [0])
    top = min(max(layout.row_length, round_up(6 * prefix, grain)), 4 * layout.row_length) // grain * grain
    slots = data.slots(share_prefixes=layout.share_prefixes)
    # Where long examples are common, their rows may as well be the usual ones: that takes fewer shapes.
    top = max(top, min(2 * top, round_up(np.quantile(slots, 0.9) if len(slots) else 0, grain)))
    needed = max([(total_slots(update) - prefix) / width + prefix for update in updates], default=1)
    if layout.max_shapes and layout.row_length <= _SHORT_ROW:
        return Packer(*_round_lengths(slots, needed, top, layout.row_length, grain, layout.max_shapes), width, capacity)
    if layout.max_shapes is not None and len(slots):
        drawn = slots[data.order(0, 0, shuffle=False)]
        top = max(top, round_up(drawn.min(), grain))
        usual = _few_lengths(drawn[drawn <= top], batch_size, width, int(prefix), top, grain, layout.max_shapes)
        return Packer(usual, _long_lengths(slots[slots > usual[0]], grain, layout.max_shapes), width, capacity)
    top = min(top, round_up(max(needed, slots[slots <= top].max(initial=0)), grain))

    long = _long_lengths(slots[slots > top], grain, 4)
    options = [
        Packer(usual, long, width, capacity) for usual in _menus(top, grain, max(2, min(4, _SHAPES - len(long))))
    ]
    if len(options) == 1:
        return options[0]
    scale = max(LONG_RUN, len(data) / batch_size) / len(updates)

    def cost(packer: Packer) -> float:
        return scale * sum(packer.cost(packer.pack(update)) for update in updates) + _COMPILE_COST * len(packer.usual)

    return min(options, key=cost)


def steady_packer(usual: Sequence[int], layout: Layout, labels_per_slot: float = 1, least_labels: int = 0) -> Packer:
    """A packer for sequences that are not known ahead. For one that outgrows the `usual` rows, they are doubled."""

    def capacity(length: int) -> Capacity:
        return Capacity(round_up(max(labels_per_slot * length, least_labels), GRAIN), max(length // 2, 1), 1)

    return Packer(
        tuple(sorted(usual, reverse=True)), tuple(max(usual) << n for n in range(1, 21)), _width(layout), capacity
    )


def _menus(top: int, grain: int, most: int) -> list[tuple[int, ...]]:
    """Sets of lengths to try. Lengths close together add up to any total; spread ones suit updates of a row or two."""
    menus = {
        tuple(top - step * count for count in counts[:most] if top > step * count)
        for step, counts in itertools.product([grain, round_up(top / 12, grain)], _STEPS_DOWN)
    }
    return sorted(menus, key=lambda lengths: (len(lengths), lengths))


def _round_lengths(
    slots: np.ndarray, needed: float, top: int, usual: int, grain: int, count: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Up to `count` usual lengths and as many longer ones. They are round, so that like data compiles nothing new."""
    if count == 1 and top < slots.max(initial=0) <= _STRETCH * usual:
        return (round_up(slots.max(), 2 * grain),), ()
    step, most = 2 * grain, max(needed, slots[slots <= top].max(initial=0))
    top = min(top if top <= usual else round_up(top, step), round_up(most, grain if most <= grain else step))
    second = round(_SECOND_LENGTH * top / step) * step
    return (top, second)[:count] if 0 < second < top else (top,), _long_lengths(slots[slots > top], step, count)


def _few_lengths(
    slots: np.ndarray, batch_size: int, width: int, prefix: int, top: int, grain: int, most: int
) -> tuple[int, ...]:
    """The one or two lengths that cost least over many updates of examples with these `slots`, longest first.

    With so few, a rare update that spills into another micro-batch matters, so more are tried than could be packed.
    """
    size = min(batch_size, len(slots))
    count = max(1, min(_ESTIMATED_UPDATES, _ESTIMATED_EXAMPLES // size))
    epochs = [permutation(len(slots), 0, 2, epoch) for epoch in range(-(-count * size // len(slots)))]
    updates = np.sort(np.maximum(slots[np.concatenate(epochs)[: count * size]] - prefix, 0).reshape(count, size))
    # What each row of a micro-batch would have to hold, if the examples were dealt out from the longest down.
    loads = np.zeros((count, width), np.int64)
    for examples in updates.T[::-1]:
        loads[np.arange(count), loads.argmin(1)] += examples
    needed = loads.max(1)

    @functools.cache
    def outgrowing(short: int) -> np.ndarray:
        """What each row would have to hold of the examples that are too long for a short one."""
        return -(-np.where(updates > short, updates, 0).sum(1) // width)

    def cost(lengths: tuple[int, ...]) -> float:
        long, short = (max(length - prefix, 1) for length in (lengths[0], lengths[-1]))
        longs = np.maximum(-(-needed // long) - np.arange(3)[:, None], -(-outgrowing(short) // long))
        shorts = np.maximum(-((longs * long - needed) // short), 0)
        each = (longs * (lengths[0] + _CALL_COST) + shorts * (lengths[-1] + _CALL_COST)).min(0).mean()
        return each * (1 + _SECOND_SHAPE_COST * (len(lengths) - 1))

    step = round_up(top / 64, grain)
    longs = {*range(top, int(slots.max()) - 1, -step), round_up(slots.max(), grain)}
    pairs = [(long, short) for long in longs for short in range(step, long, step) if short > prefix and most > 1]
    return min(sorted([*((long,) for long in longs), *pairs]), key=cost)


def _sample(data: Dataset, batch_size: int, share: bool) -> list[list[Item]]:
    """Typical updates. They do not depend on the run's seed, so neither do the shapes."""
    size = min(batch_size, len(data))
    order = data.order(0, 0, shuffle=False)[permutation(len(data), 0, 2, 0)[: max(_SAMPLE, size)]].tolist()
    starts = range(0, len(order) - size + 1, size) if size else ()
    return [to_items([data[index] for index in order[start : start + size]], share=share) for start in starts]


def _long_lengths(slots: np.ndarray, grain: int, most: int) -> tuple[int, ...]:
    """Lengths for the examples that outgrow the usual row: the longest, and others that pay their way."""
    sizes, counts = np.unique(-(-slots // grain) * grain, return_counts=True)
    chosen = sizes[-1:].tolist()

    def padded(lengths: list[int]) -> int:
        ordered = np.sort(lengths)
        return int(ordered[np.searchsorted(ordered, sizes)] @ counts)

    while 0 < len(chosen) < most:
        extra = min(sizes.tolist(), key=lambda size: padded([*chosen, size]))
        if padded(chosen) - padded([*chosen, extra]) < 2 * _COMPILE_COST:  # Other examples fill about half the gap.
            break
        chosen.append(extra)
    return tuple(sorted(chosen))


def _label_density(data: Dataset) -> int:
    """Labels to a slot, rounded up. It passes 1 where shared tokens are labels."""
    items = to_items([data[index] for index in range(0, len(data), len(data) // 16 + 1)], share=True)
    return min(4, math.ceil(sum(item.example.labels for item in items) / max(1, total_slots(items))))


def _capacity(data: Dataset, batch_size: int, density: int, length: int) -> Capacity:
    fits = data.each("slots") <= length
    labels, sequences, pairs = (int(data.each(name)[fits].max(initial=0)) for name in Capacity._fields)
    return Capacity(
        labels=round_up(max(density * length, labels), min(GRAIN, length)),
        # No more than an update has, since the work of a recurrent mixer follows this number.
        sequences=max(min(length // 4, batch_size * sequences), sequences, 1),
        pairs=max(length // 4, pairs, 1) if data.kind == "preference" else 1,
    )
