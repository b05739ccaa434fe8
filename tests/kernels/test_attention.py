import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlora.kernels import Heads, Kernels
from jaxlora.kernels.attention import attend_in_blocks
from jaxlora.kernels.cpu import CpuKernels
from jaxlora.kernels.gpu import probe
from jaxlora.kernels.gpu.attention import attend_in_tiles, tiling
from jaxlora.kernels.mask import Chosen, Mask
from tests.kernels import flash

LENGTH = 300  # Several blocks, and not a whole number of them.
KERNELS = {
    "cpu": CpuKernels().attend,
    "portable": Kernels().attend,
    "one tile": functools.partial(attend_in_tiles, kernel=flash.KERNEL),
    "tiles": functools.partial(attend_in_tiles, kernel=flash.KERNEL, tile=128),
    "rounds": functools.partial(attend_in_blocks, block=32, in_rounds=True),
}


def forest(random, branching):
    """A random row's parents, positions and ends. A slot's parent is the last slot or one of its ancestors."""
    parents, positions, end, path = [], [], np.zeros(LENGTH, np.int32), []
    for slot in range(LENGTH):
        if random.random() < branching:
            path = path[: random.integers(len(path) + 1) * (random.random() < 0.7)]
        parents.append(list(path))
        positions.append(len(path))
        path.append(slot)
        end[path] = slot + 1
    return parents, positions, end


def by_ancestors(q, k, v, d_out, parents, window, chosen=True, also=False):
    """Float64 attention, and its gradients, for one row."""
    visible = np.zeros((LENGTH, LENGTH), bool)
    for slot, before in enumerate(parents):
        visible[slot, [*before, slot][-(window or LENGTH) :]] = True
    k, v = np.repeat(k, 2, axis=1), np.repeat(v, 2, axis=1)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k)) * (visible | also) * chosen
    weights /= weights.sum(-1, keepdims=True)
    d_weights = np.einsum("qhd,khd->hqk", d_out, v)
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
    shared = [
        np.einsum("hqk,qhd->khd", *pair).reshape(LENGTH, 2, 2, -1).sum(2) for pair in ((d_scores, q), (weights, d_out))
    ]
    return np.einsum("hqk,khd->qhd", weights, v), np.einsum("hqk,khd->qhd", d_scores, k), *shared


@functools.partial(jax.jit, static_argnums=0)
def both_passes(kernel, q, k, v, d_out, mask):
    out, backward = jax.vjp(functools.partial(KERNELS[kernel], mask=mask), q, k, v)
    return out, *backward(d_out)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("window", [None, 1, 9, 200])
@pytest.mark.parametrize("seed", range(3))
def test_a_slot_attends_to_its_ancestors_alone(kernel, window, seed):
    random = np.random.default_rng(seed)
    parents, positions, end = zip(forest(random, 0.03), forest(random, 0.003), strict=True)
    arrays = [random.normal(size=(2, LENGTH, heads, 8)) for heads in (4, 2, 2, 4)]
    found = both_passes(kernel, *arrays, Mask(np.array(end), np.array(positions), window))
    for row in range(2):
        expected = by_ancestors(*(array[row] for array in arrays), parents[row], window)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[row], theirs, atol=1e-4)


@pytest.mark.parametrize("kernel", ["cpu", "one tile", "tiles", "rounds"])
def test_the_slots_of_an_image_see_each_other(kernel):
    random, slots = np.random.default_rng(0), np.arange(LENGTH)
    first, end = np.where(slots < 20, 0, 20), np.where(slots < 20, 20, LENGTH)
    reach, also = slots.copy(), np.zeros((LENGTH, LENGTH), bool)
    for image in (slice(3, 9), slice(30, 280)):
        reach[image], also[image, image] = image.stop - 1, True
    arrays = [random.normal(size=(1, LENGTH, heads, 8)) for heads in (4, 2, 2, 4)]
    found = both_passes(kernel, *arrays, Mask(end[None], (slots - first)[None], reach=reach[None]))
    expected = by_ancestors(*(x[0] for x in arrays), list(map(range, first, slots)), None, also=also)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours[0], theirs, atol=1e-4)


@pytest.mark.parametrize("kernel", ["cpu", "one tile", "tiles"])
def test_a_slot_attends_only_to_the_groups_that_it_has_chosen(kernel):
    random = np.random.default_rng(0)
    parents, positions, end = zip(forest(random, 0.03), forest(random, 0), strict=True)
    arrays, positions = [random.normal(size=(2, LENGTH, heads, 8)) for heads in (4, 2, 2, 4)], np.array(positions)
    groups = random.random((2, LENGTH, LENGTH // 3)) < 0.03  # Many see nothing in their own block.
    groups[..., 0] = True
    chosen = Chosen(np.packbits(groups, -1, bitorder="little"), 3)
    found = both_passes(kernel, *arrays, Mask(np.array(end), positions, None, chosen))
    for row in range(2):
        expected = by_ancestors(*(x[row] for x in arrays), parents[row], None, groups[row][:, positions[row] // 3])
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[row], theirs, atol=1e-4)


@pytest.mark.parametrize(("kernel", "softcap"), [("cpu", 1.5), ("rounds", 1.5), ("tiles", None)])
def test_sinks_and_capped_scores_match_a_plain_softmax(kernel, softcap):
    random = np.random.default_rng(0)
    _, positions, end = zip(forest(random, 0.03), forest(random, 0.003), strict=True)
    mask, cap = Mask(np.array(end), np.array(positions), 100), {"softcap": softcap} if softcap else {}
    *arrays, d_out = (random.normal(size=(2, LENGTH, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    sinks = random.normal(3, 1, (2, 4)).astype(np.float32)

    def plain(q, k, v, sinks):
        scores = jnp.einsum("rqhd,rkhd->rhqk", q, jnp.repeat(k, 2, 2))
        weights = jnp.exp(softcap * jnp.tanh(scores / softcap) if softcap else scores)
        weights *= mask.between(0, LENGTH, 0, LENGTH)[:, None]
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks)[..., None, None]
        return jnp.einsum("rhqk,rkhd->rqhd", weights, jnp.repeat(v, 2, 2))

    def results(attend):
        out, backward = jax.vjp(attend, *arrays, sinks)
        return out, *backward(d_out)

    found = jax.jit(lambda: results(lambda q, k, v, sinks: KERNELS[kernel](q, k, v, mask, sinks, **cap)))()
    for ours, theirs in zip(found, jax.jit(lambda: results(plain))(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_long_row_goes_in_large_blocks_to_the_same_result():
    random, length = np.random.default_rng(0), 2100
    arrays = [random.normal(size=(1, length, heads, 4)) for heads in (2, 1, 1, 2)]
    slots = np.arange(length)[None]
    mask = Mask(np.where(slots < 700, 700, length), slots, 1000)
    for ours, theirs in zip(both_passes("cpu", *arrays, mask), both_passes("one tile", *arrays, mask), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("window", [None, 70])
def test_blocks_that_are_hidden_are_skipped_and_whole_ones_need_no_mask(window):
    slots = np.arange(256)[None]
    some, whole = Mask(np.where(slots < 64, 64, 256), np.where(slots < 64, slots, slots - 64), window).visible_blocks(
        64
    )
    assert some[0].tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]]
    assert np.argwhere(whole[0]).tolist() == ([] if window else [[2, 1], [3, 1], [3, 2]])


@pytest.mark.parametrize("mask_is_mapped", [False, True])
def test_tiles_under_vmap_equal_each_trial_alone(mask_is_mapped):
    random = np.random.default_rng(0)
    rows = [[forest(random, 0.005)[1:] for _ in range(2)] for _ in range(3 if mask_is_mapped else 1)]
    positions, end = np.moveaxis(np.array(rows * (1 if mask_is_mapped else 3)), 2, 0)
    arrays = [random.normal(size=(3, 2, LENGTH, heads, 8)) for heads in (4, 2, 2, 4)]
    mask, axis = (Mask(end, positions), 0) if mask_is_mapped else (Mask(end[0], positions[0]), None)
    found = jax.vmap(functools.partial(both_passes, "tiles"), (0, 0, 0, 0, axis))(*arrays, mask)
    for trial in range(3):
        alone = both_passes("cpu", *(array[trial] for array in arrays), Mask(end[trial], positions[trial]))
        for ours, theirs in zip(found, alone, strict=True):
            np.testing.assert_allclose(ours[trial], theirs, atol=1e-4)


def fault_of(kernel):
    return probe.find_fault(kernel, Heads(2, 1, 16), jax.devices()[0])


def test_the_start_up_comparison_passes_a_right_kernel():
    assert fault_of(flash.KERNEL) is None


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize("form", [(True, True), (False, True), (False, False)], ids=["causal", "bias", "no mask"])
def test_the_start_up_comparison_catches_a_fault_in_any_one_form(side, form):
    def faulty(q, k, v, bias, *more, causal):
        wrong = (causal, bias is not None) == form
        return getattr(flash.KERNEL, side)(q, k, v * 1.5 if wrong else v, bias, *more, causal=causal)

    assert "differ" in fault_of(flash.KERNEL._replace(**{side: faulty}))


def test_the_start_up_comparison_catches_a_fault_that_only_very_low_scores_show():
    def backward(q, k, v, bias, log_total, *more, causal):
        gradients = flash.backward(q, k, v, bias, log_total, *more, causal=causal)
        return tuple(each + (0 * jnp.exp(-log_total.min())).astype(each.dtype) for each in gradients)

    assert "not finite" in fault_of(flash.KERNEL._replace(backward=backward))


def test_no_row_gets_tiles_of_the_length_at_which_cudnn_fails():
    for length in range(64, 32769, 64):
        count, size = tiling(length)
        assert size % 128 == 0 and size <= 4096 and length <= count * size < length + 128 * count
