"""The machine's matrix-multiplication rate, which bounds the speed of training: float32 on a CPU, bf16 on a GPU."""

import time
from collections.abc import Callable

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import peers


def operands(job: Job, gpu: bool) -> tuple[np.ndarray, np.ndarray]:
    size = 128 if job.quick else 8192 if gpu else 1024
    left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return left, right


def best_rate(job: Job, product: Callable[[], object], size: int) -> float:
    """FLOP/s in the fastest of many calls, since a ceiling is wanted and noise only slows a call."""
    product()
    job.steady()
    durations = []
    for _ in range(100):
        start = time.perf_counter()
        product()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)


def jax_rate(job: Job) -> float:
    import jax
    import jax.numpy as jnp

    gpu = jax.default_backend() != "cpu"
    left, right = (jnp.asarray(each, "bfloat16" if gpu else "float32") for each in operands(job, gpu))
    product = jax.jit(jnp.matmul)
    return best_rate(job, lambda: product(left, right).block_until_ready(), len(left))


def with_jax(job: Job) -> dict:
    return {"GFLOP/s": jax_rate(job) / 1e9}


def with_torch(job: Job, *, onednn: bool) -> dict:
    import torch

    device = peers.set_up(onednn=onednn)
    gpu = device != "cpu"
    left, right = (torch.tensor(each).to(device, torch.bfloat16 if gpu else None) for each in operands(job, gpu))
    return {"GFLOP/s": best_rate(job, lambda: peers.wait(left @ right), len(left)) / 1e9}


BENCHMARK = Benchmark(
    metric="GFLOP/s",
    contestants=[
        Contestant("jax", with_jax),
        Contestant("torch", with_torch, {"onednn": False}, needs=["torch"]),
        Contestant("torch-onednn", with_torch, {"onednn": True}, needs=["torch"]),
    ],
    targets=[Target("jax", "torch"), Target("jax", "torch-onednn")],
)
