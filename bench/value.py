"""The wait for one rating of a value function of width 5120 with a full buffer, beside torch with fused Adam.

A timed call takes a NumPy sample and its reward. The networks run 20 Adam steps of 16 pairs for each of 3 members, and
the default method fits a smaller model to every pair. So the losses are not compared here: see bench/value_accuracy.py.
"""

import itertools
from collections.abc import Callable

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import peers

MEMBERS, BUFFER, STEPS, PAIRS, RATE = 3, 100, 20, 16, 2e-3


def rated_samples(job: Job) -> tuple[list[np.ndarray], list[float]]:
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((2 * BUFFER, 256 if job.quick else 5120), np.float32)
    return list(samples), rng.integers(1, 6, len(samples)).astype(float).tolist()


def measure(job: Job, train_on: Callable[[np.ndarray, float], object], calls: int) -> dict:
    """Time new ratings; the first BUFFER of `rated_samples` are in the buffer already."""
    ratings = itertools.cycle(list(zip(*rated_samples(job), strict=True))[BUFFER:])
    timing = job.time(lambda: train_on(*next(ratings)), calls=2 if job.quick else calls)
    return {"ratings/s": 1 / timing.seconds, "ms a rating": 1e3 * timing.seconds, "compile s": timing.warm_up}


def with_jaxlora(job: Job, *, method: str) -> dict:
    import jaxlora as jl

    samples, rewards = rated_samples(job)
    function = jl.OnlineValueFunction(len(samples[0]), method=method)
    function.buffer_c += samples[:BUFFER]
    function.buffer_r += rewards[:BUFFER]
    return measure(job, function.train_on, calls=7 if method == "dense" else 50)


def with_torch(job: Job, *, onednn: bool) -> dict:
    import torch
    from torch import nn

    device = peers.set_up(onednn=onednn)
    samples, rewards = (each[:BUFFER] for each in rated_samples(job))
    width, hidden = len(samples[0]), min(256, len(samples[0]) // 4)
    members = [
        nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, 64), nn.SiLU(), nn.Linear(64, 1))
        for _ in range(MEMBERS)
    ]
    optimizers = [torch.optim.Adam(member.to(device).parameters(), lr=RATE, fused=True) for member in members]
    rng = np.random.default_rng(0)

    def train_on(sample: np.ndarray, reward: float) -> float:
        samples[:], rewards[:] = [*samples[1:], sample], [*rewards[1:], reward]
        features = torch.from_numpy(np.stack(samples)).to(device)
        pairs = np.argwhere(np.greater.outer(rewards, rewards))
        drawn = torch.from_numpy(rng.choice(pairs, (MEMBERS, STEPS, PAIRS))).to(device)
        # A member takes all its steps before the next starts, which keeps its weights in the processor's cache.
        for member, optimizer, steps in zip(members, optimizers, drawn, strict=True):
            for rows in steps:
                scores = member(features[rows])
                loss = -nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return loss.item()

    return measure(job, train_on, calls=7)


BENCHMARK = Benchmark(
    metric="ratings/s",
    contestants=[
        Contestant("jaxlora", with_jaxlora, {"method": "auto"}),
        Contestant("jaxlora-span", with_jaxlora, {"method": "span"}),
        Contestant("jaxlora-dense", with_jaxlora, {"method": "dense"}),
        Contestant("torch", with_torch, {"onednn": False}, needs=["torch"]),
        Contestant("torch-onednn", with_torch, {"onednn": True}, needs=["torch"]),
    ],
    targets=[Target("jaxlora", "torch*", at_least=12), Target("jaxlora-dense", "torch*")],
)
