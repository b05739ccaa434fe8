"""Whether distilling SmolLM2-360M into the model lowers the KL divergence on held-out prompts, over three seeds.

The student answers short questions, and is measured on subjects that it has not trained on. The reverse KL is taken on
its own answers, and the forward KL on answers that the teacher sampled, which are the same before and after.
"""

import functools
import itertools
from typing import Any

from bench.distill import teacher_name
from bench.harness import Benchmark, Contestant, Job
from bench.lm import work as shared

FORMS = ("Explain {} briefly.", "Write a line of verse about {}.", "Give me one fact about {}.", "Why do {} matter?")
SUBJECTS = (
    "volcanoes bees railways vaccines glaciers libraries magnets deserts elections whales bridges comets "
    "forests taxes violins batteries rivers maps spices clocks owls earthquakes passwords farms "
    "telescopes languages tides castles mushrooms banks storms bicycles"
)
HELD_OUT = "satellites wolves museums lighthouses fractions islands antibiotics windmills"
NEW_TOKENS, RATE = 24, 5e-4


def prepare(job: Job) -> dict:
    shared.create(job, "teacher", model=teacher_name(job))
    return {"teacher": teacher_name(job)} | shared.describe(job, shared.create(job))


def _questions(subjects: str) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": form.format(x)}] for x, form in itertools.product(subjects.split(), FORMS)]


def load_questions(tokenizer: Any) -> list[Any]:
    """The prompts to train on, and the held-out ones."""
    import jaxlora as jl

    parts = ([{"prompt": each} for each in _questions(part)] for part in (SUBJECTS, HELD_OUT))
    return [jl.load_data(part, tokenizer, objective="distill") for part in parts]


def load_teacher(job: Job) -> Any:
    import jaxlora as jl

    # A quick run has one model, which differs from itself once it is quantised.
    work = shared.load(job, "teacher")
    return jl.load_model(work.model, dtype=work.dtype, quantize="int8" if job.quick else None)


def learn(job: Job) -> dict:
    import jaxlora as jl

    work, steps, found = shared.load(job), job.updates or (1 if job.quick else 16), {}
    model, tokenizer = jl.load_model(work.model, dtype=work.dtype), jl.load_tokenizer(work.model)
    teacher, length = load_teacher(job), 4 if job.quick else NEW_TOKENS
    data, held_out = load_questions(tokenizer)
    answers = jl.generate(teacher, tokenizer, _questions(HELD_OUT), max_new_tokens=length, temperature=1, details=True)
    pairs = zip(map(tokenizer.encode_prompt, _questions(HELD_OUT)), (each.token_ids for each in answers), strict=True)
    taught = jl.load_data([{"input_ids": [*a, *b], "labels": [*[-100] * len(a), *b]} for a, b in pairs])
    objective = jl.objectives.Distill(teacher=teacher, max_new_tokens=length)
    lora = jl.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules="all-linear")

    def measure(name: str, adapter: object, seed: int, *, forward: bool = True) -> None:
        evaluate = functools.partial(jl.evaluate, model, adapter=adapter, devices=1, seed=seed)
        own = evaluate(held_out, objective=objective)
        found.update({f"{name} reverse": own["reverse_kl"], f"{name} entropy": own["entropy"]})
        if forward:
            fixed = jl.objectives.Distill(teacher=teacher, on_policy=0)
            found[f"{name} forward"] = evaluate(taught, objective=fixed)["forward_kl"]

    for seed in range(3):
        start = jl.init_adapter(model, lora, seed=seed)
        config = jl.TrainConfig(steps=steps, batch_size=8, learning_rate=RATE, seed=seed, devices=1)
        measure(f"seed {seed} before", start, seed, forward=not seed)  # No new adapter changes the model.
        measure(f"seed {seed} after", jl.train(model, start, data, config, objective=objective).adapter, seed)
    falls = [1 - found[f"seed {n} after reverse"] / found[f"seed {n} before reverse"] for n in range(3)]
    return found | {"mean fall": sum(falls) / 3}


BENCHMARK = Benchmark(
    metric="mean fall", prepare=prepare, default=False, repeats=1, contestants=[Contestant("jaxlora", learn)]
)
