"""What each objective learns at several learning rates, measured on held-out examples.

Every run has the commands' default adapter and schedule. The examples are very short and the runs too, so that a CPU
can afford them. Short runs favour high rates, so make them longer with --updates where you can.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

from bench import distill_learning, grpo_learning
from bench.harness import Benchmark, Contestant, Job
from bench.lm import work as shared

RATES = (2e-5, 2e-4, 1e-3)
HELD_OUT = 96


@dataclasses.dataclass(frozen=True)
class Task:
    start: Any  # The adapter.
    data: Any
    objective: Any
    measure: Callable[[Any], dict[str, float]]  # An adapter's held-out figures.
    steps: int = 24
    batch_size: int = 8


def _sums(tokenizer: Any, objective: str) -> list[Any]:
    """Training and held-out sums of two-digit numbers. A wrong answer is off by up to 20, and a class is a range.

    A reward model cannot learn to check sums in so few steps, so it learns which of the two numbers is larger.
    """
    import jaxlora as jl

    rng, records = random.Random(0), []
    for a, b in rng.sample(list(itertools.combinations(range(10, 100), 2)), 1000 + HELD_OUT):
        prompt, right, wrong = f"{a} + {b} =", f" {a + b}", f" {a + b + rng.choice([-1, 1]) * rng.randint(1, 20)}"
        shapes = {
            "sft": {"prompt": prompt, "completion": right},
            "classify": {"text": prompt, "label": "low" if a + b < 93 else "middle" if a + b < 126 else "high"},
            "reward": {"prompt": "Name a large number:", "chosen": f" {b}", "rejected": f" {a}"},
        }
        records.append(shapes.get(objective, {"prompt": prompt, "chosen": right, "rejected": wrong}))
    return [jl.load_data(part, tokenizer, objective=objective) for part in (records[HELD_OUT:], records[:HELD_OUT])]


def _measure(model: Any, data: Any, *names: str, **options: Any) -> Callable[[Any], dict[str, float]]:
    import jaxlora as jl

    def measure(adapter: Any) -> dict[str, float]:
        found = jl.evaluate(model, data, adapter=adapter, devices=1, **options)
        return {name: found[name] for name in names}

    return measure


def _answers(job: Job, model: Any, tokenizer: Any, start: Any) -> Task:
    data, held_out = _sums(tokenizer, "sft")
    measure = _measure(model, held_out, "loss", "exact_match", objective="sft", metrics=["exact_match"])
    return Task(start, data, "sft", measure)


def _head(job: Job, model: Any, tokenizer: Any, start: Any, *, objective: str) -> Task:
    data, held_out = _sums(tokenizer, objective)
    return Task(start, data, objective, _measure(model, held_out, "loss", "accuracy"))


def _preferences(job: Job, model: Any, tokenizer: Any, start: Any, *, objective: str) -> Task:
    """As is usual, a little SFT comes first. The chosen answers are then likely ones, which training can damage."""
    import jaxlora as jl

    sft, beta = _answers(job, model, tokenizer, start), 0.1
    config = jl.TrainConfig(steps=1 if job.quick else 12, learning_rate=2e-4, seed=100, devices=1, progress=False)
    start = jl.train(model, start, sft.data, config).adapter
    dpo, pairs = jl.objectives.DPO(beta=beta), _sums(tokenizer, "dpo")[1]
    on_pairs = _measure(model, pairs, "loss", "accuracy", "chosen_reward", objective=dpo, reference=start)

    def measure(adapter: Any) -> dict[str, float]:
        found = on_pairs(adapter) | {"exact_match": sft.measure(adapter)["exact_match"]}
        found["change in chosen log-probability"] = found.pop("chosen_reward") / beta
        return found

    return Task(start, _sums(tokenizer, objective)[0], objective, measure)


def _rewards(job: Job, model: Any, tokenizer: Any, start: Any) -> Task:
    import jaxlora as jl

    data, held_out = grpo_learning.load_sums(tokenizer)
    objective = jl.objectives.GRPO(reward="last_number", max_new_tokens=grpo_learning.TASKS["last_number"])
    measure = _measure(model, held_out, "reward", objective=objective)
    return Task(start, data, objective, measure, steps=12, batch_size=4)


def _teacher(job: Job, model: Any, tokenizer: Any, start: Any) -> Task:
    import jaxlora as jl

    data, held_out = distill_learning.load_questions(tokenizer)
    objective = jl.objectives.Distill(teacher=distill_learning.load_teacher(job), max_new_tokens=12)
    measure = _measure(model, held_out, "reverse_kl", objective=objective)
    return Task(start, data, objective, measure, steps=8)


TASKS = {
    "sft": _answers,
    "classify": functools.partial(_head, objective="classify"),
    "reward": functools.partial(_head, objective="reward"),
    "dpo": functools.partial(_preferences, objective="dpo"),
    "kto": functools.partial(_preferences, objective="kto"),
    "grpo": _rewards,
    "distill": _teacher,
}


def learn(job: Job, *, objective: str) -> dict:
    import jaxlora as jl

    work, found = shared.load(job), {}
    model, tokenizer = jl.load_model(work.model, dtype=work.dtype), jl.load_tokenizer(work.model)
    lora = jl.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules="all-linear")
    task = TASKS[objective](job, model, tokenizer, jl.init_adapter(model, lora))
    steps = job.updates or (1 if job.quick else task.steps)
    for rate in RATES:
        config = jl.TrainConfig(learning_rate=rate, steps=steps, batch_size=task.batch_size, devices=1, progress=False)
        run = jl.train(model, task.start, task.data, config, objective=task.objective)
        found |= {f"{name} at {rate:.0e}": value for name, value in task.measure(run.adapter).items()}
    return {"steps": steps} | found


BENCHMARK = Benchmark(
    metric="loss at 2e-04",
    higher_is_better=False,
    prepare=distill_learning.prepare,
    default=False,
    repeats=1,
    contestants=[Contestant(f"jaxlora-{name}", learn, {"objective": name}, case=name) for name in TASKS],
)
