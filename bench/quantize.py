"""A base model in nf4 and int8 beside the unquantised one: bytes, peak memory, training speed and held-out loss."""

from bench.harness import Benchmark, Contestant, Job, Target, machine
from bench.lm import examples, ours
from bench.lm import work as shared


def prepare(job: Job) -> dict:
    held_out = examples.fill(job, shared.create(job, "held-out", batch_size=8, updates=job.updates or 4))
    work = examples.fill(job, shared.create(job, batch_size=8))
    evaluated = {"loss over": f"{held_out.updates * held_out.batch_size} examples, {held_out.labels} labels"}
    return {"data": examples.name(job)} | shared.describe(job, work) | evaluated


def measure(job: Job, *, quantize: str | None) -> dict:
    import jax

    import jaxlora as jl

    work = shared.load(job)
    model, adapter = ours.load(work, quantize=quantize)
    layers = jax.tree.leaves([module["weight"] for name, module in model.weights.items() if name.endswith("_proj")])
    size = sum(leaf.nbytes for leaf in jax.block_until_ready(layers))
    figures = {"layers MB": size / 1e6, "share of float32": size / (4 * work.layer_weights)}
    figures["loading GB"] = machine.peak_memory()["host GB"]
    figures |= ours.time_training(job, work, model, adapter) | machine.peak_memory()
    return figures | {"base loss": jl.evaluate(model, ours.load_data(shared.load(job, "held-out")), devices=1)["loss"]}


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    repeats=1,
    contestants=[
        Contestant(f"jaxlora-{scheme or 'unquantised'}", measure, {"quantize": scheme}, case=str(scheme))
        for scheme in (None, "int8", "nf4")
    ],
    targets=[
        Target("jaxlora-nf4", metric="share of float32", at_most=0.15),
        Target("jaxlora-int8", metric="share of float32", at_most=0.27),
        *(
            Target(f"jaxlora-{scheme}", "jaxlora-unquantised", metric=metric)
            for metric in ("tokens/s", "host GB", "base loss")
            for scheme in ("int8", "nf4")
        ),
    ],
)
