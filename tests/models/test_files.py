"""Reading and writing model folders."""

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlora as jl
from jaxlora.models.saving import save_merged
from jaxlora.storage import files
from tests.tiny import trained_adapter, write_model

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    folder = write_model(tmp_path / "base", torch_dtype="float32", eos_token_id=[1, 2])
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("jaxlora.models.saving._SHARD_BYTES", 20_000)


def edit(folder, change):
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(folder / SINGLE)), folder / SINGLE)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_export_has_the_tokenizer_repeats_exactly_and_spares_other_files(folder, tmp_path):
    model, out = jl.load_model(folder), tmp_path / "out"
    jl.save_model(model, out)
    assert all(contents(out)[name] == data for name, data in contents(folder).items() if name != "config.json")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    jl.save_model(model, out)
    assert contents(out) == before


def test_shards_in_half_precision_read_back(folder, tmp_path, small_shards):
    model = jl.load_model(folder)
    jl.save_model(model, tmp_path / "out", dtype="float16")
    config = files.read_json(tmp_path / "out" / "config.json")
    assert (config["dtype"], config["torch_dtype"], config["eos_token_id"]) == ("float16", "float16", [1, 2])
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(np.float16), model.weights)
    jax.tree.map(np.testing.assert_array_equal, jl.load_model(tmp_path / "out").weights, rounded)

    (tmp_path / "out" / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(jl.InputError, match=r"00002-of-00003\.safetensors is missing"):
        jl.load_model(tmp_path / "out")


def test_merging_into_a_tied_head_unties_it_and_keeps_the_embedding(tmp_path):
    model = jl.load_model(write_model(tmp_path / "base", tie_word_embeddings=True))
    jl.save_model(jl.merge(model, trained_adapter(model, target_modules=["lm_head"])), tmp_path / "out")
    before, after = (safetensors.numpy.load_file(tmp_path / name / SINGLE) for name in ("base", "out"))
    assert files.read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
    assert np.array_equal(after[EMBEDDING], before[EMBEDDING]) and not np.allclose(after[HEAD], before[EMBEDDING])


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {HEAD: t[EMBEDDING]},
        lambda t: {HEAD if name == EMBEDDING else name: tensor for name, tensor in t.items()},
        lambda t: {name.removeprefix("model."): tensor for name, tensor in t.items()},
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)},
    ],
)
def test_other_layouts_of_a_tied_model_give_the_same_weights(tmp_path, change):
    expected = jl.load_model(write_model(tmp_path, tie_word_embeddings=True)).fingerprint
    edit(tmp_path, change)
    assert jl.load_model(tmp_path).fingerprint == expected


def test_every_wrong_tensor_is_named_at_once(folder):
    wrong = {UP: np.ones((3, 3), np.float32), EMBEDDING: np.ones((96, 32), np.int8), "extra": np.ones(1, np.float32)}
    edit(folder, lambda t: {name: tensor for name, tensor in t.items() if name != HEAD} | wrong)
    with pytest.raises(jl.InputError) as refusal:
        jl.load_model(folder)
    for part in (
        f"{UP}: shape [3, 3], but the config needs [48, 32]",
        "type I8",
        "extra: not part",
        f"{HEAD}: missing",
    ):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SINGLE).write_bytes((f / SINGLE).read_bytes()[:-1]), "truncated"),
        (lambda f: (f / SINGLE).write_text("version https://git-lfs.github.com/spec/v1"), "not a safetensors file"),
        (lambda f: (f / SINGLE).rename(f / "pytorch_model.bin"), "pickle"),
        (lambda f: (f / SINGLE).rename(f / INDEX).write_text('{"weight_map": {"a": "../b"}}'), "in the same folder"),
        (lambda f: (f / "config.json").unlink(), "Cannot read .*config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "holds an adapter"),
        (
            lambda f: files.write_json(
                f / "config.json", files.read_json(f / "config.json") | {"tie_word_embeddings": True}
            ),
            "differs from the embedding",
        ),
    ],
)
def test_damaged_folders_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(jl.InputError, match=message):
        jl.load_model(folder)


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    files.write_json(tmp_path / "config.json", {"model_type": "mamba"})
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **k: asked.append(k["allow_patterns"]) or tmp_path
    )
    with pytest.raises(jl.InputError, match="mamba"):
        jl.load_model("someone/model")
    assert asked == [["config.json", "adapter_config.json"]]


def test_a_refused_export_writes_nothing(folder, tmp_path, small_shards):
    edit(folder, lambda t: t | {HEAD: t[HEAD] * 1e6})
    model, before = jl.load_model(folder), contents(folder)
    with pytest.raises(jl.InputError, match=r"lm_head\.weight is not finite in float16"):
        jl.save_model(model, tmp_path / "out", dtype="float16")
    with pytest.raises(jl.InputError, match="dtype is 'int8'"):
        jl.save_model(model, tmp_path / "out", dtype="int8")
    with pytest.raises(jl.InputError, match="holds the base model"):
        jl.save_model(model, folder)
    assert not (tmp_path / "out").exists() and contents(folder) == before

    jl.save_adapter(trained_adapter(model), tmp_path / "out")
    with pytest.raises(jl.InputError, match=r"holds adapter_config\.json"):
        jl.save_model(model, tmp_path / "out")


def test_a_save_that_fails_part_way_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlora.models.saving._SHARD_BYTES", 20_000)
    first, second = (jl.load_model(write_model(tmp_path / str(seed), seed)) for seed in range(2))
    jl.save_model(first, tmp_path / "out", dtype="float16")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(jl.InputError, match="not finite in float16"):
        jl.save_model(
            second.with_modules({"lm_head": {"weight": np.full((96, 32), 1e9)}}), tmp_path / "out", dtype="float16"
        )
    assert len(before) > 3 and {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_merging_while_saving_gives_the_same_files_also_for_a_tied_head(tmp_path):
    model = jl.load_model(write_model(tmp_path / "base", tie_word_embeddings=True))
    adapter = trained_adapter(model, target_modules=["v_proj", "embed_tokens"])
    jl.save_model(jl.merge(model, adapter), tmp_path / "held")
    save_merged(model, adapter, tmp_path / "streamed")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "streamed" / name).read_bytes() == (tmp_path / "held" / name).read_bytes()
