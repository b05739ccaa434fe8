"""Parent links and the delta rule on random forests, and the tiles of experts, against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlora.kernels import Kernels, delta_rule, experts
from jaxlora.kernels.forest import parents_of, tree_depths


def forest(random, length):
    """Parents, positions and ends of slots in depth-first order. Most go on from the slot before."""
    parents, positions, path = [], [], []
    for slot in range(length):
        if random.random() < 0.15:
            del path[random.integers(len(path) + 1) :]
        parents.append(path[-1] if path else -1)
        positions.append(len(path))
        path.append(slot)
    end = np.arange(length) + 1
    for slot in reversed(range(length)):
        if parents[slot] >= 0:
            end[parents[slot]] = max(end[parents[slot]], end[slot])
    return parents, positions, end


def rows(seed, count, length):
    random = np.random.default_rng(seed)
    return np.array([forest(random, length) for _ in range(count)], np.int32).swapaxes(0, 1)


def test_parents_and_depths_follow_from_positions():
    parents, positions, end = rows(0, 50, 60)
    assert np.array_equal(jax.jit(parents_of)(positions), parents)
    for own, ends, found in zip(positions, end, np.asarray(jax.jit(tree_depths)(positions)), strict=True):
        for root in np.flatnonzero(own == 0):
            assert (found[root : ends[root]] == own[root : ends[root]].max()).all()


def token_by_token(inputs, parents):
    """In float64: the outputs, and the state after each slot."""
    q, k, v, g, b = (np.asarray(each, np.float64) for each in inputs)
    states = np.zeros((*k.shape, v.shape[-1]))
    for at in np.ndindex(parents.shape):
        before = np.exp(g[at])[:, None, None] * states[at[0], parents[at]] * (parents[at] >= 0)
        u = b[at][:, None] * (v[at] - np.einsum("hk,hkv->hv", k[at], before))
        states[at] = before + k[at][..., None] * u[:, None]
    return np.einsum("rthk,rthkv->rthv", q, states), states


def delta_inputs(random, shape):
    q, k, v = (random.standard_normal((*shape, 2, width)) for width in (4, 4, 3))
    g, b = -random.exponential(0.1, (*shape, 2)), random.random((*shape, 2))
    return tuple(x.astype(np.float32) for x in (q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, g, b))


@pytest.mark.parametrize("chunk", [4, 16])
def test_the_delta_rule_and_its_gradients_on_forests(chunk):
    parents, _, end = rows(chunk, 8, 45)
    random = np.random.default_rng(1)
    inputs, weights = delta_inputs(random, parents.shape), random.standard_normal((*parents.shape, 2, 3))

    @jax.jit
    def both_passes(inputs):
        out, backward = jax.vjp(lambda own: delta_rule.in_chunks(own, parents, end, None, chunk=chunk)[0], inputs)
        return out, backward(weights.astype(np.float32))[0]

    out, gradients = both_passes(inputs)
    np.testing.assert_allclose(out, token_by_token(inputs, parents)[0], atol=1e-5)
    for number, gradient in enumerate(gradients):
        direction = 1e-6 * random.standard_normal(gradient.shape)
        moved = [[x + sign * direction if n == number else x for n, x in enumerate(inputs)] for sign in (1, -1)]
        up, down = ((token_by_token(each, parents)[0] * weights).sum() for each in moved)
        assert (np.asarray(gradient) * direction).sum() == pytest.approx((up - down) / 2, rel=1e-3)


def test_the_delta_rule_gives_the_state_after_a_prompt_and_survives_strong_decay_and_equal_keys():
    q, k, v, g, b = delta_inputs(np.random.default_rng(0), (3, 70))
    k[0], b[0], g[0], g[1] = k[0, 0], 1, 0, -30
    parents, last = np.tile(np.arange(70) - 1, (3, 1)), np.array([69, 31, 40])
    out, state = jax.jit(Kernels().delta_rule)((q, k, v, g, b), parents, np.full((3, 70), 70), last)
    expected, states = token_by_token((q, k, v, g, b), parents)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_allclose(state, states[[0, 1, 2], last], atol=1e-4)


@pytest.mark.parametrize("at_once", [1, 3])
def test_no_token_is_dropped_however_they_are_routed(at_once):
    random = np.random.default_rng(0)
    x, matrices = random.standard_normal((21, 5), np.float32), random.standard_normal((6, 7, 5), np.float32)

    @jax.jit
    def both_passes(chosen):
        tiles = experts.sort_into_tiles(chosen, 6, 4)

        def through(x):
            y = experts.tiled_linear(at_once, matrices, experts.dispatch(x, tiles), tiles.group, (0, tiles.used))
            return experts.collect(y, tiles)

        y, backward = jax.vjp(through, jnp.asarray(x))
        return y, backward(y)[0], tiles.used

    spread = np.argsort(random.random((21, 6)))[:, :2]
    for chosen in (spread, np.tile([5, 0], (21, 1)), np.stack([np.arange(21) % 5, np.full(21, 5)], 1)):
        y, gradient, used = both_passes(chosen)
        expected = np.einsum("nkoi,ni->nko", matrices[chosen], x)
        np.testing.assert_allclose(y, expected, atol=1e-5)
        np.testing.assert_allclose(gradient, np.einsum("nkoi,nko->ni", matrices[chosen], expected), atol=1e-4)
        assert used == sum(-(-count // 4) for count in np.bincount(chosen.ravel())), (
            "only tiles with tokens are computed"
        )
