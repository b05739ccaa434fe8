"""The adapter that is being trained, as a source of sampled examples sees it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxlora.parallel.group import local_part
from jaxlora.training.executor import Executor


@dataclasses.dataclass
class PlacedPolicy:
    """Implements `Policy`. `stacked` gives the adapter on the executor's devices, and `steps` the updates so far."""

    executor: Executor
    stacked: Callable[[], Any]
    steps: Callable[[], int] = lambda: 0

    def __post_init__(self) -> None:
        self.group, self.beat = self.executor.group, self.executor.beat

    @property
    def step(self) -> int:
        return self.steps()

    def adapter(self) -> Any:
        return self.group.fetch(self.stacked())

    def local_models(self) -> list[tuple[Any, Any]]:
        model = self.executor.placement.model
        if model.mesh is not None:
            return [(self.group.local[0], model)]
        return [(device, local_part(model, device)) for device in self.group.local]

    def values(self, batches: Sequence[Any], adapter: Any = None) -> list[np.ndarray]:
        return self.executor.values(batches, adapter)

    def compile(self, batches: Sequence[Any], *, values: bool) -> None:
        self.executor.compile_ahead(self.stacked(), batches, values=values)
