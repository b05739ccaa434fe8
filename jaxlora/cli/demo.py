"""`jaxlora demo`."""

import logging
import tempfile
import textwrap
from pathlib import Path
from typing import Annotated, Any

import jaxlora as jl
from jaxlora.cli.flags import option
from jaxlora.display import printable
from jaxlora.errors import HubError, first_line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT, _SHOWN = 16, 4
# The real model already knows the words; the tiny one starts from noise.
_RECIPE = {"steps": 16, "learning_rate": 1e-3}
_TINY_RECIPE = {"steps": 400, "learning_rate": 5e-3}

logger = logging.getLogger("jaxlora")


def demo(tiny: Annotated[bool, option("Use the tiny built-in model, and download nothing.", "--tiny")] = False) -> None:
    """Tune a small model on a generated task. It shows held-out answers before and after."""
    from jaxlora.cli import demo_task

    if not tiny:
        logger.info("Loading %s; the first time, that is a download of 270 MB.", MODEL)
        try:
            tokenizer, model = jl.load_tokenizer(MODEL), jl.load_model(MODEL)
        except HubError as error:
            cause = f"{type(error.__cause__).__name__}: {first_line(error.__cause__)}" if error.__cause__ else error
            print(printable(f"{MODEL} could not be downloaded ({cause}), so this demo uses a tiny built-in model."))
        else:
            _show(model, tokenizer, _RECIPE)
            return
    with tempfile.TemporaryDirectory() as folder:
        demo_task.write_tiny_model(Path(folder))
        _show(jl.load_model(folder), jl.load_tokenizer(folder), _TINY_RECIPE)


def _show(model: Any, tokenizer: Any, recipe: dict[str, Any]) -> None:
    from jaxlora.cli.demo_task import INSTRUCTION, bookings, is_right

    records = bookings()
    held_out, prompts = records[:_HELD_OUT], [record["prompt"] for record in records[:_HELD_OUT]]
    print(f"The task is to turn a booking request into JSON. The system prompt is:\n  {INSTRUCTION}", flush=True)

    # A new adapter changes nothing, and with it both rounds of answers share one compiled program.
    adapter = jl.init_adapter(model, jl.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    logger.info("Answering %d held-out requests before training.", _HELD_OUT)
    before = jl.generate(model, tokenizer, prompts, adapter=adapter, max_new_tokens=40)
    data = jl.load_data(records[_HELD_OUT:], tokenizer)
    run = jl.train(model, adapter, data, jl.TrainConfig(**recipe, schedule="linear", warmup=0.1, devices=1))
    if run.status == "interrupted":
        raise KeyboardInterrupt
    logger.info("Answering them again.")
    after = jl.generate(model, tokenizer, prompts, adapter=run.adapter, max_new_tokens=40)

    for index, record in enumerate(held_out[:_SHOWN]):
        print(f"\n{record['prompt'][-1]['content']}")
        for when, answer in (("before", before[index]), ("after", after[index])):
            mark = "right" if is_right(answer, record) else "wrong"
            print(f"  {when:6}  {mark}  {printable(textwrap.shorten(answer, 90, placeholder=' ...'))}")
    was, now = (sum(map(is_right, answers, held_out)) / _HELD_OUT for answers in (before, after))
    print(f"\nAccuracy on {_HELD_OUT} held-out requests: {was:.0%} before, {now:.0%} after.")
    print(f"Next, on your own data: jaxlora train --model {MODEL} --data train.jsonl --out runs/first")
