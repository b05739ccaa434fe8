import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import jaxlora as jl
from bench.value_accuracy import PENALTIES, pairwise_accuracy, ridge
from jaxlora.value import feedback
from tests.value.taste import BUFFER, TASTE, WIDTH, fresh, samples, trained


def float64_fit(rows, weights, unseen, memory):
    """Scores of `unseen`, from minimising the loss over the weights themselves with BFGS."""
    rows = rows.astype(np.float64)
    variances = rows.var(0)
    standard = 1 / (variances + 0.05 * variances.mean())
    metric = (1 / variances.sum() + standard / (standard @ variances)) / 2

    def expand(points):
        offsets = points - rows.mean(0)
        square = (offsets**2 @ metric + 0.25)[:, None] / 1.25
        return np.hstack([offsets / square ** (WIDTH / (WIDTH + 32) / 2), np.log(square)])

    deviations, expanded = np.sqrt(6 * np.append(metric, 0.5)), expand(rows)
    differences = expanded[:, None] - expanded

    def objective(point):
        leads = differences @ (memory + deviations * point)
        slope = point - deviations * np.tensordot(weights * expit(-leads), differences)
        return (weights * np.logaddexp(0, -leads)).sum() + point @ point / 2, slope

    best = minimize(objective, np.zeros(WIDTH + 1), jac=True, tol=1e-9).x
    return (expand(unseen) - expanded.mean(0)) @ (memory + deviations * best)


def test_ratings_and_a_preference_reach_the_minimum_that_bfgs_finds():
    function, data = fresh(method="newton"), samples(11) * np.linspace(0.1, 3, WIDTH, dtype=np.float32) + 5
    function.train_on_many(data[:9], range(9))
    function.train_on_pair(*data[9:])
    weights = np.pad(np.tri(9, k=-1) / 9, (0, 2))
    weights[9, 10] = 1 / 2
    unseen = samples(20, seed=2) + 5
    np.testing.assert_allclose(function.score_many(unseen), float64_fit(data, weights, unseen, 0), atol=1e-3)


def test_the_minimum_is_reached_from_a_memory_that_is_sure_and_wrong():
    state, data, unseen = fresh(method="newton").state, samples(BUFFER), samples(20, seed=2)
    data, memory = data[np.argsort(data @ TASTE)], np.append(-3 * TASTE, 0).astype(np.float32)
    pairs = np.argwhere(np.tri(BUFFER, k=-1)).reshape(-1, 3, 1, 2)
    state, _ = jl.value.update(state.replace(moments={**state.moments, "memory": memory}), data, BUFFER, pairs)
    expected = float64_fit(data, np.tri(BUFFER, k=-1) / BUFFER, unseen, memory)
    np.testing.assert_allclose(jax.vmap(jl.value.score, (None, 0))(state, unseen), expected, atol=1e-2)
    np.testing.assert_allclose(state.moments["memory"], state.params["weight"].mean(0), atol=1e-5)
    assert np.isnan(jl.value.update(state, data, BUFFER - 1, pairs)[1])


def test_ratings_that_left_the_buffer_still_count():
    function, latest, unseen = trained(150, method="newton"), fresh(method="newton"), samples(200, seed=2)
    latest.train_on_many(function.buffer_c, function.buffer_r)
    found = [pairwise_accuracy(each.score_many(unseen), unseen @ TASTE) for each in (function, latest)]
    assert found[0] > 0.85 > 0.75 > found[1]


def test_a_sorted_set_too_large_for_one_fit_is_learnt_in_parts(monkeypatch):
    monkeypatch.setattr(feedback, "MOST_FITTED", BUFFER)
    function, data, unseen = fresh(method="newton"), samples(150), samples(200, seed=2)
    data = data[np.argsort(data @ TASTE)]
    function.train_on_many(data, data @ TASTE > 0)
    assert pairwise_accuracy(function.score_many(unseen), unseen @ TASTE) > 0.78


def test_a_taste_with_a_best_point_is_learnt_where_ridge_fails():
    function, data = fresh(method="newton"), samples(400)
    rewards = -np.linalg.norm(data - 0.1, axis=1)
    function.train_on_many(data[:200], rewards[:200])
    linear = ridge(data[:200], rewards[:200], data[200:])
    found = [pairwise_accuracy(each, rewards[200:]) for each in (function.score_many(data[200:]), linear)]
    assert found[0] > 0.8 > 0.65 > found[1]


def test_the_members_differ_by_seed_around_one_fit_and_steer_towards_the_taste():
    function, other, start = trained(method="newton"), trained(method="newton", seed=1), samples(seed=3)
    assert function.score(start) == pytest.approx(other.score(start), abs=1e-4)
    assert 0 < function.uncertainty(start) != other.uncertainty(start)
    end = function.ascend(start, max_displacement=1)
    assert np.linalg.norm(end - start) > 0.3 and (end - start) @ TASTE > 0
    assert function.score(end) > function.score(start)


@pytest.mark.parametrize("offset", [0, 100])
def test_one_sample_rated_differently_teaches_nothing(offset):
    function = fresh(method="newton")
    for reward in (1, 2, 3):
        assert function.train_on(np.full(WIDTH, offset), reward) in (None, pytest.approx(np.log(2)))
    np.testing.assert_allclose(function.score_many(samples(5)), 0, atol=1e-4)


@pytest.mark.parametrize("standardise", [False, True])
def test_the_baseline_is_ridge_with_the_penalty_that_refitting_without_each_row_chooses(standardise):
    data = samples(30).astype(np.float64)[:, :8] * np.arange(1, 9)
    rated, ratings = data[:20], data[:20, 3] + 3 * samples(seed=2)[:20]
    scaled = (data - rated.mean(0)) / (rated.std(0) if standardise else 1)
    rows, unit = np.pad(scaled, [(0, 0), (0, 1)], constant_values=1), np.square(scaled[:20]).sum(1).mean()

    def solve(kept, penalty):
        return np.linalg.solve(
            rows[kept].T @ rows[kept] + np.diag([penalty * unit] * 8 + [0]), ratings[kept] @ rows[kept]
        )

    def error(penalty):
        return sum((rows[row] @ solve(np.delete(range(20), row), penalty) - ratings[row]) ** 2 for row in range(20))

    expected = rows[20:] @ solve(np.arange(20), min(PENALTIES, key=error)) - ratings.mean()
    np.testing.assert_allclose(ridge(rated, ratings, data[20:], standardise), expected, atol=1e-8)
