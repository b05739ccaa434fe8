"""Running programs side by side on one CPU device."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Lanes:
    """Starts programs from `count` threads in turn.

    On a CPU, JAX runs the programs that one thread starts in order, and those of different threads at once. A second
    program keeps cores busy while the first is in operations too small to share out. Results are the same either way.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = itertools.cycle([ThreadPoolExecutor(1, "jaxlora-lane") for _ in range(count)])

    def start(self, call: Callable[[], Any]) -> Any:
        """What `call` returns. It waits for the dispatch, compiling included, and not for the computation."""
        return next(self._threads).submit(call).result() if self.count > 1 else call()
