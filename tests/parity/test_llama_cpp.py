"""A real base model that is taught a template answers alike in PEFT, transformers and llama.cpp.

It takes minutes, so it runs only if SLOW_TESTS is set.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxlora as jl
from tests.export.servers import llama_cpp
from tests.parity.extraction import CHATML, SYSTEM, records

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = [pytest.mark.hub, pytest.mark.skipif("SLOW_TESTS" not in os.environ, reason="set SLOW_TESTS to run it")]

BASE, LONGEST = "HuggingFaceTB/SmolLM2-135M", 24


def run(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def questions(examples):
    return [[{"role": "user", "content": each["prompt"]}] for each in examples]


@pytest.mark.parametrize("new_tokens", [(), ("<city>", "</city>")], ids=["chatml", "two added tokens"])
def test_a_taught_base_answers_alike_everywhere(tmp_path, new_tokens):
    examples, held_out = records("{city}".join(new_tokens) or "{city}")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in examples))
    flags = ["--chat-template", CHATML, "--system", SYSTEM, *(f"--add-token={text}" for text in new_tokens)]
    run("-m", "jaxlora", "train", "--model", BASE, "--data", tmp_path / "data.jsonl", "--out", tmp_path / "run", *flags)
    folder, merged = tmp_path / "run" / "adapter", tmp_path / "merged"
    assert sum(file.stat().st_size for file in folder.iterdir()) < 25e6

    model, tokenizer, adapter = jl.load_tuned(folder)
    options = {"adapter": adapter, "max_new_tokens": LONGEST}
    drawn = jl.generate(model, tokenizer, questions(held_out), temperature=0.7, details=True, **options)
    assert np.mean([each.finish_reason == "stop" for each in drawn]) >= 0.9
    asked = questions(held_out[:16])
    ours = jl.generate(model, tokenizer, asked, **options)
    assert np.mean([a == b["completion"] for a, b in zip(ours, held_out, strict=False)]) >= 0.75

    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    settings = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=LONGEST)
    for messages, answer in zip(asked, ours, strict=True):
        inputs = theirs.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        made = tuned.generate(**inputs, generation_config=settings)[0, inputs["input_ids"].shape[1] :]
        assert theirs.decode(made) == f"{answer}<|im_end|>"

    run("-m", "jaxlora", "merge", "--adapter", folder, "--out", merged)
    pipeline = transformers.pipeline("text-generation", str(merged))
    assert [pipeline(each, do_sample=False)[0]["generated_text"][-1]["content"] for each in asked] == ours
    run("-m", "jaxlora", "merge", "--adapter", folder, "--out", tmp_path / "merged.gguf")
    with llama_cpp(tmp_path / "merged.gguf", "--ctx-size", 512) as server:
        choices = [server.answer(each, max_tokens=LONGEST) for each in asked]
    assert [(each["message"]["content"], each["finish_reason"]) for each in choices] == [(x, "stop") for x in ours]
