import jax
import numpy as np
import pytest

from jaxlora.kernels.indices import first_largest, indices_of


@pytest.mark.parametrize("size", [0, 3, 12, 20])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_indices_are_numpys_cut_or_filled_to_a_size(size, share):
    mask = np.random.default_rng(0).random((3, 4)) < share
    expected = [*np.flatnonzero(mask), *[-7] * size][:size]
    assert jax.jit(indices_of, static_argnums=(1, 2))(mask, size, -7).tolist() == expected


def test_the_first_of_equal_values_is_the_largest_and_nan_gives_a_valid_index():
    x = np.array([[1, 3, 3, 2], [-np.inf] * 4, [0, 1, 2, np.inf], [1, np.nan, 0, 0]], np.float32)
    found = jax.jit(first_largest)(x).tolist()
    assert found[:3] == x[:3].argmax(-1).tolist() and 0 <= found[3] < 4
