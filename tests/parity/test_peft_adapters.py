"""Adapters against PEFT: which modules they adapt, what they compute, and their files in both directions."""

import copy
import dataclasses
import functools
import random
import types

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("peft")

import peft
import safetensors.torch
import torch
import transformers

import jaxlora as jl
from tests import families
from tests.parity import reference
from tests.tiny import trained_adapter

# Token 0 pads in Gemma, and torch gives its embedding no gradient.
TOKENS = np.array([[5, 0, 17, 90, 5, 33, 0, 64, 8, 21, 47, 2]])
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following .*_pattern keys")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        theirs = reference.write_reference(folder, family, **families.FAMILIES[family])
        return types.SimpleNamespace(folder=folder, theirs=theirs, model=jl.load_model(folder))

    return write


def draw_config(seed):
    """A config that PEFT accepts, and that adapts at least the second layer's q_proj."""
    draw = random.Random(seed)
    names = ["q_proj", *draw.sample([*LINEAR[1:], "embed_tokens", "lm_head", "0.mlp.up_proj"], draw.randint(0, 4))]
    if "embed_tokens" not in names and draw.random() < 0.3:
        names.append("model.layers.0.self_attn.k_proj")
    targets = draw.choice([names, names, names, None, "all-linear", r".*\.1\..*_proj|.*(down_proj|embed_tokens|head)"])
    patterns = ["q_proj", r"layers\.1\..*_proj", "^model.layers.0.mlp.up_proj", "(k|v)_proj", "lm_head", "embed_tokens"]
    config = {
        "r": draw.choice([1, 2, 5]),
        "lora_alpha": draw.choice([1, 2.5, 6]),
        "target_modules": targets,
        "use_rslora": draw.random() < 0.4,
        "use_dora": draw.random() < 0.4,
        "exclude_modules": draw.choice([None, None, ["v_proj", "0.mlp.down_proj"], r".*\.0\.self_attn\..*"]),
        "rank_pattern": {key: draw.randint(1, 6) for key in draw.sample(patterns, draw.randint(0, 3))},
        "alpha_pattern": {key: draw.randint(1, 6) for key in draw.sample(patterns, draw.randint(0, 3))},
        "modules_to_save": draw.choice(
            [None, None, ["norm"], ["lm_head", "input_layernorm"], ["embed_tokens"], ["0.mlp"]]
        ),
    }
    if targets is names and draw.random() < 0.4:
        config["layers_to_transform"] = draw.choice([1, [1], [0, 1]])
        config["layers_pattern"] = draw.choice([None, "layers", ["blocks", "layers"]])
    return config


@reference.quick_jit
def our_results(model, adapter):
    def loss(adapter):
        logits = jl.forward(model, TOKENS, adapter=adapter)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).sum(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(adapter)
    return logits, gradients, jl.merge(model, adapter)


def assert_agrees_with_peft(base, config, folder):
    """PEFT writes an adapter; we compute with it, differentiate, merge and write it; PEFT and transformers read."""
    tuned = reference.write_peft_adapter(base.theirs, folder / "theirs", **config)
    expected = reference.logits(tuned, TOKENS)
    assert np.abs(expected - reference.logits(base.theirs, TOKENS)).max() > 1e-2

    adapter = jl.load_adapter(folder / "theirs", base.model)
    logits, gradients, merged = our_results(base.model, adapter)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    reference.assert_same_tensors(gradients.tensors(), reference.gradients(tuned, reference.summed_loss(tuned, TOKENS)))
    # Padding that learnt would be lost on saving.
    assert sum(map(np.count_nonzero, jax.device_get(jax.tree.leaves(gradients)))) <= adapter.parameter_count()

    jl.save_adapter(adapter, folder / "ours")
    again = reference.load_reference(base.folder, folder / "ours")
    np.testing.assert_allclose(reference.logits(again, TOKENS), expected, atol=1e-5)
    jl.save_model(merged, folder / "merged")
    np.testing.assert_allclose(
        reference.logits(reference.load_reference(folder / "merged"), TOKENS), expected, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_drawn_configs_compute_train_save_and_merge_as_in_peft(bases, tmp_path, seed):
    assert_agrees_with_peft(bases(list(families.FAMILIES)[seed % 5]), draw_config(seed), tmp_path)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("gemma3_text", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens", "q_norm"]}),
        ("llama", {"target_modules": ["up_proj"], "use_dora": True, "modules_to_save": ["0.mlp", "lm_head"]}),
    ],
)
def test_tied_embeddings_and_whole_modules_as_in_peft(bases, tmp_path, family, config):
    assert_agrees_with_peft(bases(family), {"r": 3, "lora_alpha": 5} | config, tmp_path)


def test_every_field_of_pefts_config_is_accepted_at_its_default():
    made = peft.LoraConfig()
    defaults = {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(made)
    }
    assert jl.LoraConfig(**defaults) == jl.LoraConfig()


def test_drawn_configs_start_with_the_tensors_and_scales_of_peft(bases):
    base = bases("qwen3")
    for seed in range(100, 160):
        config = draw_config(seed)
        ours = jl.init_adapter(base.model, jl.LoraConfig(**config))
        theirs = peft.get_peft_model(copy.deepcopy(base.theirs), peft.LoraConfig(**config))
        tensors, expected = ours.tensors(), reference.trainable(theirs)
        assert {k: t.shape for k, t in tensors.items()} == {k: tuple(t.shape) for k, t in expected.items()}, config
        for name, tensor in expected.items():
            if not name.endswith(("lora_A.weight", "lora_embedding_B")):  # These two are random.
                np.testing.assert_allclose(tensors[name], tensor.detach(), rtol=1e-5, err_msg=name)
        scales = {path: s for t in ours.targets for path, s in zip(t.site.paths, t.scales, strict=True) if s}
        layers = {
            name: m for name, m in theirs.base_model.model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)
        }
        assert scales == pytest.approx({name: layer.scaling["default"] for name, layer in layers.items()}), config


@pytest.mark.parametrize("targets", ["all-linear", None, ".*mlp.*"])
def test_peft_loads_an_adapter_that_started_here(bases, tmp_path, targets):
    base = bases("llama")
    adapter = trained_adapter(base.model, target_modules=targets)
    jl.save_adapter(adapter, tmp_path)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, is_trainable=True)
    reference.assert_same_tensors(
        adapter.tensors(), {k: t.detach().numpy() for k, t in reference.trainable(loaded).items()}, 0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_with_copies_of_the_base_are_read_exactly(bases, tmp_path, dtype):
    base = bases("llama")
    tuned = reference.write_peft_adapter(base.theirs, tmp_path, target_modules=["q_proj", "embed_tokens"]).to(dtype)
    tuned.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert saved["base_model.model.model.embed_tokens.base_layer.weight"].dtype == dtype
    expected = {name: tensor.detach().float().numpy() for name, tensor in reference.trainable(tuned).items()}
    reference.assert_same_tensors(jl.load_adapter(tmp_path, base.model).tensors(), expected, 0)


def test_embeddings_saved_beside_an_adapter_must_be_those_of_the_base(bases, tmp_path):
    base = bases("llama")
    tuned = reference.write_peft_adapter(base.theirs, tmp_path)
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    assert len(jl.load_adapter(tmp_path, base.model).tensors()) == 8
    tuned.resize_token_embeddings(100, mean_resizing=False)
    with torch.no_grad():
        tuned.get_input_embeddings().weight[7] += 1
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(jl.InputError, match=r"embed_tokens.weight: differs from the base model's"):
        jl.load_adapter(tmp_path, base.model)


def test_a_classifier_head_goes_both_ways(bases, tmp_path):
    base, kind = bases("mistral"), transformers.AutoModelForSequenceClassification
    classifier = reference.load_reference(base.folder, kind=kind, num_labels=1)
    tuned = reference.write_peft_adapter(
        classifier, tmp_path / "theirs", task_type="SEQ_CLS", target_modules="all-linear"
    )
    adapter = jl.load_adapter(tmp_path / "theirs", base.model)
    assert jl.init_adapter(base.model, adapter.config).has_head
    jl.save_adapter(adapter, tmp_path / "ours")
    again = reference.load_reference(base.folder, tmp_path / "ours", kind=kind, num_labels=1)
    np.testing.assert_array_equal(reference.logits(again, TOKENS), reference.logits(tuned, TOKENS))


def test_a_combination_loads_in_peft_and_equals_its_own_concatenation(bases, tmp_path):
    base = bases("llama")
    configs = {"a": {"r": 2, "lora_alpha": 5}, "b": {"r": 3, "target_modules": ["q_proj", "up_proj"]}}
    for seed, (name, config) in enumerate(configs.items()):
        reference.write_peft_adapter(base.theirs, tmp_path / name, seed=seed, **config)
    theirs = reference.load_reference(base.folder, tmp_path / "a")
    theirs.load_adapter(tmp_path / "b", "b")
    theirs.add_weighted_adapter(["default", "b"], [0.7, -1.5], "sum", combination_type="cat")
    theirs.set_adapter("sum")

    parts = [jl.load_adapter(tmp_path / name, base.model) for name in configs]
    jl.save_adapter(jl.combine_adapters(parts, weights=[0.7, -1.5]), tmp_path / "sum")
    ours = reference.load_reference(base.folder, tmp_path / "sum")
    np.testing.assert_allclose(reference.logits(ours, TOKENS), reference.logits(theirs, TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(bias="all"), "bias"),
        (peft.LoraConfig(lora_bias=True), "lora_bias"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(init_lora_weights="olora"), "olora"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.LoraConfig(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (peft.IA3Config(), "IA3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
    ],
)
def test_other_things_that_peft_writes_are_refused_by_name(bases, tmp_path, config, name):
    base = bases("qwen3")
    peft.get_peft_model(copy.deepcopy(base.theirs), config).save_pretrained(tmp_path)
    with pytest.raises(jl.InputError, match=name):
        jl.load_adapter(tmp_path, base.model)
