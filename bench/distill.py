"""Distilling SmolLM2-360M into the model, on 8 prompts with answers of 64 tokens, against TRL's DistillationTrainer.

In "sampled", the student answers and no answer may stop early, so both sides train on the same number of tokens. In
"given", which runs only with --only, both read the same answers, and their losses must agree. The first step, in which
both compile, is left out.
"""

import itertools
import time
from typing import Any

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared

TEACHER, PROMPTS = "HuggingFaceTB/SmolLM2-360M-Instruct", 8


def new_tokens(job: Job) -> int:
    return 4 if job.quick else 64


def teacher_name(job: Job) -> str:
    return shared.model_name(job) if job.quick else TEACHER


def prepare(job: Job) -> dict:
    import jaxlora as jl

    updates = job.updates or (1 if job.quick else 2)
    work = shared.create(job, updates=updates + 1, batch_size=PROMPTS, trained=True)
    shared.create(job, "teacher", model=teacher_name(job))
    tokenizer, count = jl.load_tokenizer(work.model), PROMPTS * work.updates
    prompts = [each.get("prompt") or each["text"] for each in examples.source(job, least=count)[:count]]
    answers = np.random.default_rng(0).integers(3, tokenizer.vocab_size, (count, new_tokens(job))).tolist()
    records = [
        {"prompt": prompt, "prompt_ids": tokenizer.encode_prompt(prompt), "answer_ids": answer}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    labels = count * new_tokens(job)
    work = work.with_records(records, tokens=labels + sum(len(each["prompt_ids"]) for each in records), labels=labels)
    return {"data": examples.name(job), "teacher": teacher_name(job)} | shared.describe(job, work)


def _figures(work: shared.Work, ends: list[float], labels: list[int], losses: list[float] | None) -> dict[str, Any]:
    seconds = float(np.mean([later - earlier for earlier, later in itertools.pairwise(ends)]))
    return {"steps/s": 1 / seconds, "s a step": seconds, "tokens": labels} | (work.losses(losses) if losses else {})


def with_jaxlora(job: Job, *, sampled: bool, **options: Any) -> dict:
    import jaxlora as jl

    work, ends = shared.load(job), []
    pairs = [(each["prompt_ids"], each["answer_ids"]) for each in shared.read_records(work.data)]
    if sampled:  # As token ids, prompts have no stop token.
        data = jl.load_data([{"input_ids": prompt} for prompt, _ in pairs], objective="distill")
    else:
        data = jl.load_data([{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in pairs])
    teacher = jl.load_model(shared.load(job, "teacher").model, dtype=work.dtype)
    objective = jl.objectives.Distill(teacher=teacher, on_policy=float(sampled), max_new_tokens=new_tokens(job))
    config, note = ours.config(work, **options), [lambda _: ends.append(time.perf_counter())]
    history = jl.train(*ours.load(work), data, config, objective=objective, callbacks=note).history
    labels, losses = ([each[name] for each in history] for name in ("labels", "loss"))
    sampling = {"sampling s": float(np.mean([each["sampling_seconds"] for each in history[1:]]))} if sampled else {}
    return _figures(work, ends, labels, None if sampled else losses) | sampling


def with_trl(
    job: Job, *, sampled: bool, micro_batch: int, onednn: bool, compile: str | None = None, checkpointing: bool = False
) -> dict:
    import datasets
    import transformers
    import trl

    work, ends, labels = shared.load(job), [], []
    device, clock, records = peers.set_up(onednn=onednn), peers.Clock(), shared.read_records(work.data)
    config = trl.DistillationConfig(
        output_dir=str(job.scratch / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS // micro_batch,
        max_completion_length=new_tokens(job),
        generation_kwargs={"min_new_tokens": new_tokens(job)},
        max_steps=work.updates,
        shuffle_dataset=False,
        gradient_checkpointing=checkpointing,
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=work.dtype == "bfloat16",
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock.now())

    class Trainer(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids: list, *others: Any, **options: Any) -> list:
            if sampled:
                answers = super()._generate_single_turn(prompt_ids, *others, **options)
            else:
                answers = [each["answer_ids"] for each in records[PROMPTS * len(labels) :][:PROMPTS]]
            labels.append(sum(map(len, answers)))
            return answers

    trainer = Trainer(
        peers.load_adapted(work, device, trainable=True),
        teacher_model=peers.load_base(shared.load(job, "teacher"), device),
        args=config,
        train_dataset=datasets.Dataset.from_list([{"prompt": each["prompt"]} for each in records]),
        processing_class=transformers.AutoTokenizer.from_pretrained(work.model),
        callbacks=[Note()],
    )
    for model in (trainer.model, *trainer.teacher_models.values()):
        peers.compile_model(model, compile, dynamic=True)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history[: work.updates]]
    return _figures(work, ends, labels, None if sampled else losses)


def _contestants(case: str) -> list[Contestant]:
    sampled = case == "sampled"

    def peer(name: str, default: bool = False, **changes: Any) -> Contestant:
        settings = {"sampled": sampled, "micro_batch": 2, "keep_memory": True, "onednn": True} | changes
        return peers.contestant(f"trl-{case}-{name}", with_trl, case=case, default=default, **settings)

    return [
        Contestant(f"jaxlora-{case}", with_jaxlora, {"sampled": sampled}, case=case, default=sampled),
        Contestant(
            f"jaxlora-{case}-lean", with_jaxlora, {"sampled": sampled, "remat": "full"}, case=case, default=False
        ),
        peer("fastest", default=sampled),
        peer("lean", micro_batch=1, keep_memory=False, checkpointing=True),
        peer("try-compiled", compile="layers"),
        peer("try-mkl", onednn=False),
        *(peer(f"try-batch{size}", micro_batch=size) for size in (1, 4, 8)),
    ]


BENCHMARK = Benchmark(
    metric="steps/s",
    prepare=prepare,
    agree=shared.AGREE,
    default=False,
    contestants=[*_contestants("sampled"), *_contestants("given")],
    targets=[
        Target("jaxlora-sampled", "trl-sampled-*", at_least=1.5),
        Target("jaxlora-sampled", "trl-sampled-*", metric="host GB", at_most=0.5),
    ],
)
