"""Parent links and the delta rule on random forests, and the tiles of experts, against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlora.kernels import Kernels, delta_rule, experts
from jaxlora.kernels.forest import of_ancestors, parents_of, tree_depths
from jaxlora.kernels.gpu import GpuKernels
from jaxlora.kernels.gpu import delta_rule as gpu_delta_rule


def forest(random, length, branching=0.15):
    """Parents, positions and ends of slots in depth-first order. Most go on from the slot before."""
    parents, positions, path = [], [], []
    for slot in range(length):
        if random.random() < branching:
            del path[random.integers(len(path) + 1) :]
        parents.append(path[-1] if path else -1)
        positions.append(len(path))
        path.append(slot)
    end = np.arange(length) + 1
    for slot in reversed(range(length)):
        if parents[slot] >= 0:
            end[parents[slot]] = max(end[parents[slot]], end[slot])
    return parents, positions, end


def rows(seed, count, length, branching=0.15):
    random = np.random.default_rng(seed)
    return np.array([forest(random, length, branching) for _ in range(count)], np.int32).swapaxes(0, 1)


def test_parents_and_depths_follow_from_positions():
    parents, positions, end = rows(0, 50, 60)
    assert np.array_equal(jax.jit(parents_of)(positions), parents)
    for own, ends, found in zip(positions, end, np.asarray(jax.jit(tree_depths)(positions)), strict=True):
        for root in np.flatnonzero(own == 0):
            assert (found[root : ends[root]] == own[root : ends[root]].max()).all()


@pytest.mark.parametrize("branching", [0, 0.05, 0.7])
def test_the_inputs_of_ancestors_and_their_gradients(branching):
    parents, _, end = rows(0, 12, 40, branching)
    sequences = int((end == np.arange(40) + 1).sum(-1).max())
    x, *weights = np.random.default_rng(0).standard_normal((4, 12, 40, 3), np.float32)

    @jax.jit
    def both_passes(x):
        found, backward = jax.vjp(lambda own: of_ancestors(own, parents, 3, sequences), x)
        return found, backward(weights)[0]

    expected, gradient = np.zeros((3, *x.shape)), np.zeros(x.shape)
    for row, slot in np.ndindex(parents.shape):
        above = slot
        for age in range(3):
            if (above := parents[row, above]) < 0:
                break
            expected[age, row, slot] = x[row, above]
            gradient[row, above] += weights[age][row, slot]
    found, found_gradient = both_passes(x)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(found_gradient, gradient, atol=1e-5)


def token_by_token(inputs, parents):
    """In float64: the outputs, and the state after each slot."""
    q, k, v, g, b = (np.asarray(each, np.float64) for each in inputs)
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    states = np.zeros((*k.shape, v.shape[-1]))
    for at in np.ndindex(parents.shape):
        before = np.exp(g[at])[:, None, None] * states[at[0], parents[at]] * (parents[at] >= 0)
        u = b[at][:, None] * (v[at] - np.einsum("hk,hkv->hv", k[at], before))
        states[at] = before + k[at][..., None] * u[:, None]
    return np.einsum("rthk,rthkv->rthv", q, states), states


def delta_inputs(random, shape):
    """Each of two heads of keys serves two heads of values."""
    q, k, v = (random.standard_normal((*shape, *heads)) for heads in ((2, 4), (2, 4), (4, 3)))
    g, b = -random.exponential(0.1, (*shape, 4)), random.random((*shape, 4))
    return tuple(x.astype(np.float32) for x in (q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, g, b))


@pytest.mark.parametrize("chunk", [4, 16])
def test_the_delta_rule_and_its_gradients_on_forests(chunk):
    parents, _, end = rows(chunk, 8, 45)
    random = np.random.default_rng(1)
    inputs, weights = delta_inputs(random, parents.shape), random.standard_normal((*parents.shape, 4, 3))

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


def both_passes(rule, inputs, weights):
    out, backward = jax.vjp(lambda own: rule(own)[0].astype(jnp.float32) * (weights != 0), inputs)
    return out, *backward(weights)[0]


def comb(length):
    """A long path, and then a leaf on each of its slots from the last back: the most pairs of chunks."""
    half = length // 2
    parents = np.array([*range(-1, half - 1), *range(half - 1, 2 * half - 1 - length, -1)])
    end = np.array([*range(length, length - half, -1), *range(half + 1, length + 1)])
    return parents[None], end[None]


@pytest.mark.parametrize(("branching", "chunk"), [(0, 8), (0.03, 8), (0.15, 4), (0.6, 16), (0.15, 32), ("comb", 4)])
def test_a_gpus_delta_rule_and_its_gradients_are_the_portable_ones(branching, chunk):
    parents, end = comb(44) if branching == "comb" else rows(chunk, 12, 44, branching)[::2]
    sequences = int((end == np.arange(44) + 1).sum(-1).max())  # The least that holds, so that a pair too few shows.
    # Padding follows, whose outputs do not count.
    parents = np.pad(parents, ((0, 0), (0, 7)), constant_values=-1)
    end = np.concatenate([end, np.tile(np.arange(45, 52), (len(end), 1))], 1)
    random = np.random.default_rng(1)
    inputs = delta_inputs(random, parents.shape)
    weights = random.standard_normal((*parents.shape, 4, 3), np.float32) * (np.arange(51) < 44)[:, None, None]
    rules = (
        lambda own: gpu_delta_rule.all_at_once(own, parents, end, None, chunk=chunk, sequences=sequences),
        lambda own: delta_rule.in_chunks(own, parents, end, None, chunk=chunk),
    )
    found, expected = (jax.jit(both_passes, static_argnums=0)(rule, inputs, weights) for rule in rules)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_row_that_is_not_finite_spoils_no_other_on_a_gpu():
    """The trials of a sweep are rows of one batch."""
    parents, _, end = rows(0, 2, 24, 0.3)
    inputs = delta_inputs(np.random.default_rng(0), parents.shape)
    inputs[2][0] = np.nan

    def rule(own):
        v = of_ancestors(own[2].reshape(2, 24, -1), parents, 1, 24)[0].reshape(own[2].shape)
        return gpu_delta_rule.all_at_once((*own[:2], v, *own[3:]), parents, end, None, chunk=8, sequences=24)

    found = jax.jit(both_passes, static_argnums=0)(rule, inputs, np.ones_like(inputs[2]))
    assert np.isnan(found[0][0]).any() and all(np.isfinite(each[1]).all() for each in found)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003)])
def test_a_gpus_delta_rule_in_16_bits_is_near_float32_where_keys_are_alike_and_little_decays(dtype, tolerance):
    parents, _, end = rows(0, 1, 700, 0.006)
    random = np.random.default_rng(0)
    q, k, v, weights = random.standard_normal((4, 1, 700, 2, 32), np.float32)
    k = (k + 1) / np.linalg.norm(k + 1, axis=-1, keepdims=True)
    g, b = -random.exponential(0.002, (1, 700, 2)).astype(np.float32), random.random((1, 700, 2), np.float32)
    halves = (*(jnp.asarray(x, dtype) for x in (q, k, v)), g, b)
    found, expected = (
        jax.jit(both_passes, static_argnums=0)(lambda own, k=k: k.delta_rule(own, parents, end, None, 9), x, weights)
        for k, x in ((GpuKernels(), halves), (Kernels(), tuple(np.float32(each) for each in halves)))
    )
    errors = [np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    assert max(errors) < tolerance, errors


@pytest.mark.parametrize("kernels", [Kernels(), GpuKernels()], ids=["portable", "gpu"])
def test_the_delta_rule_gives_the_state_after_a_prompt_and_survives_strong_decay_and_equal_keys(kernels):
    q, k, v, g, b = delta_inputs(np.random.default_rng(0), (3, 270))
    k[0], b[0], g[0], g[1], b[2, ::3] = k[0, 0], 1, 0, -30, 0
    parents, last = np.tile(np.arange(270) - 1, (3, 1)), np.array([269, 31, 140])
    rule = jax.jit(kernels.delta_rule, static_argnums=4)
    out, state = rule((q, k, v, g, b), parents, np.full((3, 270), 270), last, 1)
    expected, states = token_by_token((q, k, v, g, b), parents)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_allclose(state, states[[0, 1, 2], last], atol=1e-4)


class SmallTiles(Kernels):
    expert_tile = (4, 4)


class OneTileAtATime(SmallTiles):
    expert_weights_at_once = 1


@pytest.mark.parametrize(
    ("kernels", "tokens"), [(SmallTiles(), 21), (OneTileAtATime(), 21), (GpuKernels(), 210), (GpuKernels(), 7)]
)
def test_no_token_is_dropped_however_they_are_routed(kernels, tokens):
    random, count = np.random.default_rng(0), 16
    x, matrices = random.standard_normal((tokens, 5), np.float32), random.standard_normal((count, 7, 5), np.float32)
    shares = random.random((tokens, 2), np.float32)

    def through(matrices, inputs, tiles):
        chosen = jnp.arange(count) if tiles.group is None else tiles.group
        span = None if tiles.used is None else (0, tiles.used)
        y = kernels.tiled_linear(experts.dispatch(inputs[0], tiles), matrices, chosen, span)
        return experts.collect(y * experts.dispatch_pairs(inputs[1], tiles), tiles)

    @jax.jit
    def results(inputs, chosen):
        mix = lambda own: kernels.over_experts(through, jnp.asarray(matrices), own, chosen, count, 1)  # noqa: E731
        y, backward = jax.vjp(mix, inputs)
        return y, *backward(y)[0]

    spread, numbers = np.argsort(random.random((tokens, count)))[:, :2], np.arange(tokens)
    crowded = np.stack([numbers % 3, np.full(tokens, count - 1)], 1)
    for chosen in (spread, np.tile([5, 0], (tokens, 1)), crowded, np.where(numbers[:, None] % 4, crowded, count)):
        own = np.concatenate([matrices, np.zeros((1, 7, 5))])[chosen]  # Padding has the group past the last.
        y = np.einsum("nkoi,ni,nk->no", own, x, shares)
        expected = y, np.einsum("nkoi,no,nk->ni", own, y, shares), np.einsum("nkoi,ni,no->nk", own, x, y)
        found = results((x, shares), chosen)
        is_real = (chosen < count).all(1)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[is_real], theirs[is_real], atol=2e-4)


def test_only_tiles_with_tokens_are_computed():
    chosen = np.stack([np.arange(21) % 5, np.where(np.arange(21) < 10, 5, 6)], 1)
    assert experts.sort_into_tiles(chosen, 6, 4).used == 2 + 4 * 1 + 3
