import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlora as jl
from tests.value.taste import TASTE, WIDTH, float64_scores, fresh, samples, trained

MASK = np.array([1, 0, 1])


@pytest.fixture(scope="module")
def function():
    return trained(40)


def member_gradients(params, point):
    """Central differences in float64: [members, WIDTH]."""
    steps = 1e-5 * np.eye(WIDTH)
    return (float64_scores(params, point + steps) - float64_scores(params, point - steps)) / 2e-5


def test_scores_ranks_and_uncertainty_match_float64(function):
    data = samples(37, seed=5)
    expected = float64_scores(function.params, data)
    np.testing.assert_allclose(function.score_many(data), expected.mean(0), atol=1e-4)
    assert function.rank(data) == np.argsort(-expected.mean(0)).tolist()
    assert function.uncertainty(data[0]) == pytest.approx(expected[:, 0].std(), abs=1e-4)
    assert function.score_many([]).shape == (0,)


def test_tokens_are_averaged_under_the_mask(function):
    tokens = samples(3)
    whole, masked = function.score(tokens.mean(0)), function.score(tokens[[0, 2]])
    assert whole != masked
    assert [function.score(form) for form in (tokens, tokens[None], jnp.asarray(tokens), tokens.tolist())] == [
        whole
    ] * 4
    assert function.score(tokens[None], mask=MASK[None].astype(bool)) == masked
    np.testing.assert_allclose(function.score_many([tokens] * 2, masks=[None, MASK]), [whole, masked], rtol=1e-6)
    assert function.score(tokens.astype(jnp.bfloat16)) == pytest.approx(whole, abs=0.1)


def test_the_gradient_is_the_mean_damped_by_agreement(function):
    tokens = samples(1, 3, seed=6)
    each = member_gradients(function.params, tokens[0, [0, 2]].mean(0))
    units = each / np.linalg.norm(each, axis=1, keepdims=True)
    agreement = np.mean([left @ right for left, right in itertools.combinations(units, 2)])
    assert 0.1 < agreement < 0.99
    expected = agreement * each.mean(0) * MASK[None, :, None] / 2
    np.testing.assert_allclose(function.gradient(tokens, mask=MASK), expected, atol=1e-5)


def test_the_pure_score_works_inside_jit_and_grad(function):
    point = samples(seed=7)
    value, gradient = jax.jit(jax.value_and_grad(lambda state, x: jl.value.score(state, 2 * x), 1))(
        function.state, point
    )
    assert value == pytest.approx(function.score(2 * point), abs=1e-4)
    np.testing.assert_allclose(gradient, 2 * member_gradients(function.params, 2 * point).mean(0), atol=1e-4)


@pytest.mark.parametrize("cap", [None, 0.01, 3, 100])
def test_ascent_raises_the_score_and_the_true_taste_within_the_cap(function, cap):
    start = samples(1, 3, seed=8)
    end = function.ascend(start, mask=MASK, max_displacement=cap)
    limit = 0.1 * np.linalg.norm(start[0, [0, 2]]) if cap is None else cap
    assert 0 < np.linalg.norm(end - start) <= limit * (1 + 1e-5)
    assert function.score(end, mask=MASK) > function.score(start, mask=MASK)
    assert (end - start).sum((0, 1)) @ TASTE > 0
    np.testing.assert_array_equal(end[0, 1], start[0, 1])
    np.testing.assert_array_equal(function.ascend(start, mask=MASK, max_displacement=0), start)


def test_search_returns_the_best_candidate(function):
    data = samples(9, seed=9)
    best = data[float64_scores(function.params, data).mean(0).argmax()]
    np.testing.assert_array_equal(function.search(data.__getitem__, n=9), best)
    np.testing.assert_array_equal(function.search(list(data)), best)
    near = function.search(data[:3], mask=MASK, max_displacement=0.5)
    assert np.linalg.norm(near - data[:3]) == pytest.approx(0.5, rel=1e-5)
    assert function.score(near, mask=MASK) > function.score(data[:3], mask=MASK)
    np.testing.assert_array_equal(near[1], data[1])


def test_the_most_informative_pair_has_the_most_mutual_information(function):
    data = samples(8, seed=10)
    scores = float64_scores(function.params, data)

    def information(pair):
        chance = 1 / (1 + np.exp(scores[:, pair[1]] - scores[:, pair[0]]))
        return sum(np.mean(outcome * np.log(outcome / outcome.mean())) for outcome in (chance, 1 - chance))

    assert function.most_informative_pair(data) == max(itertools.combinations(range(8), 2), key=information)
    with pytest.raises(jl.InputError, match="at least 2"):
        function.most_informative_pair(data[:1])


def test_a_latent_of_any_size_trains_like_its_pooled_vector():
    latent, plain = fresh(jl.LatentValueFunction), fresh()
    for reward, vector in enumerate(samples(4)):
        latent.train_on(np.repeat(vector, 2**reward).reshape(1, 1, -1), reward)
        plain.train_on(vector, reward)
    np.testing.assert_allclose(latent.score_many(samples(4)), plain.score_many(samples(4)), atol=1e-4)
    spread = np.repeat(samples(), 4).reshape(2, 8, 8)
    expected = np.repeat(plain.gradient(samples()), 4).reshape(2, 8, 8) / 4
    np.testing.assert_allclose(latent.gradient(spread), expected, atol=1e-5)


def test_the_display_is_short(function):
    assert "ratings: 12" in repr(function)
    assert len(repr(function)) + len(repr(function.state)) < 300
