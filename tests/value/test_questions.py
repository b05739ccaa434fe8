import tracemalloc

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.value.feedback import most_informative_pair


def by_every_pair(scores):
    def entropy(chance):
        return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)

    first, second = np.triu_indices(scores.shape[1], 1)
    chances = 1 / (1 + np.exp(scores[:, second] - scores[:, first]))
    doubt = entropy(chances.mean(0))
    best = np.lexsort([doubt, doubt - entropy(chances).mean(0)])[-1]
    return first[best], second[best]


@pytest.mark.parametrize("members", [1, 5])
@pytest.mark.parametrize("samples", [2, 60])
def test_the_pair_is_the_best_of_all_pairs(members, samples):
    scores = np.random.default_rng(0).normal(size=(members, samples))
    assert most_informative_pair(scores) == by_every_pair(scores)


def test_memory_is_linear_in_the_samples():
    taste, samples = jl.OnlineValueFunction(4), np.random.default_rng(0).normal(size=(1500, 4))
    taste.most_informative_pair(samples[:2])
    tracemalloc.start()
    try:
        first, second = taste.most_informative_pair(samples)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first < second and peak < 2000 * len(samples)  # One number for each pair would take 6,000 bytes a sample.
