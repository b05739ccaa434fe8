"""What holds for models that are built from blocks, whatever their family."""

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.lora.adapter import outline_adapter
from jaxlora.models.layers.ngrams import hashed
from jaxlora.models.loading import outline_model
from jaxlora.models.schedule import cycles_of
from tests.objectives import packed
from tests.tiny import tiny_model, trained_adapter, write_model

DELTA = {"model_type": "qwen3_5_text", "head_dim": 8, "full_attention_interval": 2, "linear_num_key_heads": 1}
DELTA |= {"linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 16}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
INDEXED = DELTA | {"model_type": "qwen4_text", "hc_count": 2, "hc_lowrank": 4, "indexer_head_dim": 8}
INDEXED |= {"indexer_budget": 8}


def gradient_program(folder, length=16, **config):
    model = outline_model(write_model(folder, **config), jax.devices()[0], dtype=None, quantize=None, revision=None)
    gradient = jax.jit(jax.grad(lambda adapter, model, ids: jl.forward(model, ids, adapter=adapter).sum()))
    lora = jl.LoraConfig(r=4, target_modules=["q_proj"])
    return gradient.lower(outline_adapter(model, lora), model, np.zeros((1, length), np.int32))


def test_any_pattern_of_layers_is_cut_into_groups_that_give_it_back():
    random = np.random.default_rng(0)
    for _ in range(200):
        kinds = [
            *random.integers(3, size=random.integers(4)),
            *list(random.integers(3, size=4)) * random.integers(1, 5),
        ]
        found = [kind for runs, repeats in cycles_of(kinds) for kind, count in runs * repeats for _ in range(count)]
        assert found == kinds


@pytest.mark.parametrize("config", [DELTA, EXPERTS | {"decoder_sparse_step": 2}], ids=["hybrid", "experts"])
def test_the_program_does_not_grow_with_depth(tmp_path, config):
    sizes = [gradient_program(tmp_path, **config, num_hidden_layers=depth).as_text().count("\n") for depth in (4, 24)]
    assert sizes[0] == sizes[1]


def test_working_memory_follows_the_experts_that_are_used_and_not_how_many_there_are(tmp_path):
    def scratch(count, chosen):
        config = EXPERTS | {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": 256}
        return gradient_program(tmp_path, 1024, **config).compile().memory_analysis().temp_size_in_bytes

    few = scratch(4, 2)
    assert scratch(32, 2) < 1.3 * few and scratch(32, 16) > 4 * few


@pytest.mark.parametrize("config", [DELTA, EXPERTS], ids=["hybrid", "experts"])
def test_padding_and_shared_prefixes_change_nothing(config):
    model, objective = tiny_model(**config), jl.objectives.DPO()
    adapter, records = trained_adapter(model), packed.pairs()
    loss, gradient, _ = packed.measure(objective, model, adapter, records, layout=jl.Layout(row_length=256))
    apart = packed.measure(objective, model, adapter, records, layout=jl.Layout(row_length=64, share_prefixes=False))
    assert loss == pytest.approx(apart[0], rel=1e-5)
    packed.assert_close(gradient, apart[1])


@pytest.mark.parametrize("config", [DELTA, EXPERTS], ids=["hybrid", "experts"])
def test_each_row_of_a_batch_generates_with_its_own_adapter_as_it_would_alone(config):
    model, prompts = tiny_model(**config), [[5, 6, 7], [9] * 40, [5, 6, 7], [11, 3]]
    adapters = [trained_adapter(model), None, trained_adapter(model, 1, r=2), trained_adapter(model)]
    together = jl.generate(model, None, prompts, adapter=adapters, max_new_tokens=6)
    assert together[0] != together[2]
    for prompt, adapter, answer in zip(prompts, adapters, together, strict=True):
        logits = jl.forward(model, np.pad(prompt + answer, (0, 42 - len(prompt))), adapter=adapter)
        assert logits.argmax(-1)[len(prompt) - 1 : len(prompt) + 5].tolist() == answer


def test_hashes_of_ngrams_are_those_of_64_bit_integers():
    random, primes = np.random.default_rng(0), (2, 20_000_003, 67_108_879, 134_217_689)
    multipliers = random.integers(2**63 // 248320, size=3)
    tokens = random.integers(2 * 248320, size=(200, 3))  # Those that were added to the vocabulary overflow.
    expected = np.bitwise_xor.accumulate(tokens * multipliers, 1)[:, [1, 1, 2, 2]] % primes
    found = jax.jit(hashed, static_argnums=(1, 2))(tokens, tuple(multipliers.tolist()), primes)
    np.testing.assert_array_equal(found, expected)


def test_adapters_on_experts_combine_exactly():
    model = tiny_model(**EXPERTS)
    one, other = trained_adapter(model), trained_adapter(model, 1, target_modules=None, target_parameters=["down_proj"])
    tokens = np.arange(48)
    expected = jl.forward(jl.merge(model, one), tokens, adapter=other)
    np.testing.assert_allclose(
        jl.forward(model, tokens, adapter=jl.combine_adapters([one, other])), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (EXPERTS, {"target_modules": ["up_proj"]}, "fused into gate_up_proj. Name gate_proj and up_proj"),
        (EXPERTS, {"target_modules": "all-linear", "lora_dropout": 0.1}, "neither lora_dropout nor use_dora"),
        (EXPERTS, {"target_modules": ["gate_up_proj"]}, "Put 'mlp.experts.gate_up_proj' in target_parameters"),
        (EXPERTS, {"target_parameters": ["mlp.gate"]}, "matches no matrix. Did you mean 'mlp.gate.weight'"),
        (EXPERTS, {"modules_to_save": ["mlp"]}, "experts cannot be trained whole"),
        (DELTA, {"target_modules": ["conv1d"]}, "a convolution, which has no matrix"),
    ],
)
def test_targets_that_cannot_work_are_refused_with_the_fix(model, config, message):
    with pytest.raises(jl.InputError, match=message):
        jl.init_adapter(tiny_model(**model), jl.LoraConfig(**config))


def test_a_model_with_learnt_positions_refuses_more():
    model = tiny_model(model_type="gpt2", max_position_embeddings=20)
    with pytest.raises(jl.InputError, match="21 tokens, but this model has learnt only 20 positions"):
        jl.forward(model, np.ones(21, int))
    logits, cache = jl.prefill(model, [[1] * 20, [2]])  # The prompts are padded to more than 20.
    assert np.isfinite(logits).all()
    with pytest.raises(jl.InputError, match="only 20 positions"):
        jl.decode_step(cache, [1, 1])
