"""The devices that work on one job: placing arrays on them, running a function on each, and reading back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlora.errors import InputError, TrainingError, check_number
from jaxlora.parallel import axis, health

Devices = int | Sequence[Any] | None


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

    def share(self, tree: Any) -> Any:
        """Place read-only arrays for `run(shared=...)`. Unplaced, they would be copied at every call."""
        return jax.device_put(tree, NamedSharding(self.stacked.mesh, PartitionSpec()))

    def replicate(self, tree: Any) -> Any:
        """A stacked copy of each leaf that is safe to donate."""
        copies = jax.tree.map(lambda leaf: np.stack([np.asarray(leaf)] * len(self.local)), tree)
        return jax.device_put(copies, self.stacked)

    def split(self, tree: Any) -> Any:
        """Cut host arrays [size * rows, ...] into one block of rows a device, and place this process's blocks."""
        ranks = [self.devices.index(device) for device in self.local]
        blocks = jax.tree.map(lambda x: x.reshape(self.size, len(x) // self.size, *x.shape[1:])[ranks], tree)
        return jax.device_put(blocks, self.stacked)

    def fetch(self, tree: Any, device: Any = None) -> Any:
        """A host copy of one device's part of stacked arrays. No other device is touched."""
        device = device or self.local[0]

        def part(leaf: jax.Array) -> np.ndarray:
            shard = next(shard for shard in leaf.addressable_shards if shard.device == device)
            return np.asarray(shard.data)[0, ...].copy()

        return jax.tree.map(part, tree)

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

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        shared: tuple[int, ...] = (),
        static: tuple[int, ...] = (),
        donate: tuple[int, ...] = (),
    ) -> Any:
        """Start `function` on every device. Arguments and results are stacked, except the `shared` and `static`."""
        health.raise_if_simulated(self.devices)
        return _mapped(function, self.devices, len(args), shared, static, donate)(*args)

    def lower(
        self,
        function: Callable[..., Any],
        *args: Any,
        shared: tuple[int, ...] = (),
        static: tuple[int, ...] = (),
        donate: tuple[int, ...] = (),
    ) -> Any:
        """The program that `run` would start, for inspection."""
        return _mapped(function, self.devices, len(args), shared, static, donate).lower(*args)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _mapped(
    function: Callable[..., Any],
    devices: tuple[Any, ...],
    count: int,
    shared: tuple[int, ...],
    static: tuple[int, ...],
    donate: tuple[int, ...],
) -> Callable[..., Any]:
    return jax.pmap(
        function,
        axis.AXIS,
        in_axes=tuple(None if i in shared + static else 0 for i in range(count)),
        static_broadcasted_argnums=static,
        donate_argnums=donate,
        devices=devices,
        axis_size=len(devices) if jax.process_count() > 1 else None,
    )
