import warnings

import jax
import numpy as np
import pytest

from jaxlora import InputError, parallel

METHODS = ["xla", "ring", "ordered"]


def noise(ranks, *shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=(ranks, *shape)).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("method", METHODS)
def test_eight_ranks_all_end_with_36(method):
    values = np.repeat(np.arange(1, 9, dtype=np.float32)[:, None], 1024, axis=1)
    np.testing.assert_array_equal(parallel.all_reduce(parallel.shard(values), method=method), np.full((8, 1024), 36))


@pytest.mark.parametrize("method", METHODS)
def test_gradients_of_several_shapes_average_together(method):
    gradients = dict(zip("abc", noise(4, (10, 20), (3, 3, 32, 64), (1000,)), strict=True))
    synced = parallel.sync_gradients(parallel.shard(gradients), method=method)
    for name, array in gradients.items():
        expected = np.broadcast_to(array.astype(np.float64).mean(0), array.shape)
        np.testing.assert_allclose(synced[name], expected, atol=1e-6)


@pytest.mark.parametrize(("ranks", "op"), [(1, "sum"), (3, "sum"), (3, "max"), (5, "min")])
def test_the_ring_takes_sizes_that_it_does_not_divide(ranks, op):
    tree = [*noise(ranks, (7,), (), (0, 2)), np.arange(ranks * 2, dtype=np.int32).reshape(ranks, 2)]
    for found, array in zip(parallel.all_reduce(parallel.shard(tree), op, method="ring"), tree, strict=True):
        assert found.dtype == array.dtype
        np.testing.assert_allclose(found, np.broadcast_to(getattr(array, op)(0), array.shape), atol=1e-6)


@pytest.mark.parametrize("op", ["max", "min"])
def test_max_and_min(op):
    (values,) = noise(2, (5,))
    np.testing.assert_array_equal(parallel.all_reduce(parallel.shard(values), op), [getattr(values, op)(0)] * 2)


def test_the_ring_only_talks_to_neighbours():
    ring = jax.make_jaxpr(lambda x: parallel.all_reduce(x, method="ring", axis_name="i"), axis_env=[("i", 4)])
    program = str(ring(np.ones(8)))
    assert program.count("ppermute") == 6
    assert "psum" not in program and "all_gather" not in program


def test_ordered_rounds_as_a_loop_does():
    values = np.array([1e8, 1, -1e8, 1], np.float32)
    assert np.asarray(parallel.all_reduce(parallel.shard(values), method="ordered")).tolist() == [1] * 4


def test_broadcast_keeps_the_bits_of_the_root():
    values = np.array([[np.nan, 1], [2, 3], [np.inf, 5], [-0.0, 7], [8, 9]], np.float32)
    assert np.asarray(parallel.broadcast(parallel.shard(values), 3)).tobytes() == values[3].tobytes() * 5


def test_all_gather():
    (values,) = noise(3, (2,))
    np.testing.assert_array_equal(parallel.all_gather(parallel.shard({"x": values}))["x"], [values] * 3)


def test_inside_a_users_pmap():
    mean = jax.pmap(lambda x: parallel.sync_gradients({"w": x}, method="ring", axis_name="batch"), "batch")
    np.testing.assert_array_equal(mean(np.array([1.0, 3.0]))["w"], [2, 2])


@pytest.mark.parametrize("name", ["all_reduce", "sync_gradients", "broadcast", "all_gather", "shard"])
def test_an_empty_tree_is_fine(name):
    assert getattr(parallel, name)({"nothing": []}) == {"nothing": []}


def test_stray_arrays_are_moved_with_a_warning():
    values = np.array([1, 2], np.float32)
    for stray in (values, jax.device_put(values, jax.devices()[5])):
        with pytest.warns(UserWarning, match=r"Moving tree\['x'\] from the host or another device"):
            result = parallel.all_reduce({"x": stray})
        np.testing.assert_array_equal(result["x"], [3, 3])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(parallel.all_reduce(result)["x"], [6, 6])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parallel.all_reduce(np.ones(2), "median"), "op is 'median'"),
        (lambda: parallel.all_reduce(np.ones(2), method="tree"), "method is 'tree'"),
        (lambda: parallel.all_reduce(1.0), "is a scalar"),
        (lambda: parallel.all_reduce([np.ones(2), np.ones(3)]), r"tree\[1\] has shape \[3\]"),
        (lambda: parallel.all_reduce(np.ones(9)), r"use_cpu_devices\(9\)"),
        (lambda: parallel.broadcast(np.ones(2), 2), "root is 2"),
        (lambda: jax.jit(parallel.all_reduce)(np.ones(2)), "axis_name"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
