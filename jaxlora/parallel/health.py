"""Finding out which devices still work."""

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.errors import first_line

_simulated: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Health:
    """What a probe found. `problem` is None for a device that works."""

    device: Any
    seconds: float
    problem: str | None

    @property
    def ok(self) -> bool:
        return self.problem is None


def probe(devices: Sequence[Any] | None = None, *, timeout: float = 30.0) -> list[Health]:
    """Have each device compute a small product, and check the answer.

    Args:
        devices: A list of this process's devices. The default is all of them.
        timeout: The seconds after which a device that hangs counts as failed.

    Returns:
        A report for each device, with its `device`, whether it is `ok`, its `problem` or None, and the `seconds` taken.

    Example:
        >>> broken = [each.device for each in jl.parallel.probe() if not each.ok]
    """
    devices = jax.local_devices() if devices is None else devices
    found = [Health(device, timeout, f"no answer in {timeout:g} s") for device in devices]

    def examine(index: int) -> None:
        started = time.perf_counter()
        problem = _problem(devices[index])
        found[index] = Health(devices[index], time.perf_counter() - started, problem)

    # Daemon threads, so that a device that never answers cannot keep the process alive.
    threads = [threading.Thread(target=examine, args=(index,), daemon=True) for index in range(len(devices))]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return list(found)


def within(seconds: float, work: Callable[[], Any]) -> Any:
    """The result of `work`, or None if it takes longer than `seconds` or a device fails. A slow one is left running."""
    results = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            results.append(work())

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


@contextlib.contextmanager
def simulate_failure(*devices: Any) -> Iterator[None]:
    """Make devices seem broken within a `with` block, to rehearse recovery.

    Args:
        *devices: Devices from `jax.devices()`. They fail their probe, and work on them raises JAX's runtime error.

    Example:
        >>> with jl.parallel.simulate_failure(jax.devices()[0]):
        ...     assert not jl.parallel.probe()[0].ok
    """
    _simulated.extend(devices)
    try:
        yield
    finally:
        for device in devices:
            _simulated.remove(device)


def is_device_error(error: Exception) -> bool:
    """Whether XLA raised it. On JAX's fast path, XLA's errors arrive as ValueError with a status code in front."""
    return isinstance(error, jax.errors.JaxRuntimeError) or (
        type(error) is ValueError and bool(re.match(r"[A-Z_]{7,}: ", str(error)))
    )


def is_lost_peer(error: Exception) -> bool:
    """Whether an error of XLA's says that the connection to another process broke."""
    signs = r"(connection|socket) (closed|reset|refused)|broken pipe|remote process exited|heartbeat|gloo.*timed out"
    return bool(re.search(signs, str(error), re.IGNORECASE))


def raise_if_simulated(devices: Sequence[Any]) -> None:
    for device in _simulated:
        if device in devices:
            raise jax.errors.JaxRuntimeError(f"UNAVAILABLE: simulated failure of {device}")


def _problem(device: Any) -> str | None:
    matrix = np.arange(16, dtype=np.float32).reshape(4, 4)  # Exact at any matmul precision.
    try:
        raise_if_simulated([device])
        placed = jax.device_put(matrix, device)
        return None if np.array_equal(placed @ placed, matrix @ matrix) else "it gave a wrong answer"
    except Exception as error:  # Whatever goes wrong is the finding.
        return first_line(error)
