"""The recipes of docs/shipping.md with real models, from the adapter's folder to PEFT, transformers and llama.cpp.

They run only if LLAMA_CPP names a folder with llama.cpp's converters, and llama-server is on the PATH.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import jaxlora as jl
from tests.parity.extraction import CHATML, SYSTEM, records

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = [pytest.mark.hub, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to run it")]

BASE, LONGEST = "HuggingFaceTB/SmolLM2-135M", 24


def run(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def convert(script, folder, out, *options):
    run(Path(os.environ["LLAMA_CPP"], script), folder, "--outtype", "f32", "--outfile", out, *options)
    return out


@contextlib.contextmanager
def served(*options):
    """Gives a function from a conversation to the server's choice."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener, address = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{port}"

    def answer(messages):
        body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": LONGEST, "logprobs": True})
        request = urllib.request.Request(f"{address}/v1/chat/completions", body.encode())
        return json.load(opener.open(request))["choices"][0]

    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), "--threads", "1", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    opener.open(f"{address}/health")
                    break
                assert server.poll() is None
                time.sleep(0.1)
            yield answer
        finally:
            server.terminate()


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
    with served("--model", convert("convert_hf_to_gguf.py", merged, tmp_path / "merged.gguf")) as answer:
        choices = list(map(answer, asked))
    assert [(each["message"]["content"], each["finish_reason"]) for each in choices] == [(x, "stop") for x in ours]


def test_llama_cpp_gives_an_exported_rslora_adapter_its_right_scale(tmp_path):
    (examples, held_out), name = records(), f"{BASE}-Instruct"
    model, tokenizer = jl.load_model(name), jl.load_tokenizer(name)
    lora = jl.LoraConfig(r=16, target_modules="all-linear", use_rslora=True, rank_pattern={"v_proj": 4})
    config = jl.TrainConfig(steps=15, devices=1, progress=False, out=tmp_path / "run")
    adapter = jl.train(
        model, jl.init_adapter(model, lora), jl.load_data(examples, tokenizer, chat=True), config
    ).adapter
    run("-m", "jaxlora", "export", "--adapter", tmp_path / "run" / "adapter", "--out", tmp_path / "portable")
    asked = questions(held_out[:8])
    ours = jl.generate(model, tokenizer, asked, adapter=adapter, max_new_tokens=LONGEST)
    logits = jl.prefill(model, [tokenizer.encode_prompt(each) for each in asked], adapter=adapter)[0]
    expected = -np.log(np.exp(logits - logits.max(-1, keepdims=True)).sum(-1))

    base = convert("convert_hf_to_gguf.py", model.origin.folder, tmp_path / "base.gguf")

    def through_llama_cpp(folder):
        lora = convert("convert_lora_to_gguf.py", folder, tmp_path / "lora.gguf", "--base", model.origin.folder)
        with served("--model", base, "--lora", lora) as answer:
            choices = list(map(answer, asked))
        firsts = [each["logprobs"]["content"][0]["logprob"] for each in choices]
        return [each["message"]["content"] for each in choices], np.abs(firsts - expected).max()

    answers, gap = through_llama_cpp(tmp_path / "portable")
    assert answers == ours and gap < 0.02
    assert through_llama_cpp(tmp_path / "run" / "adapter")[1] > 0.2  # It knows nothing of use_rslora.
