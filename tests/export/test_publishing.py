"""Uploads to a mock of the Hub, through the real client."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.inference.tuned import carrying
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.folders import as_reference
from tests.inference.talker import talker

SECRET = "Mrs Smith's account"
TOKENIZER = {
    "chat_format.json",
    "chat_template.jinja",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", *TOKENIZER}


def assert_clean(files, *folders):
    for name, path in files.items():
        for text in (SECRET, talker().folder.name, *map(str, folders)):
            assert text.encode() not in path.read_bytes(), name


@pytest.fixture
def folder(tmp_path):
    """An adapter with a local base, a reference and a teacher, among files that are not for anyone else."""
    t, folder = talker(), tmp_path / "adapter"
    adapter = carrying(t.adapter, t.tokenizer)
    own = {"reference": as_reference(adapter), "objective": {"name": "dpo", "beta": 0.2, "teacher": str(t.folder)}}
    settings = {"objective": {"name": "mine", "example": SECRET, "file": str(tmp_path / "a.txt")}, "steps": 7}
    jl.save_adapter(with_format(adapter, dataclasses.replace(format_of(adapter), **own)), folder, settings=settings)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"name_or_path": str(t.folder)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("train.jsonl", "samples.jsonl", "settings.json", "notes.md", ".env", "other.safetensors"):
        (folder / name).write_text(SECRET)
    return folder


def test_an_adapter_goes_privately_and_alone(hub, folder, tmp_path):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert jl.push_to_hub(folder, "me/tuned") == f"{hub.url}/me/tuned"
    files = hub.files("me/tuned")
    assert hub.private == {"me/tuned": True} and set(files) == ADAPTER | {"reference_adapter.safetensors"}
    assert_clean(files, tmp_path)
    card = files["README.md"].read_text()
    assert 'load_tuned("me/tuned")' in card and '"steps": 7' in card and '"name": "mine"' in card
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    _, tokenizer, adapter = jl.load_tuned("me/tuned", model=talker().model)
    np.testing.assert_equal(adapter.tensors(), talker().adapter.tensors())
    assert tokenizer.templates == talker().tokenizer.templates and format_of(adapter).objective["beta"] == 0.2


def test_a_public_repository_must_be_asked_for(hub, folder, cli, at, tmp_path, caplog):
    hub.private["me/open"] = False
    with pytest.raises(jl.InputError, match="me/open is public"):
        jl.push_to_hub(folder, "me/open")
    assert not hub.files("me/open")
    jl.push_to_hub(folder, "me/open", public=True)
    hub.private["me/closed"] = True
    jl.push_to_hub(folder, "me/closed", public=True)
    assert "is private, which it stays" in caplog.text
    cli("export", "--public", adapter=at.adapter, out=tmp_path / "portable", push_to_hub="me/new")
    assert hub.private == {"me/open": False, "me/closed": True, "me/new": False}
    assert all("adapter_model.safetensors" in hub.files(name) for name in hub.private)
    assert "--push-to-hub" in cli("export", "--public", adapter=at.adapter, out=tmp_path / "portable", expect=2).err


def test_a_merge_and_a_gguf_file_go_with_cards_that_name_the_base(hub, cli, at, tmp_path):
    pytest.importorskip("gguf")
    shutil.copytree(at.model, hub.root / "them" / "base")
    flags = {"adapter": at.adapter, "model": "them/base"}
    cli("merge", **flags, out=tmp_path / "merged", push_to_hub="me/merged")
    (tmp_path / "README.md").write_text(SECRET)
    cli("export", **flags, out=tmp_path / "a.gguf", base_out=tmp_path / SECRET / "b.gguf", push_to_hub="me/gguf")
    merged, single = hub.files("me/merged"), hub.files("me/gguf")
    assert set(merged) == {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert set(single) == {"README.md", "a.gguf", "Modelfile"} and 'FROM "./b.gguf"' in single["Modelfile"].read_text()
    for files in (merged, single):
        assert 'base_model: "them/base"' in files["README.md"].read_text()
        assert_clean(files, tmp_path)
    assert single["a.gguf"].read_bytes() == (tmp_path / "a.gguf").read_bytes()
    assert jl.load_model("me/merged").fingerprint == jl.load_model(tmp_path / "merged").fingerprint
    with pytest.raises(jl.InputError, match=r"holds config.json, model.safetensors.* from another"):
        jl.push_to_hub(at.adapter, "me/merged")


def test_cards_that_the_user_wrote(hub, folder, tmp_path):
    jl.push_to_hub(folder, "me/tuned")
    jl.save_adapter(jl.load_adapter(folder, talker().model), folder, settings={"steps": 8})
    jl.push_to_hub(folder, "me/tuned")
    card = hub.files("me/tuned")["README.md"]
    assert '"steps": 8' in card.read_text()
    card.write_text("Edited on the Hub.")
    jl.push_to_hub(folder, "me/tuned")
    assert card.read_text() == "Edited on the Hub."
    (folder / "README.md").write_text(f"Trained on {tmp_path}/train.jsonl today.")
    with pytest.raises(jl.InputError, match=r"README.md holds the local path .*train.jsonl"):
        jl.push_to_hub(folder, "me/tuned")
    (folder / "README.md").write_text("Edited here.")
    jl.push_to_hub(folder, "me/tuned")
    assert card.read_text() == "Edited here."


def test_anything_else_is_refused(hub, folder, tmp_path):
    (tmp_path / "theirs.gguf").write_bytes(b"GGUF")
    for source, named in ((tmp_path, "The run's adapter is"), (tmp_path / "theirs.gguf", "Another program wrote")):
        with pytest.raises(jl.InputError, match=named):
            jl.push_to_hub(source, "me/tuned")
    assert not hub.private
