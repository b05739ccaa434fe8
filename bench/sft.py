"""Supervised fine-tuning end to end, against TRL's defaults, its fastest setting and its leanest."""

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared


def prepare(job: Job) -> dict:
    return examples.prepare(job, updates=8, batch_size=8)


FASTEST = {"micro_batch": 1, "activation_checkpointing": False, "keep_memory": True, "compile": "layers"}
FASTEST |= {"onednn": True}
LEANEST = {"micro_batch": 1, "keep_memory": False}
DETERMINISTIC = {"PJRT_NPROC": "8", "XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}  # As --reproducible sets them.
UNPADDED = {"micro_batch": 2, "padding_free": True}
PADDING_FREE = {f"padding-free{size}": {"micro_batch": size, "padding_free": True} for size in (4, 8)}

BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", ours.train),
        Contestant("jaxlora-reproducible", ours.train, {"reproducible": True}),
        Contestant("jaxlora-reproducible-8-threads", ours.train, {"reproducible": True}, env=DETERMINISTIC),
        Contestant("jaxlora-leanest", ours.train, {"remat": "full"}, env=peers.RETURN_MEMORY, repeats=1),
        peers.contestant("trl-fastest", peers.trl, **FASTEST),
        # These two are close, and the targets take the better.
        peers.contestant("trl-fastest-unpadded", peers.trl, **FASTEST | UNPADDED),
        peers.contestant("trl-defaults", peers.trl, repeats=1),
        peers.contestant("trl-leanest", peers.trl, repeats=1, **LEANEST),
        *ours.candidates(),
        *peers.candidates("trl", peers.trl, FASTEST, **peers.micro_batches(1, 2, 4, 8), **PADDING_FREE),
    ],
    targets=[
        Target("jaxlora", "trl-*", at_least=1.5),
        Target("jaxlora", "trl-defaults"),
        Target("jaxlora", metric="overhead in updates", at_most=1.5),
        Target("jaxlora", "trl-*", metric="host GB", at_most=0.8),
        Target("jaxlora-leanest", "trl-*", metric="host GB"),
        Target("jaxlora", "jaxlora-reproducible", at_most=1.1),
        Target("jaxlora", "jaxlora-reproducible-8-threads", at_most=1.1),
    ],
)
