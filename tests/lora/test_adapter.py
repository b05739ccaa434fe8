"""Configs, targets, starting values, gradients, merging and combining."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.lora.apply import project
from tests.tiny import ATTENTION, tiny_model, trained_adapter, write_model

TOKENS = np.arange(3, 15)[None]
Q = "model.layers.*.self_attn.q_proj"


def deltas(adapter):
    """What the adapter adds to each module's matrix, in float64."""
    tensors, found = adapter.tensors(), {}
    for target in adapter.targets:
        name = "lora_embedding_{}" if target.site.kind == "embedding" else "lora_{}.weight"
        for path, scale in zip(target.site.paths, target.scales, strict=True):
            if scale:
                a, b = (tensors[f"base_model.model.{path}.{name.format(x)}"].astype(np.float64) for x in "AB")
                found[path] = scale * b @ a
    return found


def test_every_adapter_tensor_gets_a_gradient_and_the_base_gets_none():
    model = tiny_model()
    start = jl.init_adapter(model, jl.LoraConfig(r=4, target_modules=ATTENTION))
    assert len(start.tensors()) == model.config.num_hidden_layers * 4 * 2
    differentiate = jax.jit(jax.grad(lambda m, a: (jl.forward(m, TOKENS, adapter=a) ** 2).mean(), (0, 1)))
    assert all(g.any() == ("lora_B" in name) for name, g in differentiate(model, start)[1].tensors().items())
    of_base, of_adapter = jax.device_get(differentiate(model, trained_adapter(model, target_modules=ATTENTION)))
    assert all(gradient.any() for gradient in of_adapter.tensors().values())
    assert not any(leaf.any() for leaf in jax.tree.leaves(of_base))


def test_a_starts_uniform_and_depends_on_the_seed_and_its_own_name_alone():
    def first(seed, targets):
        return np.array(
            jl.init_adapter(tiny_model(), jl.LoraConfig(r=32, target_modules=targets), seed=seed).weights[Q]["A"]
        )

    a = first(0, ["q_proj"])
    assert 0.99 < np.abs(a).max() * 32**0.5 <= 1 and a.std() == pytest.approx(96**-0.5, rel=0.05)
    assert np.array_equal(a, first(0, "all-linear"))
    assert not np.array_equal(a, first(1, ["q_proj"])) and not np.array_equal(a[0], a[1])


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 8)])
def test_the_scale_at_rank_16_and_alpha_32(rslora, scale):
    model = tiny_model()
    adapter = trained_adapter(model, r=16, lora_alpha=32, use_rslora=rslora, target_modules=["q_proj"])
    change = jl.merge(model, adapter).weights[Q]["weight"] - model.weights[Q]["weight"]
    own = jax.device_get(adapter.weights[Q])
    np.testing.assert_allclose(change, scale * own["B"] @ own["A"], atol=1e-6)


def test_merging_into_bfloat16_rounds_once(tmp_path):
    model = jl.load_model(write_model(tmp_path), dtype="bfloat16")
    adapter = trained_adapter(model, target_modules=["q_proj"])
    weight, delta = np.asarray(model.weights[Q]["weight"]), np.stack(list(deltas(adapter).values()))
    merged = np.asarray(jl.merge(model, adapter).weights[Q]["weight"])
    assert merged.dtype == jnp.bfloat16
    np.testing.assert_array_equal(merged, (weight.astype(np.float64) + delta).astype(jnp.bfloat16))
    assert (merged != weight + delta.astype(jnp.bfloat16)).any()


def test_patterns_apply_in_their_own_order():
    one = jl.LoraConfig(rank_pattern={"q_proj": 2, "0.self_attn.q_proj": 3})
    other = dataclasses.replace(one, rank_pattern=dict(reversed(one.rank_pattern.items())))
    assert one != other
    assert [jl.init_adapter(tiny_model(), config).targets[0].ranks for config in (one, other)] == [(2, 2), (3, 2)]


def test_equal_settings_are_one_config_whatever_their_types():
    given = jl.LoraConfig(r=np.int64(4), lora_alpha=16.0, lora_dropout=0, target_modules={"v_proj", "q_proj"})
    assert {given} == {jl.LoraConfig(r=4, lora_alpha=16, target_modules=("q_proj", "v_proj"))}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, "'v_prj', which matches no module. Did you mean 'v_proj'"),
        ({"target_modules": "q_proj"}, "pass a list for names"),
        ({"target_modules": "all_linear"}, "Did you mean 'all-linear'"),
        ({"target_modules": ["all-linear", "lm_head"]}, "must stand alone"),
        ({"target_modules": ".*"}, "a norm"),
        ({"target_modules": "(q_proj"}, "not a valid regular expression"),
        ({"target_modules": []}, "no module to adapt"),
        ({"exclude_modules": ["q_proj", "v_proj"]}, "no module to adapt"),
        ({"exclude_modules": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"modules_to_save": ["embed_token"]}, "Did you mean 'embed_tokens'"),
        ({"modules_to_save": "lm_head"}, "must be a list"),
        ({"rank_pattern": {"qproj": 2}}, "rank_pattern holds 'qproj'"),
        ({"rank_pattern": {"q_proj": 0}}, "at least 1"),
        ({"layers_to_transform": [2]}, "no such layer"),
        ({"layers_to_transform": 0, "target_modules": "all-linear"}, "list of names"),
        ({"layers_pattern": "layers"}, "without layers_to_transform"),
        ({"r": 0}, "r is 0"),
        ({"r": 2.5}, "whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_dropout": 1}, "below 1"),
        ({"use_dora": "false"}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
def test_bad_configs_are_refused(config, message):
    with pytest.raises(jl.InputError, match=message):
        jl.init_adapter(tiny_model(), jl.LoraConfig(**config))


def test_a_combination_is_the_weighted_sum_of_changes_and_survives_saving(tmp_path):
    model = tiny_model()
    adapters = [
        trained_adapter(model, 0, r=2, lora_alpha=7, target_modules=["q_proj", "embed_tokens"]),
        trained_adapter(model, 1, use_rslora=True, target_modules=["q_proj", "up_proj"], layers_to_transform=1),
        trained_adapter(model, 2, target_modules=["lm_head", "q_proj"], rank_pattern={"0.self_attn.q_proj": 1}),
    ]
    weights, expected = [0.5, -2, 1], {}
    for adapter, weight in zip(adapters, weights, strict=True):
        for path, delta in deltas(adapter).items():
            expected[path] = expected.get(path, 0) + weight * delta
    jl.save_adapter(jl.combine_adapters(adapters, weights=np.array(weights)), tmp_path)
    combined = jl.load_adapter(tmp_path, model)
    assert next(target.ranks for target in combined.targets if target.site.name == Q) == (3, 10)
    assert deltas(combined).keys() == expected.keys()
    for path, delta in deltas(combined).items():
        np.testing.assert_allclose(delta, expected[path], atol=1e-6 * np.abs(delta).max())


def test_combining_keeps_a_path_apart_from_a_longer_one_that_ends_in_it():
    tree = {"w": np.ones((3, 3), np.float32), "inner": {"w": np.ones((3, 3), np.float32)}}
    outer, both = trained_adapter(tree, target_modules="w"), trained_adapter(tree, r=1)
    assert list(deltas(jl.combine_adapters([outer, outer]))) == ["w"]
    assert {t.site.name: t.ranks for t in jl.combine_adapters([outer, both]).targets} == {"inner.w": (1,), "w": (5,)}


@pytest.mark.parametrize(
    ("config", "size", "weights", "message"),
    [
        ({"use_dora": True}, {}, None, r"adapters\[1\] has use_dora"),
        ({"modules_to_save": ["norm"]}, {}, None, "trains model.norm whole"),
        ({"task_type": "SEQ_CLS"}, {}, None, "trains score whole"),
        ({}, {"intermediate_size": 40}, None, "differ in .*down_proj, .*gate_proj, .*up_proj"),
        ({}, {}, [1], "one number for each of the 2"),
        ({}, {}, 0.5, "one number for each"),
        ({}, {}, [1, float("inf")], r"weights\[1\]"),
    ],
)
def test_what_cannot_be_combined_exactly_is_refused(config, size, weights, message):
    adapters = [trained_adapter(tiny_model()), trained_adapter(tiny_model(**size), **config)]
    with pytest.raises(jl.InputError, match=message):
        jl.combine_adapters(adapters, weights=weights)


@pytest.mark.optimised
def test_in_bfloat16_a_change_below_the_last_bit_of_the_bases_output_still_counts():
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=shape).astype(jnp.bfloat16) for shape in ((256, 64), (64, 64)))
    a, b = random.normal(size=(4, 64)), 1e-4 * random.normal(size=(4, 64))
    through = jax.jit(lambda module: project(tiny_model().kernels, module, x))
    change = np.float64(through({"weight": weight, "A": a, "B": b})) - np.float64(through({"weight": weight}))
    exact = np.float64(x) @ a.T @ b
    assert (change * exact).sum() / (exact * exact).sum() == pytest.approx(1, abs=0.1)
