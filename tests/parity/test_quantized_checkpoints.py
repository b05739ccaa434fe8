"""Checkpoints in FP8, in bitsandbytes' int8, and with some layers left unquantised, against transformers."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

pytest.importorskip("peft")

import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxlora as jl
from jaxlora.device_memory import bytes_of
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.kernels.weights import Mixed, dense
from jaxlora.models.loading import outline_model
from jaxlora.models.saving import save_merged
from jaxlora.models.tensors import Checkpoint
from tests import families
from tests.parity import reference
from tests.tiny import trained_adapter

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 12))
forward = reference.quick_jit(lambda model, adapter=None: jl.forward(model, TOKENS, adapter=adapter))
SIZES = {"qwen3_moe": {"moe_intermediate_size": 16, "num_hidden_layers": 3}}


def write(folder, family, **changes):
    return reference.write_reference(folder, family, **families.FAMILIES[family] | SIZES.get(family, {}) | changes)


def edit(folder, change, **config):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def in_blocks(weight, block):
    """FP8 codes [..., out, in], and a scale for each block. The last block of an axis may be cut short."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape[-2:], strict=True))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (peaks / 448).bfloat16().float()
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : weight.shape[-2], :]
    return (weight / spread[..., : weight.shape[-1]]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def to_fp8(folder, config, block, suffix="_scale_inv", skip="$^", shape=None, beside=None):
    def change(tensors):
        for name in [
            name for name in tensors if re.search(r"proj(_\w+)?(\.weight)?$", name) and not re.search(skip, name)
        ]:
            tensors[name], scales = in_blocks(tensors[name], block)
            tensors[name + suffix] = (
                scales if shape is None else scales.reshape(shape).to(torch.float32 if shape else torch.bfloat16)
            )
            tensors |= {name.removesuffix("weight") + beside: torch.ones(shape)} if beside else {}
        return tensors

    edit(folder, change, quantization_config=config)


def fine_grained(block, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block, **more}


def compressed(ignore=(), **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True, **weights}}
    settings = {"format": "float-quantized", "quantization_status": "compressed", "ignore": ["lm_head", *ignore]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


_TOWERS = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
FORMS = {
    "Qwen's blocks": ("qwen3", fine_grained([8, 16]), (8, 16), {}),
    "experts, and a layer left out": (
        "qwen3_moe",
        fine_grained([8, 8], modules_to_not_convert=["lm_head", "model.layers.2"]),
        (8, 8),
        {"skip": r"layers\.2\."},
    ),
    "Mistral's tensor scales": (
        "mistral3",
        fine_grained(None, activation_scheme="static", modules_to_not_convert=_TOWERS),
        (None, None),
        {"skip": "vision", "shape": (), "beside": "activation_scale"},
    ),
    "DeepSeek's": ("deepseek_v3", fine_grained([2, 2]), (2, 2), {}),
    "Qwen3.5's experts": (
        "qwen3_5_moe",
        fine_grained(
            [2, 2], modules_to_not_convert=["lm_head", "model.visual", "in_proj_a", "in_proj_b", "shared_expert_gate"]
        ),
        (2, 2),
        {"skip": r"visual|in_proj_[ab]\."},
    ),
    "compressed rows": (
        "qwen3",
        compressed([r"re:.*\.0\.self_attn\..*"], strategy="channel"),
        (1, None),
        {"suffix": "_scale", "skip": r"\.0\.self_attn"},
    ),
    "compressed blocks": (
        "qwen3",
        compressed(strategy="block", block_structure=[8, 16]),
        (8, 16),
        {"suffix": "_scale"},
    ),
    "compressed tensors": (
        "qwen3",
        compressed(strategy="tensor"),
        (None, None),
        {"suffix": "_scale", "shape": (1,), "beside": "input_scale"},
    ),
}


def write_fp8(folder, name):
    """Returns what transformers makes of the files."""
    family, config, block, options = FORMS[name]
    write(folder, family)
    to_fp8(folder, config, block, **options)
    if name.startswith("compressed"):
        pytest.importorskip("compressed_tensors")
        return reference.load_reference(
            folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
        )
    return reference.load_reference(folder)


def assert_sized_truly(folder, model, quantize=None):
    """`plan` reads only the config."""
    outline = outline_model(folder, jax.devices()[0], dtype=None, quantize=quantize, revision=None)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), outline.weights) == jax.tree.map(
        lambda x: (x.shape, x.dtype), model.weights
    )


@pytest.mark.parametrize("name", FORMS)
def test_fp8_stays_in_eight_bits_matches_transformers_and_is_saved_expanded(tmp_path, name):
    theirs = write_fp8(tmp_path, name)
    model = jl.load_model(tmp_path)
    assert (model.quantization, model.quantized_with) == ("fp8", None)
    assert_sized_truly(tmp_path, model)
    np.testing.assert_allclose(forward(model), reference.logits(theirs, TOKENS), atol=1e-4)
    jl.save_model(model, tmp_path / "saved")
    saved, expected = reference.load_reference(tmp_path / "saved").state_dict(), theirs.state_dict()
    torch.testing.assert_close(saved, {key: expected[key] for key in saved})


def test_fp8_blocks_that_are_cut_short_and_fused_experts_expand_to_codes_times_scales(tmp_path):
    """transformers reads such blocks only on a GPU."""
    write(tmp_path, "gemma4")
    to_fp8(tmp_path, fine_grained([20, 20]), (20, 20), skip="router|vision")
    files, model = load_file(tmp_path / "model.safetensors"), jl.load_model(tmp_path)
    for name in ("mlp.down_proj.weight", "experts.gate_up_proj"):
        key = f"model.language_model.layers.0.{name}"
        codes, scales = files[key].float().numpy(), files[f"{key}_scale_inv"].numpy()
        expected = codes * np.kron(scales, np.ones((20, 20), np.float32))[..., : codes.shape[-2], : codes.shape[-1]]
        held = model.weights[f"model.language_model.layers.*.{name.removesuffix('.weight')}"]["weight"]
        assert held.scheme == "fp8"
        np.testing.assert_array_equal(np.asarray(held.expand())[0], expected.reshape(-1, codes.shape[-1]))


def test_latent_attention_decodes_from_fp8(tmp_path):
    expected = reference.logits(write_fp8(tmp_path, "DeepSeek's"), TOKENS)
    _, cache = jl.prefill(jl.load_model(tmp_path), TOKENS[:, :-1])
    np.testing.assert_allclose(jl.decode_step(cache, TOKENS[:, -1])[0], expected[:, -1], atol=1e-4)


@pytest.mark.parametrize("family", ["qwen4_moe", "gpt_oss", "gemma3"])
def test_an_index_is_checked_without_its_shards(tmp_path, family):
    write(tmp_path, family).save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    for shard in (tmp_path / "sharded").glob("*.safetensors"):
        shard.unlink()
    config = jl.load_model(tmp_path).config
    assert (
        Checkpoint(tmp_path / "sharded", config, from_index=True).pieces.keys()
        == Checkpoint(tmp_path, config).pieces.keys()
    )


def test_a_tower_in_fp8_is_saved_expanded(tmp_path):
    write(tmp_path, "mistral3")
    to_fp8(tmp_path, fine_grained(None), (None, None), shape=(), beside="activation_scale")
    jl.save_model(jl.load_model(tmp_path), tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "saved"))
    assert set(after) == {key for key in before if "_scale" not in key}
    key = next(key for key in after if "vision" in key and key.endswith("q_proj.weight"))
    torch.testing.assert_close(after[key], before[key].float() * before[f"{key}_scale_inv"].float())


def test_fp8_can_be_quantised_further_to_nf4(tmp_path):
    write_fp8(tmp_path, "experts, and a layer left out")
    jl.save_model(jl.load_model(tmp_path), tmp_path / "expanded")
    model = jl.load_model(tmp_path, quantize="nf4")
    assert model.quantized_with == "nf4"
    assert model.fingerprint == jl.load_model(tmp_path / "expanded", quantize="nf4").fingerprint
    assert_sized_truly(tmp_path, model, "nf4")
    with pytest.raises(jl.InputError, match="already quantised to FP8"):
        jl.load_model(tmp_path, quantize="int8")


def test_a_mixed_fp8_model_trains_decodes_and_shards_as_transformers_computes_it(tmp_path):
    base = tmp_path / "base"
    write_fp8(base, "experts, and a layer left out")
    model = jl.load_model(base)
    assert isinstance(model.weights["model.layers.*2.mlp.experts.down_proj"]["weight"], Mixed)
    jl.save_model(model, tmp_path / "expanded")
    expanded = reference.load_reference(tmp_path / "expanded")
    tuned = reference.write_peft_adapter(expanded, tmp_path / "adapter", r=2, target_modules="all-linear")
    adapter, expected = jl.load_adapter(tmp_path / "adapter", model), reference.logits(tuned, TOKENS)
    _, gradients = reference.loss_and_gradients(adapter, model, reference.forest(TOKENS.tolist(), [1, 1]))
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, reference.summed_loss(tuned, TOKENS)))

    for kernels in (model.kernels, GpuKernels()):
        _, cache = jl.prefill(dataclasses.replace(model, kernels=kernels), TOKENS[:1, :-1], adapter=adapter)
        np.testing.assert_allclose(jl.decode_step(cache, TOKENS[:1, -1])[0], expected[:1, -1], atol=1e-4)

    sharded = jl.load_model(base, shard=True, devices=2)
    assert sharded.fingerprint == model.fingerprint
    np.testing.assert_allclose(forward(sharded, adapter), expected, atol=1e-4)
    data = jl.load_data([{"input_ids": row} for row in TOKENS.tolist()], None)
    loss = reference.summed_loss(tuned, TOKENS).item() / data.n_labels
    assert jl.evaluate(sharded, data, adapter=adapter)["loss"] == pytest.approx(loss, rel=1e-5)


def with_bitsandbytes(source, folder, **options):
    """Have transformers and bitsandbytes write the model. Returns it with its weights expanded by them."""
    functional = pytest.importorskip("bitsandbytes.functional")
    config = transformers.BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options)
    quantized = reference.load_reference(source, quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder)
    expanded = reference.load_reference(source)
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            values = functional.dequantize_4bit(weight.data, weight.quant_state).float()
        elif weight.dtype == torch.int8:
            values = functional.int8_vectorwise_dequant(weight.data, weight.SCB).float()
        else:
            continue
        expanded.get_parameter(name).data = values.T if expanded.config.model_type == "gpt2" else values
    return expanded


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma3"])
def test_int8_from_bitsandbytes_has_the_weights_that_it_expands_to(tmp_path, family):
    write(tmp_path / "base", family)
    expected = with_bitsandbytes(tmp_path / "base", tmp_path, load_in_8bit=True)
    model = jl.load_model(tmp_path)
    assert (model.quantization, model.quantized_with) == ("int8", None)
    assert_sized_truly(tmp_path, model)
    np.testing.assert_allclose(forward(model), reference.logits(expected, TOKENS), atol=1e-4)
    jl.save_model(model, tmp_path / "saved")
    torch.testing.assert_close(reference.load_reference(tmp_path / "saved").state_dict(), expected.state_dict())


def test_only_the_layer_that_nf4_left_out_is_expanded_and_dora_merges_into_it(tmp_path):
    write(tmp_path / "base", "qwen2", num_hidden_layers=3, hidden_size=64, intermediate_size=64)
    skipped = ["lm_head", "model.layers.1.mlp"]
    theirs = with_bitsandbytes(tmp_path / "base", tmp_path / "nf4", load_in_4bit=True, llm_int8_skip_modules=skipped)
    model, name = jl.load_model(tmp_path / "nf4"), "model.layers.*.mlp.up_proj"
    assert bytes_of(jax.tree.leaves(model.weights[name])) == 64 * 64 * (4 + 2 * 4.5 / 8)
    assert_sized_truly(tmp_path / "nf4", model)
    assert (model.quantized_with, jl.load_model(tmp_path / "nf4", quantize="nf4").quantized_with) == (None, "nf4")
    # Runs that began while such stacks were held expanded must still know their base.
    mixed = {key: own["weight"] for key, own in model.weights.items() if isinstance(own["weight"], Mixed)}
    expanded = model.with_modules({key: {"weight": dense(weight, np.float32)} for key, weight in mixed.items()})
    assert len(mixed) == 3 and model.fingerprint == expanded.fingerprint

    tuned = reference.write_peft_adapter(theirs, tmp_path / "dora", r=2, target_modules=["up_proj"], use_dora=True)
    adapter, expected = jl.load_adapter(tmp_path / "dora", model), reference.logits(tuned, TOKENS)
    save_merged(model, adapter, tmp_path / "streamed")
    jl.save_model(jl.merge(jl.load_model(tmp_path / "nf4", shard=True, devices=3), adapter), tmp_path / "sharded")
    for folder in ("streamed", "sharded"):
        found = reference.logits(reference.load_reference(tmp_path / folder), TOKENS)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_adapter_trained_on_fp8_loads_its_base_again(tmp_path):
    write_fp8(tmp_path / "base", "Qwen's blocks")
    model, data = jl.load_model(tmp_path / "base"), jl.load_data([{"input_ids": x} for x in TOKENS.tolist()], None)
    config = jl.TrainConfig(steps=3, batch_size=2, learning_rate=1e-2, devices=1)
    run = jl.train(model, trained_adapter(model), data, config)
    jl.save_adapter(run.adapter, tmp_path / "adapter")
    assert run.history[-1]["loss"] < run.history[0]["loss"]
    recorded = jl.lora.chat_format.read_format(tmp_path / "adapter")
    assert recorded is None or recorded.quantize is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed(type="int"), "compressed-tensors int8"),
        (compressed(num_bits=4), "compressed-tensors float4"),
        (fine_grained([8, 8], expert_dtype="fp4"), "expert_dtype fp4"),
        (fine_grained([8]), "two sizes"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes fp4"),
    ],
)
def test_other_methods_are_refused_from_the_config(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(jl.InputError, match=message):
        jl.load_model(tmp_path)


def test_damaged_fp8_is_refused_by_name(tmp_path):
    write_fp8(tmp_path, "Qwen's blocks")
    key = "model.layers.1.mlp.up_proj.weight"
    edit(tmp_path, lambda tensors: tensors | {f"{key}_scale_inv": torch.ones(5, 2)})
    with pytest.raises(jl.InputError, match=rf"{key} has shape \[48, 32\] and scales of shape \[5, 2\]"):
        jl.load_model(tmp_path)
    edit(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if name != f"{key}_scale_inv"})
    with pytest.raises(jl.InputError, match=f"{key}: type F8_E4M3"):
        jl.load_model(tmp_path)
