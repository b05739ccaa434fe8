"""One update of the ensemble on ranked pairs, by Newton's method, by dense Adam or in the span of the buffer.

The gradient of the first layer's weights W lies in the span of the buffered samples X. So the span method writes
W = W0 + C^T basis, with the centred buffer as the basis, computes X W0^T and X basis^T once, runs Adam on the small C
and the later layers, and folds C back into W. It is LoRA with the buffer as one factor. The basis changes with every
rating, so C's moments start afresh, while those of the later layers carry on.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlora.errors import InputError
from jaxlora.objectives.pairs import bradley_terry
from jaxlora.value import newton
from jaxlora.value.network import EXACT, Params, ValueState, apply, later_layers, score_features

_SPAN_GAIN = 0.2  # How far a unit of C moves the first layer's output for its own sample.
_STANDARD_SPREAD = 0.15  # The first layer starts as if the features were centred and had this standard deviation.


@jax.jit
def update(
    state: ValueState, features: jax.Array, count: jax.Array, pairs: jax.Array, *, keep: float = 1.0
) -> tuple[ValueState, jax.Array]:
    """Train the ensemble on ranked pairs of samples.

    Args:
        state: From `init_state` or an earlier `update`. It is not changed.
        features: The pooled samples, as an array [rows, hidden_dim].
        count: How many rows, from the first, hold samples. The rest are padding, which keeps one shape.
        pairs: An array [steps, members, pairs a step, 2] of row numbers, the better of each pair first. The
            method "newton" fits all the distinct pairs at once.
        keep: For "newton", the share of what this update learns that later ones start from. Give 0 if they will be
            given the same samples again.

    Returns:
        The new state and the mean loss, which is NaN if a pair is out of range or training diverged.

    Example:
        >>> pairs = np.tile([0, 1], (20, state.config.members, 1, 1))  # For 20 steps, row 0 beats row 1.
        >>> state, loss = jl.value.update(state, features, 2, pairs)
    """
    config = state.config
    if features.shape[1:] != (config.hidden_dim,) or pairs.ndim != 4 or pairs.shape[1::2] != (config.members, 2):
        raise InputError(
            f"features is {list(features.shape)} and pairs is {list(pairs.shape)}; "
            f"give [rows, {config.hidden_dim}] and [steps, {config.members}, pairs, 2]."
        )
    used = jnp.arange(len(features)) < count
    in_range = (pairs.min() >= 0) & (pairs.max() < count)
    if config.method == "newton":
        params, moments, loss = newton.fit(config, state.moments, features.astype(jnp.float32), used, pairs, keep)
        return ValueState(params, moments, config), jnp.where(in_range, loss, jnp.nan)
    train = _train_in_span if config.method == "span" else _train_densely
    params, moments, scores, losses = train(state, features.astype(jnp.float32), used, pairs)
    # The loss ignores a constant added to a member's scores. Left to drift, it would pass for disagreement.
    offsets = scores.mean(1, where=used, keepdims=True)
    params = {**params, "last": {**params["last"], "bias": params["last"]["bias"] - offsets}}
    sound = jnp.isfinite(offsets).all() & in_range
    return ValueState(params, moments, config), jnp.where(sound, losses.mean(), jnp.nan)


def _run_adam(
    optimizer: optax.GradientTransformation,
    score_rows: Callable[[Params, Any, jax.Array], jax.Array],
    params: Params,
    moments: optax.OptState,
    fixed: Any,
    pairs: jax.Array,
) -> tuple[Params, optax.OptState, jax.Array]:
    """`score_rows` takes one member's share of `params` and of `fixed`, and gives its scores of the rows it drew."""

    def train_member(own: tuple[Params, optax.OptState, Any, jax.Array]) -> tuple[Any, jax.Array]:
        params, moments, fixed, pairs = own

        def mean_loss(params: Params, drawn: jax.Array) -> jax.Array:
            scores = score_rows(params, fixed, drawn.ravel()).reshape(drawn.shape)
            return bradley_terry(scores[:, 0] - scores[:, 1]).mean()

        def step(carry: tuple[Params, optax.OptState], drawn: jax.Array) -> tuple[Any, jax.Array]:
            params, moments = carry
            loss, gradient = jax.value_and_grad(mean_loss)(params, drawn)
            change, moments = optimizer.update(gradient, moments)
            return (optax.apply_updates(params, change), moments), loss

        return jax.lax.scan(step, (params, moments), pairs)

    members = pairs.shape[1]
    each = jax.tree.map(lambda leaf: leaf if leaf.ndim else jnp.full(members, leaf), moments)  # They share step counts.
    # On a CPU a member takes all its steps before the next starts, which keeps its weights in the processor's cache.
    together = None if jax.default_backend() == "cpu" else members
    (params, each), losses = jax.lax.map(train_member, (params, each, fixed, pairs.swapaxes(0, 1)), batch_size=together)
    return params, jax.tree.map(lambda before, after: after if before.ndim else after[0], moments, each), losses


def _train_densely(
    state: ValueState, features: jax.Array, used: jax.Array, pairs: jax.Array
) -> tuple[Params, optax.OptState, jax.Array, jax.Array]:
    def score_rows(params: Params, _: None, rows: jax.Array) -> jax.Array:
        return apply(state.config, params, features[rows])

    adam = optax.adam(state.config.learning_rate)
    params, moments, losses = _run_adam(adam, score_rows, state.params, state.moments, None, pairs)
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
    square = jnp.trace(gram) / used.sum() + 1e-8 * jnp.square(mean).sum() + 1e-30
    gain = _SPAN_GAIN / square
    gram *= gain
    start = jnp.inner(first["weight"], features, precision=EXACT).mT  # [members, rows, width]
    fresh = optax.tree.get(state.moments, "count") == 0
    scale, offset = _standardise(start, used, square, mean)
    scale, bias = jnp.where(fresh, scale, 1), first["bias"] + jnp.where(fresh, offset, 0)
    start = scale * start + bias[:, None]

    def score_rows(small: Params, start: jax.Array, rows: jax.Array) -> jax.Array:
        hidden = start[rows] + small["first"]["shift"]
        hidden += jnp.matmul(gram[rows], small["first"]["coefficients"], precision=EXACT)
        return apply(config, small["later"], hidden, "finish")

    adam = optax.adam(config.learning_rate)
    blank = {"coefficients": jnp.zeros_like(start), "shift": jnp.zeros_like(first["bias"])}
    small = {"first": blank, "later": later_layers(state.params)}
    moments = {"first": adam.init(blank), "later": state.moments}
    small, moments, losses = _run_adam(_apart(adam), score_rows, small, moments, start, pairs)
    coefficients = gain * small["first"]["coefficients"].mT
    weight = _fold(first["weight"], scale, coefficients, centred)
    # The steps saw centred samples and the layer sees raw ones; the bias takes up the difference.
    along_mean = jnp.matmul(centred, mean, precision=EXACT)
    bias += small["first"]["shift"] - jnp.matmul(coefficients, along_mean, precision=EXACT)
    scores = jax.vmap(score_rows)(small, start, jnp.broadcast_to(jnp.arange(len(features)), start.shape[:2]))
    return {"first": {"weight": weight, "bias": bias}, **small["later"]}, moments["later"], scores, losses


def _fold(weight: jax.Array, scale: jax.Array, coefficients: jax.Array, basis: jax.Array) -> jax.Array:
    """`scale * weight + coefficients @ basis`.

    In the branches the product and the sum have one shape, so XLA gives them one buffer. Otherwise it asks for scratch
    memory as large as the weights, and the page faults cost more than the product.
    """
    change = functools.partial(jnp.matmul, jax.lax.collapse(coefficients, 0, 2), basis, precision=EXACT)
    rows = jax.lax.collapse(weight, 0, 2)
    return jax.lax.cond(scale == 1, lambda: rows + change(), lambda: scale * rows + change()).reshape(weight.shape)


def _standardise(start: jax.Array, used: jax.Array, square: jax.Array, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For the first update: a scale and an offset for W x that undo those of the features.

    Dense Adam's steps grow with the features and soon outweigh the random start. The span's do not, so without this the
    later layers would memorise the buffer from a large random start before the first had learnt anything.
    """
    # The first few samples may be far more alike than later ones, so the spread counts as at least 2% of their size.
    spread = jnp.sqrt(jnp.maximum(square, 4e-4 * jnp.square(mean).sum()) / mean.size)
    scale = jnp.where(spread > 1e-12, _STANDARD_SPREAD / spread, 1)
    return scale, -scale * start.mean(1, where=used[:, None])


def _apart(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer` with a state of its own, step count included, for each entry of a dict of parameters."""

    def update(gradients: Any, states: Any, params: Any = None) -> tuple[Any, Any]:
        changes, after = zip(*(optimizer.update(gradients[name], states[name]) for name in states), strict=True)
        return dict(zip(states, changes, strict=True)), dict(zip(states, after, strict=True))

    return optax.GradientTransformation(lambda params: {name: optimizer.init(params[name]) for name in params}, update)
