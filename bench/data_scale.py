"""Loading 100,000 and 1,000,000 short chats: time, memory, seeking, and how long training then waits for data."""

import json
import random
import time
from pathlib import Path

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import generated, ours
from bench.lm import work as shared

SIZES = {"100k": 100_000, "1M": 1_000_000}
BATCH_SIZE = 8


def count(job: Job, size: str) -> int:
    return SIZES[size] // (500 if job.quick else 1)


def source(job: Job, size: str) -> Path:
    return job.inputs / f"{size}.jsonl"


def prepare(job: Job) -> dict:
    work, rng = shared.create(job), random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(generated.WORDS, k=rng.randint(4, 16)))}

    for size in SIZES:
        with source(job, size).open("w", encoding="utf-8") as file:
            for _ in range(count(job, size)):
                file.write(json.dumps({"messages": [turn("user"), turn("assistant")]}) + "\n")
    return shared.describe(job, work) | {"data": "generated: 4 to 16 words a turn", "batch size": BATCH_SIZE}


def load(job: Job, *, size: str) -> dict:
    import jaxlora as jl
    from jaxlora.data import Loader

    tokenizer = jl.load_tokenizer(shared.load(job).model)

    def timed(work):
        start = time.perf_counter()
        return work(), time.perf_counter() - start

    seconds = timed(lambda: jl.load_data(source(job, size), tokenizer))[1]
    data, cached = timed(lambda: jl.load_data(source(job, size), tokenizer))
    loader = Loader(data, batch_size=BATCH_SIZE)
    # Each step is in an epoch of its own, so both times include drawing that epoch's order.
    near, far = (timed(lambda step=step: loader.update(step))[1] for step in (0, 10**9))
    return {
        "µs a record": 1e6 * seconds / len(data),
        "load s": seconds,
        "cached load s": cached,
        "step 0 ms": 1e3 * near,
        "step 1e9 ms": 1e3 * far,
        "tokens": data.n_tokens,
    }


def train(job: Job) -> dict:
    """Updates of the real model, timing the part spent waiting for the next one's batches."""
    import jax

    import jaxlora as jl

    work = shared.load(job)
    data = jl.load_data(source(job, "100k"), jl.load_tokenizer(work.model))
    model, adapter = ours.load(work)
    state, compiling = jl.init_state(model, adapter), ours.Compiling()
    updates = jl.batches(data, batch_size=BATCH_SIZE, epochs=100, place=jax.device_put)
    waits, totals = [], []
    while len(totals) < (job.updates or 5):
        compiled, start = compiling.seconds, time.perf_counter()
        update = next(updates)
        ready = time.perf_counter()
        for batch in update.batches:
            state, _ = jl.train_step(model, state, batch, update=batch is update.batches[-1])
        jax.block_until_ready(state)
        if compiling.seconds == compiled:  # An update that compiled would flatter the share.
            waits.append(ready - start)
            totals.append(time.perf_counter() - start)
    return {"wait %": 100 * sum(waits) / sum(totals), "update s": sum(totals) / len(totals)}


BENCHMARK = Benchmark(
    metric="µs a record",
    higher_is_better=False,
    prepare=prepare,
    repeats=1,
    contestants=[*(Contestant(size, load, {"size": size}) for size in SIZES), Contestant("training", train)],
    targets=[
        Target("1M", "100k", at_most=1.25),
        Target("1M", metric="host GB", at_most=1),
        Target("training", metric="wait %", at_most=2),
    ],
)
