"""Models, tokenizers and adapters from a mock of the Hub."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import jaxlora as jl
from jaxlora.cli import main
from jaxlora.errors import HubError
from jaxlora.storage import files
from tests import mock_hub
from tests.inference.talker import talker, write_talker

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = ["weights[0].safetensors", "weights-1.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        yield hub


def publish(hub, name="owner/model", shards=SHARDS):
    """In shards, beside files that nobody needs."""
    folder = write_talker(hub.root / name)
    tensors = safetensors.numpy.load_file(folder / SINGLE)
    homes = {key: shards[number % 2] for number, key in enumerate(tensors)}
    for shard in shards:
        files.write_tensors(folder / shard, {key: x for key, x in tensors.items() if homes[key] == shard}, {})
    files.write_json(folder / INDEX, {"metadata": {}, "weight_map": homes})
    (folder / SINGLE).rename(folder / "model-old.safetensors")
    for other in ("consolidated.safetensors", "pytorch_model.bin", "vocab.json", "preprocessor_config.json"):
        (folder / other).write_text(f'{{"name": "{other}"}}')
    return folder


def change(path, **values):
    files.write_json(path, files.read_json(path) | values)


def weights(hub):
    return sorted(name for name in hub.downloaded if name.endswith((".safetensors", ".bin")))


def test_only_the_shards_that_the_index_lists_are_fetched(hub):
    publish(hub)
    model = jl.load_model("owner/model")
    assert model.fingerprint == talker().model.fingerprint and model.origin.commit == mock_hub.COMMIT
    assert weights(hub) == sorted(SHARDS)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_hidden_layers": 3}, r"layers\.2\.mlp\.up_proj\.weight: missing"),
        ({"num_hidden_layers": 1}, r"layers\.1\.mlp\.up_proj\.weight: not part"),
        ({"architectures": ["LlamaForSequenceClassification"]}, r"score\.weight: missing"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification, whose head"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_the_config_or_the_index_shows_is_refused_before_any_weights_are_fetched(hub, values, message):
    change(publish(hub) / "config.json", **values)
    with pytest.raises(jl.InputError, match=message):
        jl.load_model("owner/model")
    assert not weights(hub)


def test_an_index_of_pickles_is_refused_unfetched(hub):
    publish(hub, shards=["a.bin", "b.bin"])
    with pytest.raises(jl.InputError, match=r"lists a\.bin, which is not a safetensors file"):
        jl.load_model("owner/model")
    assert not weights(hub)


def test_a_cache_that_transformers_filled_is_enough_offline(hub, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    publish(hub, shards=["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"])
    script = """from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained("owner/model"), AutoTokenizer.from_pretrained("owner/model")"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "preprocessor_config.json" not in hub.downloaded
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert jl.load_model("owner/model").fingerprint == talker().model.fingerprint
    assert jl.load_tokenizer("owner/model").fingerprint == talker().tokenizer.fingerprint

    next((tmp_path / "cache").rglob("model-00002*")).unlink()
    with pytest.raises(jl.InputError, match="model-00002-of-00002"):
        jl.load_model("owner/model")
    with pytest.raises(HubError, match="Unset HF_HUB_OFFLINE"):
        jl.load_model("owner/other")


@pytest.mark.parametrize(
    ("name", "revision", "refusal", "message"),
    [
        (
            "owner/model",
            None,
            (401, "GatedRepo", "Access is restricted."),
            "401: Access is restricted.*accept its terms",
        ),
        ("owner/model", None, (403, "", "This token cannot read it."), "403: This token cannot read it.*your token"),
        ("owner/model", "v9", None, "404: Invalid rev id: v9.*leave the revision out"),
        ("owner/absent", None, None, "401: Invalid username or password.*Check the name"),
    ],
)
def test_each_refusal_has_the_hubs_own_reason(hub, name, revision, refusal, message):
    publish(hub)
    hub.refusals[name] = refusal
    with pytest.raises(HubError, match=message):
        jl.load_model(name, revision=revision)


def test_a_model_and_its_adapter_in_subfolders(hub, capsys, tmp_path, monkeypatch):
    t = talker()
    publish(hub, "owner/model/small[1]")
    write_talker(hub.root / "owner/model")
    model = jl.load_model("owner/model/small[1]")
    assert weights(hub) == sorted(f"small[1]/{name}" for name in SHARDS) and model.origin.commit == mock_hub.COMMIT
    jl.save_adapter(dataclasses.replace(t.adapter, base_name=model.name), hub.root / "owner/tuned/runs/step-5")
    tuned = jl.load_tuned("owner/tuned/runs/step-5")
    assert (tuned.model.fingerprint, tuned.tokenizer.fingerprint) == (t.model.fingerprint, t.tokenizer.fingerprint)
    np.testing.assert_equal(tuned.adapter.tensors(), t.adapter.tensors())

    with pytest.raises(SystemExit, match="0"):
        main(["export", "--adapter", "owner/tuned/runs/step-5", "--out", str(tmp_path / "out")])
    assert files.read_json(tmp_path / "out" / "adapter_config.json")["base_model_name_or_path"] == model.name
    with pytest.raises(HubError, match="in a folder 'large'"):
        jl.load_model("owner/model/large")
    monkeypatch.chdir(hub.root)  # Now it is a mistyped path, which the Hub need not hear of.
    for mistyped in ("owner/model/large", "owner/modle/small"):
        with pytest.raises(jl.InputError, match="does not exist"):
            jl.load_model(mistyped)


def test_an_adapter_and_a_model_are_named_for_what_they_are(hub):
    publish(hub)
    jl.save_adapter(talker().adapter, hub.root / "owner/tuned")
    with pytest.raises(jl.InputError, match="holds an adapter, not a whole model"):
        jl.load_model("owner/tuned")
    with pytest.raises(jl.InputError, match="holds a whole model"):
        jl.load_adapter("owner/model", talker().model)
    assert not weights(hub)


def test_unsloths_name_in_place_of_a_revision_is_passed_over(hub):
    publish(hub)
    jl.save_adapter(talker().adapter, folder := hub.root / "owner/tuned")
    change(folder / "adapter_config.json", base_model_name_or_path="owner/model", revision="unsloth")
    assert jl.load_tuned("owner/tuned").model.fingerprint == talker().model.fingerprint


def test_a_reward_is_a_whole_model_or_an_adapter_by_its_hub_id(hub):
    t = talker()
    shutil.copytree(t.folder, folder := hub.root / "owner/judge")
    tensors = safetensors.numpy.load_file(folder / SINGLE)
    files.write_tensors(folder / SINGLE, tensors | {"score.weight": tensors["lm_head.weight"][:1]}, {})
    change(folder / "config.json", architectures=["LlamaForSequenceClassification"], num_labels=1)
    jl.save_adapter(t.reward, hub.root / "owner/reward")
    whole, adapter = jl.rl.rewards.read_rewards(t.model, ["owner/judge", "owner/reward"])
    assert whole.judge.model.config.labels == ("LABEL_0",) and adapter.judge.has_head

    hub.downloaded.clear()
    publish(hub)
    with pytest.raises(jl.InputError, match="Scoring needs a reward adapter"):
        jl.rl.rewards.read_rewards(t.model, "owner/model")
    assert not weights(hub)
