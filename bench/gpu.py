"""Training random 1B- and 8B-shaped models in bf16 on one GPU, against PEFT. Nothing is downloaded.

It needs a GPU of 80 GB, CUDA builds of JAX and torch, nvidia-ml-py for the utilisation, and 19 GB in $TMPDIR. For a
smaller GPU, add `--only '*-1b'`. With --quick it runs a tiny shape, on a CPU too.
"""

from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import ours, peers
from bench.lm import work as shared

LENGTH, BATCH_SIZE = 1024, 8
# PEFT's examples in a micro-batch: as many as leave room in 80 GB without recomputing anything.
MICRO_BATCH = {"1b": 8, "8b": 2}


def prepare(job: Job) -> dict:
    import jax

    if jax.default_backend() != "gpu" and not job.quick:
        raise Skip("JAX sees no GPU; install the cuda or cuda13 extra")
    for size in MICRO_BATCH:
        model = "random-tiny" if job.quick else f"random-{size}"
        work = shared.create(job, size, model=model, batch_size=BATCH_SIZE, updates=job.updates or 6)
        work = shared.with_random_tokens(work, 16 if job.quick else LENGTH)
    return shared.describe(job, work) | {"model": "random weights in the shapes of Llama 3.2 1B and Llama 3.1 8B"}


def contestants(size: str) -> list[Contestant]:
    peft = {"case": size, "name": size, "micro_batch": MICRO_BATCH[size]}
    return [
        Contestant(f"jaxlora-{size}", ours.train, {"name": size}, case=size),
        peers.contestant(f"peft-defaults-{size}", peers.peft_loop, **peft),
        peers.contestant(f"peft-compiled-{size}", peers.peft_loop, compile="layers", **peft),
    ]


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    repeats=1,
    default=False,
    contestants=[each for size in MICRO_BATCH for each in contestants(size)],
    targets=[
        Target(f"jaxlora-{size}", f"peft-{setting}-{size}", metric=metric)
        for size in MICRO_BATCH
        for metric in ("tokens/s", "device GB")
        for setting in ("defaults", "compiled")
    ],
)
