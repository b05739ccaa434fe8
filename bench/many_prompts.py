"""Greedy answers of widely different lengths to 256 prompts, against transformers with the adapter merged.

The prompts are random tokens, and a random twelfth of the vocabulary ends an answer. Both sides take the prompts in
order of length, and the time includes reading them.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench import decode
from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared

Prompts = list[list[int]]
_STOP_SHARE = 1 / 12
_COMPARED = 2


def sizes(job: Job) -> tuple[int, int]:
    """How many prompts there are, and the most tokens in an answer."""
    return (24, 8) if job.quick else (256, 96)


def prepare(job: Job) -> dict:
    prompts, most = sizes(job)
    return shared.describe(job, shared.create(job, trained=True)) | {"prompts": prompts, "most new tokens": most}


def stop_tokens(work: shared.Work) -> list[int]:
    return np.flatnonzero(np.random.default_rng(1).random(work.vocabulary) < _STOP_SHARE).tolist()


def measure(job: Job, work: shared.Work, generate: Callable[[Prompts, int], Prompts], batch_size: int) -> dict:
    count, most = sizes(job)
    lengths = np.sort(np.random.default_rng(0).integers(8, 33, count))
    prompts = [row[:n].tolist() for row, n in zip(shared.random_tokens(work, count, 32), lengths, strict=True)]
    generate(prompts[:batch_size], 2)
    job.steady()
    start = time.perf_counter()
    answers = generate(prompts, most)
    seconds, made = time.perf_counter() - start, list(map(len, answers))
    starts = [token for answer in answers for token in (answer + [-1] * _COMPARED)[:_COMPARED]]
    figures = {"answers/s": count / seconds, "mean length": np.mean(made), "median length": np.median(made)}
    return figures | {"longest": max(made)} | ({"tokens": starts} if work.dtype == "float32" else {})


def with_jaxlora(job: Job, *, batch_size: int) -> dict:
    import jaxlora as jl

    work = shared.load(job)
    model, adapter = ours.load(work)
    options = {"adapter": adapter, "stop_tokens": stop_tokens(work), "batch_size": batch_size}

    def generate(prompts: Prompts, most: int) -> Prompts:
        return jl.generate(model, None, prompts, max_new_tokens=most, **options)

    return measure(job, work, generate, batch_size)


def with_transformers(job: Job, *, batch_size: int, onednn: bool = False) -> dict:
    import torch

    work = shared.load(job)
    model, stops = decode.load_transformers(work, onednn=onednn), stop_tokens(work)
    options, ends = {"do_sample": False, "eos_token_id": stops, "pad_token_id": 0}, set(stops)

    def generate(prompts: Prompts, most: int) -> Prompts:
        answers = []
        for batch in (prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)):
            width = max(map(len, batch))
            ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
            rows = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=most, **options)
            for row in rows[:, width:].tolist():
                answers.append(row[: next((n for n, token in enumerate(row) if token in ends), most)])
        return answers

    return measure(job, work, generate, batch_size)


def transformers(name: str, **settings: Any) -> Contestant:
    return peers.contestant(f"transformers-{name}", with_transformers, keep_memory=True, **settings)


BENCHMARK = Benchmark(
    metric="answers/s",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        *(Contestant(f"jaxlora-batch{size}", with_jaxlora, {"batch_size": size}) for size in (16, 32)),
        transformers("batch16", batch_size=16, repeats=1),
        transformers("batch64", batch_size=64, onednn=True),
        Contestant("jaxlora-try-batch64", with_jaxlora, {"batch_size": 64}, default=False),
        transformers("try-batch256", batch_size=256, onednn=True, default=False),
        transformers("try-mkl", batch_size=64, default=False),
    ],
    targets=[
        Target("jaxlora-batch16", "transformers-batch16", at_least=5),
        Target("jaxlora-batch32", "transformers-*", at_least=5),
    ],
)
