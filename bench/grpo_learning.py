"""Whether GRPO raises a checkable reward on held-out prompts, over three seeds.

The task is to answer a sum of two digits with the number alone, which `exact_match` checks.
"""

import itertools
import random

from bench.harness import Benchmark, Contestant, Job
from bench.lm import ours
from bench.lm import work as shared

SYSTEM = "Reply with only the number."


def prepare(job: Job) -> dict:
    return shared.describe(job, shared.create(job))


def learn(job: Job, *, seed: int) -> dict:
    import jaxlora as jl

    sums = [{"question": f"{a} + {b} =", "answer": a + b} for a, b in itertools.product(range(10), repeat=2)]
    random.Random(0).shuffle(sums)
    work, steps = shared.load(job), job.updates or (1 if job.quick else 20)
    model, tokenizer = jl.load_model(work.model, dtype=work.dtype), jl.load_tokenizer(work.model)
    data, held_out = (jl.load_data(part, tokenizer, objective="grpo", system=SYSTEM) for part in (sums[:76], sums[76:]))
    start = jl.init_adapter(
        model, jl.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules="all-linear"), seed=seed
    )
    objective = jl.objectives.GRPO(reward="exact_match", max_new_tokens=6)
    config = ours.config(work, steps=steps, batch_size=4, shuffle=True, seed=seed)
    run = jl.train(model, start, data, config, objective=objective)
    before, after = (
        jl.evaluate(model, held_out, adapter=x, objective=objective, devices=1, seed=seed) for x in (start, run.adapter)
    )
    return {
        "reward after": after["reward"],
        "reward before": before["reward"],
        "training": [x["reward"] for x in run.history],
    }


BENCHMARK = Benchmark(
    metric="reward after",
    prepare=prepare,
    default=False,
    repeats=1,
    contestants=[Contestant(f"jaxlora-seed{seed}", learn, {"seed": seed}) for seed in range(3)],
)
