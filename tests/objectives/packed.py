"""Made-up token data, and an objective's loss and gradient over all of it."""

import functools

import jax
import numpy as np

import jaxlora as jl
from jaxlora.batch import Layout

LAYOUT = Layout(row_length=64)


def tokens(random, low, high):
    return random.integers(3, 96, random.integers(low, high)).tolist()


def pairs(seed=0, count=6):
    """Some prompts repeat, and some answers start alike."""
    random = np.random.default_rng(seed)
    prompts = [tokens(random, 2, 20) for _ in range(count // 2)]
    stems = [tokens(random, 0, 3) for _ in range(count)]
    return [
        {
            "prompt_ids": prompts[index % len(prompts)],
            "chosen_ids": stem + tokens(random, 1, 12),
            "rejected_ids": stem + tokens(random, 1, 12),
        }
        for index, stem in enumerate(stems)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _sums(objective, model, adapter, reference, batch):
    if getattr(objective, "needs_reference", False):
        batch = batch.replace(reference=objective.reference(model, reference, batch))

    def total(adapter):
        loss = objective(model, adapter, batch, None)
        return loss.total, loss

    return jax.grad(total, has_aux=True)(adapter)


def micro_batches(records, layout=LAYOUT):
    data = jl.load_data(records, None)
    return next(jl.batches(data, batch_size=len(data), layout=layout, shuffle=False, workers=0)).batches


def measure(objective, model, adapter, records, *, reference=None, layout=LAYOUT):
    """The mean loss, its gradient by tensor name, and the mean metrics."""
    parts = [_sums(objective, model, adapter, reference, batch) for batch in micro_batches(records, layout)]
    gradient, loss = jax.tree.map(lambda *leaves: np.sum(leaves, axis=0), *parts)
    gradient, means = jax.tree.map(lambda leaf: leaf / loss.weight, (gradient, loss))
    return means.total, gradient.tensors(), means.metrics


def assert_close(found, expected, tolerance=1e-4):
    """Two dictionaries hold the same arrays, each to `tolerance` of its own largest value."""
    assert sorted(found) == sorted(expected)
    assert any(np.any(array) for array in expected.values())
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * np.abs(array).max(), err_msg=name)
