import collections
import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlora as jl
from bench.value_accuracy import SCALES, pairwise_accuracy
from jaxlora.value.feedback import draw_pairs
from jaxlora.value.samples import choose_device
from tests.compiles import counting_compiles
from tests.value.taste import BUFFER, TASTE, WIDTH, everything, float64_scores, fresh, samples, trained


def test_the_size_of_the_network_and_the_choice_of_method():
    shapes = jax.eval_shape(lambda: jl.value.init_state(jl.value.ValueConfig(5120, steps=10), jax.random.key(0)))
    assert shapes.parameter_count() == 3 * (5121 * 256 + 257 * 64 + 65)
    assert fresh().parameter_count() == 3 * (33 * 8 + 9 * 64 + 65)
    assert (shapes.config.method, jl.value.ValueConfig(32, buffer_size=1001).method) == ("span", "dense")
    assert jl.value.ValueConfig(5120).method == jl.value.ValueConfig(32).method == "newton"


@pytest.mark.parametrize("method", ["newton", "span"])
def test_one_sample_or_only_ties_are_kept_but_do_not_train(method):
    function = fresh(method=method)
    before = function.score(samples())
    assert [function.train_on(sample, 3) for sample in samples(3)] == [None] * 3
    assert (function.n_trained, function.last_train_device, function.buffer_r) == (0, None, [3, 3, 3])
    assert function.score(samples()) == before
    assert function.train_on(samples(seed=2), 4) > 0
    assert (function.n_trained, function.last_train_device) == (1, jax.default_backend())
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves([function.params, function.buffer_c]))


@pytest.mark.parametrize("method", ["newton", "span"])
def test_the_buffer_keeps_the_latest_and_nothing_recompiles_as_it_grows(method):
    function = trained(2, method=method)
    function.score(samples())
    held = function.buffer_r
    with counting_compiles() as compiles:
        for count in range(3, 20):
            function.train_on(samples(count, seed=count), count)
            function.score_many(samples(count))
            assert function.is_ready() == (count >= 10)
    assert not compiles
    assert held == list(range(20 - BUFFER, 20))


def test_what_callers_append_is_trained_on():
    by_hand, at_once, data = fresh(), fresh(), samples(5, 2)
    by_hand.buffer_c += [jnp.asarray(sample) for sample in data[:4]]
    by_hand.buffer_r += [0, 1, np.float32(2), 3]
    by_hand.train_on(data[4], 4)
    at_once.train_on_many(data, range(5))
    assert everything(by_hand) == everything(at_once)
    by_hand.buffer_r.append(1)
    with pytest.raises(jl.InputError, match="append to both"):
        by_hand.train_on(data[0], 1)


def test_nothing_enters_the_buffer_unchecked():
    function, own = trained(3), samples(seed=5)
    function.buffer_c[1] = own
    function.train_on(own, 1)
    own[0] = np.nan  # The caller's array is neither frozen nor kept.
    function.train_on(samples(), 2)
    with pytest.raises(ValueError, match="read-only"):
        function.buffer_c[0][0] = np.nan
    function.buffer_c[2] = own
    with pytest.raises(jl.InputError, match=r"buffer_c\[2\]\[0\] is nan"):
        function.train_on(samples(), 3)


@pytest.mark.parametrize("method", ["span", "dense"])
def test_members_trained_side_by_side_as_on_an_accelerator_learn_the_same(method, monkeypatch):
    state, pairs = fresh(method=method).state, draw_pairs(list(range(9)), 0, (3, 3, 16), np.random.default_rng(0))
    results = []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        after, _ = jax.jit(lambda *given: jl.value.update.__wrapped__(*given))(state, samples(BUFFER), 9, pairs)
        results.append(float64_scores(jax.device_get(after.params), samples(5)))
    np.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize("method", ["newton", "span", "dense"])
@pytest.mark.parametrize("scale", ["as-given", "unit-norm", "x100"])
def test_a_rated_set_larger_than_the_buffer_teaches_the_taste(method, scale):
    function, data = fresh(method=method), samples(400)
    features, rewards = SCALES[scale](data), data @ TASTE
    function.train_on_many(features[:200], rewards[:200], rounds=60)
    assert pairwise_accuracy(function.score_many(features[200:]), rewards[200:]) > 0.75
    assert (function.n_trained, len(function.buffer_c)) == (1, BUFFER)


def test_direct_preferences_are_learnt_and_say_nothing_of_rewards():
    function, pairs = fresh(), samples(5, 2)
    for better, worse in [*pairs, *pairs]:
        lead = function.score(better) - function.score(worse)
        function.train_on_pair(better, worse)
        assert function.score(better) - function.score(worse) > lead
    assert (function.score_many(pairs[:, 0]) > function.score_many(pairs[:, 1])).all()
    assert (function.n_trained, function.buffer_r, function.is_ready()) == (10, [], True)


def test_pairs_are_uniform_over_unequal_ratings_and_preferences():
    drawn = draw_pairs([2, 1, 2, 5], 2, (7000,), np.random.default_rng(0))
    counts = collections.Counter(map(tuple, drawn.tolist()))
    assert set(counts) == {(0, 1), (2, 1), (3, 0), (3, 1), (3, 2), (4, 5), (6, 7)}
    assert all(900 < count < 1100 for count in counts.values())
    members = draw_pairs([2, 1, 2, 5], 0, (2, 16), np.random.default_rng(0))
    assert not np.array_equal(*members)


def test_the_span_method_equals_adam_on_an_explicit_low_rank_term():
    state, count = fresh(method="span").state, 9
    features = samples(BUFFER) + 2  # The rows past `count` must not matter.
    pairs = draw_pairs(list(range(count)), 0, (20, 3, 16), np.random.default_rng(0))
    used = features[:count]
    centred = used - used.mean(0)
    basis = 0.2 * centred / np.square(centred).sum(1).mean()
    weight = state.params["first"]["weight"] * 0.15 / centred.std()

    def scores(trainable):
        coefficients, layers = trainable
        hidden = centred @ weight.mT + centred @ (basis.T @ coefficients)
        hidden = jax.nn.silu(hidden + layers["first"]["bias"][:, None])
        hidden = jax.nn.silu(hidden @ layers["second"]["kernel"] + layers["second"]["bias"][:, None])
        return (hidden @ layers["last"]["kernel"])[..., 0]

    def loss(trainable, drawn):
        picked = jax.vmap(lambda own, rows: own[rows])(scores(trainable), drawn)
        return jax.nn.softplus(picked[..., 1] - picked[..., 0]).mean(1).sum()

    @jax.jit
    def step(trainable, moments, drawn):
        change, moments = optax.adam(2e-3).update(jax.grad(loss)(trainable, drawn), moments)
        return optax.apply_updates(trainable, change), moments

    trainable = np.zeros((3, count, WIDTH // 4), np.float32), state.params
    moments = jax.jit(optax.adam(2e-3).init)(trainable)
    for drawn in pairs:
        trainable, moments = step(trainable, moments, drawn)
    expected = np.asarray(jax.jit(scores)(trainable))
    after, _ = jl.value.update(state, features, np.int32(count), pairs)
    found = jax.jit(jax.vmap(jl.value.member_scores, (None, 0), 1))(after, used)
    np.testing.assert_allclose(found, expected - expected.mean(1, keepdims=True), atol=1e-5)
    assert np.isnan(jl.value.update(state, features, np.int32(count - 1), pairs)[1])


def test_one_sample_rated_twice_differently_does_no_harm():
    function = fresh()
    for reward in (1, 2, 3):
        function.train_on(samples() + 100, reward)
    assert np.abs(function.params["first"]["weight"]).max() <= WIDTH**-0.5
    assert abs(function.score(samples() + 100)) < 1e-3


@pytest.mark.parametrize("change", [lambda x: x / 1000, lambda x: x * 100, lambda x: x + 10])
@pytest.mark.parametrize("method", ["newton", "span"])
def test_the_scale_and_offset_of_the_features_do_not_matter(change, method):
    plain, changed, data = fresh(method=method), fresh(method=method), samples(20)
    plain.train_on_many(data[:10], range(10), rounds=2)
    changed.train_on_many(change(data[:10]), range(10), rounds=2)
    np.testing.assert_allclose(changed.score_many(change(data)), plain.score_many(data), atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.train_on(np.full(WIDTH, np.nan), 1), r"sample\[0\] is nan"),
        (lambda f: f.train_on(samples() * 1e30, 1), "Scale it down"),
        (lambda f: f.train_on(np.ones(31), 1), r"shape \[31\]; give \[32\]"),
        (lambda f: f.train_on(samples(2, 3), 1), r"\[1, T, 32\]"),
        (lambda f: f.train_on(samples(0), 1), "something in it"),
        (lambda f: f.train_on("a cat", 1), "numeric"),
        (lambda f: f.train_on(samples() * 1j, 1), "numeric"),
        (lambda f: f.train_on(samples(), "5"), "reward must be numeric"),
        (lambda f: f.train_on(samples(), None), "reward must be numeric"),
        (lambda f: f.train_on(samples(), float("nan")), "reward is nan"),
        (lambda f: f.train_on(samples(), [1, 2]), "one number"),
        (lambda f: f.train_on(samples(2), 1, mask=[0, 0]), "at least one token"),
        (lambda f: f.train_on(samples(2), 1, mask=[1, 1, 1]), "each of 2 tokens"),
        (lambda f: f.train_on_pair(samples(), samples()), "the same"),
        (lambda f: f.train_on_many(samples(3), [1, 2]), "3 samples and 2 rewards"),
        (lambda f: f.train_on_many(samples(3), [1, 2, np.inf]), r"rewards\[2\] is inf"),
        (lambda f: f.train_on_many(samples(2), [1, 2], rounds=0), "rounds"),
        (lambda f: fresh(step=3), "Did you mean 'steps'"),
        (lambda f: fresh(method="newton", steps=3), "has no steps"),
        (lambda f: fresh(buffer_size=1), "buffer_size"),
        (lambda f: jax.jit(f.score)(samples()), "jaxlora.value.score"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    function = trained(3)
    before = everything(function)
    with pytest.raises(jl.InputError, match=message):
        call(function)
    assert everything(function) == before


def test_divergence_changes_nothing():
    function = trained(1, learning_rate=1e30)
    before = everything(function)
    with pytest.raises(jl.TrainingError, match="diverged"):
        function.train_on(samples(seed=2), 100)
    assert everything(function) == before


def test_each_function_logs_its_device_and_size_once(caplog):
    with caplog.at_level(logging.INFO, "jaxlora"):
        function = trained(4)
        trained(4)
    lines = [record.getMessage() for record in caplog.records if record.name == "jaxlora"]
    assert lines == [f"OnlineValueFunction trains on {jax.devices()[0]}: {function.parameter_count()} parameters"] * 2


def test_the_choice_of_device():
    device = collections.namedtuple("Device", ["platform", "local_hardware_id"])
    cpu, first, second = device("cpu", 0), device("gpu", 0), device("gpu", 1)
    on_second = SimpleNamespace(__array__=None, devices=lambda: [second])
    torch_on_second = SimpleNamespace(__array__=None, device=SimpleNamespace(type="cuda", index=1))
    not_arrays = [SimpleNamespace(devices=on_second.devices), SimpleNamespace(device=torch_on_second.device), [1], None]
    for sample in [samples(), jnp.zeros(2), *not_arrays]:
        assert choose_device([sample], [cpu, first, second]) is first
    for sample in [on_second, torch_on_second]:
        assert choose_device([samples(), sample], [cpu, first, second]) is second
        assert choose_device([sample], [cpu]) is cpu
