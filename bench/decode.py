"""Greedy generation with an adapter at batch 1 and 16, against transformers with the adapter merged.

The time is that of the whole call, so it includes reading the prompts. llama.cpp runs if its programs are on the
PATH and LLAMA_CPP names a folder with its converters.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import ours, peers
from bench.lm import work as shared

PROMPT, ROWS = 32, (1, 16)
# Rounding settles a near tie between two tokens, and the texts then part for good, so only their starts must agree.
COMPARED = 8


def new_tokens(job: Job) -> int:
    return COMPARED if job.quick else 64


def prepare(job: Job) -> dict:
    sizes = {"prompt tokens": PROMPT, "new tokens": new_tokens(job)}
    return shared.describe(job, shared.create(job, trained=True)) | sizes


def measure(job: Job, work: shared.Work, generate: Callable[[np.ndarray], list[list[int]]]) -> dict:
    speeds, compiling, starts = {}, 0.0, []
    for rows in ROWS:
        prompts = shared.random_tokens(work, rows, PROMPT)
        timing = job.time(lambda prompts=prompts: generate(prompts), calls=1 if job.quick else 3)
        speeds[f"tokens/s at batch {rows}"] = sum(map(len, timing.first)) / timing.seconds
        compiling += timing.warm_up
        starts += [token for answer in timing.first for token in (len(answer), *answer[:COMPARED])]
    return speeds | {"compile s": compiling} | ({"tokens": starts} if work.dtype == "float32" else {})


def with_jaxlora(job: Job, *, name: str = "", quantize: str | None = None) -> dict:
    import jaxlora as jl

    work = shared.load(job, name)
    model, adapter = ours.load(work, quantize=quantize)
    options = {"adapter": adapter, "max_new_tokens": new_tokens(job), "stop_tokens": []}
    return measure(job, work, lambda prompts: jl.generate(model, None, prompts, **options))


def load_transformers(work: shared.Work, *, merge: bool = True, onednn: bool = False) -> Any:
    model = peers.load_adapted(work, peers.set_up(onednn=onednn))
    model = model.merge_and_unload() if merge else model
    model.generation_config.eos_token_id = None
    return model


def with_transformers(job: Job, *, name: str = "", compile: bool = False, **settings: bool) -> dict:
    import torch
    import transformers

    work = shared.load(job, name)
    model, options = load_transformers(work, **settings), {"max_new_tokens": new_tokens(job), "do_sample": False}
    if compile:
        mode = "default" if model.device.type == "cpu" else "reduce-overhead"
        config = transformers.CompileConfig(mode=mode, dynamic=False)
        config._compile_all_devices = True  # Otherwise transformers compiles only on an accelerator.
        options |= {"cache_implementation": "static", "compile_config": config}

    def generate(prompts: np.ndarray) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT:].tolist()

    return measure(job, work, generate)


def with_llama_cpp(job: Job, *, weights: str) -> dict:
    """Its own benchmark, on the base, which has a merged model's shapes. It gives no tokens to compare."""
    if not (os.environ.get("LLAMA_CPP") and shutil.which("llama-batched-bench")):
        raise Skip("put llama-batched-bench on the PATH, and set LLAMA_CPP to a folder with convert_hf_to_gguf.py")
    if not (file := job.inputs / f"{weights}.gguf").exists():
        converter = [sys.executable, Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), shared.load(job).model]
        subprocess.run([*converter, "--outtype", weights, "--outfile", file], check=True)
    sizes = {"-npp": PROMPT, "-ntg": new_tokens(job), "-npl": ",".join(map(str, ROWS)), "-c": 4096, "-m": file}
    command = ["llama-batched-bench", "--threads", str(os.cpu_count()), "--output-format", "jsonl"]
    command += [str(word) for pair in sizes.items() for word in pair]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    runs = [json.loads(line) for line in lines if line.startswith("{")]
    speeds = {f"tokens/s at batch {run['pl']}": run["pl"] * run["tg"] / run["t"] for run in runs}
    return speeds | {"host GB": None}  # The harness would give this process's memory, and not the program's.


SPEEDS = [f"tokens/s at batch {rows}" for rows in ROWS]

BENCHMARK = Benchmark(
    metric=SPEEDS[0],
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora", with_jaxlora),
        Contestant("jaxlora-int8", with_jaxlora, {"quantize": "int8"}, case="int8"),
        Contestant("jaxlora-nf4", with_jaxlora, {"quantize": "nf4"}, case="nf4", repeats=1),
        peers.contestant("transformers-merged", with_transformers, keep_memory=True),
        peers.contestant("transformers-merged-onednn", with_transformers, repeats=1, keep_memory=True, onednn=True),
        Contestant("llama.cpp-f32", with_llama_cpp, {"weights": "f32"}, repeats=1),
        Contestant("llama.cpp-q8_0", with_llama_cpp, {"weights": "q8_0"}, repeats=1),
        peers.contestant("transformers-compiled", with_transformers, default=False, compile=True, keep_memory=True),
        peers.contestant("peft-unmerged", with_transformers, default=False, merge=False),
    ],
    targets=[
        *(
            Target("jaxlora", "transformers-merged*", speed, least)
            for speed, least in zip(SPEEDS, (2, 2.5), strict=True)
        ),
        *(Target("jaxlora-int8", "jaxlora", speed, at_least=1) for speed in SPEEDS),
        *(Target("jaxlora-nf4", "jaxlora", speed, at_least=0.7) for speed in SPEEDS),
        *(Target("jaxlora", peer, speed) for peer in ("transformers-compiled", "llama.cpp-f32") for speed in SPEEDS),
    ],
)
