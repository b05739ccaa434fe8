"""A byte-level tokenizer with a ChatML template, and a way to read examples back as text."""

import functools
import itertools
import json
import logging
import tempfile
from pathlib import Path

import tokenizers

from jaxlora.data import load_data, load_tokenizer

CHATML = (
    "{{ bos_token }}{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, template=CHATML, special=("<|im_start|>", "<|im_end|>"), **config):
    """It adds BOS itself, pads with EOS, and merges a space with a following "b"."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġb"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("Ġ", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    add_bos = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    backend.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), add_bos])
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def toy_tokenizer(template=CHATML):
    with tempfile.TemporaryDirectory() as folder:
        return load_tokenizer(write_tokenizer(folder, template))


def marked(tokenizer, ids, trained):
    """The text of `ids`, with « and » around the labels."""
    parts = []
    for is_label, run in itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        parts.append(f"«{text}»" if is_label else text)
    return "".join(parts)


def shown(data, tokenizer=None):
    """Every sequence of `data`, marked."""
    tokenizer = tokenizer or toy_tokenizer()
    return [marked(tokenizer, *pair) for each in data for pair in zip(each.tokens, each.trained, strict=True)]


def read(source, **options):
    return shown(load_data(source, toy_tokenizer(), **options))


def turns(*texts):
    """Messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def chat(*texts, system=None):
    """What `shown` gives for `turns(*texts)`."""
    forms = "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n«{}<|im_end|>\n»"
    start = f"<s><|im_start|>system\n{system}<|im_end|>\n" if system else "<s>"
    return start + "".join(forms[i % 2].format(text) for i, text in enumerate(texts))


def warnings(caplog):
    """The warnings logged since the last call."""
    found = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    caplog.clear()
    return found
