"""Training steps on 4 x 256 tokens with every position labelled and nothing to skip, against PEFT."""

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared


def prepare(job: Job) -> dict:
    work = shared.create(job, batch_size=4, updates=job.updates or 3)
    return shared.describe(job, shared.with_random_tokens(work, 16 if job.quick else 256))


FASTEST = {"micro_batch": 2, "keep_memory": True, "compile": "layers", "onednn": True}

BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", ours.train),
        peers.contestant("peft-fastest", peers.peft_loop, **FASTEST),
        peers.contestant("peft-defaults", peers.peft_loop, repeats=1),
        *ours.candidates(),
        *peers.candidates("peft", peers.peft_loop, FASTEST, **peers.micro_batches(1, 2, 4)),
    ],
    targets=[Target("jaxlora", "peft-defaults", at_least=1.15), Target("jaxlora", "peft-*", at_least=1.15)],
)
