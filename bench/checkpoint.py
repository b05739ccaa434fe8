"""Saving and restoring a training state, beside torch.save of the same arrays, which has no checksums."""

import os
from pathlib import Path

from bench.harness import Benchmark, Contestant, Job
from bench.lm import ours
from bench.lm import work as shared

CALLS = 5


def prepare(job: Job) -> dict:
    return shared.describe(job, shared.create(job, trained=True))


def noisy_state(job: Job) -> object:
    """Zeros would compress to nothing, so the moments and sums are as random as a real run's."""
    import jax
    import numpy as np

    import jaxlora as jl

    state, random = jl.init_state(*ours.load(shared.load(job))), np.random.default_rng(0)
    return jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32) if x.ndim else x, state)


def figures(job: Job, folder: Path, save: object, restore: object) -> dict:
    saving, restoring = job.time(save, calls=CALLS), job.time(restore, calls=CALLS)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    times = {"save ms": 1e3 * saving.seconds, "restore ms": 1e3 * restoring.seconds, "first use s": saving.warm_up}
    return times | {"MB": size / 1e6}


def with_jaxlora(job: Job) -> dict:
    import jax

    import jaxlora as jl

    state, folder = noisy_state(job), job.scratch / "state"
    return figures(
        job, folder, lambda: jl.save_state(state, folder), lambda: jax.block_until_ready(jl.load_state(folder, state))
    )


def with_torch(job: Job) -> dict:
    import jax
    import torch

    tensors = [torch.from_numpy(leaf) for leaf in jax.tree.leaves(noisy_state(job)) if leaf.ndim]
    folder = job.scratch / "state"
    folder.mkdir()

    def save() -> None:
        with (folder / "state.pt").open("wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    return figures(job, folder, save, lambda: torch.load(folder / "state.pt", weights_only=True))


BENCHMARK = Benchmark(
    metric="save ms",
    higher_is_better=False,
    prepare=prepare,
    agree={},
    contestants=[Contestant("jaxlora", with_jaxlora), Contestant("torch", with_torch, needs=["torch"])],
    notes=lambda _: ["Both saves end with the data on disk. In `train`, the writing runs in the background."],
)
