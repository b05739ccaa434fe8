"""The commands, given an adapter and no model."""

import io
import json
import sys

import jaxlora as jl
from tests.inference.talker import chat, talker
from tests.inference.taught import ANSWERS, taught
from tests.training import toy


def test_generate_and_eval_need_only_the_adapter(cli, tmp_path):
    t = taught()
    for adapter in (t.adapter, t.out / "checkpoints" / "step-00000060"):
        printed = cli("generate", "--json", adapter=adapter, prompt=list(ANSWERS), max_new_tokens=9)
        expected = [{"prompt": a, "completion": b, "finish_reason": "stop"} for a, b in ANSWERS.items()]
        assert list(map(json.loads, printed.out.splitlines())) == expected and "Warning" not in printed.err
    (tmp_path / "mine.py").write_text("def size(completions):\n    return [len(text) for text in completions]\n")
    metrics = ["exact_match", f"{tmp_path}/mine.py:size"]
    found = json.loads(cli("eval", "--json", adapter=t.adapter, data=t.file, metric=metrics, devices=1).out)
    assert (found["loss"], found["exact_match"], found["size"]) == (t.run.history[-1]["eval_loss"], 1, 17 / 4)
    printed = cli("generate", "--no-chat", adapter=t.adapter, prompt=list("abcd"), stop_token="x", max_new_tokens=9)
    assert all(part in printed.err for part in ("Using chat=False", "--stop-token takes", "did not stop"))
    assert "Give --model" in cli("generate", prompt="a", expect=2).err


def test_an_older_adapter_needs_no_model_either(cli, at):
    options = {"adapter": at.reward, "data": at.sft}
    assert cli("score", **options).out == cli("score", model=at.model, **options).out


def test_bare_prompts_stay_bare_and_a_run_branches_from_its_own_settings(cli, at, tmp_path):
    a, b, t = tmp_path / "a", tmp_path / "b", talker()
    options = {"steps": 2, "rank": 4, "max_length": 9, "devices": 1, "metric": "stop_rate", "eval_fraction": 0.5}
    cli("train", model=at.model, data=at.sft, out=a, **options)
    expected = jl.generate(t.model, t.tokenizer, "1 is", adapter=jl.load_run(a).adapter, max_new_tokens=20)
    assert (
        json.loads(cli("generate", "--json", adapter=a / "adapter", prompt="1 is", max_new_tokens=20).out)["completion"]
        == expected
    )
    assert "Branching from step 2" in cli("train", branch_from=a, out=b, lr=0.5, steps=3).err
    cli("train", config=b, steps=4)
    assert toy.logged(b, "learning_rate") == [*toy.logged(a, "learning_rate"), 0.5, 0.5]
    assert None not in toy.logged(b, "eval_stop_rate") and jl.load_run(b).settings["branch"]["step"] == 2


def test_chat_keeps_the_conversation_until_it_is_cleared(cli, monkeypatch):
    asked, stream = [], jl.stream
    monkeypatch.setattr(jl, "stream", lambda *a, **k: asked.append(list(a[2])) or stream(*a, **k), raising=False)
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n\n2\n/clear\n4\n/exit\n1\n"))
    printed = cli("chat", adapter=taught().adapter, max_new_tokens=9).out
    assert asked == [chat("1"), chat("1", "one", "2"), chat("4")]
    assert printed.startswith("one\n") and printed.endswith("\nfour\n")


def test_export_writes_a_checkpoints_adapter_with_its_format(cli, tmp_path):
    t = taught()
    cli("export", adapter=t.out / "checkpoints" / "step-00000060", out=tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 8
    assert cli("generate", adapter=tmp_path, prompt="2", max_new_tokens=9).out == "two\n"
    assert "would overwrite" in cli("export", adapter=t.adapter, out=t.adapter, expect=2).err


def test_a_run_with_added_tokens_resumes_from_its_settings_and_merges(cli, at, tmp_path):
    flags = {"model": at.model, "data": at.sft, "rank": 2, "targets": "v_proj", "devices": 1}
    cli("train", add_token=[" odd", " even"], steps=1, out=tmp_path / "run", **flags)
    cli("train", config=tmp_path / "run", steps=2)
    cli("merge", adapter=tmp_path / "run" / "adapter", out=tmp_path / "merged")
    assert (
        jl.load_model(tmp_path / "merged").config.vocab_size == jl.load_tokenizer(tmp_path / "merged").vocab_size == 260
    )
