"""Giving each device enough tokens at a time to keep it busy."""

import dataclasses
import math

from jaxlora.kernels import kernels_for
from jaxlora.parallel.group import Group
from jaxlora.planning.choices import Plan, Work

_SAMPLED_UPDATES = 16


def useful_slots(group: Group) -> int:
    """How many tokens in one call keep one of these devices busy."""
    return kernels_for(group.local[0]).useful_slots


def update_slots(work: Work) -> float:
    """How many tokens of one update fall to each device, in all but a few updates."""
    assert work.source.slots is not None
    slots, count = work.source.slots, min(work.config.batch_size, len(work.source))
    return float(count * slots.mean() + 2 * math.sqrt(count) * slots.std()) / work.group.size


def filled(plan: Plan, work: Work) -> Plan:
    """`plan` with enough rows at a time to take an update in one micro-batch, up to what keeps a device busy."""
    if work.config.rows_per_device or work.config.reproducible or work.source.slots is None or not plan.row_length:
        return plan
    rows = min(math.ceil(update_slots(work) / plan.row_length), useful_slots(work.group) // plan.row_length)
    # Where the usual example outgrows the row, each row is that much longer, and fewer fill the device.
    rows //= max(1, round(work.source.slots.mean() / plan.row_length))
    return dataclasses.replace(plan, rows_per_device=max(1, rows))


def occupancy(work: Work, plan: Plan) -> tuple[float, float]:
    """Over the first updates, the share of slots that hold a token, and the tokens that a device gets in each."""
    loader = work.loader(plan)
    updates = [loader.update(step) for step in range(min(loader.steps_per_epoch, _SAMPLED_UPDATES))]
    held = sum(update.slots - update.padding for update in updates)
    return held / sum(update.slots for update in updates), held / len(updates) / work.group.size


def larger_batch_advice(work: Work, plan: Plan) -> str | None:
    """If the run leaves accelerators mostly empty, a sentence with the batch size that would fill them."""
    kernels = kernels_for(work.group.local[0])
    if work.source.slots is None or kernels.platform == "cpu":
        return None
    share, tokens = occupancy(work, plan)
    if share >= 0.5 and tokens >= kernels.row_length / 2:
        return None
    slots = work.source.slots
    # A device should get a usual row's worth, and as much as the long examples that another device is busy with.
    wanted = max(kernels.row_length, slots.mean() + 2 * slots.std())
    batch_size = math.ceil(wanted / slots.mean()) * work.group.size
    if min(batch_size, len(work.source)) <= work.config.batch_size:
        return None
    return (
        f"The devices are mostly empty: each gets about {tokens:,.0f} tokens in an update, and {share:.0%} of the "
        f"slots hold a token. batch_size={batch_size} would fill them. A larger batch may need a higher learning rate."
    )
