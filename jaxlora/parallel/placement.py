"""Where the base lives, and how a step runs on the devices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from jaxlora.kernels import kernels_for
from jaxlora.kernels.record import Options
from jaxlora.parallel import health, sharded
from jaxlora.parallel.group import Group, Program, shard_mapped

Step = Callable[..., Any]  # (objective, model, *arguments), for one device's examples.


class Placement(Protocol):
    """A model on a group of devices. As for `Group.run`, arguments and results are stacked unless they are `shared`."""

    group: Group
    model: Any
    lanes: int  # Micro-batches that run at once on a device.
    runs_single_device_program: bool

    def run(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        """Start `step(objective, model, *args)` on every device. `shared` and `donate` count from the objective."""

    def lower(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        """The program that `run` would start."""

    def each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        """`start(batch)` for each placed micro-batch, in order."""


class Replicated:
    """A whole copy of the base on each device, with steps run by pmap.

    With `single_device`, each device runs the program that it would run alone. `any_thread` says that the step
    relies on none of the caller's thread-local JAX settings. Up to `max_lanes` micro-batches may then run at once.
    """

    def __init__(
        self, group: Group, model: Any, options: Options, *, single_device: bool, any_thread: bool, max_lanes: int
    ) -> None:
        self.group, self.model = group, group.share(model)
        self._kernels = kernels_for(group.local[0])()
        self.lanes = min(self._kernels.lanes, max_lanes) if any_thread and group.size == 1 else 1
        self.runs_single_device_program = single_device or group.size == 1
        self._threaded = any_thread and self._kernels.launch_blocks
        self._settings: dict[str, Any] = {"static": (0,), "single_device": single_device, "is_local": True}
        self._settings["compiler_options"] = options
        self._programs: set[tuple[Any, ...]] = set()

    def run(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        settings = self._settings | {"shared": (1, *shared), "donate": donate}
        with self._releasing_memory((step, *map(np.shape, jax.tree.leaves(args)))):
            return self.group.run(step, objective, self.model, *args, threaded=self._threaded, **settings)

    def lower(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        return self.group.lower(
            step, objective, self.model, *args, shared=(1, *shared), donate=donate, **self._settings
        )

    def each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        if self.lanes == 1:
            yield from map(start, batches)
            return
        # JAX runs the programs of different threads side by side. Each waits for its own before it takes the next.
        threads = ThreadPoolExecutor(self.lanes, "jaxlora-lane")
        try:
            yield from threads.map(lambda batch: jax.block_until_ready(start(batch)), batches)
        finally:
            threads.shutdown(wait=False)  # Ctrl-C should not wait for the micro-batches under way.

    @contextlib.contextmanager
    def _releasing_memory(self, program: tuple[Any, ...]) -> Iterator[None]:
        """Around a call that may compile, give back the heap that XLA's compiler freed, before the step needs it."""
        if is_new := program not in self._programs:
            self._programs.add(program)
            self._kernels.release_host_memory()
        yield
        if is_new:
            self._kernels.release_host_memory()


class ShardedBase:
    """The base's matrices divided among the devices, with steps run by `shard_map`. Everything else is as for pmap."""

    lanes, runs_single_device_program = 1, False

    def __init__(self, group: Group, model: Any, options: Options) -> None:
        self.group, self.model, self._options = group, model, options

    def run(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        health.raise_if_simulated(self.group.devices)
        program, arguments = self._prepare(step, objective, args, shared, donate)
        return self.group.viewed(program(*arguments), self.group.stacked)

    def lower(
        self, step: Step, objective: Any, *args: Any, shared: tuple[int, ...] = (), donate: tuple[int, ...] = ()
    ) -> Any:
        program, arguments = self._prepare(step, objective, args, shared, donate)
        return program.lower(*arguments)

    def each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        # The devices exchange weights throughout a step, so one that ran ahead would only wait inside a collective.
        return (jax.block_until_ready(start(batch)) for batch in batches)

    def _prepare(
        self, step: Step, objective: Any, args: tuple[Any, ...], shared: tuple[int, ...], donate: tuple[int, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        program = Program(step, (1, *shared), (0,), donate, compiler_options=self._options)
        mapped = shard_mapped(program, self.group.mesh, sharded.specs)
        return mapped, (objective, self.model, *self.group.whole(program, args, first=2))
