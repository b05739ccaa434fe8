"""The demo's task, which turns booking requests into JSON, and a tiny model for when there is no download."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import tokenizers

from jaxlora.data.text.template import PLAIN
from jaxlora.models.random_model import write_random_model
from jaxlora.storage import files

INSTRUCTION = 'Reply with JSON only, with the keys "name", "city" and "seats" (a number).'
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


def bookings() -> list[dict[str, Any]]:
    """Records in a fixed, shuffled order. No two have the same answer, so a held-out one cannot be memorised."""
    draw = random.Random(0)
    facts = list(itertools.product(_NAMES, _CITIES, _COUNTS))
    draw.shuffle(facts)
    return [
        {
            "prompt": [
                {"role": "system", "content": INSTRUCTION},
                {"role": "user", "content": draw.choice(_WORDINGS).format(name=name, city=city, count=count)},
            ],
            "completion": json.dumps({"name": name, "city": city, "seats": _COUNTS[count]}),
        }
        for name, city, count in facts
    ]


def is_right(answer: str, record: dict[str, Any]) -> bool:
    try:
        return json.loads(answer) == json.loads(record["completion"])
    except ValueError:
        return False


def write_tiny_model(folder: Path) -> None:
    """A random two-layer Llama, with a tokenizer that knows the task's words."""
    texts = ["System:\nUser:\nAssistant:\n"]
    for record in bookings():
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
