"""Counts, not timings: large models' steps and tokens, compiled for an H100. It needs the cuda13 extra and no GPU."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

from bench import hlo
from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import examples, generated
from bench.lm import work as shared
from bench.lm.published import PUBLISHED, deeper

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}
UNSLOTH = {16: 40_724, 24: 78_475, 80: 342_733}  # The longest examples that it publishes for an 8B model, by GB.


def shapes(job: Job, model: str) -> dict:
    values = PUBLISHED[model] if model in PUBLISHED else generated.model_config(model)
    return values | ({"num_hidden_layers": 2} if job.quick else {})


def folder_of(job: Job, model: str) -> Path:
    from bench import programs

    return programs.write_config(job.scratch, shapes(job, model))


def prepare(job: Job) -> dict:
    import jaxlora as jl
    from jaxlora.kernels.gpu.cards import described_devices

    try:
        described_devices("h100", 1)
    except jl.InputError as error:
        raise Skip(str(error)) from error
    return {
        "model": "the shapes of Llama 3.1 8B, unless a case names another",
        "adapter": "the commands' default: rank 16 on all linear layers",
        "data": examples.name(job),
    }


def step(job: Job, *, model: str = "random-8b", length: int = 2048, gigabytes: int = 0, **options: Any) -> dict:
    """One example, or one pair, that fills its row. With experts, the counts are for an even routing."""
    import jaxlora as jl
    from bench import programs

    options["gpu"] = programs.card_with(job.scratch, gigabytes) if gigabytes else options.get("gpu", "h100")
    plan = jl.plan(folder_of(job, model), config=jl.TrainConfig(batch_size=1), length=length, **options)
    counts = programs.step_counts(plan)
    copies = sum(each.bytes for each in counts.kernels if each.is_async_copy)
    largest = sorted(counts.kernels, key=lambda each: each.scratch - each.bytes)[:20]
    figures = {
        "kernel GB": (sum(each.bytes for each in counts.kernels) - copies) / 1e9,
        "all GB": counts.bytes / 1e9,
        "launches": counts.launches,
        "waits": counts.waits,
        "product TFLOP": hlo.product_flops(counts.kernels) / 1e12,
        "memory GB": plan.device_bytes / 1e9,
        "fits": int(plan.fits),
        "plan": plan.to_dict(),
        "largest": [[round((each.bytes - each.scratch) / 1e9, 1), each.times, each.scope] for each in largest],
    }
    for name, rounds in programs.uneven_routings(job.scratch, length).items():
        own = programs.step_counts(plan, expert_rounds=rounds)
        figures |= {f"{name} rounds": rounds, f"{name} GB": own.bytes / 1e9, f"{name} waits": own.waits}
        figures[f"{name} launches"] = own.launches
    return figures


def packed_plan(folder: Path, count: int) -> Any:
    """A row of 2,048 slots that holds a batch of `count` examples, and so has room for their prefixes to branch."""
    import jaxlora as jl

    data = jl.load_data([{"input_ids": [n + 1] * (2048 // count)} for n in range(count)], progress=False)
    return jl.plan(folder, data, jl.TrainConfig(batch_size=count), gpu="h100")


def packed_step(job: Job, *, model: str, count: int) -> dict:
    from bench import programs

    counts = programs.step_counts(plan := packed_plan(folder_of(job, model), count))
    figures = {"all GB": counts.bytes / 1e9, "launches": counts.launches, "waits": counts.waits}
    return figures | {"memory GB": plan.device_bytes / 1e9, "plan": plan.to_dict()}


def default_flags(job: Job, *, model: str) -> dict:
    import jaxlora as jl

    plan = jl.plan(folder_of(job, model), length=2048, gpu="h100")
    return {"memory GB": plan.device_bytes / 1e9, "fits": int(plan.fits), "plan": plan.to_dict()}


def token(job: Job, *, model: str = "random-8b", **options: Any) -> dict:
    from bench import programs

    found = programs.decoded_token(folder_of(job, model), **options)
    figures = {"all GB": found.counts.bytes / 1e9, "needed GB": (found.weight_bytes + found.cache_bytes) / 1e9}
    return figures | {"ratio": found.ratio, "launches": found.counts.launches, "waits": found.counts.waits}


def longest(job: Job, *, gigabytes: int) -> dict:
    from bench import programs

    tokens, plan = programs.longest_example(folder_of(job, "random-8b"), gigabytes, 2 * UNSLOTH[gigabytes])
    figures = {"tokens": tokens, "memory GB": plan.device_bytes / 1e9, "offloaded GB": plan.host_bytes / 1e9}
    return figures | {"plan": plan.to_dict()}


def slots(job: Job, *, batch_size: int, devices: int) -> dict:
    """The share of slots that hold a token over an epoch, in the rows that the plan chooses."""
    import jaxlora as jl

    data = jl.load_data(examples.source(job, pairs=False), jl.load_tokenizer(job.model or shared.DEFAULT_MODEL))
    plan = jl.plan(
        folder_of(job, "random-8b"), data, jl.TrainConfig(batch_size=batch_size, devices=devices), gpu="h100"
    )
    layout = dataclasses.replace(jl.Layout(2048, plan.rows_per_device, devices), max_shapes=2)
    updates = list(jl.batches(data, batch_size=batch_size, layout=layout))
    return {
        "filled %": 100 - 100 * sum(each.padding for each in updates) / sum(each.slots for each in updates),
        "shapes": len(plan.row_lengths),
        "memory GB": plan.device_bytes / 1e9,
        "plan": plan.to_dict(),
    }


def sharded(job: Job, *, model: str, **options: Any) -> dict:
    """One example of 2,048 tokens on each of 8 cards, with everything recomputed."""
    import jaxlora as jl

    config = jl.TrainConfig(batch_size=8, devices=8, remat="full")
    plan = jl.plan(folder_of(job, model), config=config, length=2048, gpu="h100", shard=True, **options)
    if not plan.fits or plan.hlo is None:
        raise RuntimeError(plan.advice)
    blocking = [each.is_in_loop for each in hlo.gathers(plan.hlo) if not each.is_async]
    figures = {"blocking gathers in the layers": sum(blocking), "blocking gathers before them": blocking.count(False)}
    figures |= {"weights GB": plan.weight_bytes / 1e9}
    return figures | {"memory GB": plan.device_bytes / 1e9, "plan": plan.to_dict()}


def published(job: Job, *, model: str) -> dict:
    """One example of 2,048 tokens on one card. The compiling is timed at the model's own depth, and at twice that."""
    import jaxlora as jl

    def plan(times: int) -> tuple[Any, float]:
        values = deeper(PUBLISHED[model], times)
        (job.scratch / "config.json").write_text(json.dumps(values))
        start, config = time.perf_counter(), jl.TrainConfig(batch_size=1, remat="matmuls")
        return jl.plan(job.scratch, config=config, length=2048, gpu="h100"), time.perf_counter() - start

    (own, seconds), (_, twice) = plan(1), plan(2)
    figures = {"weights GB": own.weight_bytes / 1e9, "memory GB": own.device_bytes / 1e9, "plan": own.to_dict()}
    return figures | {"compile s": seconds, "at twice the depth": twice / seconds}


FILTERS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
# Each cache is filled just past a reach, so that the most empty slots are read.
TOKENS = {
    "token-1": {"rows": 1, "filled": 641},
    "token-1-nf4": {"rows": 1, "filled": 641, "quantize": "nf4"},
    "token-64": {"rows": 64, "filled": 481},
    "token-64-filters": {"rows": 64, "filled": 481, **FILTERS},
    "token-64-full": {"rows": 64, "filled": 2048},
    "token-1-hybrid": {"rows": 1, "filled": 641, "model": "qwen3.5-9b"},
    "token-1-experts": {"rows": 1, "filled": 641, "model": "qwen3-30b-a3b"},
    "token-64-experts": {"rows": 64, "filled": 641, "model": "qwen3-30b-a3b"},
}
CASES = {
    "row-2048": (step, {}),
    "example-32768": (step, {"length": 32768}),
    "qlora-2048": (step, {"quantize": "nf4"}),
    "qlora-2048-on-12-GB": (step, {"quantize": "nf4", "gigabytes": 12}),
    "qlora-2048-on-t4": (step, {"quantize": "nf4", "gpu": "t4"}),
    "experts-2048": (step, {"model": "qwen3-30b-a3b"}),
    "experts-default-flags": (default_flags, {"model": "qwen3-30b-a3b"}),
    "hybrid-2048": (step, {"model": "qwen3.5-9b"}),
    **{f"hybrid-{n}-examples": (packed_step, {"model": "qwen3.5-9b", "count": n}) for n in (8, 64)},
    "hybrid-experts-nf4-2048": (step, {"model": "qwen3.5-35b-a3b", "quantize": "nf4"}),
    **{name: (token, settings) for name, settings in TOKENS.items()},
    **{f"longest-in-{size}-GB": (longest, {"gigabytes": size}) for size in UNSLOTH},
    "batch-64-on-8": (slots, {"batch_size": 64, "devices": 8}),
    "70b-sharded": (sharded, {"model": "random-70b"}),
    "405b-nf4-sharded": (sharded, {"model": "random-405b", "quantize": "nf4"}),
    **{name: (published, {"model": name}) for name in PUBLISHED},
}

BENCHMARK = Benchmark(
    metric="memory GB",
    higher_is_better=False,
    prepare=prepare,
    repeats=1,
    default=False,
    contestants=[Contestant(name, run, settings, env=CPU_ONLY, case=name) for name, (run, settings) in CASES.items()],
    targets=[
        Target("row-2048", metric="kernel GB", at_most=135),
        Target("example-32768", metric="kernel GB", at_most=4000),
        Target("qlora-2048-on-12-GB", at_most=12),
        Target("experts-2048", metric="all GB", at_most=400),
        Target("experts-2048", metric="waits", at_most=300),
        Target("experts-default-flags", metric="fits", at_least=1),
        Target("hybrid-experts-nf4-2048", metric="fits", at_least=1),
        *(
            Target(name, metric=metric, at_most=most)
            for name in ("hybrid-2048", "hybrid-8-examples")
            for metric, most in (("all GB", 280), ("launches", 8000), ("waits", 10))
        ),
        *(Target(name, metric="ratio", at_most=1.2) for name in TOKENS),
        *(Target(f"longest-in-{size}-GB", metric="tokens", at_least=tokens) for size, tokens in UNSLOTH.items()),
        Target("batch-64-on-8", metric="filled %", at_least=90),
        Target("batch-64-on-8", metric="shapes", at_most=2),
        Target("70b-sharded", at_most=30),
        Target("70b-sharded", metric="blocking gathers in the layers", at_most=0),
    ],
)
