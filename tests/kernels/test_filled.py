"""Products that leave out the padding at the end of a row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from jaxlora.kernels.quantize import quantize
from jaxlora.kernels.weights import dense
from tests.tiny import tiny_model, trained_adapter

SLOTS, FLOAT32 = 136, np.dtype(np.float32)
RANDOM = np.random.default_rng(0)
X, D_Y = RANDOM.normal(size=(SLOTS, 128)).astype(FLOAT32), RANDOM.normal(size=(SLOTS, 192)).astype(FLOAT32)
MATRIX = RANDOM.normal(0, 0.1, (192, 128)).astype(FLOAT32)
HALVED = Bfloat16Weight(MATRIX.astype(jnp.bfloat16).view(np.uint16)[None], layer=0)
FORMS = {
    "plain": (CpuKernels(), MATRIX),
    "16 bits": (CpuKernels(), HALVED),
    "three pieces": (CpuKernels(uses_amx=True), HALVED),
    "nf4": (CpuKernels(), quantize(MATRIX, "nf4", FLOAT32)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_filled_slots_agree_with_float64_and_the_padding_is_skipped(form):
    kernels, weight = FORMS[form]
    matrix = np.asarray(dense(weight, FLOAT32), np.float64)

    @jax.jit
    def both_ways(weight, count):
        y, backward = jax.vjp(lambda x: kernels.linear_of_filled(x, weight, count), X)
        return y, *backward(D_Y)

    for count, computed in [(1, 32), (32, 32), (33, 64), (128, 128), (129, SLOTS), (SLOTS, SLOTS)]:
        for found, expected in zip(both_ways(weight, count), (X @ matrix.T, D_Y @ matrix), strict=True):
            np.testing.assert_allclose(found[:computed], expected[:computed], atol=1e-5)
            assert not np.asarray(found)[computed:].any()


def test_a_weight_that_is_trained_gets_its_gradient():
    def total(weight):
        return (CpuKernels().linear_of_filled(X, weight, jnp.int32(40)) * D_Y)[:40].sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(MATRIX), D_Y[:40].T.astype(float) @ X[:40], atol=2e-5)


def test_second_derivatives_are_those_of_a_plain_product():
    def curvature(linear):
        return jax.jit(lambda x: jax.jvp(jax.grad(lambda x: jnp.sin(linear(x)[:40]).sum()), (x,), (x,))[1])(X)

    found = curvature(lambda x: CpuKernels().linear_of_filled(x, MATRIX, jnp.int32(40)))
    np.testing.assert_allclose(found, curvature(lambda x: x @ MATRIX.T), atol=1e-5)


def test_a_frozen_product_saves_none_of_its_input():
    backward = jax.vjp(lambda x: CpuKernels().linear_of_filled(x, MATRIX, jnp.int32(40)), X)[1]
    assert X.shape not in map(np.shape, jax.tree.leaves(backward))


def test_under_vmap_the_size_for_the_fullest_row_is_run():
    found = jax.vmap(lambda count: CpuKernels().linear_of_filled(X, MATRIX, count))(np.array([1, 40]))
    np.testing.assert_allclose(found[:, :64], [X[:64] @ MATRIX.T] * 2, atol=1e-5)
    assert not found[:, 64:].any()


def test_a_mostly_empty_row_trains_and_prompts_as_one_without_padding_does():
    model = tiny_model(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    adapter = trained_adapter(model, use_dora=True, target_modules=["o_proj", "up_proj"], modules_to_save=["down_proj"])
    tokens = np.random.default_rng(1).integers(0, 96, 34).tolist()  # They fill 33 slots, one more than the least size.
    data = jl.load_data([{"input_ids": tokens}, {"input_ids": tokens[::-1] * 3}], None)
    (batch,) = next(jl.batches(data, batch_size=1, shuffle=False, layout=jl.Layout(max_shapes=1))).batches
    assert batch.tokens.shape == (1, 128)

    def packed(adapter):
        return jl.objectives.SFT()(model, adapter, batch, None).total

    def alone(adapter):
        logits = jl.forward(model, np.array(tokens), adapter=adapter)
        return -jax.nn.log_softmax(logits)[np.arange(33), np.array(tokens[1:])].sum()

    assert "branch_3_fun" in jax.jit(packed).lower(adapter).as_text(debug_info=True)
    found, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(each))(adapter)) for each in (packed, alone))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())
    unlabelled = dataclasses.replace(batch, last_slot=0 * batch.last_slot, label_slot=0 * batch.label_slot)
    logits = jl.forward(model, unlabelled, adapter=adapter)[0, :33]
    np.testing.assert_allclose(logits, jl.forward(model, tokens, adapter=adapter)[:33], atol=1e-4)
    (answer,) = jl.generate(model, None, [tokens], adapter=adapter, max_new_tokens=3, stop_tokens=[])
    assert jl.forward(model, tokens + answer, adapter=adapter)[33:-1].argmax(-1).tolist() == answer
