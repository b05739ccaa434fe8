import json
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlora as jl
from jaxlora.storage import files
from tests.tiny import ATTENTION, tiny_model, trained_adapter

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture
def adapter(tmp_path):
    adapter = trained_adapter(tiny_model(), lora_alpha=6, target_modules=ATTENTION)
    jl.save_adapter(adapter, tmp_path)
    return adapter


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_config(folder, **changes):
    files.write_json(folder / CONFIG, files.read_json(folder / CONFIG) | changes)


def assert_same(loaded, adapter):
    assert loaded.targets == adapter.targets
    jax.tree.map(np.testing.assert_array_equal, loaded.weights, adapter.weights)


@pytest.mark.parametrize("name", ["", WEIGHTS, CONFIG])
def test_a_folder_or_either_of_its_files_loads(tmp_path, adapter, name):
    assert_same(jl.load_adapter(str(tmp_path / name), tiny_model()), adapter)


def test_the_weights_file_carries_its_settings_and_loads_alone(tmp_path, adapter):
    with files.open_tensors(tmp_path / WEIGHTS) as reader:
        metadata = reader.metadata()
    assert (metadata["r"], metadata["lora_alpha"], json.loads(metadata["target_modules"])) == ("4", "6", ATTENTION)
    edit_config(tmp_path, lora_alpha=1)  # It describes adapter_model.safetensors, and no other file.
    assert_same(jl.load_adapter((tmp_path / WEIGHTS).rename(tmp_path / "mine.safetensors"), tiny_model()), adapter)


def test_a_bare_file_needs_a_config_of_the_right_rank(tmp_path, adapter):
    path = tmp_path / "bare.safetensors"
    safetensors.numpy.save_file(adapter.tensors(), path)
    assert_same(jl.load_adapter(path, tiny_model(), config=adapter.config), adapter)
    with pytest.raises(jl.InputError, match="Pass config=LoraConfig"):
        jl.load_adapter(path, tiny_model())
    with pytest.raises(jl.InputError) as refusal:
        jl.load_adapter(path, tiny_model(), config=jl.LoraConfig(r=2, target_modules=ATTENTION))
    assert f"{KEY}: shape [4, 32] in the file, but shape [2, 32] is needed" in str(refusal.value)
    assert all(key in str(refusal.value) for key in adapter.tensors())


def test_the_stored_sample_loads():
    adapter = jl.load_adapter(Path(__file__).parents[1] / "stored" / "adapter-v1", tiny_model())
    assert [(t.ranks, t.scales) for t in adapter.targets] == [((2, 1), (3, 6)), ((2, 2), (3, 3))]
    np.testing.assert_array_equal(adapter.tensors()[KEY], np.arange(64).reshape(2, 32) / 64)


def test_a_hub_id_fetches_the_adapter_and_its_format_and_no_pickle(tmp_path, adapter, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or tmp_path)
    assert_same(jl.load_adapter("someone/adapter", tiny_model(), revision="v2"), adapter)
    ((names, options),) = asked
    assert (names, options["revision"]) == (("someone/adapter",), "v2")
    others = [name for name in options["allow_patterns"] if not name.endswith((".json", ".jinja", ".txt"))]
    assert others == [WEIGHTS, "reference_adapter.safetensors", "tokenizer.model"]
    assert {CONFIG, "chat_format.json"} < set(options["allow_patterns"])


def test_exporting_twice_gives_the_same_bytes_and_spares_the_users_files(tmp_path, adapter):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    jl.save_adapter(adapter, tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "README.md").write_text("My own card")
    jl.save_adapter(adapter, tmp_path)
    assert (tmp_path / "README.md").read_text() == "My own card"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace(".model.model.", ".model."): v for k, v in t.items()}, "matches no module"),
        (lambda t: t | {"base_model.model.extra.weight": t[KEY]}, "extra.weight: matches no module"),
        (lambda t: {k: v for k, v in t.items() if k != KEY}, f"{KEY}: missing"),
        (lambda t: {}, "missing"),
        (lambda t: t | {KEY: t[KEY] * np.nan}, "not finite"),
        (lambda t: t | {KEY: t[KEY].astype(np.int8)}, "type I8"),
        (lambda t: t | {"base_model.model.lm_head.base_layer.weight": np.ones((96, 32), "f")}, "differs from the base"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, adapter, change, message):
    safetensors.numpy.save_file(change(adapter.tensors()), tmp_path / WEIGHTS)
    with pytest.raises(jl.InputError, match=message):
        jl.load_adapter(tmp_path, tiny_model())


def test_an_adapter_for_another_base_is_refused_with_every_mismatch(tmp_path, adapter):
    other = tiny_model(num_key_value_heads=4, num_hidden_layers=3)
    with pytest.raises(jl.InputError, match="it was made for") as refusal:
        jl.load_adapter(tmp_path, other)
    assert str(refusal.value).count(": missing") == 8 and str(refusal.value).count("in the file, but shape") == 4
    with pytest.raises(jl.InputError, match="another base model"):
        jl.merge(other, adapter)


def test_another_base_of_the_same_shape_brings_a_warning(tmp_path, adapter, caplog):
    edit_config(tmp_path, base_model_name_or_path="someone/else")
    with caplog.at_level(logging.WARNING, "jaxlora"):
        jl.load_adapter(tmp_path, tiny_model())
    assert "was made for 'someone/else'" in caplog.text


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "ADALORA"),
        ("bias", "lora_only"),
        ("layer_replication", [[0, 2]]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("arrow_config", {"top_k": 3}),
        ("a_field_from_a_later_release", 0),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("task_type", "TOKEN_CLS"),
        ("lora_alpha", None),
        ("r", "4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, adapter, field, value):
    edit_config(tmp_path, **{field: value})
    with pytest.raises(jl.InputError, match=f"{CONFIG}.* {field}"):
        jl.load_adapter(tmp_path, tiny_model())


def test_harmless_and_empty_fields_are_ignored(tmp_path, adapter):
    edit_config(tmp_path, fan_in_fan_out=True, qalora_group_size=16, loftq_config={}, later=None, rank_pattern=None)
    assert_same(jl.load_adapter(tmp_path, tiny_model()), adapter)


def test_damaged_files_and_pickles_are_refused(tmp_path, adapter):
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(jl.InputError, match="truncated"):
        jl.load_adapter(tmp_path, tiny_model())
    pickle = (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    for source in (tmp_path, pickle):
        with pytest.raises(jl.InputError, match=r"is a pickle.*save_pretrained"):
            jl.load_adapter(source, tiny_model())


def test_a_runs_folder_points_to_its_adapter(tmp_path):
    jl.save_adapter(trained_adapter(tiny_model()), tmp_path / "adapter")
    with pytest.raises(jl.InputError, match="is a run's folder"):
        jl.load_adapter(tmp_path, tiny_model())
