"""A tiny random model with so few words that it often calls tools and often stops. Some words are whole calls."""

import atexit
import functools
import json
import shutil
import tempfile
import types
from pathlib import Path

import tokenizers

import jaxlora as jl
from tests.tiny import trained_adapter, write_model

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|> {% endfor %}"
    "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)
CALLS = [("add", {"n": 1}), ("add", {"n": 2}), ("fail", {})]
WORDS = ["?", "<|im_start|>", "<|im_end|>", "one", "two", "three", "tool", "assistant"]
WORDS += [f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>" for name, arguments in CALLS]
END, VOCABULARY = 2, len(WORDS)


def write_words(folder, template=TEMPLATE):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(WORDS[1:3])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": WORDS[END], "pad_token": WORDS[1], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


@functools.cache
def player(config="{}"):
    folder = Path(tempfile.mkdtemp(prefix="jaxlora-player-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write_words(write_model(folder, **json.loads(config) | {"vocab_size": VOCABULARY, "eos_token_id": END}))
    model, tokenizer = jl.load_model(folder), jl.load_tokenizer(folder)
    data = jl.load_data(RECORDS, tokenizer, objective="grpo")
    adapter = trained_adapter(model, target_modules=["up_proj"])
    return types.SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer, data=data, adapter=adapter)


RECORDS = [
    {"prompt": [{"role": "user", "content": text}], "answer": n % 3}
    for n, text in enumerate(["one", "two three", "three one one", "two"])
]


def add(n: int) -> str:
    """Add one.

    Args:
        n: A number.
    """
    return WORDS[3 + n]


def fail() -> str:
    """Never work."""
    raise ValueError("three one")


class Counter:
    """It keeps a total, which should end as the record says."""

    def reset(self, answer, **record):
        self.total, self.goal = 0, answer
        return " two" * answer

    def add(self, n: int) -> str:
        """Add to the total.

        Args:
            n: A number.
        """
        self.total += n
        return WORDS[3 + self.total % 3]

    def get_reward(self):
        return float(self.total % 3 == self.goal) + self.total / 10


class Game(Counter):
    def get_reply(self, text):
        return None if self.total >= 3 else "one two"
