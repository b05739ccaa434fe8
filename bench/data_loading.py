"""Feeding a step of a few milliseconds, over workers, prefetch depth, device prefetch and persistent workers."""

import itertools
import time

from bench.harness import Benchmark, Contestant, Job
from bench.lm import examples
from bench.lm import work as shared

BATCH_SIZE = 16
DEFAULT = {"workers": 1, "depth": 2, "on_device": False, "persistent": True}
CHANGES = {
    "default": {},
    "workers-0": {"workers": 0},
    "workers-2": {"workers": 2},
    "workers-4": {"workers": 4},
    "depth-1": {"depth": 1},
    "depth-8": {"depth": 8},
    "device-prefetch": {"on_device": True},
    "new-workers-each-epoch": {"persistent": False},
}


def prepare(job: Job) -> dict:
    records = examples.source(job)
    shared.create(job).with_records(records, tokens=0, labels=0)
    return {"data": examples.name(job), "examples": len(records), "batch size": BATCH_SIZE, "default": str(DEFAULT)}


def feed(job: Job, *, workers: int, depth: int, on_device: bool, persistent: bool) -> dict:
    import jax
    import jax.numpy as jnp

    import jaxlora as jl
    from jaxlora.data import Loader, prefetch

    work = shared.load(job)
    loader = Loader(jl.load_data(work.data, jl.load_tokenizer(work.model)), batch_size=BATCH_SIZE)
    weights = jax.random.normal(jax.random.key(0), (256, 256)) / 16

    # Stands in for a model on a fast accelerator. Behind a real step on a CPU, every setting would look the same.
    @jax.jit
    def step(weights, batch):
        states = weights[batch.tokens % 256]
        for _ in range(2):
            states = jnp.tanh(states @ weights)
        return states.mean() + sum(leaf.mean() for leaf in jax.tree.leaves(batch)) * 1e-3

    for length in loader.row_lengths:
        for batch in (empty := loader.empty_batch(length), jax.device_put(empty)):
            step(weights, batch).block_until_ready()

    steps, epoch = range(job.updates or (20 if job.quick else 300)), loader.steps_per_epoch
    spans = [steps] if persistent else [steps[first : first + epoch] for first in steps[::epoch]]
    place = jax.device_put if on_device else None
    updates = itertools.chain.from_iterable(
        prefetch(loader, span, workers=workers, depth=depth, place=place) for span in spans
    )
    job.steady()
    waited, seen, total = 0.0, 0, 0.0
    start = asked = time.perf_counter()
    for update in updates:
        waited += time.perf_counter() - asked
        total += (1 + update.step) * sum(map(float, [step(weights, batch) for batch in update.batches]))
        seen, asked = seen + update.examples, time.perf_counter()
    seconds = time.perf_counter() - start
    return {
        "examples/s": seen / seconds,
        "wait %": 100 * waited / seconds,
        "update ms": 1e3 * seconds / len(steps),
        "checksum": [total],
    }


def name_the_best(medians: dict[str, dict[str, float]]) -> list[str]:
    if not medians:
        return []
    best = max(medians, key=lambda name: medians[name]["examples/s"])
    return [f"The best setting is {best}: {DEFAULT | CHANGES[best]}."]


BENCHMARK = Benchmark(
    metric="examples/s",
    prepare=prepare,
    agree={"checksum": 1e-6},
    notes=name_the_best,
    contestants=[Contestant(name, feed, DEFAULT | change) for name, change in CHANGES.items()],
)
