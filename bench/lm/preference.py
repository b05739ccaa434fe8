"""What the DPO and reward benchmarks have in common."""

import functools

from bench.harness import Benchmark, Contestant, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared

FASTEST = {"micro_batch": 1, "activation_checkpointing": False, "keep_memory": True, "compile": "layers"}
FASTEST |= {"onednn": True}


def benchmark(objective: str, *, speed_up: float) -> Benchmark:
    return Benchmark(
        metric="tokens/s",
        prepare=functools.partial(examples.prepare, objective=objective, updates=8, batch_size=4),
        agree=shared.AGREE,
        contestants=[
            Contestant("jaxlora", ours.train),
            peers.contestant("trl-fastest", peers.trl, **FASTEST),
            peers.contestant("trl-defaults", peers.trl, repeats=1),
            *ours.candidates(),
            *peers.candidates("trl", peers.trl, FASTEST, **peers.micro_batches(1, 2)),
        ],
        targets=[
            Target("jaxlora", "trl-*", at_least=speed_up),
            Target("trl-fastest", "jaxlora", metric="start to finish s", at_least=speed_up),
            Target("jaxlora", "trl-defaults"),
            Target("jaxlora", "trl-fastest", metric="host GB", at_most=1),
        ],
    )
