"""One update on a single example of up to 8,192 tokens: peak memory, and how it grows with the length.

It sets remat="full". Left to itself, `train` keeps more for the backward pass whenever the machine has the room.
"""

import itertools
import time

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared

LENGTHS = (2048, 4096, 8192)


def prepare(job: Job) -> dict:
    for length in LENGTHS:
        work = shared.create(job, str(length), max_length=length)
        shared.with_random_tokens(work, length // 32 if job.quick else length)
    return shared.describe(job, work)


def with_jaxlora(job: Job, *, name: str, **options: str) -> dict:
    """Trains only once, since memory is what matters here; the speed leaves out the time that JAX spent compiling."""
    import jaxlora as jl

    work = shared.load(job, name)
    model, adapter = ours.load(work)
    data, compiling = ours.load_data(work), ours.Compiling()
    start = time.perf_counter()
    (record,) = jl.train(model, adapter, data, ours.config(work, **options)).history
    seconds, whole = time.perf_counter() - start - compiling.seconds, time.time() - job.started
    return work.trained(seconds=seconds, compiling=compiling.seconds, whole=whole, losses=[record["loss"]])


def growth(medians: dict[str, dict[str, float]]) -> list[str]:
    """Memory that is linear in length grows by the same amount for each token in both stretches."""
    lines = []
    for short, long in itertools.pairwise(LENGTHS):
        if (low := medians.get(f"jaxlora-{short}")) and (high := medians.get(f"jaxlora-{long}")):
            key = "device GB" if "device GB" in high else "host GB"
            slope = 1000 * (high[key] - low[key]) / (long - short)
            lines.append(f"from {short:,} to {long:,} tokens, the peak grows by {slope:.2f} MB a token")
    return lines


def contestants(length: int) -> list[Contestant]:
    case = str(length)
    return [
        Contestant(f"jaxlora-{length}", with_jaxlora, {"name": case, "remat": "full"}, case=case),
        Contestant(f"jaxlora-automatic-{length}", with_jaxlora, {"name": case}, case=case, default=False),
        peers.contestant(f"trl-defaults-{length}", peers.trl, case=case, default=False, name=case),
    ]


BENCHMARK = Benchmark(
    metric="host GB",
    higher_is_better=False,
    prepare=prepare,
    agree=shared.AGREE,
    notes=growth,
    repeats=1,
    contestants=[each for length in LENGTHS for each in contestants(length)],
    targets=[Target("jaxlora-8192", at_most=6), Target("jaxlora-8192", "jaxlora-4096", at_most=2)],
)
