import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.kernels.cpu import CpuKernels, decoding
from jaxlora.kernels.quantize import NF4_LEVELS, quantize
from jaxlora.kernels.weights import dense
from tests.tiny import write_model

# The table that bitsandbytes uses, to four places.
PUBLISHED = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
PUBLISHED += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1]
LEVELS = {"nf4": np.array(PUBLISHED), "int8": np.arange(-127, 128) / 127}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model whose layers hold nearly all of its bytes."""
    return write_model(tmp_path_factory.mktemp("deep"), hidden_size=128, intermediate_size=256, num_hidden_layers=16)


def layer_bytes(model):
    return sum(
        x.nbytes for name, site in model.weights.items() if name.endswith("_proj") for x in jax.tree.leaves(site)
    )


def test_nf4_has_the_published_levels():
    np.testing.assert_allclose(NF4_LEVELS, PUBLISHED, atol=6e-5)


@pytest.mark.parametrize("scheme", LEVELS)
def test_each_weight_becomes_the_nearest_level_of_its_own_block(scheme):
    blocks = np.random.default_rng(0).normal(size=(3, 2, 64)) * np.array([[1e-3, 50], [1, 0], [1, 1]])[..., None]
    stored = quantize(blocks.reshape(3, 128).astype(np.float32), scheme, np.dtype("float32"))
    peaks = np.abs(blocks).max(-1, keepdims=True)
    errors = np.abs(np.reshape(jax.jit(dense, static_argnums=1)(stored, np.float32), blocks.shape) - blocks)
    least = np.abs(blocks[..., None] - peaks[..., None] * LEVELS[scheme]).min(-1)
    assert (errors <= least + 1e-4 * peaks).all()


@pytest.mark.parametrize(("rows", "inputs"), [(1, 192), (2, 40), (5, 128), (40, 2)])
def test_decoding_multiplies_by_the_values_that_nf4_stands_for(monkeypatch, rows, inputs):
    monkeypatch.setattr(decoding, "_CACHED", 900)
    random, kernels = np.random.default_rng(0), CpuKernels().for_decoding()
    stored = quantize(random.normal(size=(37, inputs)).astype(np.float32), "nf4", np.dtype("float32"))
    x = random.normal(size=(rows, inputs)).astype(np.float32)
    found = jax.jit(kernels.linear, compiler_options=dict(kernels.compiler_options))(x, stored)
    np.testing.assert_allclose(found, x @ np.asarray(dense(stored, np.float32), np.float64).T, atol=1e-5)


@pytest.mark.parametrize(("scheme", "share"), [("nf4", 0.15), ("int8", 0.27)])
def test_layers_shrink_and_the_full_model_is_never_in_memory(deep, scheme, share):
    full = layer_bytes(jl.load_model(deep))
    tracemalloc.start()
    try:
        model = jl.load_model(deep, quantize=scheme)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.quantization == scheme
    assert layer_bytes(model) <= share * full
    assert peak < (share + 0.15) * full


def test_both_passes_expand_one_layer_at_a_time(deep):
    model = dataclasses.replace(jl.load_model(deep, quantize="nf4"), remat="none")
    adapter = jl.init_adapter(model, jl.LoraConfig(r=1))
    step = jax.jit(jax.grad(lambda adapter, model: jl.forward(model, np.arange(4), adapter=adapter).sum()))
    scratch = step.lower(adapter, model).compile().memory_analysis().temp_size_in_bytes
    assert scratch < layer_bytes(jl.load_model(deep)) / 4


def test_bad_requests_are_refused(tmp_path):
    write_model(tmp_path, intermediate_size=47)
    with pytest.raises(jl.InputError, match="'nf4', 'int8'"):
        jl.load_model(tmp_path, quantize="4bit")
    with pytest.raises(jl.InputError, match=r"width 47\. Use int8"):
        jl.load_model(tmp_path, quantize="nf4")
