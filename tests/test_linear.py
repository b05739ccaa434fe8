import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlora import InputError, TrainingError, linear
from tests.compiles import counting_compiles

SETTINGS = {"alpha": 0.5, "learning_rate": 0.02, "batch_size": 8, "epochs": 3}
IN_ORDER = [range(0, 8), range(8, 16), range(16, 21)]


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    shapes = {"base": (7, 12), "A": (7, 2), "B": (2, 12), "inputs": (21, 12), "targets": (21, 7)}
    return {name: 0.5 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def reference(problem, steps):
    """SGD in float64 over (rows, alpha, rate). Returns A, B and each step's mean squared error."""
    base, A, B, inputs, targets = (array.astype(np.float64) for array in problem.values())
    losses = []
    for rows, alpha, rate in steps:
        x = inputs[rows]
        error = x @ (base + alpha * A @ B).T - targets[rows]
        change = rate * alpha * error.T @ x / len(x)
        A, B = A - change @ B.T, B - A.T @ change
        losses.append(np.mean(error**2))
    return A, B, np.array(losses)


def assert_close(found, expected):
    for left, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_fit_matches_float64_with_a_short_last_batch(problem, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # It decides whether NumPy or JAX computes W x.
    before = {name: array.copy() for name, array in problem.items()}
    result = linear.fit(**problem, **SETTINGS)
    A, B, losses = reference(problem, [(rows, 0.5, 0.02) for rows in IN_ORDER * 3])
    assert_close([result.A, result.B, result.losses], [A, B, losses.reshape(3, 3) @ [8, 8, 5] / 21])
    assert all(np.array_equal(before[name], problem[name]) for name in problem)
    assert result.samples_per_second > 0
    assert repr(result).startswith("LinearFit(in: 12, out: 7, rank: 2, epochs: 3")


def test_train_batch_matches_float64_and_compiles_once(problem):
    steps = [([0, 1, 2, 3, 4, 5, 6, 7], 0.5, 0.02), ([20, 3, 3], 2, np.float32(0.01)), ([9], -1.0, jnp.float32(0.1))]
    state, losses = linear.init_state(**problem, batch_size=8), []
    for number, (rows, alpha, rate) in enumerate(steps):
        with counting_compiles() as compiles:
            state, loss = linear.train_batch(state, rows, alpha=alpha, learning_rate=rate)
        losses.append(loss)
        assert number == 0 or not compiles
    assert_close([state.A, state.B, losses], reference(problem, [(rows, a, float(rate)) for rows, a, rate in steps]))


def test_fit_compiles_nothing_for_new_values(problem):
    linear.fit(**problem, **SETTINGS)
    with counting_compiles() as compiles:
        linear.fit(**jax.tree.map(np.negative, problem), **SETTINGS | {"alpha": 1, "learning_rate": 1e-3}, seed=4)
    assert not compiles


def test_a_state_keeps_its_own_data_and_can_be_used_again(problem):
    state = linear.init_state(**problem, batch_size=8)
    expected = reference(problem, [([1, 2], 0.5, 0.02)])
    for array in problem.values():
        array[:] = np.nan
    for _ in range(2):
        after, loss = linear.train_batch(state, [1, 2], alpha=0.5, learning_rate=0.02)
        assert_close([after.A, after.B, [loss]], expected)


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
def test_a_planted_low_rank_difference_is_recovered(problem, optimizer):
    planted = np.random.default_rng(1).standard_normal((7, 2)) @ np.random.default_rng(2).standard_normal((2, 12)) / 4
    problem |= {"A": np.zeros((7, 2)), "targets": problem["inputs"] @ (problem["base"] + planted).T}
    rate = 0.3 if optimizer is optax.sgd else 3e-3
    result = linear.fit(**problem, **SETTINGS | {"epochs": 2000, "learning_rate": rate}, optimizer=optimizer)
    np.testing.assert_allclose(0.5 * result.A @ result.B, planted, atol=5e-3)


def test_shuffling_is_seeded_and_uses_every_sample_once_an_epoch(problem):
    first, again, other = (linear.fit(**problem, **SETTINGS, shuffle=True, seed=seed).A for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    frozen = linear.fit(**problem, **SETTINGS | {"learning_rate": 0}, shuffle=True)
    assert_close([frozen.losses], [reference(problem, [(range(21), 0.5, 0)] * 3)[2]])


@pytest.mark.parametrize(("optimizer", "rate"), [(optax.rprop, 0.02), (optax.adamw(0.02, weight_decay=0.1), None)])
def test_other_optimisers_take_the_steps_that_optax_would(problem, optimizer, rate):
    built = optimizer(rate) if rate else optimizer

    @jax.jit
    def step(factors, moments, x, y):
        def objective(factors):
            return optax.l2_loss(x @ (problem["base"] + 0.5 * factors[0] @ factors[1]).T, y).sum() / len(x)

        change, moments = built.update(jax.grad(objective)(factors), moments, factors)
        return optax.apply_updates(factors, change), moments

    factors = problem["A"], problem["B"]
    moments, state = built.init(factors), linear.init_state(**problem, batch_size=8, optimizer=optimizer)
    for rows in IN_ORDER * 3:
        factors, moments = step(factors, moments, problem["inputs"][rows], problem["targets"][rows])
        state, _ = linear.train_batch(state, rows, alpha=0.5, learning_rate=rate)
    result = linear.fit(**problem, **SETTINGS | {"learning_rate": rate}, optimizer=optimizer)
    assert_close([state.A, state.B, result.A, result.B], factors * 2)


def test_an_optimiser_with_a_line_search_works(problem):
    losses = linear.fit(**problem, alpha=0.5, batch_size=100, epochs=8, optimizer=optax.lbfgs()).losses
    assert (np.diff(losses) < 0).all()


@pytest.mark.parametrize("indices", [[21], [0, -1], [2**32], [], [0.0], [True], [[0]], 3, range(9), ["1"]])
def test_bad_indices_are_refused(problem, indices):
    with pytest.raises(InputError, match="indices"):
        linear.train_batch(linear.init_state(**problem, batch_size=8), indices, alpha=1, learning_rate=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": np.ones((2, 7))}, r"A has shape \[2, 7\]; give \[out, r\], where base makes out = 7"),
        ({"targets": np.ones((20, 7))}, "inputs makes N = 21"),
        ({"inputs": np.ones(12)}, "give a matrix"),
        ({"inputs": np.ones((0, 12))}, "not empty"),
        ({"base": "W"}, "base must be numeric"),
        ({"A": np.zeros((7, 2)), "B": np.zeros((2, 12))}, "both zero"),
        ({"alpha": np.nan}, "alpha"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": None}, "learning_rate"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": 1.5}, "epochs"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"optimizer": optax.adam(1.0)}, "already built"),
    ],
)
def test_bad_arguments_are_refused_by_name(problem, change, message):
    with pytest.raises(InputError, match=message):
        linear.fit(**problem | SETTINGS | change)


@pytest.mark.parametrize("name", ["base", "A", "B", "inputs", "targets"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_located(problem, name, fault):
    problem[name][1, 0] = fault
    with pytest.raises(InputError, match=rf"{name}\[1, 0\] is {fault}"):
        linear.fit(**problem, **SETTINGS)
    with pytest.raises(InputError, match=rf"{name}\[1, 0\] is {fault}"):
        linear.init_state(**problem, batch_size=8)


def test_divergence_is_an_error(problem):
    with pytest.raises(TrainingError, match="diverged in epoch"):
        linear.fit(**problem, **SETTINGS | {"learning_rate": 1e4})
