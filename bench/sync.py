"""Averaging gradients over devices: XLA's all-reduce, the ring, and the ordered one that `reproducible` is like."""

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Skip

CASES = [(2, 10**3), (4, 10**4), (8, 10**5), (2, 10**7)]  # Devices, and float32 values on each.
VIRTUAL = "On a CPU the devices are virtual: they share the machine's cores and memory, and no network is involved."


def need_devices(count: int) -> None:
    import jax

    from jaxlora import parallel

    parallel.use_cpu_devices(count)
    if jax.local_device_count() < count:
        raise Skip(f"this needs {count} devices, and there are {jax.local_device_count()}")


def sync(job: Job, *, devices: int, size: int, method: str) -> dict:
    import jax

    from jaxlora import parallel

    need_devices(devices)
    values = np.random.default_rng(0).standard_normal((devices, min(size, 10**4) if job.quick else size), np.float32)
    placed = parallel.shard(values)
    calls = 10 if job.quick or size > 10**6 else 200
    timing = job.time(lambda: jax.block_until_ready(parallel.sync_gradients(placed, method=method)), calls=calls)
    np.testing.assert_allclose(timing.first, np.broadcast_to(values.mean(0), values.shape), atol=1e-5)
    return {"ms": 1e3 * timing.seconds, "GB/s": values[0].nbytes / timing.seconds / 1e9, "compile s": timing.warm_up}


BENCHMARK = Benchmark(
    metric="ms",
    higher_is_better=False,
    contestants=[
        Contestant(f"{method}-{case}", sync, {"devices": devices, "size": size, "method": method}, case=case)
        for devices, size in CASES
        for case in [f"{devices}x1e{len(str(size)) - 1}"]
        for method in ("xla", "ring", "ordered")
    ],
    agree={},
    repeats=1,
    notes=lambda _: ["GB/s is one device's gradient over the whole call, dispatch included.", VIRTUAL],
)
