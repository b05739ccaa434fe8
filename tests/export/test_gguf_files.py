"""What writing a GGUF file refuses, and what it leaves alone."""

import sys

import jax
import numpy as np
import pytest

import jaxlora as jl
from tests.inference.talker import VOCABULARY, talker, write_talker
from tests.tiny import trained_adapter, write_model

gguf = pytest.importorskip("gguf")


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def test_the_commands_write_what_python_writes(cli, at, tmp_path):
    t, ours, theirs = talker(), tmp_path / "python", tmp_path / "command"
    jl.save_gguf(t.model, ours / "tuned.gguf", adapter=t.adapter, dtype="q8_0")
    jl.save_gguf_adapter(t.model, t.adapter, ours / "lora.gguf", base=ours / "base.gguf")
    cli("merge", adapter=at.adapter, out=theirs / "tuned.gguf", dtype="q8_0")
    cli("export", adapter=at.adapter, out=theirs / "lora.gguf", base_out=theirs / "base.gguf")
    assert names(ours) == names(theirs) == ["Modelfile", "base.gguf", "lora.Modelfile", "lora.gguf", "tuned.gguf"]
    for name in names(ours):
        content = (theirs / name).read_bytes()
        assert content == (ours / name).read_bytes() and str(t.folder.name).encode() not in content, name
    assert 'FROM "./base.gguf"\nADAPTER "./lora.gguf"\n' in (theirs / "lora.Modelfile").read_text()

    cli("merge", adapter=at.adapter, out=theirs / "tuned.gguf", system="Be brief.")
    assert "Be brief." in gguf.GGUFReader(theirs / "tuned.gguf").fields["tokenizer.chat_template"].contents()
    assert "Be brief." in (theirs / "Modelfile").read_text()
    assert "ends in .gguf" in cli("merge", adapter=at.adapter, out=theirs / "folder", dtype="q8_0", expect=2).err
    assert "ends in .gguf" in cli("export", adapter=at.adapter, out=theirs / "folder", dtype="f16", expect=2).err
    assert "'q8_0'" in cli("merge", adapter=at.adapter, out=theirs / "a.gguf", dtype="q4_k_m", expect=2).err
    assert "head" in cli("merge", adapter=at.reward, out=theirs / "a.gguf", expect=2).err


def test_a_merge_is_rounded_once_whatever_the_base_is_held_in(tmp_path):
    t = talker()
    model = jl.load_model(t.folder, dtype="bfloat16")
    jl.save_gguf(model, tmp_path / "a.gguf", adapter=t.adapter, dtype="f32")
    found = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}["blk.1.ffn_up.weight"]
    a, b = (t.adapter.tensors()[f"base_model.model.model.layers.1.mlp.up_proj.lora_{x}.weight"] for x in "AB")
    base = np.asarray(model.weights["model.layers.*.mlp.up_proj"]["weight"][1], np.float64)
    np.testing.assert_allclose(found, base + t.adapter.config.lora_alpha / 4 * b @ a, atol=1e-6)


def test_a_sharded_model_gives_the_same_file(tmp_path):
    t = talker()
    jl.save_gguf(t.model, tmp_path / "one" / "a.gguf", adapter=t.adapter)
    jl.save_gguf(jl.load_model(t.folder, shard=True, devices=2), tmp_path / "two" / "a.gguf", adapter=t.adapter)
    assert (tmp_path / "one" / "a.gguf").read_bytes() == (tmp_path / "two" / "a.gguf").read_bytes()


def test_other_files_are_never_lost(tmp_path, caplog):
    t, path = talker(), tmp_path / "a.gguf"
    (tmp_path / "Modelfile").write_text("FROM mine\n")
    jl.save_gguf(t.model, path, adapter=t.adapter)
    assert "Modelfile is your own" in caplog.text
    with (tmp_path / "a.Modelfile").open("a") as file:
        file.write("PARAMETER temperature 0\n")
    (tmp_path / "theirs.gguf").write_bytes(b"GGUF of another program")
    before = {name: (tmp_path / name).read_bytes() for name in names(tmp_path)}

    jl.save_gguf(t.model, path, adapter=t.adapter)
    assert "No Modelfile was written" in caplog.text
    for write in (
        lambda: jl.save_gguf(t.model, path, adapter=trained_adapter(t.model, seed=5)),
        lambda: jl.save_gguf(t.model, path),
        lambda: jl.save_gguf_adapter(t.model, t.adapter, path),
        lambda: jl.save_gguf(t.model, tmp_path / "theirs.gguf", adapter=t.adapter),
    ):
        with pytest.raises(jl.InputError, match="not known to come from these weights"):
            write()
    with pytest.raises(jl.InputError, match="not finite in f16"):  # After some tensors have been written.
        jl.save_gguf(t.model, path, adapter=jax.tree.map(lambda x: x * 1e4, t.adapter), overwrite=True)
    assert {name: (tmp_path / name).read_bytes() for name in names(tmp_path)} == before


_GEMMA = {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 4}
_LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "olmo2"}, "family olmo2"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"model_type": "qwen3", "head_dim": 8, "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen2", "head_dim": 16}, "head_dim"),
        ({"model_type": "qwen2", "rope_scaling": _LLAMA3}, "RoPE scaling.*llama3"),
        (_GEMMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "RoPE scaling.*yarn"),
        (_GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, values, named):
    model = jl.load_model(write_model(write_talker(tmp_path), vocab_size=VOCABULARY, **values))
    with pytest.raises(jl.InputError, match=named):
        jl.save_gguf(model, tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["lm_head"]}, "LoRA on lm_head"),
        ({"target_modules": ["embed_tokens"]}, "LoRA on model.embed_tokens"),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(tmp_path, config, named):
    model = jl.load_model(write_model(write_talker(tmp_path), vocab_size=VOCABULARY, tie_word_embeddings=True))
    with pytest.raises(jl.InputError, match=f"{named}.*Merge it"):
        jl.save_gguf_adapter(model, trained_adapter(model, **config), tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"gguf": "true"}, "--gguf is 'true'"),
        ({"gguf": "f16", "objective": "reward"}, "head"),
        ({"push_to_hub": "true"}, "owner and its name"),
        ({"push_to_hub": "me/open"}, "is public"),
        ({"push_to_hub": "them/theirs"}, "403: You may not"),
    ],
)
def test_train_refuses_before_it_starts(cli, at, tmp_path, hub, flags, named):
    hub.private["me/open"], hub.refusals["them/theirs"] = False, (403, "Forbidden", "You may not")
    data = at.pairs if "objective" in flags else at.sft
    assert named in cli("train", model=at.model, data=data, out=tmp_path / "run", expect=2, **flags).err
    assert not (tmp_path / "run").exists()


def test_train_checks_the_family_and_the_extra_first(cli, at, tmp_path, monkeypatch):
    base = write_model(write_talker(tmp_path / "olmo"), vocab_size=VOCABULARY, model_type="olmo2")
    assert "family olmo2" in cli("train", model=base, data=at.sft, out=tmp_path / "run", gguf="f16", expect=2).err
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "'.[gguf]'" in cli("train", model=at.model, data=at.sft, out=tmp_path / "run", gguf="f16", expect=2).err
    assert not (tmp_path / "run").exists()


def test_a_longer_run_replaces_its_own_file(cli, at, tmp_path):
    run = tmp_path / "run"
    cli("train", model=at.model, data=at.sft, out=run, steps=1, devices=1, gguf="bf16")
    first = (run / "model.gguf").read_bytes()
    cli("train", config=run / "run.yaml", steps=2)
    cli("merge", adapter=run / "adapter", out=tmp_path / "model.gguf", dtype="bf16")
    assert first != (run / "model.gguf").read_bytes() == (tmp_path / "model.gguf").read_bytes()
