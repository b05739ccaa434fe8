"""`jaxlora demo`: a task that turns booking requests into JSON, and a tiny model for when there is no download."""

import itertools
import json
import random
import tempfile
import textwrap
from pathlib import Path
from typing import Annotated, Any

import jaxlora as jl
from jaxlora.cli.flags import option
from jaxlora.display import printable
from jaxlora.errors import HubError, first_line, logger

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT, _SHOWN = 16, 4
# The real model already knows the words; the tiny one starts from noise.
_RECIPE = {"steps": 16, "learning_rate": 1e-3}
_TINY_RECIPE = {"steps": 400, "learning_rate": 5e-3}

_INSTRUCTION = 'Reply with JSON only, with the keys "name", "city" and "seats" (a number).'
_NAMES = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Tom")
_CITIES = ("Paris", "Rome", "Berlin", "Madrid", "Vienna", "London", "Tokyo", "Cairo", "Boston", "Sydney")
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7}
_WORDINGS = (
    "Book {count} seats to {city} for {name}.",
    "This is {name}, I need {count} tickets to {city}.",
    "We are {count} people going to {city}, says {name}.",
    "To {city} please, {count} seats, under {name}.",
)
_END, _UNKNOWN = "<end>", "<unknown>"


def demo(tiny: Annotated[bool, option("Use the tiny built-in model, and download nothing.", "--tiny")] = False) -> None:
    """Tune a small model on a generated task. It shows held-out answers before and after."""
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
        _write_tiny_model(Path(folder))
        _show(jl.load_model(folder), jl.load_tokenizer(folder), _TINY_RECIPE)


def _show(model: Any, tokenizer: Any, recipe: dict[str, Any]) -> None:
    records = _bookings()
    held_out, prompts = records[:_HELD_OUT], [record["prompt"] for record in records[:_HELD_OUT]]
    print(f"The task is to turn a booking request into JSON. The system prompt is:\n  {_INSTRUCTION}", flush=True)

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
            mark = "right" if _is_right(answer, record) else "wrong"
            print(f"  {when:6}  {mark}  {printable(textwrap.shorten(answer, 90, placeholder=' ...'))}")
    was, now = (sum(map(_is_right, answers, held_out)) / _HELD_OUT for answers in (before, after))
    print(f"\nAccuracy on {_HELD_OUT} held-out requests: {was:.0%} before, {now:.0%} after.")
    print(f"Next, on your own data: jaxlora train --model {MODEL} --data train.jsonl --out runs/first")


def _bookings() -> list[dict[str, Any]]:
    """Records in a fixed, shuffled order. No two have the same answer, so a held-out one cannot be memorised."""
    draw = random.Random(0)
    facts = list(itertools.product(_NAMES, _CITIES, _COUNTS))
    draw.shuffle(facts)
    return [
        {
            "prompt": [
                {"role": "system", "content": _INSTRUCTION},
                {"role": "user", "content": draw.choice(_WORDINGS).format(name=name, city=city, count=count)},
            ],
            "completion": json.dumps({"name": name, "city": city, "seats": _COUNTS[count]}),
        }
        for name, city, count in facts
    ]


def _is_right(answer: str, record: dict[str, Any]) -> bool:
    try:
        return json.loads(answer) == json.loads(record["completion"])
    except ValueError:
        return False


def _write_tiny_model(folder: Path) -> None:
    """A random two-layer Llama, with a tokenizer that knows the task's words."""
    import tokenizers

    from jaxlora.data.text.template import PLAIN
    from jaxlora.models.random_model import write_random_model
    from jaxlora.storage import files

    texts = ["System:\nUser:\nAssistant:\n"]
    for record in _bookings():
        texts += [record["completion"], *(message["content"] for message in record["prompt"])]
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?\w+|\n|[^\w\n]+?(?= ?\w|\n|$)"), "isolated")
    words = [_END, _UNKNOWN, *sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, _UNKNOWN))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.Fuse()
    files.write_text(folder / "tokenizer.json", backend.to_str())
    settings = {"eos_token": _END, "unk_token": _UNKNOWN, "chat_template": PLAIN}
    files.write_json(folder / "tokenizer_config.json", settings)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    write_random_model(folder, {"model_type": "llama", "vocab_size": len(words), **sizes})
