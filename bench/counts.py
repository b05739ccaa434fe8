"""Counts, not timings: large models' bf16 steps, compiled for an H100. It needs the cuda13 extra and no GPU."""

import dataclasses
import json
import time
from typing import Any

from bench import hlo
from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import examples, generated
from bench.lm import work as shared
from bench.lm.published import PUBLISHED, deeper

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}
SMALL_CARD = 12 * 10**9


def shapes(job: Job, model: str) -> dict:
    return generated.model_config(model) | ({"num_hidden_layers": 2} if job.quick else {})


def prepare(job: Job) -> dict:
    import jaxlora as jl
    from jaxlora.kernels.gpu.cards import CARDS, described_devices

    try:
        described_devices("h100", 1)
    except jl.InputError as error:
        raise Skip(str(error)) from error
    (job.inputs / "config.json").write_text(json.dumps(shapes(job, "random-8b")))
    (job.inputs / "small.txtpb").write_text(CARDS["h100"]._replace(memory=SMALL_CARD).description())
    return {
        "model": "the shapes of Llama 3.1 8B",
        "adapter": "rank 16 on all linear layers",
        "data": examples.name(job),
    }


def count(job: Job, *, length: int, card: str | None = None, **options: Any) -> dict:
    """For one example that fills its row, so that every label chunk and every tile below the diagonal is computed."""
    import jaxlora as jl
    from jaxlora.kernels import Kernels
    from jaxlora.kernels.gpu.attention import TILE

    gpu = job.inputs / card if card else "h100"
    plan = jl.plan(job.inputs, config=jl.TrainConfig(batch_size=1), length=length, gpu=gpu, **options)
    if not plan.fits or plan.hlo is None:
        raise RuntimeError(plan.advice)
    tiles = -(-length // TILE)
    trips = {"label_chunks": length // Kernels.head_tile[0], "whole_tiles": tiles * (tiles - 1) // 2, "masked_tiles": 0}
    found = hlo.kernels(plan.hlo, trips)
    copies = sum(each.bytes for each in found if each.is_async_copy)
    total, scratch = sum(each.bytes for each in found), sum(each.scratch for each in found)
    largest = sorted(found, key=lambda each: each.scratch - each.bytes)[:20]
    return {
        "kernel GB": (total - copies) / 1e9,
        "of it workspace GB": scratch / 1e9,
        "async copy GB": copies / 1e9,
        "all GB": (total - scratch) / 1e9,
        "product TFLOP": hlo.product_flops(found) / 1e12,
        "memory GB": plan.device_bytes / 1e9,
        "plan": plan.to_dict(),
        "largest": [[round((each.bytes - each.scratch) / 1e9, 1), each.times, each.scope] for each in largest],
    }


def slots(job: Job, *, batch_size: int, devices: int) -> dict:
    """The share of slots that hold a token over an epoch, in the rows that the plan chooses."""
    import jaxlora as jl

    data = jl.load_data(examples.source(job, pairs=False), jl.load_tokenizer(job.model or shared.DEFAULT_MODEL))
    plan = jl.plan(job.inputs, data, jl.TrainConfig(batch_size=batch_size, devices=devices), gpu="h100")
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

    (job.scratch / "config.json").write_text(json.dumps(shapes(job, model)))
    config = jl.TrainConfig(batch_size=8, devices=8, remat="full")
    plan = jl.plan(job.scratch, config=config, length=2048, gpu="h100", shard=True, **options)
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


CASES = {
    "row-2048": (count, {"length": 2048}),
    "example-32768": (count, {"length": 32768}),
    "qlora-2048": (count, {"length": 2048, "quantize": "nf4"}),
    "qlora-2048-on-12-GB": (count, {"length": 2048, "quantize": "nf4", "card": "small.txtpb"}),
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
        Target("batch-64-on-8", metric="filled %", at_least=90),
        Target("batch-64-on-8", metric="shapes", at_most=2),
        Target("70b-sharded", at_most=30),
        Target("70b-sharded", metric="blocking gathers in the layers", at_most=0),
    ],
)
