"""One update of the ensemble on ranked pairs, by dense Adam or in the span of the buffer.

The gradient of the first layer's weights W lies in the span of the buffered samples X. So the span method writes
W = W0 + basis^T C, with the centred buffer as the basis, computes X W0 and X basis^T once, runs Adam with fresh moments
on the small C and the later layers, and folds C back into W. It is LoRA with the buffer as one factor.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxlora.errors import InputError
from jaxlora.objectives.ranking import bradley_terry
from jaxlora.value.config import ValueConfig
from jaxlora.value.network import EXACT, Params, ValueState, apply, for_each_member, score_features

_SPAN_GAIN = 0.3  # How far a unit of C moves the first layer's output for its own sample.


@jax.jit
def update(state: ValueState, features: jax.Array, count: jax.Array, pairs: jax.Array) -> tuple[ValueState, jax.Array]:
    """Train on the first `count` rows of `features` [rows, hidden_dim]; the rest are padding, which keeps one shape.

    `pairs` [steps, members, pairs a step, 2] holds row numbers, the better first. Returns the new state and the mean
    loss over the steps, which is NaN if a pair is out of range or training diverged.
    """
    config = state.config
    if features.shape[1:] != (config.hidden_dim,) or pairs.ndim != 4 or pairs.shape[1::2] != (config.members, 2):
        raise InputError(
            f"features is {list(features.shape)} and pairs is {list(pairs.shape)}; "
            f"give [rows, {config.hidden_dim}] and [steps, {config.members}, pairs, 2]."
        )
    used = jnp.arange(len(features)) < count
    train = _train_in_span if config.method == "span" else _train_densely
    params, moments, scores, losses = train(state, features.astype(jnp.float32), used, pairs)
    # The loss ignores a constant added to a member's scores. Left to drift, it would pass for disagreement.
    offsets = scores.mean(1, where=used, keepdims=True)
    params = {**params, "last": {**params["last"], "bias": params["last"]["bias"] - offsets}}
    sound = jnp.isfinite(offsets).all() & (pairs.min() >= 0) & (pairs.max() < count)
    return ValueState(params, moments, config), jnp.where(sound, losses.mean(), jnp.nan)


def _run_adam(
    config: ValueConfig,
    score_rows: Callable[[Params, jax.Array], jax.Array],
    params: Params,
    moments: optax.OptState,
    pairs: jax.Array,
) -> tuple[Params, optax.OptState, jax.Array]:
    """`score_rows` gives the scores [members, n] of the rows [members, n] that each member drew."""
    optimizer = optax.adam(config.learning_rate)

    def loss_sum(params: Params, drawn: jax.Array) -> jax.Array:
        scores = score_rows(params, drawn.reshape(config.members, -1)).reshape(drawn.shape)
        return bradley_terry(scores[..., 0] - scores[..., 1]).mean(1).sum()

    def step(carry: tuple[Params, optax.OptState], drawn: jax.Array) -> tuple[tuple[Params, optax.OptState], jax.Array]:
        params, moments = carry
        loss, gradient = jax.value_and_grad(loss_sum)(params, drawn)
        change, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(params, change), moments), loss / config.members

    (params, moments), losses = jax.lax.scan(step, (params, moments), pairs)
    return params, moments, losses


def _train_densely(
    state: ValueState, features: jax.Array, used: jax.Array, pairs: jax.Array
) -> tuple[Params, optax.OptState, jax.Array, jax.Array]:
    def score_rows(params: Params, rows: jax.Array) -> jax.Array:
        return apply(state.config, params, features[rows])

    params, moments, losses = _run_adam(state.config, score_rows, state.params, state.moments, pairs)
    return params, moments, score_features(ValueState(params, moments, state.config), features), losses


def _train_in_span(
    state: ValueState, features: jax.Array, used: jax.Array, pairs: jax.Array
) -> tuple[Params, optax.OptState, jax.Array, jax.Array]:
    config, first = state.config, state.params["first"]
    shifted = features - features[0]  # Identical samples then centre to exactly zero.
    shift = shifted.mean(0, where=used[:, None])
    mean, centred = features[0] + shift, jnp.where(used[:, None], shifted - shift, 0)
    gram = jnp.matmul(centred, centred.T, precision=EXACT)
    # The floor keeps samples that differ only by rounding from asking for enormous weights.
    gain = _SPAN_GAIN / (jnp.trace(gram) / used.sum() + 1e-8 * jnp.square(mean).sum() + 1e-30)
    gram *= gain
    start = apply(config, state.params, for_each_member(config, features), "start")  # [members, rows, width]

    def score_rows(small: Params, rows: jax.Array) -> jax.Array:
        hidden = jax.vmap(lambda own, drawn: own[drawn])(start, rows) + small["shift"][:, None]
        hidden += jnp.matmul(gram[rows], small["coefficients"], precision=EXACT)
        return apply(config, small["later"], hidden, "finish")

    small = {
        "coefficients": jnp.zeros_like(start),
        "shift": jnp.zeros_like(first["bias"]),
        "later": {name: layer for name, layer in state.params.items() if name != "first"},
    }
    small, _, losses = _run_adam(config, score_rows, small, optax.adam(config.learning_rate).init(small), pairs)
    coefficients = gain * small["coefficients"]
    kernel = first["kernel"] + jnp.matmul(for_each_member(config, centred.T), coefficients, precision=EXACT)
    # The steps saw centred samples and the layer sees raw ones; the bias takes up the difference.
    along_mean = jnp.matmul(centred, mean, precision=EXACT)
    bias = first["bias"] + small["shift"] - jnp.matmul(along_mean, coefficients, precision=EXACT)
    scores = score_rows(small, for_each_member(config, jnp.arange(len(features))))
    return {"first": {"kernel": kernel, "bias": bias}, **small["later"]}, (), scores, losses
