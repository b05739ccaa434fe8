"""Logits for 4 x 256 tokens with an adapter, against PEFT."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared


def prepare(job: Job) -> dict:
    return shared.describe(job, shared.create(job, trained=True))


def measure(job: Job, work: shared.Work, forward: Callable[[np.ndarray], Any], to_numpy: Callable) -> dict:
    tokens = shared.random_tokens(work, 4, 16 if job.quick else 256)
    timing = job.time(lambda: forward(tokens), calls=3)
    logits = to_numpy(timing.first[:, -2])  # [4, vocabulary], predicting the last tokens.
    loss = np.logaddexp.reduce(logits.astype(np.float64), axis=1) - logits[np.arange(len(tokens)), tokens[:, -1]]
    speed = work.throughput(tokens=tokens.size, labels=tokens.size, seconds=timing.seconds, passes=1)
    return speed | {"compile s": timing.warm_up} | work.losses(loss.tolist())


def with_jaxlora(job: Job) -> dict:
    import jaxlora as jl

    work = shared.load(job)
    model, adapter = ours.load(work)
    return measure(job, work, lambda ids: jl.forward(model, ids, adapter=adapter).block_until_ready(), np.asarray)


def with_peft(job: Job, *, onednn: bool = False, attention: str = "sdpa", compile: str | None = None) -> dict:
    import torch

    work = shared.load(job)
    device = peers.set_up(onednn=onednn)
    model = peers.load_adapted(work, device, attention=attention)
    peers.compile_model(model, compile, dynamic=False)

    def forward(ids: np.ndarray) -> torch.Tensor:
        return peers.wait(model(torch.tensor(ids, device=device), use_cache=False).logits)

    with torch.inference_mode():
        return measure(job, work, forward, lambda logits: logits.float().cpu().numpy())


FASTEST = {"keep_memory": True, "compile": "layers"}

BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", with_jaxlora),
        peers.contestant("peft-fastest", with_peft, **FASTEST),
        peers.contestant("peft-defaults", with_peft, repeats=1),
        *peers.candidates("peft", with_peft, FASTEST),
    ],
    targets=[Target("jaxlora", "peft-defaults"), Target("jaxlora", "peft-*")],
)
