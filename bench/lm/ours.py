"""jaxlora on the benchmarks' work."""

import itertools
import math
import time
from typing import Any

from bench.harness import Contestant, Job, Skip
from bench.lm import peers
from bench.lm import work as shared
from bench.lm.work import Work


class Compiling:
    """Counts what JAX traces, lowers and compiles from now on."""

    def __init__(self) -> None:
        import jax

        self.programs = 0  # Built by XLA, and not found in the persistent cache.
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._on_span)
        jax.monitoring.register_event_listener(self._on_event)

    def _on_span(self, event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start, end))
            self.programs += event.endswith("backend_compile_duration")

    def _on_event(self, event: str, **_: Any) -> None:
        self.programs -= event == "/jax/compilation_cache/cache_hits"

    @property
    def seconds(self) -> float:
        """Spans nest, so each moment is counted once."""
        total, reached = 0.0, -math.inf
        for start, end in sorted(self._spans):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total


def load(work: Work, **options: Any) -> tuple[Any, Any]:
    import jaxlora as jl

    model = jl.load_model(work.model, dtype=work.dtype, **options)
    return model, jl.load_adapter(work.adapter, model)


def load_data(work: Work) -> Any:
    import jaxlora as jl

    records = shared.read_records(work.data)
    tokenizer = None if "input_ids" in records[0] else jl.load_tokenizer(work.model)
    return jl.load_data(records, tokenizer, max_length=None)


def config(work: Work, **options: Any) -> Any:
    """What the comparison does not fix keeps jaxlora's default. The peers use one device, so this does too."""
    import jaxlora as jl

    fixed = {"steps": work.updates, "batch_size": work.batch_size, "shuffle": False, "devices": 1}
    return jl.TrainConfig(learning_rate=shared.LEARNING_RATE, max_grad_norm=shared.MAX_GRAD_NORM, **fixed | options)


def train(job: Job, *, name: str = "", **options: Any) -> dict[str, Any]:
    work = shared.load(job, name)
    return time_training(job, work, *load(work), **options)


def time_training(job: Job, work: Work, model: Any, adapter: Any, **options: Any) -> dict[str, Any]:
    """Train twice. Any update may meet a new row length and compile, so the whole second call is what is timed."""
    import jaxlora as jl

    data, compiling = load_data(work), Compiling()
    objective = jl.objectives.DPO(beta=shared.DPO_BETA) if work.objective == "dpo" else work.objective

    moments: list[float] = []

    def run() -> list[dict[str, Any]]:
        note = [lambda _: moments.append(time.time())]
        return jl.train(model, adapter, data, config(work, **options), objective=objective, callbacks=note).history

    run()
    whole = time.time() - job.started
    job.steady()
    start = time.perf_counter()
    history = run()
    seconds = time.perf_counter() - start
    losses = [record["loss"] for record in history]
    figures = work.trained(seconds=seconds, compiling=compiling.seconds, whole=whole, losses=losses)
    figures["start-up s"] = moments[0] - job.started
    figures["overhead in updates"] = (whole - seconds) / (seconds / len(history))
    tokens = sum(record["tokens"] for record in history)
    return figures | {"tokens": [tokens], "each update s": [record["seconds"] for record in history]}


def train_once(job: Job, *, name: str = "") -> dict[str, Any]:
    """For a long run. Its speed is that of the updates in which nothing was compiled."""
    import jaxlora as jl

    work, compiling = shared.load(job, name), Compiling()
    marks: list[tuple[float, float]] = []
    note = [lambda _: marks.append((time.perf_counter(), compiling.seconds))]
    history = jl.train(*load(work), load_data(work), config(work), callbacks=note).history
    whole, updates = time.time() - job.started, zip(history[1:], itertools.pairwise(marks), strict=True)
    steady = [(record["tokens"], end[0] - start[0]) for record, (start, end) in updates if end[1] == start[1]]
    if not steady:
        raise Skip("every update compiled something; raise --updates")
    tokens, seconds = map(sum, zip(*steady, strict=True))
    losses = [record["loss"] for record in history]
    figures = work.trained(
        seconds=seconds * work.tokens / tokens, compiling=compiling.seconds, whole=whole, losses=losses
    )
    return figures | {"updates timed": len(steady), "tokens": [sum(record["tokens"] for record in history)]}


def candidates() -> list[Contestant]:
    """Settings to try on other hardware. They run only with --only."""
    changes = {f"remat-{remat}": {"remat": remat} for remat in ("none", "matmuls", "full")}
    changes |= {f"row{length}": {"row_length": length} for length in (256, 512, 1024, 2048)}
    tries = [Contestant(f"jaxlora-try-{name}", train, change, default=False) for name, change in changes.items()]
    return [*tries, Contestant("jaxlora-try-huge-pages", train, env=peers.HUGE_PAGES, default=False)]
