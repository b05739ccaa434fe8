import jax
import numpy as np

from jaxlora.objectives import bradley_terry

DIFFERENCES = np.array([-1e4, -3, 0, 0.5, 2, 1e4], np.float32)


def test_bradley_terry_matches_float64_even_at_extremes():
    for margin in (0.0, np.arange(6.0)):
        expected = np.logaddexp(0, margin - DIFFERENCES.astype(np.float64))
        np.testing.assert_allclose(bradley_terry(DIFFERENCES, margin=margin), expected, rtol=1e-6)


def test_bradley_terry_has_a_gradient_at_a_tie_and_at_extremes():
    gradient = jax.vmap(jax.grad(bradley_terry))(np.array([-1e4, 0, 1e4], np.float32))
    np.testing.assert_allclose(gradient, [-1, -0.5, 0])
