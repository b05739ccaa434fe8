"""Whether a model learns a task that only a tool can answer, and GRPO then raises its held-out reward.

Only the tool knows which room each person is in. A few steps of SFT show the model how to call it. The questions for
GRPO also name a second person, and the held-out ones are about people whom the model has never met.
"""

import dataclasses
import random
import zlib
from typing import Any

from bench.harness import Benchmark, Contestant, Job
from bench.lm import work as shared

# SmolLM2's own template has no tools. This one adds Llama 3's calls to it.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | map(attribute='function.name') | join(', ') }}"
    "{{ eos_token + '\n' }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}{% for call in m.tool_calls %}"
    "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}"
    "{% endfor %}{{ eos_token + '\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PEOPLE = "Ann Ben Carl Dan Eve Fred Grace Henry Ian Jack Kate Leo Mary Nick Paul Rose Sam Tom Will Alice Bob David"
STRANGERS = "Adam Anna Bill Emma Frank George Helen James Jane John Laura Lucy Mark Peter Sarah Susan"
QUESTIONS = ["I am {other}. Where is {person}?", "Where is {person}? {other} asks."]
SFT_STEPS, GRPO_STEPS = 12, 12


def room(person: str) -> int:
    """Find a person's room.

    Args:
        person: Their first name.
    """
    return 10 + zlib.crc32(person.encode()) % 90


def demonstration(person: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "room", "arguments": {"person": person}}}
    turns = [{"role": "user", "content": f"Where is {person}?"}, {"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": role, "content": str(room(person))} for role in ("tool", "assistant")]
    return {"messages": turns, "tools": [{"type": "function", "function": {"name": "room"}}]}


def questions(names: str) -> list[dict[str, Any]]:
    people, draw = names.split(), random.Random(0)
    return [
        {"question": text.format(person=x, other=draw.choice([y for y in people if y != x])), "answer": room(x)}
        for x in people
        for text in QUESTIONS
    ]


def prepare(job: Job) -> dict:
    return shared.describe(job, shared.create(job))


def trial(model: Any, tokenizer: Any, seed: int, sft_steps: int = SFT_STEPS, steps: int = GRPO_STEPS) -> dict:
    import jaxlora as jl

    shown = jl.load_data(list(map(demonstration, PEOPLE.split())), tokenizer)
    data, held_out = (jl.load_data(questions(names), tokenizer, objective="grpo") for names in (PEOPLE, STRANGERS))
    start = jl.init_adapter(model, jl.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), seed=seed)
    config = jl.TrainConfig(steps=sft_steps, batch_size=4, learning_rate=5e-4, seed=seed, devices=1, progress=False)
    started = jl.train(model, start, shown, config).adapter
    objective = jl.objectives.GRPO(reward="exact_match", tools=[room], generations=4, max_new_tokens=48, max_turns=2)
    config = dataclasses.replace(config, steps=steps, learning_rate=2e-4)
    tuned, found = jl.train(model, started, data, config, objective=objective).adapter, {}
    for when, adapter in {"after SFT": started, "after GRPO": tuned}.items():
        twice = dataclasses.replace(objective, generations=2)
        found[when] = jl.evaluate(model, held_out, adapter=adapter, objective=twice, devices=1, seed=seed)["reward"]
    return found | {"gain": found["after GRPO"] - found["after SFT"]}


def learn(job: Job, *, seed: int) -> dict:
    import jaxlora as jl

    work = shared.load(job)
    model, tokenizer = (
        jl.load_model(work.model, dtype=work.dtype),
        jl.load_tokenizer(work.model, chat_template=TEMPLATE),
    )
    return trial(model, tokenizer, seed, *((1, 1) if job.quick else (SFT_STEPS, job.updates or GRPO_STEPS)))


BENCHMARK = Benchmark(
    metric="gain",
    prepare=prepare,
    default=False,
    repeats=1,
    contestants=[Contestant(f"jaxlora-seed{seed}", learn, {"seed": seed}, case=str(seed)) for seed in range(3)],
)
