"""Supervised fine-tuning with the same 300-token system prompt on every example, against TRL."""

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared
from bench.sft import FASTEST


def prepare(job: Job) -> dict:
    return examples.prepare(job, updates=2, batch_size=8, system_tokens=30 if job.quick else 300)


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", ours.train),
        peers.contestant("trl-fastest", peers.trl, **FASTEST),
        peers.contestant("trl-defaults", peers.trl, default=False),
        *ours.candidates(),
        *peers.candidates("trl", peers.trl, FASTEST, **peers.micro_batches(1, 2)),
    ],
    targets=[Target("jaxlora", "trl-*", at_least=2)],
)
