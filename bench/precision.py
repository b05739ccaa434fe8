"""Held-out loss after the same training in float32, float16 and bf16, and PEFT's float32 loss with each adapter."""

import dataclasses

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import examples, ours, peers
from bench.lm import work as shared

BATCH_SIZE = 4


def prepare(job: Job) -> dict:
    updates, held_out = (1, 1) if job.quick else (12, 8)
    updates = job.updates or updates
    work = examples.fill(job, shared.create(job, batch_size=BATCH_SIZE, updates=updates + held_out))
    records, work = shared.read_records(work.data), dataclasses.replace(work, updates=updates, tokens=0).save()
    shared.write_records(work.data, records[: updates * BATCH_SIZE])
    shared.write_records(job.inputs / "held-out.jsonl", records[updates * BATCH_SIZE :])
    sizes = {"updates": f"{updates} of {BATCH_SIZE} examples", "held out": held_out * BATCH_SIZE}
    return {"data": examples.name(job), "model": shared.model_name(job)} | sizes


def measure(job: Job, *, dtype: str) -> dict:
    import peft
    import torch
    import transformers

    import jaxlora as jl

    work = dataclasses.replace(shared.load(job), dtype=dtype)
    model, adapter = ours.load(work)
    adapter = jl.train(model, adapter, ours.load_data(work), ours.config(work)).adapter
    jl.save_adapter(adapter, job.scratch / "adapter")
    held_out = jl.load_data(job.inputs / "held-out.jsonl", jl.load_tokenizer(work.model), max_length=None)

    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
    tuned, total = peft.PeftModel.from_pretrained(base, job.scratch / "adapter"), 0.0
    for example in (held_out[number] for number in range(len(held_out))):
        tokens, is_label = torch.tensor(example.tokens[0]).long(), torch.tensor(example.trained[0])
        with torch.no_grad():
            losses = torch.nn.functional.cross_entropy(tuned(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        total += losses[is_label[1:]].sum().item()
    own = jl.evaluate(model, held_out, adapter=adapter, devices=1)["loss"]
    return {"held-out loss": own, "PEFT's loss": total / held_out.n_labels}


BENCHMARK = Benchmark(
    metric="held-out loss",
    higher_is_better=False,
    prepare=prepare,
    default=False,
    repeats=1,
    agree={"held-out loss": 0.02},
    contestants=[
        Contestant(dtype, measure, {"dtype": dtype}, needs=peers.PEFT) for dtype in ("float32", "float16", "bfloat16")
    ],
    targets=[Target(dtype, "float32") for dtype in ("float16", "bfloat16")],
)
