"""The description of a benchmark, and what a contestant is handed."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple


class Skip(Exception):
    """Raise this in a contestant, or in `prepare`, to have it reported as skipped for the reason given."""


class Timing(NamedTuple):
    seconds: float  # The median of the calls after the first.
    warm_up: float  # How much longer the first call took: tracing, compiling and first-use costs.
    first: Any  # What the first call returned.


@dataclass(kw_only=True)
class Options:
    """What the user chose on the command line. None asks for the benchmark's own default."""

    data: Path | None = None
    model: str | None = None
    updates: int | None = None
    quick: bool = False


@dataclass(kw_only=True)
class Job(Options):
    """One process's view of the run."""

    inputs: Path  # Shared by `prepare` and all contestants, and removed when the benchmark ends.
    scratch: Path  # Empty, and this process's own. $JAXLORA_CACHE is inside it, so every process compiles afresh.
    started: float  # time.time() just before the process was started.
    steady_since: float = 0.0

    def steady(self) -> None:
        """Say that warm-up is over: GPU utilisation counts from here."""
        self.steady_since = time.time()

    def time(self, work: Callable[[], Any], *, calls: int) -> Timing:
        """Time `work` once to warm up, then `calls` times. It must wait for its own result."""
        start = time.perf_counter()
        first = work()
        cold = time.perf_counter() - start
        self.steady()
        durations = []
        for _ in range(calls):
            start = time.perf_counter()
            work()
            durations.append(time.perf_counter() - start)
        seconds = statistics.median(durations)
        return Timing(seconds, max(0.0, cold - seconds), first)


@dataclass(frozen=True)
class Contestant:
    """One way to do the work: `run(job, **settings)` returns a dict of what it measured."""

    name: str
    run: Callable[..., Mapping[str, Any]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: Sequence[str] = ()  # Packages to import; it is skipped if one is missing.
    env: Mapping[str, str] = field(default_factory=dict)  # For example {"JAX_NUM_CPU_DEVICES": "4"}.
    case: str = ""  # Contestants of one case do the same work, so they are compared and must agree.
    default: bool = True  # False: it runs only when --only names it.
    repeats: int | None = None  # A cap on --repeats, for one that is slow and far from the best.


@dataclass(frozen=True)
class Target:
    """A bound on a contestant's median, or on its ratio to the best peer that matches the pattern `peer`."""

    contestant: str
    peer: str | None = None
    metric: str | None = None  # The benchmark's own by default.
    at_least: float | None = None  # The best peer is the one with the highest figure.
    at_most: float | None = None  # The best peer is the one with the lowest figure.


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    contestants: Sequence[Contestant]
    metric: str  # The headline figure, which is plotted.
    higher_is_better: bool = True
    prepare: Callable[[Job], Mapping[str, Any] | None] | None = None  # What it returns is reported as the set-up.
    targets: Sequence[Target] = ()
    # Keys whose numbers, or lists of numbers, must agree within a case, to this share of max(1, |value|).
    agree: Mapping[str, float] = field(default_factory=lambda: {"loss": 1e-3})
    # Further lines for the report, from {contestant: {metric: median}} of the contestants that finished.
    notes: Callable[[dict[str, dict[str, float]]], Sequence[str]] | None = None
    repeats: int | None = None  # A cap on --repeats, for what is slow and steady, such as peak memory.
    default: bool = True  # False: it runs only when named.
    seconds: float | None = None  # A limit on the whole. No process may take more than a third of it.

    def select(self, patterns: Sequence[str]) -> list[Contestant]:
        """The contestants that match any of `patterns`, or the default ones when there are no patterns."""
        if not patterns:
            return [each for each in self.contestants if each.default]
        return [each for each in self.contestants if any(fnmatchcase(each.name, pattern) for pattern in patterns)]
