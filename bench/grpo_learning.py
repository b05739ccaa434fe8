"""Whether GRPO raises a checkable reward on held-out prompts, over three seeds.

Each prompt asks for the sum of two digits. One task wants the number alone, and the other wants it as the last number.
"""

import itertools
import random
from typing import Any

from bench.harness import Benchmark, Contestant, Job
from bench.lm import ours
from bench.lm import work as shared

SYSTEM = "Reply with only the number."
TASKS = {"exact_match": 6, "last_number": 12}  # Each reward, and the most tokens in an answer.


def prepare(job: Job) -> dict:
    return shared.describe(job, shared.create(job))


def load_sums(tokenizer: Any) -> list[Any]:
    """The prompts to train on, and the held-out ones."""
    import jaxlora as jl

    sums = [{"question": f"{a} + {b} =", "answer": a + b} for a, b in itertools.product(range(10), repeat=2)]
    random.Random(0).shuffle(sums)
    return [jl.load_data(part, tokenizer, objective="grpo", system=SYSTEM) for part in (sums[:76], sums[76:])]


def learn(job: Job, *, reward: str) -> dict:
    import jaxlora as jl

    work, steps, found = shared.load(job), job.updates or (1 if job.quick else 20), {}
    model, tokenizer = jl.load_model(work.model, dtype=work.dtype), jl.load_tokenizer(work.model)
    data, held_out = load_sums(tokenizer)
    lora = jl.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules="all-linear")
    objective = jl.objectives.GRPO(reward=reward, max_new_tokens=TASKS[reward])
    for seed in range(3):
        start = jl.init_adapter(model, lora, seed=seed)
        config = ours.config(work, steps=steps, batch_size=4, shuffle=True, seed=seed)
        tuned = jl.train(model, start, data, config, objective=objective).adapter
        for when, adapter in {"before": start, "after": tuned}.items():
            measured = jl.evaluate(model, held_out, adapter=adapter, objective=objective, devices=1, seed=seed)
            found[f"seed {seed} {when}"] = measured["reward"]
    return found | {"mean gain": sum(found[f"seed {n} after"] - found[f"seed {n} before"] for n in range(3)) / 3}


BENCHMARK = Benchmark(
    metric="mean gain",
    prepare=prepare,
    default=False,
    repeats=1,
    contestants=[Contestant(f"jaxlora-{reward}", learn, {"reward": reward}, case=reward) for reward in TASKS],
)
