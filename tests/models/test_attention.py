import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlora.models import attention, block_attention
from jaxlora.models.mask import Mask
from tests.tiny import tiny_model

LENGTH = 300  # Several blocks, and not a whole number of them.


def forest(random):
    """A random row's parents, positions and ends. A slot's parent is the last slot or one of its ancestors."""
    parents, positions, end, path = [], [], np.zeros(LENGTH, np.int32), []
    for slot in range(LENGTH):
        if random.random() < 0.03:
            path = path[: random.integers(len(path) + 1) * (random.random() < 0.7)]
        parents.append(list(path))
        positions.append(len(path))
        path.append(slot)
        end[path] = slot + 1
    return parents, positions, end


def by_ancestors(q, k, v, d_out, parents, window):
    """Float64 attention, and its gradients, for one row."""
    visible = np.zeros((LENGTH, LENGTH), bool)
    for slot, before in enumerate(parents):
        visible[slot, [*before, slot][-(window or LENGTH) :]] = True
    k, v = np.repeat(k, 2, axis=1), np.repeat(v, 2, axis=1)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k)) * visible
    weights /= weights.sum(-1, keepdims=True)
    d_weights = np.einsum("qhd,khd->hqk", d_out, v)
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
    shared = [
        np.einsum("hqk,qhd->khd", *pair).reshape(LENGTH, 2, 2, -1).sum(2) for pair in ((d_scores, q), (weights, d_out))
    ]
    return np.einsum("hqk,khd->qhd", weights, v), np.einsum("hqk,khd->qhd", d_scores, k), *shared


@functools.partial(jax.jit, static_argnums=0)
def both_passes(kernel, q, k, v, d_out, mask):
    out, backward = jax.vjp(functools.partial(attention.KERNELS[kernel], mask=mask), q, k, v)
    return out, *backward(d_out)


@pytest.mark.parametrize("kernel", ["blocks", "strips"])
@pytest.mark.parametrize("window", [None, 1, 9, 100])
@pytest.mark.parametrize("seed", range(3))
def test_a_slot_attends_to_its_ancestors_alone(monkeypatch, kernel, window, seed):
    monkeypatch.setattr(attention, "STRIP", 128)
    random = np.random.default_rng(seed)
    parents, positions, end = zip(forest(random), forest(random), strict=True)
    arrays = [random.normal(size=(2, LENGTH, heads, 8)) for heads in (4, 2, 2, 4)]
    found = both_passes(kernel, *arrays, Mask(np.array(end), np.array(positions), window))
    for row in range(2):
        expected = by_ancestors(*(array[row] for array in arrays), parents[row], window)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[row], theirs, atol=1e-4)


def test_a_long_row_goes_in_large_blocks_to_the_same_result():
    random, length = np.random.default_rng(0), block_attention._LONG_ROW + 50
    arrays = [random.normal(size=(1, length, heads, 4)) for heads in (2, 1, 1, 2)]
    slots = np.arange(length)[None]
    mask = Mask(np.where(slots < 700, 700, length), slots, 1000)
    for ours, theirs in zip(both_passes("blocks", *arrays, mask), both_passes("strips", *arrays, mask), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_start_up_comparison_passes_a_right_kernel_and_catches_wrong_ones():
    def right(q, k, v, mask):
        visible = mask.between(0, q.shape[1], 0, q.shape[1])[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=visible, scale=1.0)

    def leaks(q, k, v, mask):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, scale=1.0)

    def bad_gradient(q, k, v, mask):
        return right(q, jax.lax.stop_gradient(k), v, mask)

    assert attention.find_fault(right, 4, 2, 16) is None
    assert "differ" in attention.find_fault(leaks, 4, 2, 16)
    assert "differ" in attention.find_fault(bad_gradient, 4, 2, 16)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN must be missing")
def test_a_gpu_whose_fused_kernel_fails_falls_back_and_says_why(monkeypatch, caplog):
    config = tiny_model().config
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert attention.choose_kernel(config, jnp.dtype("bfloat16")) == "strips"
    assert "Using portable attention, because cuDNN's kernel failed" in caplog.text
