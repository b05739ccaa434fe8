"""One training run on 1, 2 and 4 devices: scaling efficiency, time spent communicating, and recovery time."""

import contextlib
import time

from bench.harness import Benchmark, Contestant, Job
from bench.lm import examples, ours
from bench.lm import work as shared
from bench.sync import VIRTUAL, need_devices


def prepare(job: Job) -> dict:
    return examples.prepare(job, updates=2, batch_size=8)


def train(job: Job, *, devices: int, fail: bool = False, **options: object) -> dict:
    import jax

    import jaxlora as jl

    need_devices(devices)
    work = shared.load(job)
    (model, adapter), data = ours.load(work), ours.load_data(work)
    config = ours.config(work, devices=devices, **options)
    if fail:
        with contextlib.ExitStack() as stack:
            failure = jl.parallel.simulate_failure(jax.local_devices()[devices - 1])
            callbacks = [lambda run: run.step == 1 and stack.enter_context(failure)]
            history = jl.train(model, adapter, data, config, callbacks=callbacks).history
        figures = {"recovery s": history[1]["recovery_seconds"]} if history[1:] else {}
    else:
        jl.train(model, adapter, data, config)  # Compiles every shape.
        job.steady()
        start = time.perf_counter()
        history = jl.train(model, adapter, data, config).history
        figures = {"tokens/s": work.tokens / (time.perf_counter() - start)}
        if timed := [record for record in history if "sync_seconds" in record]:
            syncing, whole = (sum(record[name] for record in timed) for name in ("sync_seconds", "seconds"))
            figures |= {"sync ms": 1e3 * syncing / len(timed), "sync %": 100 * syncing / whole}
    return figures | work.losses([record["loss"] for record in history])


def notes(found: dict[str, dict[str, float]]) -> list[str]:
    speeds = {count: found[name]["tokens/s"] for count in (1, 2, 4) if (name := f"devices-{count}") in found}
    lines = [
        f"Scaling efficiency on {count} devices: {speed / (count * speeds[1]):.0%} of {count} times one device's speed."
        for count, speed in speeds.items()
        if count > 1 and 1 in speeds
    ]
    return [
        *lines,
        "Recovery runs from a simulated failure to the end of the next update, compiling included.",
        VIRTUAL,
    ]


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        *(Contestant(f"devices-{count}", train, {"devices": count}) for count in (1, 2, 4)),
        Contestant("devices-2-ring", train, {"devices": 2, "all_reduce": "ring"}, default=False),
        Contestant("devices-2-reproducible", train, {"devices": 2, "reproducible": True}),
        Contestant("devices-2-one-fails", train, {"devices": 2, "fail": True}),
    ],
    repeats=1,
    notes=notes,
)
