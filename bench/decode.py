"""Greedy generation with an adapter at batch 1 and 8, against transformers with the adapter merged.

The time is that of the whole call, so it includes reading the prompts.
"""

from collections.abc import Callable

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared

PROMPT = 32
# Rounding settles a near tie between two tokens, and the texts then part for good, so only their starts must agree.
COMPARED = 8


def new_tokens(job: Job) -> int:
    return COMPARED if job.quick else 64


def prepare(job: Job) -> dict:
    sizes = {"prompt tokens": PROMPT, "new tokens": new_tokens(job)}
    return shared.describe(job, shared.create(job, trained=True)) | sizes


def measure(job: Job, work: shared.Work, generate: Callable[[np.ndarray], list[list[int]]]) -> dict:
    speeds, compiling, starts = {}, 0.0, []
    for rows in (1, 8):
        prompts = shared.random_tokens(work, rows, PROMPT)
        timing = job.time(lambda prompts=prompts: generate(prompts), calls=2)
        speeds[f"tokens/s at batch {rows}"] = sum(map(len, timing.first)) / timing.seconds
        compiling += timing.warm_up
        starts += [token for answer in timing.first for token in (len(answer), *answer[:COMPARED])]
    return speeds | {"compile s": compiling} | ({"tokens": starts} if work.dtype == "float32" else {})


def with_jaxlora(job: Job, *, name: str = "") -> dict:
    import jaxlora as jl

    work = shared.load(job, name)
    model, adapter = ours.load(work)
    options = {"adapter": adapter, "max_new_tokens": new_tokens(job), "stop_tokens": []}
    return measure(job, work, lambda prompts: jl.generate(model, None, prompts, **options))


def with_transformers(job: Job, *, name: str = "", merge: bool = True, compile: bool = False) -> dict:
    import torch
    import transformers

    work = shared.load(job, name)
    device = peers.set_up(onednn=False)
    model = peers.load_adapted(work, device)
    model = model.merge_and_unload() if merge else model
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": new_tokens(job), "do_sample": False}
    if compile:
        config = transformers.CompileConfig(mode="default" if device == "cpu" else "reduce-overhead", dynamic=False)
        config._compile_all_devices = True  # Otherwise transformers compiles only on an accelerator.
        options |= {"cache_implementation": "static", "compile_config": config}

    def generate(prompts: np.ndarray) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT:].tolist()

    return measure(job, work, generate)


BENCHMARK = Benchmark(
    metric="tokens/s at batch 1",
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", with_jaxlora),
        peers.contestant("transformers-merged", with_transformers),
        peers.contestant("transformers-compiled", with_transformers, repeats=1, compile=True, keep_memory=True),
        peers.contestant("peft-unmerged", with_transformers, default=False, merge=False),
    ],
    targets=[
        Target("jaxlora", "transformers-merged", at_least=2.5),
        Target("jaxlora", "transformers-merged", metric="tokens/s at batch 8", at_least=1.5),
        Target("jaxlora", "transformers-compiled"),
        Target("jaxlora", "transformers-compiled", metric="tokens/s at batch 8"),
    ],
)
