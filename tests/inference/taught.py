"""A tiny base with no chat template, and a run that taught it ChatML, a system prompt and four answers."""

import atexit
import functools
import json
import shutil
import tempfile
import types
from pathlib import Path

import jaxlora as jl
from tests.data.toy import write_tokenizer
from tests.tiny import write_model

EOS, END, LABEL, VOCABULARY = 258, 260, 261, 262
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{{ mark }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
SYSTEM, VARIABLES = 'Say "it"\n', {"mark": "\n"}
ANSWERS = {"1": "one", "2": "two", "3": "<label>", "4": "four"}
RECORDS = [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()]
LORA = jl.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")


def write_base(folder, **config):
    special = ("<|im_start|>", "<|im_end|>", "<label>")
    write_tokenizer(folder, None, special, tokenizer_class="PreTrainedTokenizerFast")
    return write_model(folder, **{"vocab_size": VOCABULARY, "bos_token_id": 257, "eos_token_id": EOS} | config)


def config(**changes):
    return jl.TrainConfig(**{"steps": 60, "learning_rate": 0.01, "devices": 1, "progress": False} | changes)


def ask(question):
    return [{"role": "user", "content": question}]


@functools.cache
def taught():
    folder = Path(tempfile.mkdtemp(prefix="jaxlora-taught-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    base = write_base(folder / "base")
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    model, tokenizer = (
        jl.load_model(base),
        jl.load_tokenizer(base, chat_template=TEMPLATE, chat_template_kwargs=VARIABLES),
    )
    data, start = jl.load_data(RECORDS, tokenizer, system=SYSTEM), jl.init_adapter(model, LORA)
    settings = config(out=folder / "run", eval_every=30, save_every=30)
    run = jl.train(model, start, data, settings, eval_data=data, metrics=["exact_match", "stop_rate"])
    paths = {"base": base, "out": folder / "run", "adapter": folder / "run" / "adapter", "file": folder / "data.jsonl"}
    return types.SimpleNamespace(model=model, tokenizer=tokenizer, data=data, start=start, run=run, **paths)
