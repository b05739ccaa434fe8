"""GRPO with 8 answers of 64 tokens to each of 2 prompts, without and after a 300-token system prompt, against TRL.

No answer may stop early and no group is flat, so both sides sample and train on the same number of tokens. Their
draws differ, so only that number can be compared. The first step, in which both compile, is left out.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import examples, generated, ours, peers
from bench.lm import work as shared

PROMPTS, GENERATIONS = 2, 8
CASES = {"plain": 0, "system": 300}  # Tokens in the system prompt.


def new_tokens(job: Job) -> int:
    return 4 if job.quick else 64


def prepare(job: Job) -> dict:
    import jaxlora as jl

    updates = job.updates or (1 if job.quick else 3)
    records = examples.source(job, least=PROMPTS * (updates + 1))[: PROMPTS * (updates + 1)]
    if not all(isinstance(record.get("prompt"), list) for record in records):
        raise Skip("a system prompt needs conversations, and these records are plain text")
    for name, length in CASES.items():
        work = shared.create(job, name, updates=updates + 1, batch_size=PROMPTS)
        tokenizer, length = jl.load_tokenizer(work.model), min(length, 20) if job.quick else length
        words = tokenizer.encode(generated.words(length, np.random.default_rng(1)), add_special_tokens=False)
        system = [{"role": "system", "content": tokenizer.decode(words[:length])}] if length else []
        shared.write_records(work.data, [{"prompt": system + record["prompt"]} for record in records])
    return {"data": examples.name(job), "timed steps": updates} | shared.describe(job, work)


class Tally:
    """A reward that differs within every group, and that counts each step's tokens."""

    __name__ = "tally"

    def __init__(self) -> None:
        self._tokens: list[int] = []

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        self._tokens.append(sum(map(len, completion_ids)))
        return [float(number % GENERATIONS) for number in range(len(completion_ids))]

    def figures(self, ends: list[float]) -> dict[str, Any]:
        seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
        return {"steps/s": len(seconds) / sum(seconds), "s a step": sum(seconds) / len(seconds), "tokens": self._tokens}


def with_jaxlora(job: Job, *, name: str) -> dict:
    import jaxlora as jl

    work, reward, ends = shared.load(job, name), Tally(), []
    tokenizer = jl.load_tokenizer(work.model)
    # As token ids, prompts have no stop token.
    prompts = [{"input_ids": tokenizer.encode_prompt(each["prompt"])} for each in shared.read_records(work.data)]
    objective = jl.objectives.GRPO(reward=reward, generations=GENERATIONS, max_new_tokens=new_tokens(job))
    data, note = jl.load_data(prompts, objective="grpo"), [lambda _: ends.append(time.perf_counter())]
    history = jl.train(*ours.load(work), data, ours.config(work), objective=objective, callbacks=note).history
    return reward.figures(ends) | {"sampling s": float(np.mean([each["sampling_seconds"] for each in history[1:]]))}


def with_trl(
    job: Job,
    *,
    name: str,
    micro_batch: int,
    compile: str | None = None,
    onednn: bool = False,
    tools: Any = None,
    changes: Any = None,
) -> dict:
    import datasets
    import peft
    import transformers
    import trl

    work, reward, ends = shared.load(job, name), Tally(), []
    device, clock = peers.set_up(onednn=onednn), peers.Clock()
    config = trl.GRPOConfig(
        output_dir=str(job.scratch / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GENERATIONS // micro_batch,
        num_generations=GENERATIONS,
        max_steps=work.updates,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=work.dtype == "bfloat16",
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
        **changes
        or {"max_completion_length": new_tokens(job), "generation_kwargs": {"min_new_tokens": new_tokens(job)}},
    )

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock.now())

    trainer = trl.GRPOTrainer(
        peers.load_base(work, device),
        reward_funcs=reward,
        args=config,
        tools=tools,
        train_dataset=datasets.Dataset.from_list(shared.read_records(work.data)),
        processing_class=transformers.AutoTokenizer.from_pretrained(work.model),
        peft_config=peft.LoraConfig.from_pretrained(str(work.adapter)),
        callbacks=[Note()],
    )
    peers.compile_model(trainer.model, compile, dynamic=True)
    trainer.train()
    return reward.figures(ends)


def _contestants(case: str) -> list[Contestant]:
    def peer(name: str, default: bool = False, **changes: Any) -> Contestant:
        settings = {"micro_batch": 2, "keep_memory": True, "onednn": True} | changes
        return peers.contestant(f"trl-{case}-{name}", with_trl, case=case, default=default, name=case, **settings)

    return [
        Contestant(f"jaxlora-{case}", with_jaxlora, {"name": case}, case=case),
        peer("fastest", default=True),
        peer("try-compiled", compile="layers"),
        peer("try-mkl", onednn=False),
        *(peer(f"try-batch{size}", micro_batch=size) for size in (1, 4, 8)),
    ]


BENCHMARK = Benchmark(
    metric="steps/s",
    prepare=prepare,
    agree={"tokens": 0.0},
    default=False,
    contestants=[each for case in CASES for each in _contestants(case)],
    targets=[
        Target("jaxlora-plain", "trl-plain-*", at_least=2.5),
        Target("jaxlora-system", "trl-system-*", at_least=4),
        *(Target(f"jaxlora-{case}", f"trl-{case}-*", metric="host GB", at_most=1) for case in CASES),
    ],
)
