"""The devices that work on one job: placing arrays on them, running a function on each, and reading back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlora.errors import InputError, TrainingError, check_number
from jaxlora.kernels.record import Options
from jaxlora.parallel import axis, health

Devices = int | Sequence[Any] | None


class Program(NamedTuple):
    """A function for each device. Its arguments and results are stacked, except the `shared` and `static` arguments."""

    function: Callable[..., Any]
    shared: tuple[int, ...] = ()
    static: tuple[int, ...] = ()
    donate: tuple[int, ...] = ()
    # XLA fuses a program for several devices differently from one for a single device, which changes the rounding. This
    # gives each device the single-device program, with no collectives, at the price of compiling for each.
    single_device: bool = False
    compiler_options: Options = ()
    is_local: bool = False  # It has no collectives, and each process runs it alone.

    def spec(self, index: int) -> PartitionSpec:
        """How an argument lies on the devices."""
        return PartitionSpec() if index in self.shared else PartitionSpec(axis.AXIS)

    def on_one_device(self, *args: Any) -> Any:
        """The function, for stacked arguments and results of one slice."""
        whole = self.shared + self.static
        own = [arg if i in whole else jax.tree.map(lambda x: x[0], arg) for i, arg in enumerate(args)]
        return jax.tree.map(lambda x: x[None], self.function(*own))


@dataclasses.dataclass(frozen=True)
class Group:
    """Devices in rank order, over all processes. A *stacked* array has a first axis over this process's devices."""

    devices: tuple[Any, ...]

    @classmethod
    def of(cls, devices: Devices = None) -> "Group":
        """All devices, the first `devices` of each process, or exactly those listed."""
        available = sorted(jax.devices(), key=lambda device: device.process_index)
        if devices is None:
            return cls(tuple(available))
        if isinstance(devices, Sequence):
            if not devices or any(d not in available for d in devices) or len(set(devices)) < len(devices):
                raise InputError(f"devices is {devices!r}; give a number, or distinct devices from jax.devices().")
            return cls(tuple(devices))
        check_number("devices", devices, whole=True, least=1)
        if devices > jax.local_device_count():
            advice = "Ask for fewer."
            if jax.default_backend() == "cpu":
                advice = f"For virtual ones, call jaxlora.parallel.use_cpu_devices({devices}) before any use of JAX."
            raise InputError(f"devices is {devices}, but this process has {jax.local_device_count()}. {advice}")
        by_process = [[d for d in available if d.process_index == index] for index in range(jax.process_count())]
        return cls(tuple(device for own in by_process for device in own[:devices]))

    @property
    def size(self) -> int:
        return len(self.devices)

    @functools.cached_property
    def local(self) -> tuple[Any, ...]:
        return tuple(device for device in self.devices if device.process_index == jax.process_index())

    @property
    def spans_processes(self) -> bool:
        return len(self.local) < self.size

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes logs and moves files."""
        return self.devices[0] in self.local

    @functools.cached_property
    def stacked(self) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.local), (axis.AXIS,)), PartitionSpec(axis.AXIS))

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The devices of all processes."""
        return Mesh(np.array(self.devices), (axis.AXIS,))

    def share(self, tree: Any) -> Any:
        """Place read-only arrays for `run(shared=...)`. Unplaced, they would be copied at every call."""
        return self._put(tree, NamedSharding(self.stacked.mesh, PartitionSpec()))

    def replicate(self, tree: Any) -> Any:
        """A stacked copy of each leaf that is safe to donate."""
        copies = jax.tree.map(lambda leaf: np.stack([np.asarray(leaf)] * len(self.local)), tree)
        return jax.device_put(copies, self.stacked)

    def outline(self, tree: Any) -> Any:
        """What stands in `lower` for stacked arrays with these shapes on each device."""
        count = len(self.local)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype, sharding=self.stacked), tree)

    def split(self, tree: Any) -> Any:
        """Cut host arrays [size * rows, ...] into one block of rows a device, and place this process's blocks."""
        ranks = [self.devices.index(device) for device in self.local]
        blocks = jax.tree.map(lambda x: x.reshape(self.size, len(x) // self.size, *x.shape[1:])[ranks], tree)
        return self._put(blocks, self.stacked)

    def _put(self, tree: Any, sharding: NamedSharding) -> Any:
        return jax.device_put(tree, sharding)

    def fetch(self, tree: Any, device: Any = None) -> Any:
        """A host copy of one device's part of stacked arrays. No other device is touched."""
        device = device or self.local[0]
        return jax.tree.map(lambda leaf: np.asarray(_part(leaf, device))[0, ...].copy(), tree)

    def fetch_all(self, tree: Any) -> Any:
        """Every device's part of stacked arrays as host arrays [size, ...]. All processes must call it."""
        return self.fetch(self.run(axis.all_gather, tree)) if self.spans_processes else jax.device_get(tree)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process raised it. All processes must call it."""
        if not self.spans_processes:
            return list(flags)
        return [bool(flag) for flag in self.fetch_all(self.replicate(np.array(flags, np.int32))).any(axis=0)]

    def agree(self, number: int) -> bool:
        """Whether every process gave the same number. All processes must call it."""
        return not self.spans_processes or bool((self.fetch_all(self.replicate(np.int32(number))) == number).all())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No process leaves the block before all have, and an error in one is an error in all."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False)[0]:
            raise TrainingError("Another process of this job stopped with an error; its log says why.")

    def run(self, function: Callable[..., Any], *args: Any, threaded: bool = False, **settings: Any) -> Any:
        """Start `function` on every device, as a `Program` with these `settings`.

        With `threaded`, each device's own program is started by a thread of its own, since it may hold that thread up.
        """
        health.raise_if_simulated(self.devices)
        program = Program(function, **settings)
        # pmap takes no compiler options, and a jit around it takes no arrays that only one process has.
        if program.compiler_options and self.spans_processes and not (program.is_local or program.single_device):
            return self.viewed(shard_mapped(program, self.mesh)(*self.whole(program, args)), self.stacked)
        if not program.single_device:
            return self._mapped(program, len(args))(*_boxed(args))
        parts = [_parts(args, program.static, device) for device in self.local]
        with ThreadPoolExecutor(len(parts), "jaxlora-device") as threads:
            each = threads.map if threaded and len(parts) > 1 else map
            results = list(each(lambda own: _single(program)(*own), parts))

        def stack(*parts: jax.Array) -> jax.Array:
            shape = (len(parts), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, self.stacked, list(parts))

        return jax.tree.map(stack, *results)

    def trace(self, function: Callable[..., Any], *args: Any, **settings: Any) -> Any:
        """The local program that `run` would start, for inspection. A stacked argument may come from `outline`."""
        program = Program(function, **settings)._replace(is_local=True)
        if program.single_device:
            return _single(program).trace(*_parts(args, program.static, self.local[0]))
        return self._mapped(program, len(args)).trace(*_boxed(args))

    def _mapped(self, program: Program, count: int) -> Any:
        return _mapped(program, self.local if program.is_local else self.devices, count)

    def as_shared(self, tree: Any) -> Any:
        """Stacked arrays whose slices are all the same, seen as one slice on every device. Nothing is copied."""
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda array: _view(array, (1, *array.shape[1:]), sharding), tree)

    def across_processes(self, tree: Any) -> Any:
        """The arrays of `tree` that came from `share`, as those of the whole job. The others already are."""
        if not self.spans_processes:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda x: self.viewed(x, sharding) if x.is_fully_addressable else x, tree)

    def whole(self, program: Program, args: Sequence[Any], first: int = 0) -> list[Any]:
        """The program's arguments from number `first` on, as arrays of the whole job."""
        return [
            arg if i in program.static else self.viewed(arg, NamedSharding(self.mesh, program.spec(i)))
            for i, arg in enumerate(args, first)
        ]

    def viewed(self, tree: Any, sharding: NamedSharding) -> Any:
        """The same buffers, seen as one process's stacked arrays or as the whole job's. Nothing is copied."""
        if not self.spans_processes:
            return tree

        def view(array: jax.Array) -> jax.Array:
            return _view(array, (sharding.mesh.size, *array.shape[1:]) if sharding.spec else array.shape, sharding)

        # One from the host is the same in every process.
        return jax.tree.map(lambda leaf: view(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


class OutlineGroup(Group):
    """A group that places nothing and gives shapes in place of arrays, so that `lower` needs no device."""

    def replicate(self, tree: Any) -> Any:
        return self.outline(tree)

    def _put(self, tree: Any, sharding: NamedSharding) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _view(array: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shape, sharding, [shard.data for shard in array.addressable_shards])


def _boxed(args: tuple[Any, ...]) -> list[tuple[Any]]:
    """Given plain in_axes, pmap pairs them with leaves and not arguments whenever the two are equal in number."""
    return [(arg,) for arg in args]


def _part(leaf: Any, device: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        shape = leaf.sharding.shard_shape(leaf.shape)
        return leaf.update(shape=shape, sharding=jax.sharding.make_single_device_sharding(device))
    if not isinstance(leaf, jax.Array):
        return leaf
    return next(shard.data for shard in leaf.addressable_shards if shard.device == device)


def local_part(tree: Any, device: Any) -> Any:
    """One device's buffers of placed arrays. Nothing is copied."""
    return jax.tree.map(lambda leaf: _part(leaf, device), tree)


def _parts(args: tuple[Any, ...], static: tuple[int, ...], device: Any) -> list[Any]:
    return [arg if i in static else local_part(arg, device) for i, arg in enumerate(args)]


def _jitted(function: Callable[..., Any], program: Program) -> Any:
    options = dict(program.compiler_options or ()) or None
    return jax.jit(
        function,
        static_argnums=program.static,
        donate_argnums=program.donate,
        keep_unused=True,
        compiler_options=options,
    )


@functools.lru_cache(maxsize=256)
def _single(program: Program) -> Any:
    return _jitted(program.on_one_device, program)


@functools.lru_cache(maxsize=256)
def shard_mapped(program: Program, mesh: Mesh, own_specs: Callable[[Any], Any] | None = None) -> Any:
    """The program under `shard_map`. With `own_specs`, that says how each shared argument lies on the devices."""

    def on_every_device(*args: Any) -> Any:
        def on_one(own: dict[int, Any]) -> Any:
            return program.on_one_device(*(own.get(i, arg) for i, arg in enumerate(args)))

        arrays = {i: arg for i, arg in enumerate(args) if i not in program.static}
        specs = {i: own_specs(x) if own_specs and i in program.shared else program.spec(i) for i, x in arrays.items()}
        # Each device differentiates its own copy of the adapter, so no sum over devices must be slipped in.
        mapped = jax.shard_map(
            on_one, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec(axis.AXIS), check_vma=False
        )
        return mapped(arrays)

    return _jitted(on_every_device, program)


@functools.lru_cache(maxsize=256)
def _mapped(program: Program, devices: tuple[Any, ...], count: int) -> Any:
    def on_every_device(*boxes: tuple[Any]) -> Any:
        return program.function(*(arg for (arg,) in boxes))

    is_plain = not (program.compiler_options or program.is_local)
    mapped = jax.pmap(
        on_every_device,
        axis.AXIS,
        in_axes=tuple((None if i in program.shared + program.static else 0,) for i in range(count)),
        static_broadcasted_argnums=program.static,
        donate_argnums=program.donate if is_plain else (),
        devices=devices,
        axis_size=len(devices) if jax.process_count() > 1 else None,
    )
    return mapped if is_plain else _jitted(lambda *boxes: mapped(*boxes), program)
