"""The default model: a linear taste and a distance from the centre, fitted to every pair by Newton's method.

A sample becomes its offset from the buffer's centre, softly scaled to unit length, and the logarithm of that length.
The second lets a taste have a best point. The score is linear in both, so the Bradley-Terry loss with a Gaussian prior
is convex, and its minimum is a combination of the samples: there is one unknown for each row, however wide they are.

The prior is centred on `memory`, which takes in a share of each fit as feedback leaves the buffer.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.objectives.pairs import bradley_terry
from jaxlora.value.config import ValueConfig

Arrays = dict[str, Any]
_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

_PRIOR = 6.0  # The prior variance of a typical sample's score.
_DISTANCE_PRIOR = 0.5  # That of the distance's weight, as a share of the former.
_SOFTNESS = 0.25  # Added to squared lengths, which average 1, so that the score is smooth at the centre.
_NARROW = 32  # Narrower samples keep most of their length, which is much of what tells them apart.
_LEAST_VARIANCE = 0.05  # Added to each feature's variance, as a share of their mean.
_MOST_STEPS, _TOLERANCE = 30, 1e-4


def start(config: ValueConfig, key: jax.Array) -> tuple[Arrays, Arrays]:
    """The `params` and `moments` of a state that scores everything 0."""
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    width, members = config.hidden_dim, config.members
    moments = {"centre": zeros(width), "scale": zeros(width), "memory": zeros(width + 1), "seed": jax.random.bits(key)}
    return {"weight": zeros((members, width + 1)), "bias": zeros(members)}, moments


def scores(params: Arrays, moments: Arrays, features: jax.Array) -> jax.Array:
    """Scores [members, ...] of pooled features [..., hidden_dim]."""
    return jnp.moveaxis(_product(_expand(moments, features), params["weight"].T) + params["bias"], -1, 0)


def fit(
    config: ValueConfig, moments: Arrays, features: jax.Array, used: jax.Array, pairs: jax.Array, keep: Any
) -> tuple[Arrays, Arrays, jax.Array]:
    """The new `params` and `moments`, and the mean loss of the distinct `pairs`."""
    moments = {**moments, **_measure(features, used)}
    rows = jnp.where(used[:, None], _expand(moments, features), 0)
    prior = _PRIOR * jnp.append(jnp.square(moments["scale"]), _DISTANCE_PRIOR)
    gram, known = _product(rows * prior, rows.T), _product(rows, moments["memory"])
    wins = jnp.zeros_like(gram).at[pairs[..., 0], pairs[..., 1]].set(1)
    # The pairs of one sample share its one rating, so together they weigh at most 1.
    rivals = wins.sum(0) + wins.sum(1)
    coefficients, slopes = _minimise(gram, known, wins / (1 + jnp.maximum(rivals[:, None], rivals)))

    # A member is the fit, to first order, if each sample counted twice or not at all. Their mean is the fit itself.
    signs = jax.random.rademacher(jax.random.key(moments["seed"]), (len(gram), config.members), jnp.float32)
    changes = jnp.linalg.solve(slopes, coefficients[:, None] * (signs - signs.mean(1, keepdims=True)))
    each = coefficients[:, None] + changes
    learnt, fitted = _product(each.T, rows) * prior, known[:, None] + _product(gram, each)
    params = {"weight": moments["memory"] + learnt, "bias": -fitted.mean(0, where=used[:, None])}
    loss = _losses(fitted.mean(1)).mean(where=wins > 0)
    return params, {**moments, "memory": moments["memory"] + keep * learnt.mean(0)}, loss


def _expand(moments: Arrays, features: jax.Array) -> jax.Array:
    offset = features - moments["centre"]
    square = (jnp.square(offset * moments["scale"]).sum(-1, keepdims=True) + _SOFTNESS) / (1 + _SOFTNESS)
    width, distance = features.shape[-1], jnp.log(square)
    return jnp.concatenate([offset * jnp.exp(-distance / 2 * width / (width + _NARROW)), distance], -1)


def _measure(features: jax.Array, used: jax.Array) -> Arrays:
    """The centre, and a scale for each feature under which the squared distances from it average 1.

    Half of a squared distance is that of the features as given, and half that of standardised features. Which of the
    two ranks better depends on the encoder, and a few dozen ratings cannot tell.
    """
    share = used / used.sum()
    shifted = jnp.where(used[:, None], features - features[0], 0)  # Identical samples then centre to exactly zero.
    shift = _product(share, shifted)
    centre, variances = features[0] + shift, _product(share, jnp.square(shifted - shift))
    # The floor keeps samples that differ only by rounding from asking for enormous weights.
    total = variances.sum() + 1e-8 * jnp.square(centre).sum()
    total = jnp.where(total > 1e-30, total, 1)
    standard = 1 / (variances / total + _LEAST_VARIANCE / len(centre))
    standard /= jnp.maximum((standard * variances).sum() / total, 0.5)
    return {"centre": centre, "scale": jnp.sqrt((1 + standard) / 2) * jax.lax.rsqrt(total)}


def _losses(fitted: jax.Array) -> jax.Array:
    return bradley_terry(fitted[:, None] - fitted)


def _minimise(gram: jax.Array, known: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The c for which the scores `known + gram @ c` are likeliest, and the matrix of the last Newton step."""

    def objective(coefficients: jax.Array) -> jax.Array:
        learnt = _product(gram, coefficients)
        return (weights * _losses(known + learnt)).sum() + _product(coefficients, learnt) / 2

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, coefficients, _ = carry
        fitted = known + _product(gram, coefficients)
        wrong = jax.nn.sigmoid(fitted - fitted[:, None])
        pull, bend = weights * wrong, weights * wrong * (1 - wrong)
        bend += bend.T
        slopes = jnp.eye(len(gram)) + _product(jnp.diag(bend.sum(1)) - bend, gram)
        residual = pull.sum(1) - pull.sum(0) - coefficients
        change = jnp.linalg.solve(slopes, residual)
        gain, height = _product(residual, _product(gram, change)), objective(coefficients)
        # A whole step can overshoot where the memory is sure and wrong.
        length = jax.lax.while_loop(
            lambda length: (length * gain > _TOLERANCE) & (objective(coefficients + length * change) > height),
            lambda length: length / 2,
            jnp.float32(1),
        )
        return count + 1, length * gain, coefficients + length * change, slopes

    first = 0, jnp.float32(jnp.inf), jnp.zeros_like(known), gram
    return jax.lax.while_loop(lambda carry: (carry[0] < _MOST_STEPS) & (carry[1] > _TOLERANCE), step, first)[2:]
