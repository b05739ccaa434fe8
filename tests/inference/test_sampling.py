import jax
import numpy as np
import pytest

from jaxlora.inference.sampling import filtered, pick, sampling

LOGITS = np.random.default_rng(0).normal(0, 3, (50, 200)).astype(np.float32)
compiled = jax.jit(filtered)


def probabilities(logits, temperature, top_k, top_p):
    """By sorting, in float64."""
    odds = np.exp(logits.astype(np.float64) / temperature)
    order = np.argsort(-odds)[:top_k]
    shares = odds[order] / odds[order].sum()
    kept = order if top_p is None else order[np.cumsum(shares) - shares < top_p]
    return np.isin(np.arange(len(odds)), kept) * odds / odds[kept].sum()


@pytest.mark.parametrize("top_p", [None, 1e-9, 0.5, 0.93])
@pytest.mark.parametrize("top_k", [None, 1, 7, 199, 5000])
@pytest.mark.parametrize("temperature", [0.6, 2.0])
def test_the_tokens_kept_are_those_that_sorting_keeps(temperature, top_k, top_p):
    settings = sampling(temperature, top_k, top_p)
    ours = np.exp(compiled(LOGITS, settings))
    np.testing.assert_array_equal(np.exp(compiled(LOGITS, settings.compiled_in())), ours)
    expected = np.array([probabilities(row, temperature, top_k, top_p) for row in LOGITS])
    np.testing.assert_array_equal(ours > 0, expected > 0)
    np.testing.assert_allclose(ours / ours.sum(-1, keepdims=True), expected, rtol=1e-4)


def test_a_tiny_temperature_is_greedy():
    kept = np.asarray(compiled(LOGITS, sampling(1e-30, 5, 0.9)))
    np.testing.assert_array_equal(np.isfinite(kept), LOGITS.max(-1, keepdims=True) == LOGITS)


def test_tokens_are_drawn_as_often_as_they_should_be():
    logits, draws = LOGITS[0, :12], 20_000
    keys = jax.random.split(jax.random.key(0), draws)
    tokens = jax.jit(pick)(np.tile(logits, (draws, 1)), keys, sampling(2.0, 8, 0.9))
    expected = probabilities(logits, 2.0, 8, 0.9)
    assert 2 < np.count_nonzero(expected) < 8
    error = np.bincount(tokens, minlength=12) / draws - expected
    assert (np.abs(error) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()
