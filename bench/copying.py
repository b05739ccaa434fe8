"""Greedy answers that copy from their prompts and ordinary ones, with and without guessing, against transformers.

Each prompt is answered by itself. The time is that of the whole call, so it includes reading the prompt. The adapter
is a new one, which costs what any does and leaves the answers as they are. transformers has it merged.
"""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from bench import decode
from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared

_LETTER = (
    "Thank you for your letter of 3 March. We have looked into the delay with your order, and we are sorry that it "
    "took so long to recieve an answer. The parcel left our warehouse on time, but the carrier sent it to the wrong "
    "depot, where it stayed for nine days. It is now on its way, and should reach you by Friday. We have refunded the "
    "cost of delivery to your card. If the parcel has not arrived by Monday, please call us and we will send another."
)
_CODE = """def summarise(orders):
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        total += order["price"] * order["quantity"]
        if largest is None or order["price"] > largest["price"]:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}"""
_REPORT = (
    'The council met on Tuesday evening. The mayor said: "The old bridge will close for repairs on the first of June, '
    'and buses will take the road past the hospital until the work is finished in the autumn." Several shopkeepers '
    "objected that summer is their busiest season. The next meeting is in May."
)
COPYING = {
    "spelling": f"Correct the spelling in this text, and change nothing else.\n\n{_LETTER}",
    "rename": f"Rewrite this function with the variable total renamed to revenue.\n\n```python\n{_CODE}\n```",
    "quote": f"{_REPORT}\n\nCopy out exactly what the mayor said.",
}
ORDINARY = {
    "explain": "Why is the sky blue?",
    "story": "Write a short story about a lighthouse keeper.",
    "question": f"{_REPORT}\n\nWhy did the shopkeepers object?",
}
KINDS = {"copying": COPYING, "ordinary": ORDINARY}


def new_tokens(job: Job) -> int:
    return 4 if job.quick else 112


def prepare(job: Job) -> dict:
    import jaxlora as jl

    work = shared.create(job)
    tokenizer = jl.load_tokenizer(work.model)
    chats = {name: [{"role": "user", "content": text}] for name, text in (COPYING | ORDINARY).items()}
    prompts = {name: list(map(int, tokenizer.encode_prompt(chat))) for name, chat in chats.items()}
    shared.write_records(work.data, [{"prompts": prompts, "stops": sorted(map(int, tokenizer.stop_ids))}])
    return shared.describe(job, work) | {"most new tokens": new_tokens(job)}


Generate = Callable[[list[int], list[int], int], list[int]]  # (prompt, stop tokens, most new tokens) -> the answer


def measure(job: Job, work: shared.Work, ways: dict[str, Generate], *, warm: int, rounds: int) -> dict:
    """The `ways` take turns on each prompt, so that a drift in the machine's speed hits them alike.

    Each is first run on every prompt for `warm` tokens, untimed.
    """
    (given,) = shared.read_records(work.data)
    prompts, answers, seconds = given["prompts"], {}, collections.defaultdict(list)
    for generate, prompt in itertools.product(ways.values(), prompts.values()):
        generate(prompt, given["stops"], min(warm, new_tokens(job)))
    job.steady()
    for number, (name, prompt) in itertools.product(range(1 if job.quick else rounds), prompts.items()):
        for way, generate in list(ways.items())[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            answer = generate(prompt, given["stops"], new_tokens(job))
            seconds[way, name].append(time.perf_counter() - start)
            if answers.setdefault(name, answer) != answer and work.dtype == "float32":
                raise RuntimeError(f"The answers to the prompt {name!r} differ.")

    def speed(way: str, names: Iterable[str]) -> float:
        return sum(len(answers[name]) for name in names) / sum(statistics.median(seconds[way, name]) for name in names)

    first, *others = ways
    figures = {f"{kind} tokens/s": speed(first, names) for kind, names in KINDS.items()}
    for way, (group, names) in itertools.product(others, (KINDS | {name: [name] for name in prompts}).items()):
        figures[f"{group} / {way}"] = speed(first, names) / speed(way, names)
    tokens = [token for answer in answers.values() for token in (len(answer), *answer)]
    return figures | ({"tokens": tokens} if work.dtype == "float32" else {})


def with_jaxlora(job: Job) -> dict:
    import jaxlora as jl

    work = shared.load(job)
    model, adapter = ours.load(work)

    def generate(guesses: bool, prompt: list[int], stops: list[int], most: int) -> list[int]:
        with mock.patch("jaxlora.inference.decoding._GUESSES", guesses):
            return jl.generate(model, None, prompt, adapter=adapter, max_new_tokens=most, stop_tokens=stops)

    ways: dict[str, Generate] = {way: functools.partial(generate, way != "plain") for way in ("guessing", "plain")}
    return measure(job, work, ways, warm=24, rounds=6)  # Enough tokens for a first guess, so that it is compiled.


def with_transformers(job: Job, **options: Any) -> dict:
    import torch

    work = shared.load(job)
    model = decode.load_transformers(work)

    def generate(prompt: list[int], stops: list[int], most: int) -> list[int]:
        ids, limits = torch.tensor([prompt], device=model.device), {"max_new_tokens": most, "eos_token_id": stops}
        found = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits, **options)
        # Its last guesses can take it past the limit.
        return list(itertools.takewhile(lambda token: token not in stops, found[0, len(prompt) :][:most].tolist()))

    return measure(job, work, {"transformers": generate}, warm=1, rounds=1)


BENCHMARK = Benchmark(
    metric="copying tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    default=False,
    contestants=[
        Contestant("jaxlora", with_jaxlora),
        peers.contestant("transformers-lookup", with_transformers, keep_memory=True, prompt_lookup_num_tokens=10),
        peers.contestant("transformers-plain", with_transformers, default=False, keep_memory=True),
    ],
    targets=[
        Target("jaxlora", metric="copying / plain", at_least=2),
        Target("jaxlora", metric="ordinary / plain", at_least=0.95),
        *(Target("jaxlora", "transformers-*", f"{kind} tokens/s") for kind in KINDS),
    ],
)
