"""Timing a large matrix product, whose rate bounds the speed of training."""

import time
from collections.abc import Callable

import numpy as np

from bench.harness import Job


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
