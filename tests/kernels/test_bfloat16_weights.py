"""A bf16 checkpoint held in 16 bits, against the same values held as float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.kernels.cache_attention import Cached
from jaxlora.kernels.cpu import CpuKernels, decoding
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from jaxlora.storage import files, store
from tests.tiny import tiny_model, trained_adapter

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halved")
    jl.save_model(tiny_model(tie_word_embeddings=True), folder / "bf16", dtype="bfloat16")
    jl.save_model(jl.load_model(folder / "bf16", dtype="bfloat16"), folder / "float32", dtype="float32")
    return folder


@pytest.fixture(scope="module")
def models(folder):
    return jl.load_model(folder / "bf16"), jl.load_model(folder / "float32")


def size(model):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5), found, expected)


def test_it_is_the_same_model_in_half_the_memory(models, folder, tmp_path):
    halved, plain = models
    assert size(halved) < 0.51 * size(plain)
    assert (halved.dtype, halved.quantization, halved.fingerprint) == (np.float32, None, plain.fingerprint)
    assert store.hash_tree([halved]) == store.hash_tree([plain])
    jl.save_model(halved, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (folder / "float32" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "config",
    [
        {"lora_dropout": 0.1},
        {"use_dora": True, "target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["layers.1.mlp.up_proj"]},
    ],
)
def test_training_and_merging_agree(models, config):
    adapter = trained_adapter(models[1], **config)

    def results(model):
        state, stats = jl.train_step(model, jl.init_state(model, adapter), TOKENS)
        return stats.loss, stats.grad_norm, state.learner.moments, jl.forward(jl.merge(model, adapter), TOKENS)

    assert_close(*map(results, models))


@pytest.mark.parametrize("rows", [1, 2])
def test_decoding_agrees_with_the_whole_sequence(models, rows):
    halved, plain = models
    adapters = [trained_adapter(plain), None][:rows]
    _, cache = jl.prefill(halved, TOKENS[:rows, :-1], adapter=adapters)
    logits, _ = jl.decode_step(cache, TOKENS[:rows, -1])
    assert_close(list(logits), [jl.forward(plain, TOKENS[n], adapter=each)[-1] for n, each in enumerate(adapters)])


def test_a_users_jit_of_vmap_gets_no_fused_sums_which_xla_compiles_wrongly(tmp_path):
    jl.save_model(tiny_model(hidden_size=128, intermediate_size=256, vocab_size=1100), tmp_path, dtype="bfloat16")
    model = jl.load_model(tmp_path).replace(kernels=CpuKernels())
    _, cache = jl.prefill(model, TOKENS[:, :-1], adapter=trained_adapter(model))
    step = jax.jit(jax.vmap(lambda cache, tokens: jl.decode_step(cache, tokens)[0], (None, 0)))
    assert_close(step(cache, TOKENS[None, :, -1])[0], jl.decode_step(cache, TOKENS[:, -1])[0])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 37, 272), (1, 1, 7), (3, 37, 100), (16, 5, 2000)])
@pytest.mark.parametrize("summed", [False, True])
def test_products_in_blocks_that_do_not_divide_the_matrix(monkeypatch, rows, outputs, inputs, x64, summed):
    monkeypatch.setattr(decoding, "_CACHED", 900)
    random = np.random.default_rng(0)
    stack = random.normal(0, inputs**-0.5, (3, outputs, inputs)).astype(jnp.bfloat16)
    x = random.normal(size=(rows, inputs)).astype(np.float32)
    with jax.enable_x64(x64):
        found = jax.jit(lambda *args: decoding.linear(*args, summed=summed))(
            x, Bfloat16Weight(stack.view(np.uint16), np.int32(2))
        )
    assert found.dtype == np.float32
    assert_close(found, x @ stack[2].astype(np.float64).T)


@pytest.mark.parametrize(("capacity", "filled"), [(192, 65), (96, 32), (50, 7), (64, 99)])
def test_attention_over_the_filled_part_of_a_cache_is_that_over_all_of_it(capacity, filled):
    random = np.random.default_rng(0)
    q, keys, values = (random.normal(size=x).astype(np.float32) for x in ((2, 3, 2, 8), *[(2, 6, capacity, 8)] * 2))
    visible = np.arange(capacity) < np.repeat([filled, 3], 3)[:, None, None]
    kernels = CpuKernels().for_decoding()
    assert kernels.compiler_options, "XLA no longer knows the options that make decoding fast"
    found = kernels.attend_to_cache(q, Cached(keys, values.mT, 1, visible, filled), None, None, None)
    odds = np.exp(q.reshape(6, 2, 8).astype(np.float64) @ keys[1].mT) * visible
    np.testing.assert_allclose(found, odds / odds.sum(-1, keepdims=True) @ values[1], atol=1e-5)


def test_no_step_holds_a_widened_stack(tmp_path):
    jl.save_model(tiny_model(hidden_size=128, intermediate_size=256, num_hidden_layers=16), tmp_path, dtype="bfloat16")
    model = dataclasses.replace(jl.load_model(tmp_path), remat="none")
    step = jax.jit(jax.grad(lambda adapter, model: jl.forward(model, TOKENS[0, :4], adapter=adapter).sum()))
    compiled = step.lower(jl.init_adapter(model, jl.LoraConfig(r=1)), model).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size(model) / 2


def test_one_float32_layer_keeps_its_whole_stack_exact(folder, tmp_path):
    with files.open_tensors(folder / "bf16" / "model.safetensors") as reader:
        tensors = {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118
    exact = tensors["model.layers.1.mlp.up_proj.weight"] = np.full((48, 32), 1 + 2**-20, np.float32)
    files.write_tensors(tmp_path / "model.safetensors", tensors, {"format": "pt"})
    (tmp_path / "config.json").write_bytes((folder / "bf16" / "config.json").read_bytes())
    assert (jl.load_model(tmp_path).weights["model.layers.*.mlp.up_proj"]["weight"][1] == exact).all()


def test_a_traced_id_outside_the_vocabulary_gives_nan(models):
    logits = jax.jit(jl.forward)(models[0], np.array([[1], [96], [-1]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [False, True, True]


def test_casting_the_leaves_is_refused(models):
    with pytest.raises(jl.InputError, match="give load_model a dtype"):
        jl.forward(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), models[0]), TOKENS)
