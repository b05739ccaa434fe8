"""A made-up taste, and one size of value function so that the tests share their compiled programs."""

import jax
import numpy as np

import jaxlora as jl

WIDTH, BUFFER = 32, 12
TASTE = np.random.default_rng(0).standard_normal(WIDTH)


def samples(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal((*shape, WIDTH), np.float32)


def fresh(kind=jl.OnlineValueFunction, **settings):
    return kind(WIDTH, **{"buffer_size": BUFFER, "method": "span", **settings})


def trained(ratings=BUFFER, **settings):
    function = fresh(**settings)
    for sample in samples(ratings):
        function.train_on(sample, sample @ TASTE)
    return function


def everything(function):
    """All that a function holds, as bytes that compare exactly."""
    held = [function.state, function.buffer_c, function.buffer_r, function.preferences, function.n_trained]
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(held)], function.last_train_device


def silu(x):
    return x / (1 + np.exp(-x))


def float64_scores(params, features):
    """Scores [members, N] of pooled features [N, WIDTH]."""
    hidden = np.asarray(features, np.float64) @ params["first"]["weight"].mT + params["first"]["bias"][:, None]
    for name in ("second", "last"):
        hidden = silu(hidden) @ params[name]["kernel"] + params[name]["bias"][:, None]
    return hidden[..., 0]
