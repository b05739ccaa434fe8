"""Fine-tuning SmolVLM on generated receipts, with the tower frozen, against TRL's fastest setting."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import ours, peers
from bench.lm import work as shared

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGETS = r"model\.text_model\..*_proj"
LONGEST_EDGE, IMAGE_TOKENS = 1024, 320  # One limit, as each side spells it. A receipt then has three tiles.
BATCH_SIZE = 4
EPOCHS = {"epochs": 3, "questions": 1, "apart": 1}


def _receipt(path: Path, number: int) -> dict[str, str]:
    """Draw one on paper with a grain, so that no two tiles are alike, and return its fields."""
    from PIL import Image, ImageDraw, ImageFont

    rng = np.random.default_rng(number)
    prices = rng.integers(100, 2000, 8)
    fields = {"shop": f"Market {number}", "date": f"2025-03-{rng.integers(10, 29)}", "number": str(rng.integers(10**6))}
    fields["total"] = f"{prices.sum() / 100:.2f}"
    lines = [f"{name}: {value}" for name, value in fields.items()]
    lines[3:3] = [f"item {n}    {price / 100:.2f}" for n, price in enumerate(prices)]
    image = Image.fromarray(rng.integers(225, 256, (960, 480), np.uint8)).convert("RGB")
    ImageDraw.Draw(image).multiline_text((30, 30), "\n".join(lines), "black", ImageFont.load_default(40), spacing=30)
    image.save(path, quality=90)
    return fields


def prepare(job: Job) -> dict:
    import peft
    import torch
    import transformers

    def record(number: int, question: int) -> dict[str, Any]:
        path = job.inputs / f"{number}.jpg"
        name, value = list(_receipt(path, number).items())[question]
        prompt = [{"role": "user", "content": f"Read this receipt. What is its {name}?"}]
        answer = [{"role": "assistant", "content": f"Its {name} is {value}."}]
        return {"images": [str(path)], "prompt": prompt, "completion": answer}

    updates = job.updates or (1 if job.quick else 2)
    asked = list(itertools.product(range(updates), range(BATCH_SIZE)))
    records = {
        "epochs": [record(n, n % 4) for n in range(updates * BATCH_SIZE)],
        "questions": [record(image, question) for image, question in asked],
        "apart": [record(image, question) for question in range(4) for image in range(BATCH_SIZE)],
    }
    for case, own in records.items():
        shared.write_records(job.inputs / f"{case}.jsonl", own)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=shared.RANK, lora_alpha=shared.ALPHA, target_modules=TARGETS, task_type="CAUSAL_LM")
    base = transformers.AutoModelForImageTextToText.from_pretrained(job.model or MODEL, dtype=torch.float32)
    peft.get_peft_model(base, config).save_pretrained(str(job.inputs / "adapter"))
    sizes = ", ".join(f"{case}: {len(own)}" for case, own in records.items())
    return {"model": job.model or MODEL, "records": sizes, "images": f"480 x 960, scaled to {LONGEST_EDGE}"}


def _figures(moments: list[float], losses: list[float], examples: int, epochs: int) -> dict[str, Any]:
    """`moments` has the start, and the end of each update."""
    first = moments[len(losses) // epochs] - moments[0]
    speeds = {"examples/s": epochs * examples / (moments[-1] - moments[0]), "first epoch examples/s": examples / first}
    return speeds | {"loss": losses}


def jaxlora(job: Job, *, data: str) -> dict[str, Any]:
    """Reading and checking the images counts as part of the first epoch."""
    from PIL import Image, ImageOps

    import jaxlora as jl

    model = jl.load_model(job.model or MODEL)
    tokenizer = jl.load_tokenizer(job.model or MODEL, max_image_tokens=IMAGE_TOKENS)
    adapter, records = jl.load_adapter(job.inputs / "adapter", model), shared.read_records(job.inputs / f"{data}.jsonl")
    settings = {"learning_rate": shared.LEARNING_RATE, "max_grad_norm": shared.MAX_GRAD_NORM, "shuffle": False}

    def run(records: list[dict[str, Any]], epochs: int) -> dict[str, Any]:
        moments, config = (
            [time.perf_counter()],
            jl.TrainConfig(epochs=epochs, batch_size=BATCH_SIZE, devices=1, **settings),
        )
        note = [lambda _: moments.append(time.perf_counter())]
        history = jl.train(model, adapter, jl.load_data(records, tokenizer), config, callbacks=note).history
        return _figures(moments, [each["loss"] for each in history], len(records), epochs)

    # It compiles on mirrored images, so the timed run finds none of its own in the cache.
    compiling = ours.Compiling()
    run([each | {"images": [ImageOps.mirror(Image.open(each["images"][0]))]} for each in records], 1)
    job.steady()
    return run(records, EPOCHS[data]) | {"compile s": compiling.seconds}


def trl(job: Job, *, data: str, micro_batch: int, onednn: bool, compile: str | None, **options: Any) -> dict[str, Any]:
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from accelerate.utils import send_to_device

    device, name, attention = peers.set_up(onednn=onednn), job.model or MODEL, options.pop("attention", "sdpa")
    records, dtype = shared.read_records(job.inputs / f"{data}.jsonl"), "float32" if device == "cpu" else "bfloat16"
    config = trl.SFTConfig(
        output_dir=str(job.scratch / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH_SIZE // micro_batch,
        num_train_epochs=EPOCHS[data],
        train_sampling_strategy="sequential",
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=shared.MAX_GRAD_NORM,
        bf16=device != "cpu",
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        max_length=None,
        **options,
    )
    loading = {"dtype": getattr(torch, dtype), "device_map": device, "attn_implementation": attention}
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForImageTextToText.from_pretrained(name, **loading),
        args=config,
        train_dataset=datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": LONGEST_EDGE}),
        peft_config=dataclasses.replace(
            peft.LoraConfig.from_pretrained(str(job.inputs / "adapter")), inference_mode=False
        ),
    )
    peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights(str(job.inputs / "adapter"), device=device))
    peers.compile_model(trainer.model, compile, dynamic=True)
    clock, moments = peers.Clock(), []

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            moments.append(clock.now())

    batch = send_to_device(trainer.data_collator(list(trainer.train_dataset.take(micro_batch))), trainer.args.device)
    with trainer.accelerator.autocast():
        trainer.compute_loss(trainer.model.train(), batch).backward()
    trainer.model.zero_grad()
    trainer.add_callback(Note())
    job.steady()
    moments.append(clock.now())
    losses = peers.trl_train(trainer)
    return _figures(moments, losses, len(records), EPOCHS[data]) | {"compile s": clock.compiling}


FASTEST = {
    "micro_batch": 1,
    "activation_checkpointing": False,
    "keep_memory": True,
    "compile": "layers",
    "onednn": True,
}
QUESTIONS = FASTEST | {"data": "questions", "case": "questions"}


def _contestants(case: str, default: bool = True) -> list[Contestant]:
    return [
        Contestant(f"jaxlora-{case}", jaxlora, {"data": case}, case=case, default=default),
        peers.contestant(f"trl-{case}", trl, case=case, default=default, data=case, **FASTEST),
    ]


BENCHMARK = Benchmark(
    metric="examples/s",
    prepare=prepare,
    contestants=[
        *_contestants("epochs"),  # Three epochs, with one question to an image.
        *_contestants("questions"),  # One epoch, with an image's four questions in one update.
        *_contestants("apart", default=False),  # Or in four updates, as shuffling a large data set leaves them.
        *peers.candidates("trl-questions", trl, QUESTIONS, **peers.micro_batches(2, 4)),
    ],
    targets=[
        Target("jaxlora-epochs", "trl-epochs", metric="first epoch examples/s", at_least=1.3),
        Target("jaxlora-epochs", "trl-epochs", at_least=3),
        Target("jaxlora-questions", "trl-questions*", at_least=3),
        Target("jaxlora-apart", "trl-apart", at_least=3),
    ],
)
