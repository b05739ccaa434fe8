"""Training and ranking four adapters with `sweep`, against four solo runs in one process, compiling included."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples, ours
from bench.lm import work as shared

TRIALS = [{"learning_rate": rate, "r": rank} for rank in (8, 16) for rate in (1e-4, 1e-3)]


def prepare(job: Job) -> dict:
    return examples.prepare(job, updates=2, batch_size=4) | {"adapter": "ranks 8 and 16, each at two learning rates"}


def measure(job: Job, *, tune: Callable[..., list[float]]) -> dict:
    import jaxlora as jl

    work = shared.load(job)
    model = jl.load_model(work.model, dtype=work.dtype)
    data, held_out = ours.load_data(work).split(0.25)
    lora = jl.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules="all-linear")
    compiling, start = ours.Compiling(), time.perf_counter()
    losses = tune(model, lora, data, ours.config(work), held_out)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "compile s": compiling.seconds, "programs": compiling.programs} | work.losses(losses)


def together(model: Any, lora: Any, data: Any, config: Any, held_out: Any) -> list[float]:
    import jaxlora as jl

    ranked = jl.sweep(model, lora, data, config, trials=TRIALS, eval_data=held_out).trials
    return [each.eval_loss for trial in TRIALS for each in ranked if trial.items() <= each.settings.items()]


def one_by_one(model: Any, lora: Any, data: Any, config: Any, held_out: Any) -> list[float]:
    import jaxlora as jl

    losses = []
    for trial in TRIALS:
        adapter = jl.init_adapter(model, dataclasses.replace(lora, r=trial["r"]), seed=config.seed)
        run = jl.train(model, adapter, data, dataclasses.replace(config, learning_rate=trial["learning_rate"]))
        losses.append(jl.evaluate(model, held_out, adapter=run.adapter, devices=1)["loss"])
    return losses


def with_sweep(job: Job) -> dict:
    return measure(job, tune=together)


def with_solo_runs(job: Job) -> dict:
    return measure(job, tune=one_by_one)


BENCHMARK = Benchmark(
    metric="seconds",
    higher_is_better=False,
    prepare=prepare,
    agree=shared.AGREE,
    repeats=1,
    contestants=[Contestant("jaxlora-sweep", with_sweep), Contestant("solo-runs", with_solo_runs)],
    targets=[Target("jaxlora-sweep", "solo-runs", at_most=1), Target("jaxlora-sweep", "solo-runs", metric="host GB")],
)
