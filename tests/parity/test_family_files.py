"""Experts' and multimodal adapters, and checkpoints that are already quantised, against PEFT and bitsandbytes."""

import json

import numpy as np
import pytest

pytest.importorskip("peft")

import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxlora as jl
from tests import families
from tests.parity import reference

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 12))
forward = reference.quick_jit(lambda model, adapter=None: jl.forward(model, TOKENS, adapter=adapter))


def write(folder, family, **changes):
    return reference.write_reference(folder, family, **families.FAMILIES[family] | changes)


def edit(folder, change, **config):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}),
        (
            "gemma4",
            {"target_parameters": ["0.experts.gate_up_proj"], "target_modules": [], "modules_to_save": ["router.proj"]},
        ),
        ("qwen3_moe", {"target_modules": ["down_proj", "gate"], "use_rslora": True, "rank_pattern": {"weight": 2}}),
        ("mixtral", {"target_modules": ["w1", "w3", "q_proj"]}),
        ("qwen3_5_moe", {"target_modules": ["down_proj"], "target_parameters": ["experts.down_proj", "gate.weight"]}),
        ("gpt2", {"modules_to_save": ["mlp.c_fc", "ln_f"], "use_dora": True}),
        ("gpt_neox", {"target_modules": ["embed_in", "lm_head"]}),
    ],
)
def test_adapters_go_both_ways_with_the_same_gradients(tmp_path, family, config):
    tuned = reference.write_peft_adapter(write(tmp_path / "base", family), tmp_path / "theirs", r=3, **config)
    model = jl.load_model(tmp_path / "base")
    adapter, new = jl.load_adapter(tmp_path / "theirs", model), jl.init_adapter(model, jl.LoraConfig(r=3, **config))
    assert new.targets == adapter.targets
    gradients = reference.loss_and_gradients(adapter, model, reference.forest(TOKENS.tolist(), [1, 1]))[1]
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, reference.summed_loss(tuned, TOKENS)))

    jl.save_adapter(new.replace(weights=adapter.weights), tmp_path / "ours")
    jl.save_model(reference.quick_jit(jl.merge)(model, adapter), tmp_path / "merged")
    for folders in ((tmp_path / "base", tmp_path / "ours"), (tmp_path / "merged",)):
        found = reference.logits(reference.load_reference(*folders), TOKENS)
        np.testing.assert_allclose(found, reference.logits(tuned, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [{"target_modules": r".*\.1\..*(q_proj|w2)"}, {"target_modules": ["q_proj", "w2"], "layers_to_transform": 1}],
)
def test_experts_are_adapted_only_in_the_layers_asked_for_also_in_peft(tmp_path, config):
    write(tmp_path / "base", "mixtral")
    adapter = jl.init_adapter(jl.load_model(tmp_path / "base"), jl.LoraConfig(**config))
    jl.save_adapter(adapter, tmp_path / "adapter")
    theirs = reference.trainable(reference.load_reference(tmp_path / "base", tmp_path / "adapter"))
    assert sorted(theirs) == sorted(adapter.tensors()) and len(theirs) == 4 and all(".1." in key for key in theirs)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4"])
def test_an_adapter_for_the_text_model_alone_or_with_a_tower_loads_on_the_whole_checkpoint(tmp_path, caplog, family):
    whole = write(tmp_path / "base", family)
    text = reference.load_reference(tmp_path / "base", kind=transformers.AutoModelForCausalLM)
    model = jl.load_model(tmp_path / "base")
    for name, base in {"text": text, "whole": whole}.items():
        tuned = reference.write_peft_adapter(base, tmp_path / name, target_modules="all-linear")
        found = forward(model, jl.load_adapter(tmp_path / name, model))
        np.testing.assert_allclose(found, reference.logits(tuned, TOKENS), atol=1e-4)
        assert ("a tower that jaxlora does not run" in caplog.text) == ((name, family) == ("whole", "qwen4"))


def test_a_multimodal_config_that_is_silent_about_tying_follows_its_files(tmp_path):
    theirs = write(tmp_path, "mistral3")
    values = json.loads((tmp_path / "config.json").read_text())
    del values["tie_word_embeddings"], values["text_config"]["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(values))
    np.testing.assert_allclose(forward(jl.load_model(tmp_path)), reference.logits(theirs, TOKENS), atol=1e-4)


def test_qwen2_5_vl_is_read_and_written_with_its_published_flat_config(tmp_path):
    theirs = write(tmp_path / "base", "qwen2_5_vl")
    values = json.loads((tmp_path / "base/config.json").read_text())
    values = values.pop("text_config") | values | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    values["rope_theta"] = values.pop("rope_parameters")["rope_theta"]
    (tmp_path / "base/config.json").write_text(json.dumps(values))
    model = jl.load_model(tmp_path / "base")
    jl.save_model(model, tmp_path / "saved")
    for found in (forward(model), reference.logits(reference.load_reference(tmp_path / "saved"), TOKENS)):
        np.testing.assert_allclose(found, reference.logits(theirs, TOKENS), atol=1e-4)
    edit(tmp_path / "base", lambda tensors: tensors | {"model.layers.2.mlp.up_proj.weight": torch.zeros(1)})
    with pytest.raises(jl.InputError, match=r"layers\.2\.mlp\.up_proj\.weight: not part of this architecture"):
        jl.load_model(tmp_path / "base")


def test_experts_are_read_from_one_tensor_as_from_one_for_each(tmp_path):
    write(tmp_path / "apart", "qwen3_5_moe").save_pretrained(tmp_path / "fused", save_original_format=False)
    apart, fused = (load_file(tmp_path / name / "model.safetensors") for name in ("apart", "fused"))
    assert len(apart) > len(fused)
    assert jl.load_model(tmp_path / "apart").fingerprint == jl.load_model(tmp_path / "fused").fingerprint


def test_a_routers_bias_is_saved_unrounded_and_the_layer_for_further_tokens_is_left_out(tmp_path):
    write(tmp_path, "glm4_moe_lite")
    edit(tmp_path, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.zeros(32, 64)})
    jl.save_model(jl.load_model(tmp_path, dtype="bfloat16"), tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "saved"))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)


def test_ngrams_that_the_files_hash_in_another_way_than_the_config_are_refused(tmp_path):
    write(tmp_path, "qwen4_moe")
    edit(tmp_path, lambda tensors: {name: x + name.endswith("multipliers") for name, x in tensors.items()})
    with pytest.raises(jl.InputError, match=r"layer_multipliers: \[.*but the config gives"):
        jl.load_model(tmp_path)


def test_short_sequences_use_the_short_rope_beside_a_long_one(tmp_path):
    theirs, sequences = write(tmp_path, "phi3"), [TOKENS[0].tolist(), TOKENS[1, :8].tolist()]
    model = jl.load_model(tmp_path)
    loss = reference.loss_and_gradients(jl.init_adapter(model), model, reference.forest(sequences, [1, 1]))[0]
    assert loss == pytest.approx(reference.summed_loss(theirs, sequences).item(), rel=1e-5)


def test_mxfp4_experts_stay_in_four_bits_and_match_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs, random = write(tmp_path, "gpt_oss", intermediate_size=64), torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape, options = (count, outputs, inputs // 32), {"dtype": torch.uint8, "generator": random}
            blocks, scales = torch.randint(256, (*shape, 16), **options), torch.randint(121, 125, shape, **options)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            theirs.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    edit(tmp_path, pack, quantization_config={"quant_method": "mxfp4"})
    expected = reference.logits(theirs, TOKENS)
    for options in ({}, {"shard": True, "devices": 3}):
        model = jl.load_model(tmp_path, **options)
        assert model.quantization == "mxfp4"
        np.testing.assert_allclose(forward(model), expected, atol=1e-4)
    jl.save_model(jl.load_model(tmp_path), tmp_path / "saved")
    np.testing.assert_allclose(
        reference.logits(reference.load_reference(tmp_path / "saved"), TOKENS), expected, atol=1e-5
    )


def quantize_with_bitsandbytes(source, folder, **options):
    """Have transformers and bitsandbytes write the model in NF4. Returns it with its weights expanded by them."""
    functional = pytest.importorskip("bitsandbytes.functional")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    quantized = reference.load_reference(source, quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder)
    expanded = reference.load_reference(source)
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            # As one row, because its kernel for a CPU misreads a block that spans two.
            shape, weight.quant_state.shape = (
                weight.quant_state.shape,
                torch.Size([1, weight.quant_state.shape.numel()]),
            )
            values = functional.dequantize_4bit(weight.data, weight.quant_state).float().reshape(shape)
            expanded.get_parameter(name).data = values.T if expanded.config.model_type == "gpt2" else values
    return expanded


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("gpt2", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16}),
        ("gemma3", {"bnb_4bit_use_double_quant": True}),
        ("qwen2", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
    ],
    ids=["plain", "double and transposed", "towers", "some layers left out"],
)
def test_a_checkpoint_from_bitsandbytes_has_the_weights_that_it_expands_to(tmp_path, family, options):
    # More than one run of scales in the double quantisation, and blocks that span rows.
    write(tmp_path / "base", family, **{"n_inner": 600} if family == "gpt2" else {})
    expected = quantize_with_bitsandbytes(tmp_path / "base", tmp_path / "nf4", **options)
    model = jl.load_model(tmp_path / "nf4")
    assert model.quantization == "nf4"
    np.testing.assert_allclose(forward(model), reference.logits(expected, TOKENS), atol=1e-4)
    jl.save_model(model, tmp_path / "saved")
    torch.testing.assert_close(reference.load_reference(tmp_path / "saved").state_dict(), expected.state_dict())


def test_a_damaged_or_requantised_bitsandbytes_checkpoint_is_refused_by_name(tmp_path):
    write(tmp_path / "base", "qwen2")
    quantize_with_bitsandbytes(tmp_path / "base", tmp_path)
    key = "model.layers.1.mlp.up_proj.weight.absmax"
    with pytest.raises(jl.InputError, match="already quantised to NF4"):
        jl.load_model(tmp_path, quantize="int8")
    edit(tmp_path, lambda tensors: tensors | {key: tensors[key][:-1].clone()})
    with pytest.raises(jl.InputError, match=r"up_proj\.weight is not a whole NF4 matrix"):
        jl.load_model(tmp_path)
    edit(tmp_path, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != key})
    with pytest.raises(jl.InputError, match=f"{key}: missing"):
        jl.load_model(tmp_path)


def test_long_rope_treats_each_sequence_by_its_own_length(tmp_path):
    theirs = reference.write_reference(tmp_path, "phi3", **families.FAMILIES["phi3"])
    model = jl.load_model(tmp_path)
    edge, text = model.config.long_after, np.random.default_rng(0).integers(0, 96, 99).tolist()
    prompts = [text[:length] for length in (edge - 3, edge, edge + 2)]
    for prompt, answer in zip(prompts, jl.generate(model, None, prompts, max_new_tokens=7, batch_size=2), strict=True):
        assert [reference.logits(theirs, [prompt + answer[:n]])[0, -1].argmax() for n in range(7)] == answer

    sequences = [text[: edge - 3], text[: edge + 7]]
    data = jl.load_data([{"input_ids": tokens} for tokens in sequences], None)
    expected = reference.summed_loss(theirs, sequences).item() / data.n_labels
    assert jl.evaluate(model, data, devices=1)["loss"] == pytest.approx(expected, rel=1e-5)
