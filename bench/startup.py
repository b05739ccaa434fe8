"""From the start of the process to the end of the first update: `jaxlora train`, run twice, against TRL."""

import json
import os
import shutil
import time
from typing import Any

from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared


def prepare(job: Job) -> dict:
    work = examples.fill(job, shared.create(job, batch_size=8))
    return {"data": examples.name(job)} | shared.describe(job, work)


def command(*arguments: object) -> None:
    from jaxlora.cli import main

    try:
        main(list(map(str, arguments)))
    except SystemExit as end:
        if end.code:
            raise


def with_jaxlora(job: Job, *, cached: bool) -> dict:
    cache, out = job.inputs / "cache", job.scratch / "run"
    if not cached:
        shutil.rmtree(cache, ignore_errors=True)
    elif not cache.exists():
        raise Skip("it needs the cache that jaxlora-first leaves")
    os.environ["JAXLORA_CACHE"] = str(cache)
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    # The command sets up its cache before JAX is imported, and counting compilations needs JAX.
    command("train", "--help")
    compiling = ours.Compiling()

    work = shared.load(job)
    flags = {"model": work.model, "adapter": work.adapter, "data": work.data, "out": out, "dtype": work.dtype}
    flags |= {"steps": 1, "batch-size": work.batch_size, "devices": 1}
    command("train", *(f"--{name}={value}" for name, value in flags.items()))
    metrics = out / "metrics.jsonl"
    figures = {"first update s": metrics.stat().st_mtime - job.started, "compile s": compiling.seconds}
    return figures | {"programs compiled": compiling.programs} | work.losses([json.loads(metrics.read_text())["loss"]])


def with_trl(job: Job, **settings: Any) -> dict:
    work = shared.load(job)
    losses = peers.trl_train(peers.trl_trainer(job, work, **settings))
    return {"first update s": time.time() - job.started} | work.losses(losses)


BENCHMARK = Benchmark(
    metric="first update s",
    higher_is_better=False,
    prepare=prepare,
    agree=shared.AGREE,
    contestants=[
        Contestant("jaxlora-first", with_jaxlora, {"cached": False}),
        Contestant("jaxlora-second", with_jaxlora, {"cached": True}),
        # torch.compile would take longer than the update.
        peers.contestant("trl-fastest", with_trl, micro_batch=1, activation_checkpointing=False, keep_memory=True),
        peers.contestant("trl-defaults", with_trl, repeats=1),
    ],
    targets=[
        Target("jaxlora-first", "trl-defaults", at_most=1),
        Target("jaxlora-first", "trl-*", at_most=1),
        Target("jaxlora-second", "trl-*", at_most=1),
        Target("jaxlora-second", metric="programs compiled", at_most=0),
    ],
)
