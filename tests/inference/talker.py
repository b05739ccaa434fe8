"""A tiny random model with a byte-level tokenizer and a chat template, both of which add a BOS."""

import atexit
import functools
import json
import shutil
import tempfile
import types
from pathlib import Path

import numpy as np
import tokenizers

import jaxlora as jl
from tests.tiny import trained_adapter, write_model

BOS, EOS, VOCABULARY = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'][0] }}:{{ m['content'] }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def write_talker(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    folder = write_model(folder, vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@functools.cache
def talker():
    folder = Path(tempfile.mkdtemp(prefix="jaxlora-talker-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model = jl.load_model(write_talker(folder))
    return types.SimpleNamespace(
        folder=folder,
        model=model,
        tokenizer=jl.load_tokenizer(folder),
        adapter=trained_adapter(model),
        reward=trained_adapter(model, seed=1, task_type="SEQ_CLS"),
    )


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def greedy_without_cache(model, prompt, count, adapter=None):
    """Runs the whole sequence again for each token."""
    tokens = list(prompt)
    for _ in range(count):
        logits = jl.forward(model, np.pad(tokens, (0, 96 - len(tokens))), adapter=adapter)
        tokens.append(int(np.asarray(logits)[len(tokens) - 1].argmax()))
    return tokens[len(prompt) :]
