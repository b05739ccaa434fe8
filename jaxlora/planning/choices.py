"""A plan, and the one that a run starts from."""

import dataclasses
import functools
from typing import Any

from jaxlora.batch import Layout
from jaxlora.config import TrainConfig
from jaxlora.data.pack.row_lengths import LONG_RUN
from jaxlora.data.source import Order, Source, TextSource, Updates
from jaxlora.errors import InputError
from jaxlora.inference.images import tower_bytes
from jaxlora.kernels import kernels_for
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group

PLAN_SETTINGS = ("remat", "row_length", "rows_per_device")  # What a TrainConfig may fix of a plan.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that change speed, memory and rounding, but not the maths."""

    remat: str | None
    row_length: int | None  # For array data, examples in a block; None is an equal share for each device.
    rows_per_device: int
    max_shapes: int | None = None  # As in `Layout`.
    kernels: str | None = dataclasses.field(default=None, compare=False)  # Their stored name.

    def layout(self, config: TrainConfig, devices: int) -> Layout:
        row_length = self.row_length or -(-config.batch_size // devices)
        return Layout(row_length, self.rows_per_device, devices, config.reproducible, max_shapes=self.max_shapes)


@dataclasses.dataclass(frozen=True)
class Work:
    """What a plan is made for."""

    model: Any
    adapter: Any
    source: Source
    config: TrainConfig
    group: Group
    teacher: Any = None  # The objective's, whose weights are on the devices too.

    @functools.cached_property
    def tower_bytes(self) -> tuple[int, int]:
        """On each device, for the data's images: the tower's weights if the model lacks them, and its work."""
        if not (pictures := getattr(self.source.dataset, "pictures", ())):
            return 0, 0
        weights, working = tower_bytes(self.model, pictures, self.group.local[0])
        return 0 if self.model.has_tower else weights, working

    def first_plan(self, earlier: Plan | None = None) -> Plan:
        """The user's choices; for the rest, those of the run being resumed, or else the usual ones."""
        config, source, device = self.config, self.source, self.group.local[0]
        if config.rows_per_device and source.slots is None:
            raise InputError("For array data, row_length sets how many examples a device takes; drop rows_per_device.")
        kernels, model = kernels_for(device), self.model.for_device(device) if isinstance(self.model, Model) else None
        row_length = source.usual_row_length(kernels.row_length, config.batch_size, reproducible=config.reproducible)
        # This goes by the data and not by the number of steps, so that a run that is made longer keeps its rows.
        is_short = isinstance(source, TextSource) and source.steps_per_epoch(config.batch_size) < LONG_RUN
        shapes = kernels.short_run_shapes if is_short else kernels.max_shapes
        plan = earlier or Plan(model.remat if model else None, row_length, 1, shapes)
        chosen = {name: value for name in PLAN_SETTINGS if (value := getattr(config, name)) is not None}
        return dataclasses.replace(plan, **chosen, kernels=model.kernels.stored_name if model else None)

    def loader(self, plan: Plan) -> Updates:
        order = Order(self.config.batch_size, self.config.seed, self.config.shuffle)
        return self.source.loader(order, plan.layout(self.config, self.group.size))
