"""Every block of docs/guide.md runs in order, with a tiny model in place of SmolLM2."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxlora as jl
from tests.export.servers import llama_cpp
from tests.hub import SMOL

PAGE = Path(__file__).parents[2] / "docs" / "guide.md"


def test_the_guide_goes_from_a_data_file_to_a_served_model(cli, at, tmp_path, monkeypatch, capsys):
    for name in ("gguf", "matplotlib"):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    page = PAGE.read_text().replace(SMOL, str(at.model)).replace("\\\n", "")
    (_, shown), *blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    records = [json.loads(line) for line in shown.splitlines()]
    numbered = [json.dumps(each | {"question": f"{n}. {each['question']}"}) for n in range(10) for each in records]
    Path("train.jsonl").write_text("\n".join(numbered[2:]))
    Path("test.jsonl").write_text("\n".join(numbered[:2]))

    names, commands, printed = {}, [], {}
    for language, code in blocks:
        if language == "python":
            # A user's CPU is one device; the tests' has eight.
            exec(code.replace("TrainConfig(", "TrainConfig(devices=1, "), names)
            printed["python"] = capsys.readouterr().out
            continue
        for line in code.splitlines():
            commands.append(words := shlex.split(line, comments=True))
            if words[0] == "jaxlora":
                one_device = {"devices": 1} if words[1] in ("train", "eval") else {}
                printed[words[1]] = cli(*words[1:], **one_device).out

    assert [words[0] for words in commands[:-1]] == ["jaxlora"] * 6
    run = jl.load_run("runs/a")
    assert run.status == "finished" and run.history[-1]["loss"] < run.history[0]["loss"]
    assert records[0]["answer"] in printed["inspect"] and "exact_match" in printed["eval"]
    assert "0.001" in printed["python"] and Path("loss.png").read_bytes().startswith(b"\x89PNG")

    program, flag, model = commands[-1]
    assert (program, flag) == ("llama-server", "--model") and Path(model).read_bytes().startswith(b"GGUF")
    if shutil.which(program):  # `make servers` installs it.
        asked = [{"role": "user", "content": records[0]["question"]}]
        with llama_cpp(model, "--ctx-size", 128) as server:
            assert server.prompt_ids(asked) == names["tokenizer"].encode_prompt(asked)
