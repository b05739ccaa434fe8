"""RoPE kinds, config spellings and the defaults of absent keys, against what transformers makes of them."""

import copy
import json

import numpy as np
import pytest

pytest.importorskip("peft")

import torch
import transformers

import jaxlora as jl
from jaxlora.models.families import FAMILIES, read_config
from tests.parity import reference
from tests.tiny import CONFIG, write_model

TRAINED = {"original_max_position_embeddings": 128}
KINDS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | TRAINED,
    "yarn without a trained length": {"rope_type": "yarn", "factor": 4.0},
    "yarn without a factor": {"rope_type": "yarn", "factor": None} | TRAINED,
    "yarn with a gain": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.8} | TRAINED,
    "yarn with mscale": {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7} | TRAINED,
    "yarn with betas": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8, "beta_slow": 2, "truncate": False}
    | TRAINED,
}
SPELLINGS = {
    "new": lambda rope: {"rope_parameters": rope | {"rope_theta": 5e4}},
    "old": lambda rope: {"rope_theta": 5e4, "rope_scaling": rope},
    "oldest": lambda rope: {"rope_theta": 5e4, "rope_scaling": {k.removeprefix("rope_"): v for k, v in rope.items()}},
}
# transformers cannot do without these.
NEEDED = {"ministral": {"head_dim": 64}, "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16}}


def skeleton(values):
    """transformers' model for config.json's values, with no memory behind its weights."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(config)
        # This text model has no head of its own, so it takes the place of a Llama's.
        sizes = {"vocab_size": config.vocab_size, "hidden_size": config.hidden_size, "num_hidden_layers": 0}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        model.config, model.model = config, transformers.AutoModel.from_config(config)
        return model


def assert_same_rope(ours, theirs, layer_type=None):
    module = type(theirs.base_model.rotary_emb)(theirs.config)
    prefix = f"{layer_type}_" if layer_type else ""
    np.testing.assert_allclose(ours.frequencies, getattr(module, f"{prefix}inv_freq"), rtol=1e-6)
    assert ours.gain == pytest.approx(getattr(module, f"{prefix}attention_scaling"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rope_frequencies_and_gain(kind, spelling):
    values = CONFIG | {"head_dim": 64} | SPELLINGS[spelling](KINDS[kind])
    assert_same_rope(read_config(values, "config").rope, skeleton(values))


@pytest.mark.parametrize(
    "spelt",
    [
        {},
        {"rope_theta": 5e5, "rope_local_base_freq": 300.0, "rope_scaling": KINDS["linear"]},
        {
            "rope_parameters": {
                "full_attention": KINDS["yarn"] | {"rope_theta": 5e5},
                "sliding_attention": KINDS["linear"] | {"rope_theta": 300.0},
            }
        },
    ],
)
def test_gemma_has_a_rope_for_each_kind_of_layer(spelt):
    values = CONFIG | {"model_type": "gemma3_text", "sliding_window_pattern": 2} | spelt
    ours, theirs = read_config(values, "config"), skeleton(values)
    assert_same_rope(ours.rope, theirs, "full_attention")
    assert_same_rope(ours.windowed_rope, theirs, "sliding_attention")


@pytest.mark.parametrize(
    "values",
    [
        *({"model_type": family} | NEEDED.get(family, {}) for family in FAMILIES),
        {"model_type": "qwen4_moe_text", "ple_layer_ids": [2, 1], "eos_token_id": 5, "num_hidden_layers": 4},
        {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8},
        {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 2},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": None},
        {"model_type": "qwen3", "num_key_value_heads": None, "attention_bias": True},
        {"model_type": "gemma3_text", "sliding_window_pattern": 4, "tie_word_embeddings": False},
    ],
    ids=json.dumps,
)
def test_absent_and_null_keys_mean_what_they_do_in_transformers(values):
    ours, theirs = read_config(values, "config"), skeleton(values)
    shapes = {
        s.tensor_name(p, part): s.file_shape(part) for s in ours.stored_sites for p in s.paths for part in s.parts
    }
    assert shapes == {name: tuple(tensor.shape) for name, tensor in reference.weights(theirs)}
    attentions = {each.layer_idx: each for each in theirs.modules() if type(each).__name__.endswith("Attention")}
    everywhere = getattr(theirs.config, "sliding_window", None)
    for layer, attention in attentions.items():
        assert ours.windows[layer] == getattr(attention, "sliding_window", everywhere)
        assert ours.blocks[layer].mixer.scale == attention.scaling
        assert (layer not in ours.unrotated) == bool(getattr(attention, "use_rope", True))
    assert [ours.rms_norm_eps] == [value for key, value in theirs.config.to_dict().items() if "norm_eps" in key]
    assert ours.max_position_embeddings == theirs.config.max_position_embeddings
    assert ours.router_aux_loss_coef == getattr(theirs.config, "router_aux_loss_coef", None)
    embedding = theirs.get_input_embeddings()
    assert ours.pad_token_id == embedding.padding_idx
    by_type = "full_attention" in (getattr(theirs.config, "rope_parameters", None) or {})
    if ours.rope:
        assert_same_rope(ours.rope, theirs, "full_attention" if by_type else None)
    if by_type:
        assert_same_rope(ours.windowed_rope, theirs, "sliding_attention")


def test_each_layer_hashes_its_ngrams_as_in_transformers():
    values = CONFIG | {"model_type": "qwen4_moe_text", "ple_layer_ids": [2, 1], "eos_token_id": 5, "seed": 7}
    values |= {"ngram_vocab_size_base": 50, "num_experts": 10, "moe_intermediate_size": 4, "linear_num_key_heads": 1}
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    expected = {name: tuple(tensor.tolist()) for name, tensor in theirs.named_buffers() if ".ple." in name}
    assert len(expected) == 6 and read_config(values, "config").constants == expected


@pytest.mark.parametrize(("kind", "activation"), [("llama3", "gelu"), ("yarn", "gelu_new"), ("linear", "relu")])
def test_logits_past_the_trained_length_with_an_old_config(tmp_path, kind, activation):
    write_model(tmp_path, hidden_act=activation, torch_dtype="float32", **SPELLINGS["oldest"](KINDS[kind]))
    tokens = np.random.default_rng(0).integers(0, 96, (1, 160))
    expected = reference.logits(reference.load_reference(tmp_path), tokens)
    np.testing.assert_allclose(jl.forward(jl.load_model(tmp_path), tokens), expected, atol=1e-4)
