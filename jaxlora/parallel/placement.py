"""Where the base lives, and how a step runs on the devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlora.kernels import kernels_for
from jaxlora.kernels.record import Options
from jaxlora.parallel import health, sharded
from jaxlora.parallel.axis import AXIS
from jaxlora.parallel.group import Group, Program, jit_program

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
        self._settings: dict[str, Any] = {"static": (0,), "single_device": single_device, "compiler_options": options}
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
        return self._moved(program(*arguments), self.group.stacked)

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
        mesh = self.group.mesh
        placed = (self._moved(arg, NamedSharding(mesh, _spec(index, shared))) for index, arg in enumerate(args, 2))
        program = Program(step, shared, (0,), donate, compiler_options=self._options)
        return _shard_mapped(program, mesh), (objective, self.model, *placed)

    def _moved(self, tree: Any, sharding: NamedSharding) -> Any:
        """The same buffers, seen as one process's stacked arrays or as the whole job's. Nothing is copied."""
        if not self.group.spans_processes:
            return tree

        def view(array: jax.Array) -> jax.Array:
            parts = [shard.data for shard in array.addressable_shards]
            shape = (sharding.mesh.size, *array.shape[1:]) if sharding.spec else array.shape
            return jax.make_array_from_single_device_arrays(shape, sharding, parts)

        return jax.tree.map(view, tree)


def _spec(index: int, shared: tuple[int, ...]) -> PartitionSpec:
    return PartitionSpec() if index in shared else PartitionSpec(AXIS)


@functools.lru_cache(maxsize=256)
def _shard_mapped(program: Program, mesh: Mesh) -> Any:
    def on_every_device(objective: Any, model: Any, *args: Any) -> Any:
        def on_one(model: Any, *args: Any) -> Any:
            own = (x if i in program.shared else jax.tree.map(lambda leaf: leaf[0], x) for i, x in enumerate(args, 2))
            return jax.tree.map(lambda leaf: leaf[None], program.function(objective, model, *own))

        in_specs = (sharded.specs(model), *(_spec(index, program.shared) for index in range(2, 2 + len(args))))
        # Each device differentiates its own copy of the adapter, so no sum over devices must be slipped in.
        return jax.shard_map(on_one, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec(AXIS), check_vma=False)(
            model, *args
        )

    return jit_program(on_every_device, program)
