import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from tests.tiny import tiny_model, trained_adapter

TOKENS = np.random.default_rng(0).integers(0, 96, (3, 10))


def test_forward_works_under_jit_and_vmap_over_rows_and_over_adapters():
    model = tiny_model()
    adapters = [trained_adapter(model, seed) for seed in range(2)]
    expected = np.stack([jl.forward(model, TOKENS, adapter=adapter) for adapter in adapters])
    assert np.abs(expected[0] - expected[1]).max() > 0.01

    def each_row(adapter):
        return jax.vmap(lambda row: jl.forward(model, row, adapter=adapter))(TOKENS)

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *adapters)
    np.testing.assert_allclose(jax.jit(jax.vmap(each_row))(stacked), expected, atol=1e-4)


def test_a_new_adapter_changes_nothing():
    model = tiny_model()
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, target_modules="all-linear"))
    np.testing.assert_allclose(jl.forward(model, TOKENS, adapter=adapter), jl.forward(model, TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 96], "Token id 96 is outside the vocabulary of 96"),
        ([-1], "Token id -1"),
        ([], "at least one integer"),
        ([1.5], "at least one integer"),
        ("text", "at least one integer"),
        ([[1], [1, 2]], "differ in length"),
    ],
)
def test_bad_token_ids_are_refused(tokens, message):
    with pytest.raises(jl.InputError, match=message):
        jl.forward(tiny_model(), tokens)


def test_under_jit_an_id_outside_the_vocabulary_gives_nan():
    assert np.isnan(jax.jit(jl.forward)(tiny_model(), np.array([1, 96]))[1]).all()
