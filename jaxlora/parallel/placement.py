"""Where the base lives, and how a step runs on the devices.

Both placements `run` or `trace` a function `step(static, model, *args)`, with the `settings` of a `Program`. `each`
gives `start(batch)` for each placed micro-batch in order, and may run up to `at_once` of them side by side.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlora.kernels import kernels_for
from jaxlora.parallel import health, sharded
from jaxlora.parallel.group import Group, Program, shard_mapped

Step = Callable[..., Any]  # (static, model, *arguments), for one device's examples.


class Replicated:
    """A whole copy of the base on each device, with steps run by pmap.

    With `single_device`, each device runs the program that it would run alone.
    """

    def __init__(self, group: Group, model: Any, single_device: bool) -> None:
        self._group, self.model, self._kernels = group, group.share(model), kernels_for(group.local[0])()
        self._settings: dict[str, Any] = {"static": (0,), "single_device": single_device, "is_local": True}
        self._programs: set[tuple[Any, ...]] = set()

    def run(self, step: Step, static: Any, *args: Any, **settings: Any) -> Any:
        threaded = self._settings["single_device"] and self._kernels.launch_blocks and _has_global_settings()
        # Around a call that may compile, give back the heap that XLA's compiler freed, before the step needs it.
        program = step, *map(np.shape, jax.tree.leaves(args))
        if is_new := program not in self._programs:
            self._programs.add(program)
            self._kernels.release_host_memory()
        result = self._group.run(step, static, self.model, *args, threaded=threaded, **self._settings, **settings)
        if is_new:
            self._kernels.release_host_memory()
        return result

    def trace(self, step: Step, static: Any, *args: Any, **settings: Any) -> Any:
        return self._group.trace(step, static, self.model, *args, **self._settings, **settings)

    def each(self, start: Callable[[Any], Any], batches: Sequence[Any], at_once: int) -> Iterator[Any]:
        if at_once == 1 or not _has_global_settings():
            yield from map(start, batches)
            return
        # JAX runs the programs of different threads side by side. Each waits for its own before it takes the next.
        threads = ThreadPoolExecutor(at_once, "jaxlora-batch")
        try:
            yield from threads.map(lambda batch: jax.block_until_ready(start(batch)), batches)
        finally:
            threads.shutdown(wait=False)  # Ctrl-C should not wait for the micro-batches under way.


def _has_global_settings() -> bool:
    """Whether another thread has this one's JAX settings. It has not inside `with jax.default_matmul_precision`."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: jax.config.values).result() == jax.config.values


class ShardedBase:
    """The base's matrices divided among the devices, with steps run by `shard_map`. Everything else is as for pmap."""

    def __init__(self, group: Group, model: Any) -> None:
        self._group, self.model = group, model

    def run(self, step: Step, static: Any, *args: Any, **settings: Any) -> Any:
        health.raise_if_simulated(self._group.devices)
        program, arguments = self._prepare(Program(step, static=(0,), **settings), static, args)
        return self._group.viewed(program(*arguments), self._group.stacked)

    def trace(self, step: Step, static: Any, *args: Any, **settings: Any) -> Any:
        program, arguments = self._prepare(Program(step, static=(0,), **settings), static, args)
        return program.trace(*arguments)

    def each(self, start: Callable[[Any], Any], batches: Sequence[Any], at_once: int) -> Iterator[Any]:
        # The devices exchange weights throughout a step, so one that ran ahead would only wait inside a collective.
        return (jax.block_until_ready(start(batch)) for batch in batches)

    def _prepare(self, program: Program, static: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        mapped = shard_mapped(program, self._group.mesh, sharded.specs)
        return mapped, (static, self.model, *self._group.whole(program, args, first=2))
