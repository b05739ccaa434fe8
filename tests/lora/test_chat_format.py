"""An adapter's folder is enough to prompt it as it was trained."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.core.formats import run_format
from jaxlora.lora.chat_format import format_of, read_format
from tests.data.toy import shown, toy_tokenizer, turns, warnings
from tests.inference.taught import ANSWERS, END, EOS, LABEL, RECORDS, SYSTEM, TEMPLATE, ask, taught
from tests.tiny import tiny_model, trained_adapter

QUESTIONS = list(map(ask, ANSWERS))


@pytest.fixture
def t():
    return taught()


@pytest.mark.parametrize("source", ["adapter", "checkpoints/step-00000060", "saved again"])
def test_one_call_gives_a_model_that_answers_and_stops(t, source, tmp_path, caplog):
    jl.save_adapter(t.run.adapter, tmp_path)
    model, tokenizer, adapter = jl.load_tuned(tmp_path if source == "saved again" else t.out / source)
    found = jl.generate(model, tokenizer, QUESTIONS, adapter=adapter, max_new_tokens=9, details=True)
    assert [(each.text, each.finish_reason) for each in found] == [(text, "stop") for text in ANSWERS.values()]
    assert tokenizer.fingerprint == t.tokenizer.fingerprint and not warnings(caplog)
    assert jl.load_data(RECORDS, tokenizer).fingerprint == t.data.fingerprint
    assert shown(jl.load_data([{"text": "a"}], tokenizer), tokenizer) == ["<s>«a</s>»"]


def test_the_adapter_stops_with_the_tokenizer_that_it_was_trained_with(t):
    prompts = [[{"role": "system", "content": SYSTEM}, *question] for question in QUESTIONS]
    assert END not in t.tokenizer.stop_ids
    assert jl.generate(t.model, t.tokenizer, prompts, adapter=t.run.adapter, max_new_tokens=9) == [*ANSWERS.values()]


def test_the_format_is_no_part_of_the_pytree(t):
    assert format_of(t.run.adapter).answer_token_ids == (LABEL,) and format_of(t.start) is None
    assert format_of(jax.tree.map(np.subtract, t.run.adapter, t.start)) is None


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ({"system": "New."}, "<|im_start|>sNew.<|im_end|>\n<|im_start|>u1"),
        ({"system": ""}, "<|im_start|>u1<|im_end|>\n"),
        ({"chat_template": "plain", "chat_template_kwargs": None}, "<s>System:\nSay"),
        ({"chat_template_kwargs": {"mark": "!"}}, f"<|im_start|>s{SYSTEM}<|im_end|>!"),
        ({"chat": False}, "<s>1«one</s>»"),
    ],
)
def test_an_option_that_contradicts_the_record_wins_with_a_warning(t, option, text, caplog):
    tokenizer = jl.load_tuned(t.adapter, model=t.model, **option).tokenizer
    assert len([each for each in warnings(caplog) if "was trained with" in each]) == 1
    assert shown(jl.load_data(RECORDS[:1], tokenizer), tokenizer)[0].startswith(text)


def test_options_that_agree_with_the_record_bring_no_warning(t, caplog):
    jl.load_tuned(t.adapter, model=t.base, system=SYSTEM, chat=True, chat_template=TEMPLATE)
    assert not warnings(caplog)


def conversation(system):
    return {"messages": [{"role": "system", "content": system}, *turns("q", "a")]}


@pytest.mark.parametrize(
    ("records", "chat", "system"),
    [
        (RECORDS[:1], False, None),
        ([{"text": "a"}], False, None),
        ([{"text": "<s>a<|im_end|>b"}], None, None),
        ([conversation("S"), conversation("S")], True, "S"),
        ([conversation("S"), conversation("T")], True, None),
        ([conversation("S"), {"messages": turns("q", "a")}], True, None),
        ([conversation("S"), RECORDS[0]], None, "S"),
    ],
)
def test_the_data_says_whether_prompts_were_templated_and_what_they_shared(records, chat, system):
    apart = [jl.load_data([record], toy_tokenizer()) for record in records]
    for data in (jl.load_data(records, toy_tokenizer()), jl.mix_data(apart, [1] * len(apart))):
        assert (data.format.chat, data.format.system) == (chat, system)


@pytest.mark.parametrize(("ending", "stop"), [("[end]\n", "[end]"), ("\n\n", "\n\nuser:")])
def test_an_ending_that_is_no_token_becomes_a_stop_string(t, ending, stop, caplog):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + ending + "{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    data = jl.load_data(RECORDS, jl.load_tokenizer(t.base, chat_template=template), chat=True)
    found = jl.init_state(t.model, t.start, data=data).format
    assert json.loads(found.files["generation_config.json"]) == {"eos_token_id": EOS, "stop_strings": [stop]}
    assert "--add-token" in warnings(caplog)[-1]


def test_the_bases_commit_is_recorded_and_asked_for(t, tmp_path, monkeypatch, caplog):
    asked, snapshot = [], shutil.copytree(t.base, tmp_path / ("c0ffee00" * 5))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, **k: asked.append(k["revision"]) or snapshot)
    model = jl.load_model("someone/base")
    start = dataclasses.replace(t.start, base_name=model.name)
    jl.save_adapter(jl.lora.chat_format.with_format(start, run_format(model, start, t.data)), tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"] == snapshot.name
    for revision, expected in ((None, snapshot.name), ("v2", "v2")):
        asked.clear()
        jl.load_tuned(tmp_path / "adapter", revision=revision)
        assert set(asked) == {expected} and len(warnings(caplog)) == bool(revision)


def test_a_tokenizer_of_the_users_own_is_not_overwritten(t, tmp_path, caplog):
    jl.save_adapter(t.run.adapter, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("mine")
    jl.save_adapter(jl.load_tuned(t.adapter, model=t.model, chat_template_kwargs={"mark": ""}).adapter, tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine" and "is your own" in warnings(caplog)[-1]
    assert read_format(tmp_path).chat_template_kwargs == {"mark": ""}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade jaxlora"),
        ({"system": 3}, "system is 3"),
        ({"stop_token_ids": ["a"]}, "list of int"),
        ({"sytem": "a"}, "unknown field 'sytem'"),
        ({"sha256": {"../secret": ""}}, "not one of a tokenizer's files"),
        ({"sha256": {"merges.txt": ""}}, "Cannot read .*merges.txt"),
    ],
)
def test_a_broken_record_is_refused_by_name(t, tmp_path, change, message):
    record = shutil.copytree(t.adapter, tmp_path / "adapter") / "chat_format.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(jl.InputError, match=message):
        jl.load_tuned(record.parent)


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_format_still_opens(version):
    tokenizer = jl.load_tokenizer(folder := Path(__file__).parents[1] / "stored" / f"chat-format-v{version}")
    found = read_format(folder)
    expected = ("int8", {"name": "dpo", "loss": "ipo", "beta": 0.3, "gamma": 0.5}, 2048, True)
    if version > 1:
        assert (found.quantize, found.objective, found.reading["max_length"], bool(found.reference)) == expected
    text = tokenizer.decode(tokenizer.encode_prompt(ask("1")), skip_special_tokens=False)
    assert text == f"<|im_start|>s{SYSTEM}<|im_end|>\n<|im_start|>u1<|im_end|>\n<|im_start|>a"
    assert (tokenizer.stop_ids, tokenizer.format.answer_token_ids) == ((EOS, END), (LABEL,))


def test_what_is_no_adapter_is_named(t, tmp_path):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx" / "adapter_config.json").write_text('{"lora_parameters": {"rank": 8, "scale": 20.0}}')
    (tmp_path / "mlx" / "adapters.safetensors").touch()
    stored = Path(__file__).parents[1] / "stored"
    sources = {
        tmp_path / "mlx": "an mlx-lm adapter",
        tmp_path / "mlx" / "adapters.safetensors": "an mlx-lm adapter",
        stored / "value-v1": "a value function",
        stored / "state-v1": "written by save_state",
        t.out / "checkpoints": "such as .*step-00000060",
        t.out: "a run's folder",
        t.base: "a whole model",
    }
    for source, message in sources.items():
        with pytest.raises(jl.InputError, match=message):
            jl.load_adapter(source, t.model)
    for other in (tiny_model(hidden_size=16), tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=3)):
        with pytest.raises(jl.InputError, match="not fit"):
            jl.load_adapter(t.out / "checkpoints" / "step-00000030", other)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_rslora": True}, []),
        ({"use_dora": True, "modules_to_save": ["norm"]}, ["use_dora", "modules_to_save (model.norm)"]),
        ({"task_type": "SEQ_CLS"}, ["reward or classifier head"]),
        ({"target_modules": ["lm_head"]}, ["LoRA on lm_head"]),
    ],
)
def test_a_portable_export_names_what_servers_cannot_take(tmp_path, settings, named, caplog):
    jl.save_adapter(trained_adapter(tiny_model(), **settings), tmp_path, portable=True, data=False)
    assert all(name in warning for name, warning in zip(named, warnings(caplog), strict=True))
