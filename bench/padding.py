"""The share of slots that hold no token over one shuffled epoch of all the data, against padding to the longest."""

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples
from bench.lm import work as shared

BATCH_SIZE = 8


def prepare(job: Job) -> dict:
    pairs = job.data is not None and "chosen" in next(iter(shared.read_records(job.data)), {})
    records = examples.source(job, pairs=pairs)
    shared.create(job).with_records(records, tokens=0, labels=0)
    return {"data": examples.name(job), "examples": len(records), "batch size": BATCH_SIZE}


def load(job: Job):
    import jaxlora as jl

    work = shared.load(job)
    return jl.load_data(work.data, jl.load_tokenizer(work.model))


def figures(*, padding: int, slots: int, tokens: int) -> dict:
    return {"padding %": 100 * padding / slots, "slots a token": slots / tokens, "tokens": [tokens]}


def packed(job: Job) -> dict:
    import jaxlora as jl

    updates = list(jl.batches(load(job), batch_size=BATCH_SIZE))
    sums = {key: sum(getattr(update, key) for update in updates) for key in ("padding", "slots", "tokens")}
    return figures(**sums) | {"row lengths": len({batch.tokens.shape for each in updates for batch in each.batches})}


def padded(job: Job) -> dict:
    data = load(job)
    order, slots = np.random.default_rng(0).permutation(len(data)).tolist(), 0
    for start in range(0, len(data), BATCH_SIZE):
        lengths = [len(tokens) for index in order[start : start + BATCH_SIZE] for tokens in data[index].tokens]
        slots += len(lengths) * max(lengths)
    return figures(padding=slots - data.n_tokens, slots=slots, tokens=data.n_tokens)


BENCHMARK = Benchmark(
    metric="padding %",
    higher_is_better=False,
    prepare=prepare,
    agree=shared.AGREE,
    repeats=1,
    contestants=[Contestant("jaxlora", packed), Contestant("pad-to-longest", padded)],
    targets=[Target("jaxlora", at_most=5)],
)
