"""Giving each device enough tokens at a time to keep it busy."""

import dataclasses
import math

from jaxlora.data.pack.update import Update
from jaxlora.kernels import kernels_for
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group
from jaxlora.planning.choices import Plan, Work

_SAMPLED_UPDATES, _SAMPLED_EXAMPLES = 16, 2048


def useful_slots(group: Group) -> int:
    """How many tokens in one call keep one of these devices busy."""
    return kernels_for(group.local[0]).useful_slots


def update_slots(work: Work) -> float:
    """How many tokens of one update fall to each device, in all but a few updates."""
    assert work.source.slots is not None
    slots, count = work.source.slots, min(work.config.batch_size, len(work.source))
    return float(count * slots.mean() + 2 * math.sqrt(count) * slots.std()) / work.group.size


def filled(plan: Plan, work: Work) -> Plan:
    """`plan` with the rows at a time that cost least. More rows need fewer calls, but leave more slots empty."""
    if work.config.rows_per_device or work.config.reproducible or work.source.slots is None or not plan.row_length:
        return plan
    rows = min(math.ceil(update_slots(work) / plan.row_length), useful_slots(work.group) // plan.row_length)
    # Where the usual example outgrows the row, each row is that much longer, and fewer fill the device.
    rows //= max(1, round(work.source.slots.mean() / plan.row_length))
    plans = [dataclasses.replace(plan, rows_per_device=count) for count in range(max(1, rows), 0, -1)]
    if len(plans) == 1 or not math.isfinite(per_call := _call_slots(work)):
        return plans[0]

    def cost(plan: Plan) -> float:
        return sum(update.slots / work.group.size + per_call * len(update.batches) for update in _sample(work, plan))

    return min(plans, key=cost)


def _call_slots(work: Work) -> float:
    """What a micro-batch costs apart from its slots, in slots. With experts or shards, each call moves all weights."""
    if not isinstance(model := work.model, Model) or model.config.experts or model.mesh is not None:
        return math.inf
    weights = sum(math.prod(site.shape) * len(site.paths) for site in model.config.sites if site.kind == "linear")
    return kernels_for(work.group.local[0]).call_cost * model.config.num_hidden_layers / weights


def _sample(work: Work, plan: Plan) -> list[Update]:
    loader, most = work.loader(plan), min(_SAMPLED_UPDATES, -(-_SAMPLED_EXAMPLES // work.config.batch_size))
    return [loader.update(step) for step in range(min(loader.steps_per_epoch, most))]


def occupancy(work: Work, plan: Plan) -> tuple[float, float]:
    """Over the first updates, the share of slots that hold a token, and the tokens that a device gets in each."""
    updates = _sample(work, plan)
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
