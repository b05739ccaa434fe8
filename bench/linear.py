"""Fitting a low-rank correction to one frozen matrix by SGD, beside a torch loop and hand-written NumPy.

A timed call starts and ends with NumPy arrays. The "cached" peers compute W x once, as jaxlora does; the others
compute it for every batch, as a loop over a LoRA layer does.
"""

from collections.abc import Callable

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import peers

RANK, SAMPLES, BATCH, EPOCHS, ALPHA = 16, 150, 15, 10, 0.5
RATE = 1e-3
WIDTHS = {"small": 128, "wide": 4096}


def measure(job: Job, size: str, fit: Callable[..., list[float]]) -> dict:
    width = WIDTHS[size] // 8 if job.quick else WIDTHS[size]
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) / columns**0.5

    base, inputs = matrix(width, width), rng.standard_normal((SAMPLES, width), np.float32)
    targets = inputs @ base.T + inputs @ matrix(RANK, width).T @ matrix(width, RANK).T
    problem = base, np.zeros((width, RANK), np.float32), matrix(RANK, width), inputs, targets
    timing = job.time(lambda: fit(*problem), calls=2 if job.quick else 100 if size == "small" else 3)
    speed = {"samples/s": SAMPLES * EPOCHS / timing.seconds, "ms a fit": 1e3 * timing.seconds}
    return {**speed, "compile s": timing.warm_up, "losses": timing.first}


def with_jaxlora(job: Job, *, size: str) -> dict:
    from jaxlora import linear

    def fit(*problem: np.ndarray) -> list[float]:
        return linear.fit(*problem, alpha=ALPHA, learning_rate=RATE, batch_size=BATCH, epochs=EPOCHS).losses.tolist()

    return measure(job, size, fit)


def with_numpy(job: Job, *, size: str, cached: bool) -> dict:
    def fit(base: np.ndarray, A: np.ndarray, B: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> list[float]:
        A, B, losses = A.copy(), B.copy(), []
        residuals = targets - inputs @ base.T if cached else None
        for _ in range(EPOCHS):
            total = 0.0
            for start in range(0, SAMPLES, BATCH):
                rows = slice(start, start + BATCH)
                x = inputs[rows]
                hidden = ALPHA * (x @ B.T)
                error = hidden @ A.T - (residuals[rows] if cached else targets[rows] - x @ base.T)
                total += float(np.vdot(error, error))
                B -= (RATE * ALPHA / BATCH * (error @ A)).T @ x
                A -= error.T @ (RATE / BATCH * hidden)
            losses.append(total / targets.size)
        return losses

    return measure(job, size, fit)


def with_torch(job: Job, *, size: str, cached: bool) -> dict:
    import torch

    device = peers.set_up(onednn=False)

    def fit(*problem: np.ndarray) -> list[float]:
        base, A, B, inputs, targets = (torch.from_numpy(array).to(device) for array in problem)
        A, B = A.clone().requires_grad_(), B.clone().requires_grad_()
        optimizer = torch.optim.SGD([A, B], lr=RATE)
        residuals = targets - inputs @ base.T if cached else None
        losses = []
        for _ in range(EPOCHS):
            total = 0.0
            for start in range(0, SAMPLES, BATCH):
                rows = slice(start, start + BATCH)
                x = inputs[rows]
                wanted = residuals[rows] if cached else targets[rows] - x @ base.T
                squares = torch.nn.functional.mse_loss(ALPHA * (x @ B.T) @ A.T, wanted, reduction="sum")
                optimizer.zero_grad()
                (squares / (2 * BATCH)).backward()
                optimizer.step()
                total += squares.detach()
            losses.append(float(total) / targets.numel())
        return losses

    return measure(job, size, fit)


def contestants(size: str) -> list[Contestant]:
    return [Contestant(f"{size}-jaxlora", with_jaxlora, {"size": size}, case=size)] + [
        Contestant(f"{size}-{name}{suffix}", run, {"size": size, "cached": bool(suffix)}, needs=[name], case=size)
        for name, run in [("numpy", with_numpy), ("torch", with_torch)]
        for suffix in ("", "-cached")
    ]


BENCHMARK = Benchmark(
    metric="samples/s",
    contestants=[each for size in WIDTHS for each in contestants(size)],
    targets=[
        Target("small-jaxlora", "small-torch*", at_least=20),
        Target("small-jaxlora", "small-numpy", at_least=2.5),
        Target("small-jaxlora", "small-numpy-cached"),
        Target("wide-jaxlora", "wide-torch*"),
        Target("wide-jaxlora", "wide-numpy*"),
    ],
    agree={"losses": 1e-4},
)
