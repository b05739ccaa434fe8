"""One YAML file takes SmolLM2 from a data set on the Hub to a GGUF file there, which llama.cpp and Ollama serve."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import jaxlora as jl
from tests.export import uploads
from tests.export.servers import llama_cpp, ollama, program
from tests.export.test_gguf_tokens import TEXTS
from tests.hub import SMOL, served_commit
from tests.parity.extraction import records

pytestmark = pytest.mark.hub
PAGE = Path(__file__).parents[2] / "docs" / "shipping.md"


def test_the_file_of_the_manual(tmp_path, monkeypatch, cli):
    for name in ("gguf", "datasets"):
        pytest.importorskip(name)
    program("llama-server")
    base = snapshot_download(SMOL, revision=served_commit(SMOL), allow_patterns=["*.json", "model.safetensors"])
    examples, held_out = records("City={city};")
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    with uploads.serving(tmp_path, monkeypatch) as hub:
        shutil.copytree(base, hub.root / SMOL)
        (data := hub.root / "datasets" / "me" / "cities").mkdir(parents=True)
        (data / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in examples))
        cli("train", config="run.yaml", devices=1)  # A user's CPU is one device; the tests' has eight.
        model, tokenizer, adapter = jl.load_tuned("runs/cities/adapter")
    files = hub.files("me/cities-gguf")
    assert hub.private == {"me/cities-gguf": True} and set(files) == {"model.gguf", "Modelfile", "README.md"}
    for content in map(Path.read_bytes, files.values()):
        assert not any(text.encode() in content for text in (tmp_path.name, "runs/cities", examples[0]["prompt"]))

    asked = [[{"role": "user", "content": each["prompt"]}] for each in held_out[:8]]
    ours = jl.generate(model, tokenizer, asked, adapter=adapter, max_new_tokens=24)
    assert np.mean([a == b["completion"] for a, b in zip(ours, held_out, strict=False)]) >= 0.75
    with llama_cpp(files["model.gguf"], "--ctx-size", 512) as server:
        assert [server.ids(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
        assert server.prompt_ids(asked[0]) == tokenizer.encode_prompt(asked[0])
        choices = [server.answer(each, max_tokens=24) for each in asked]
    assert [(each["message"]["content"], each["finish_reason"]) for each in choices] == [(x, "stop") for x in ours]
    with ollama(tmp_path) as create:
        ask = create(files["Modelfile"])
        assert [ask(each)["message"]["content"] for each in asked[:3]] == ours[:3]
