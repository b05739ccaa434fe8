import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import jaxlora as jl
from jaxlora.cli import app, doctor
from jaxlora.display import printable
from jaxlora.errors import HubError
from tests.inference.talker import chat, talker, write_talker

ROOT = Path(__file__).parents[2]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def answer(prompts, **options):
    t = talker()
    return jl.generate(t.model, t.tokenizer, prompts, adapter=t.adapter, max_new_tokens=20, **options)


def test_generate_streams_a_chat_or_continues_text(cli, at, monkeypatch):
    common = {"model": at.model, "adapter": at.adapter, "max_new_tokens": 20}
    assert cli("generate", prompt="hi", **common).out == printable(answer(chat("hi"))) + "\n"
    system = [{"role": "system", "content": "Be brief."}, *chat("hi")]
    assert cli("generate", prompt="hi", system="Be brief.", **common).out == printable(answer(system)) + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n"))
    expected = answer("hi", temperature=2.0, top_k=200, seed=1)
    assert printable(expected) != expected  # It holds characters that a terminal would obey.
    assert cli("generate", "--no-chat", temperature=2, top_k=200, seed=1, **common).out == printable(expected) + "\n"


def test_generate_writes_json_lines_and_picks_the_best(cli, at):
    common, prompts, t = {"model": at.model, "adapter": at.adapter, "max_new_tokens": 20}, list("abcd"), talker()
    found = lines(cli("generate", "--json", "--no-chat", prompt=prompts, **common).out)
    assert found == [
        {"prompt": a, "completion": b.text, "finish_reason": b.finish_reason}
        for a, b in zip(prompts, answer(prompts, details=True), strict=True)
    ]
    best = jl.best_of_n(t.model, t.tokenizer, chat("a"), reward=t.reward, n=3, adapter=t.adapter, max_new_tokens=20)
    found = lines(cli("generate", "--json", prompt="a", reward=at.reward, best_of=3, **common).out)
    assert found == [{"prompt": "a", "completion": best.text, "finish_reason": best.finish_reason, "score": best.score}]


def test_score_writes_a_line_for_each_record_in_order(cli, at):
    t, found = talker(), lines(cli("score", model=at.model, adapter=at.reward, data=at.sft).out)
    expected = jl.score(t.model, t.tokenizer, lines(at.sft.read_text()), adapter=t.reward)
    own = lines(at.sft.read_text())
    assert found == [own[n] | {"index": n, "score": x} for n, x in enumerate(expected.tolist())] and len(found) == 8


def test_merge_rounds_once_and_keeps_the_tokenizer(cli, at, tmp_path):
    cli("merge", model=at.model, adapter=at.adapter, out=tmp_path, dtype="bfloat16")
    name, t = "model.layers.*.mlp.up_proj", talker()
    expected = np.asarray(jl.merge(t.model, t.adapter).weights[name]["weight"]).astype("bfloat16")
    np.testing.assert_array_equal(jl.load_model(tmp_path).weights[name]["weight"], expected.astype(np.float32))
    assert jl.load_tokenizer(tmp_path).fingerprint == t.tokenizer.fingerprint


def test_inspect_needs_no_weights(cli, at, tmp_path):
    (write_talker(tmp_path) / "model.safetensors").unlink()
    report = jl.inspect_data(at.sft, talker().tokenizer, validation=at.sft, max_length=9, show=1)
    options = {"model": tmp_path, "data": at.sft, "eval_data": at.sft, "max_length": 9, "show": 1}
    assert cli("inspect", **options).out == report.text(color=False) + "\n"
    assert json.loads(cli("inspect", "--json", **options).out) == json.loads(json.dumps(report.to_dict()))


def test_doctor_says_when_a_gpu_is_present_but_unused(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert re.search(r"jax \d.*works.*No NVIDIA GPU", cli("doctor").out, re.DOTALL)
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'NVIDIA L4, 550.54'\n")
    program.chmod(0o755)
    monkeypatch.setattr(doctor, "_PLUGINS", ("absent-plugin",))
    assert re.search(r"NVIDIA L4, driver 550.54.*cannot use it.*jax\[cuda\]", cli("doctor").out)
    program.write_text("#!/bin/sh\nexit 9\n")
    assert "repair its driver" in cli("doctor").out


def test_without_the_hub_the_demo_says_so_and_a_tiny_model_learns(cli, monkeypatch):
    def load_tokenizer(source, original=jl.load_tokenizer):
        if not os.path.isdir(source):
            raise HubError("No connection.")
        return original(source)

    monkeypatch.setattr(jl, "load_tokenizer", load_tokenizer, raising=False)
    printed = cli("demo").out
    before, after = map(int, re.search(r"(\d+)% before, (\d+)% after", printed).groups())
    assert "No connection" in printed and before == 0 and after >= 80


BAD = {
    "reward adapter": lambda at: ("generate", {"prompt": "a", "adapter": at.reward}),
    "no prompt": lambda at: ("generate", {}),
    "--best-of needs --reward": lambda at: ("generate", {"prompt": "a", "best_of": 2}),
    "needs a reward adapter": lambda at: ("score", {"data": at.sft, "adapter": at.adapter}),
    "several answers": lambda at: ("score", {"data": at.pairs, "adapter": at.reward}),
    "line 2": lambda at: ("eval", {"data": at.broken}),
    "Missing option '--data'": lambda at: ("eval", {}),
    "dtype is 'int4'": lambda at: ("merge", {"adapter": at.adapter, "out": "out", "dtype": "int4"}),
    "reward or classifier head": lambda at: ("merge", {"adapter": at.reward, "out": "out"}),
    "would overwrite": lambda at: ("merge", {"adapter": at.adapter, "out": at.model}),
    r"\x1b[2J": lambda at: ("inspect", {"data": "\x1b[2J.jsonl"}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_exits_with_2_and_writes_nothing(cli, at, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    command, flags = BAD[message](at)
    printed = cli(command, model=at.model, **flags, expect=2)
    assert message in printed.err and not printed.out and not any(tmp_path.iterdir())


def in_new_process(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)


def test_help_imports_nothing_heavy():
    result = in_new_process("-X", "importtime", "-m", "jaxlora", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"jax", "numpy", "tokenizers", "huggingface_hub"}
    assert "train" in result.stdout


def test_a_second_process_compiles_nothing(at, tmp_path):
    def programs_after(out):
        flags = ["--model", at.model, "--data", at.sft, "--out", tmp_path / out, "--steps", 1, "--targets", "o_proj"]
        in_new_process("-m", "jaxlora", "train", *flags, JAXLORA_CACHE=str(tmp_path))
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "compiled").glob("*-cache")}

    first = programs_after("a")
    assert first and programs_after("b") == first


def test_the_reference_lists_every_flag():
    text = (ROOT / "docs" / "cli.md").read_text()
    commands = typer.main.get_command(app.app).commands
    flags = {flag for command in commands.values() for parameter in command.params for flag in parameter.opts}
    assert all(f"## {name}" in text for name in commands) and not flags - set(re.findall(r"--[\w-]+", text))
