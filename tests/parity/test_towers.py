"""Vision towers, and adapters on them, against transformers and PEFT."""

import functools
import json
import re
import shutil
import types

import jax
import numpy as np
import pytest

pytest.importorskip("peft")

import torch
from safetensors.numpy import load_file, save_file

import jaxlora as jl
from jaxlora.batch import Patches
from jaxlora.kernels import Kernels, gpu
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.lora.apply import bind
from jaxlora.models.loading import outline_model
from jaxlora.models.saving import save_merged
from jaxlora.models.vision import encode_images
from tests.parity import reference, vision
from tests.parity.test_quantized_checkpoints import with_bitsandbytes
from tests.tiny import trained_adapter

KINDS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"]  # One family for each kind of tower.


def tiles_of(tower):
    """Two tiles. Where they can, they differ in shape, and neither is a whole number of windows."""
    grids = [(round(tower.tile_tokens**0.5),) * 2] * 2 if tower.tile_tokens else [(3, 5), (4, 1)]
    random = np.random.default_rng(0)
    return [random.random((rows * tower.side, columns * tower.side, 3), np.float32) for rows, columns in grids]


def patches_of(tower):
    tiles = tiles_of(tower)
    return Patches.of(tiles, tower.side, 3 * tower.tile_tokens if tower.tile_tokens else 22)


def their_features(model, tiles):
    """What transformers makes of each tile by itself, one under another."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    family, config, found = model.config.model_type, model.config.vision_config, []
    for tile in map(torch.tensor, tiles):
        size, pixels = config.patch_size, tile.permute(2, 0, 1)
        rows, columns = len(tile) // size, tile.shape[1] // size
        if family.startswith("qwen"):
            cut = pixels.reshape(3, 1, rows // 2, 2, size, columns // 2, 2, size).permute(2, 5, 3, 6, 0, 1, 4, 7)
            given = cut.repeat(1, 1, 1, 1, 1, 2, 1, 1).reshape(rows * columns, -1), torch.tensor([[1, rows, columns]])
        elif family == "gemma4":
            cut = tile.reshape(rows, size, columns, size, 3).transpose(1, 2).reshape(1, rows * columns, -1)
            given = cut, torch.tensor([[(column, row) for row, column in np.ndindex(rows, columns)]])
        else:
            given = (pixels[None] if family == "gemma3" else pixels[None, None],)
        out = model.model.get_image_features(*given, return_dict=True)
        found.append(torch.cat([each[0] for each in (out.pooler_output, *out.get("deepstack_features", ()))], -1))
    return torch.cat(found)


@reference.quick_jit
def features(model, adapter, patches):
    return encode_images(model, bind(model, adapter), patches)


def assert_same_features(model, adapter, theirs, tolerance=1e-5):
    tower = model.config.vision
    found = np.asarray(features(model.with_tower(), adapter, patches_of(tower)), np.float32)
    expected = their_features(theirs, tiles_of(tower)).detach().numpy()
    assert np.isfinite(found).all() and found.shape[1] == tower.depth * model.config.hidden_size
    np.testing.assert_allclose(found[: len(expected)], expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = vision.write_checkpoint(folder, family)
        return types.SimpleNamespace(theirs=theirs, folder=folder, model=jl.load_model(folder))

    return write


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_features_match_transformers(written, family):
    case = written(family)
    assert_same_features(case.model, None, case.theirs)


# PEFT's own settings: all that all-linear takes, the convolution and the positions, DoRA, and whole modules.
ADAPTERS = {
    "idefics3": {"target_modules": "all-linear", "modules_to_save": ["connector"]},
    "qwen2_5_vl": {"target_modules": ["qkv", "proj", "down_proj", "mlp.2"], "use_dora": True},
    "qwen3_vl": {"target_modules": r".*(q_proj|pos_embed|[01]\.(attn\.qkv|linear_fc1)|linear_fc2)"},
    "gemma3": {"target_modules": ["q_proj", "fc2", "patch_embedding"], "modules_to_save": ["multi_modal_projector"]},
    "gemma4": {"target_modules": "all-linear", "modules_to_save": ["patch_embedder"], "rank_pattern": {"linear": 3}},
}


@pytest.fixture(scope="module")
def tuned(written, tmp_path_factory):
    @functools.cache
    def write(family):
        case, folder = written(family), tmp_path_factory.mktemp("adapter")
        theirs = reference.write_peft_adapter(case.theirs, folder, r=2, lora_alpha=3, **ADAPTERS[family])
        return types.SimpleNamespace(theirs=theirs, folder=folder, adapter=jl.load_adapter(folder, case.model))

    return write


def in_tower(tensors):
    return {key: x for key, x in tensors.items() if not re.search("language_model|text_model", key)}


@pytest.mark.parametrize("family", KINDS)
def test_pefts_adapter_loads_whole_and_has_its_gradients(written, tuned, family):
    model, case = written(family).model.with_tower(), tuned(family)
    assert case.adapter.adapts_tower and sorted(case.adapter.tensors()) == sorted(reference.trainable(case.theirs))
    expected = their_features(case.theirs, tiles_of(model.config.vision))
    weights = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)

    def loss(adapter, model, patches):
        found = encode_images(model, bind(model, adapter), patches)[: len(weights)]
        return (found * weights).sum(), found

    arguments = case.adapter, model.tower_only(), patches_of(model.config.vision)
    gradients, found = reference.quick_jit(jax.grad(loss, has_aux=True))(*arguments)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    theirs = reference.gradients(case.theirs, (expected * torch.tensor(weights)).sum())
    reference.assert_same_tensors(in_tower(gradients.tensors()), in_tower(theirs))


@pytest.mark.parametrize("family", KINDS)
def test_peft_loads_it_again_and_transformers_the_merge(written, tuned, family, tmp_path):
    base, case = written(family), tuned(family)
    jl.save_adapter(case.adapter, tmp_path / "adapter")
    save_merged(base.model, case.adapter, tmp_path / "merged")
    assert not base.model.has_tower
    assert jl.load_adapter(tmp_path / "adapter", base.model).targets == case.adapter.targets
    tiles = tiles_of(base.model.config.vision)
    for folders in ((base.folder, tmp_path / "adapter"), (tmp_path / "merged",)):
        found = their_features(reference.load_reference(*folders), tiles)
        torch.testing.assert_close(found, their_features(case.theirs, tiles), atol=1e-4, rtol=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (base.folder, tmp_path / "merged"))
    assert before.keys() == after.keys()


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("part", [None, "projector", "all"])
def test_the_tower_is_frozen_unless_asked_for_also_in_peft(written, family, part, tmp_path):
    case = written(family)
    adapter = jl.init_adapter(case.model, jl.LoraConfig(target_modules=["q_proj", "down_proj"], adapt_vision=part))
    parts = {None: set(), "projector": {"projector"}, "all": {"projector", "tower"}}[part]
    assert {target.site.vision for target in adapter.targets} == {None, *parts} and adapter.adapts_tower == bool(part)
    jl.save_adapter(adapter, tmp_path)
    assert "adapt_vision" not in json.loads((tmp_path / "adapter_config.json").read_text())
    assert sorted(reference.trainable(reference.load_reference(case.folder, tmp_path))) == sorted(adapter.tensors())
    assert jl.load_adapter(tmp_path, case.model).targets == adapter.targets


@pytest.mark.parametrize(
    ("config", "adapted"),
    [
        ({"target_modules": "all-linear", "exclude_modules": ["fc1"]}, ""),
        ({"target_modules": r".*q_proj"}, ""),
        ({"target_modules": ["q_proj", "fc1"]}, "fc1"),
        ({"target_modules": r".*fc\d"}, "fc1 fc2"),
        ({"target_modules": r".*(vision|text).*q_proj"}, "q_proj"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp", "connector"]}, "proj"),
        ({"adapt_vision": "all", "exclude_modules": ".*vision.*_proj"}, "fc1 fc2 proj"),
        ({"adapt_vision": "targets"}, "q_proj v_proj"),
    ],
)
def test_a_name_means_the_tower_if_it_can_mean_nothing_else(written, config, adapted):
    adapter = jl.init_adapter(written("idefics3").model, jl.LoraConfig(**config))
    assert [each.site.name.rpartition(".")[2] for each in adapter.targets if each.site.vision] == adapted.split()


@pytest.mark.parametrize("form", ["names", "regex"])
def test_an_adapter_with_the_paths_of_transformers_4_loads_whole(written, tuned, form, tmp_path):
    def old(key):
        key = key.replace("model.model.language_model", "model.language_model.model")
        return re.sub(r"model\.(vision_tower|multi_modal)", r"\1", key).replace("tower.", "tower.vision_model.")

    case = tuned("gemma3")
    tensors = load_file(case.folder / "adapter_model.safetensors")
    save_file({old(key): x for key, x in tensors.items()}, tmp_path / "adapter_model.safetensors")
    paths = [old(key).removeprefix("base_model.model.").split(".lora_A")[0] for key in tensors if "lora_A" in key]
    names = [path.removeprefix("vision_tower.") for path in paths]
    values = json.loads((case.folder / "adapter_config.json").read_text())
    values["target_modules"] = names if form == "names" else "|".join(paths)
    (tmp_path / "adapter_config.json").write_text(json.dumps(values))
    np.testing.assert_equal(jl.load_adapter(tmp_path, written("gemma3").model).tensors(), case.adapter.tensors())


def test_adapters_with_and_without_a_tower_combine_and_merge(written, tuned, tmp_path):
    model, case = written("qwen3_vl").model, tuned("qwen3_vl")
    combined = jl.combine_adapters([trained_adapter(model), case.adapter, case.adapter], weights=[1, 0.25, 0.75])
    merged = jl.merge(model, combined)
    assert_same_features(merged, None, case.theirs)
    assert merged.tower_fingerprint != model.tower_fingerprint
    jl.save_model(merged, tmp_path)
    assert jl.load_model(tmp_path).tower_fingerprint == merged.tower_fingerprint


def test_the_tower_is_read_once_and_only_when_needed(written, tuned, tmp_path):
    shutil.copytree(written("qwen2_5_vl").folder, tmp_path, dirs_exist_ok=True)
    model, late = jl.load_model(tmp_path), jl.load_model(tmp_path)
    jax.eval_shape(lambda *both: jl.forward(both[0], [5, 6], adapter=both[1]), model, tuned("qwen2_5_vl").adapter)
    assert not any("visual" in name for name in model.weights)
    with pytest.raises(jl.InputError, match="not loaded"):
        encode_images(model, {}, patches_of(model.config.vision))
    whole = model.with_tower()
    with pytest.raises(jl.InputError, match="bound to the model without"):
        encode_images(whole, bind(model, tuned("qwen2_5_vl").adapter), patches_of(model.config.vision))
    assert whole.with_tower() is whole and whole.fingerprint == late.fingerprint
    assert jl.load_model(tmp_path, vision=True).tower_fingerprint == whole.tower_fingerprint

    tensors = load_file(tmp_path / "model.safetensors")
    save_file({key: x for key, x in tensors.items() if "ln_q" not in key}, tmp_path / "model.safetensors")
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (whole, model.with_tower())), strict=True))
    with pytest.raises(jl.InputError, match=r"ln_q\.weight: missing"):
        jl.load_model(tmp_path).with_tower()
    save_file({key: x + 1 for key, x in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(jl.InputError, match="changed after loading"):
        late.with_tower()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "quick_gelu"}, "hidden_act"),
        ({"in_channels": 1}, "in_channels is 1"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "only the rope_type axial"),
        ({"deepstack_visual_indexes": [1, 7]}, "deepstack_visual_indexes"),
        (None, "vision_config is None"),
    ],
)
def test_a_tower_that_is_not_implemented_is_refused_only_when_it_is_needed(written, change, message, tmp_path):
    case = written("qwen3_vl")
    shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True)
    values = json.loads((tmp_path / "config.json").read_text())
    values["vision_config"] = change and values["vision_config"] | change
    (tmp_path / "config.json").write_text(json.dumps(values))
    model = jl.load_model(tmp_path)
    assert model.config.vision is None and model.fingerprint == case.model.fingerprint
    for use in (model.with_tower, lambda: jl.init_adapter(model, jl.LoraConfig(adapt_vision="all"))):
        with pytest.raises(jl.InputError, match=f"cannot read images.*{message}"):
            use()


def test_beside_a_quantised_sharded_base_the_tower_is_whole_as_its_outline_says(written, tuned):
    case, options = written("gemma4"), {"dtype": None, "quantize": "nf4", "revision": None}
    model = jl.load_model(case.folder, **options, shard=True, devices=2, vision=True)
    outline = outline_model(case.folder, jax.devices()[0], **options, mesh=model.mesh).with_tower()
    assert model.quantized_with == "nf4" and model.tower_fingerprint == case.model.tower_fingerprint
    for real, planned in zip(*map(jax.tree.leaves, (model, outline)), strict=True):
        assert (real.shape, real.dtype, real.sharding) == (planned.shape, planned.dtype, planned.sharding)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(model.tower_only())} == {1}
    assert_same_features(jl.merge(model, tuned("gemma4").adapter).tower_only(), None, tuned("gemma4").theirs)


@pytest.mark.parametrize(("family", "scheme"), [("idefics3", "load_in_4bit"), ("gemma3", "load_in_8bit")])
def test_a_tower_that_the_files_hold_quantised_is_expanded_and_merged(family, scheme, tmp_path):
    config = vision.FAMILIES[family]["config"]  # On a CPU, bitsandbytes expands a matrix of width 16 wrongly.
    wider = config["vision_config"] | {"hidden_size": 64, "intermediate_size": 64}
    reference.write_reference(tmp_path / "plain", family, **config | {"vision_config": wider})
    expanded = with_bitsandbytes(tmp_path / "plain", tmp_path / "base", **{scheme: True})
    stored = load_file(tmp_path / "base/model.safetensors")
    assert any("vision" in key and x.dtype.kind in "iu" for key, x in stored.items())
    model = jl.load_model(tmp_path / "base")
    assert_same_features(model, None, expanded)
    adapter = trained_adapter(model, adapt_vision="projector")
    save_merged(model, adapter, tmp_path / "merged")
    assert_same_features(model, adapter, reference.load_reference(tmp_path / "merged"))


def test_a_tower_whose_heads_cudnn_cannot_take_gets_portable_attention(written, monkeypatch):
    model = written("gemma4").model.replace(kernels=gpu.GpuKernels(attention="cudnn"))
    monkeypatch.setattr(gpu, "_capability", lambda device: 9.0)
    assert model.tower_only().kernels.unfused == (model.config.vision.encoder.heads,)


def test_in_float16_the_residual_stream_may_outgrow_that_type(tmp_path):
    theirs = vision.write_checkpoint(tmp_path, "idefics3")
    with torch.no_grad():
        theirs.model.vision_model.encoder.layers[0].mlp.fc2.weight.mul_(3e4)
        theirs.model.vision_model.encoder.layers[0].mlp.fc1.weight.mul_(10)
    theirs.save_pretrained(tmp_path)
    assert_same_features(jl.load_model(tmp_path, dtype="float16"), None, theirs, 1e-2)


def test_every_kernel_and_remat_gives_the_same_gradients_and_dropout_follows_its_key(written):
    model = written("idefics3").model.with_tower()
    adapter, patches = trained_adapter(model, adapt_vision="all"), patches_of(model.config.vision)

    @reference.quick_jit
    @jax.grad
    def gradients(adapter, model, key):
        return jax.numpy.sin(encode_images(model, bind(model, adapter), patches, dropout=0.3, key=key)).sum()

    other = model.replace(kernels=Kernels(), remat="none")
    first, same, second = (
        in_tower(gradients(adapter, own, jax.random.key(seed)).tensors())
        for own, seed in ((model, 0), (other, 0), (model, 1))
    )
    reference.assert_same_tensors(same, first)
    assert not any(np.allclose(first[name], second[name]) for name in first)


def test_a_long_tile_is_attended_to_in_runs():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1201, 2, 4))
    weights = np.exp(np.einsum("rqhd,rkhd->rhqk", q, k))
    expected = np.einsum("rhqk,rkhd->rqhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(reference.quick_jit(CpuKernels().attend_to_all)(q, k, v), expected, atol=1e-5)
