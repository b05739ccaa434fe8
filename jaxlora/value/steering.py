"""Pure functions of a state and one sample. All of them work under jit, grad and vmap."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlora.value.network import ValueState, score_features
from jaxlora.value.samples import pool

DEFAULT_REACH = 0.1  # How far a sample may be moved, as a share of its own norm, when no cap is given.


def member_scores(state: ValueState, sample: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Give each member's score of a sample, as an array [members]. It works under jit, grad and vmap.

    Args:
        state, sample, mask: As for `score`.

    Example:
        >>> spread = jl.value.member_scores(taste.state, embedding).std()
    """
    return score_features(state, pool(state.config, sample, mask))


def score(state: ValueState, sample: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Score a sample. It works under jit, grad and vmap.

    Args:
        state: A value function's `state`, or a state from `init_state` or `update`.
        sample, mask: As for `OnlineValueFunction.train_on`.

    Returns:
        The mean of the members' scores, as a scalar. A lead of d means odds of e^d of being preferred.

    Example:
        >>> jl.value.score(taste.state, embedding)
    """
    return member_scores(state, sample, mask=mask).mean()


@jax.jit
def gradient(state: ValueState, sample: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Find the direction in which a sample's score rises fastest. It works under jit, grad and vmap.

    Args:
        state, sample, mask: As for `score`.

    Returns:
        The gradient of `score`, shaped like `sample`, times the members' agreement, which is between 0 and 1.

    Example:
        >>> direction = jl.value.gradient(taste.state, embedding)
    """
    direction, agreement = _consensus(state, jnp.asarray(sample, jnp.float32), mask)
    return agreement * direction


@jax.jit
def ascend(
    state: ValueState,
    sample: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    steps: int = 10,
    max_displacement: ArrayLike | None = None,
) -> jax.Array:
    """Move a sample uphill, towards a higher score. It keeps its shape, and its score never falls.

    Each step covers its share of `max_displacement` times the members' agreement. One that overshoots is undone and
    halved.

    Args:
        state, sample, mask: As for `score`.
        steps, max_displacement: As for `OnlineValueFunction.ascend`.

    Example:
        >>> steered = jl.value.ascend(taste.state, embedding, max_displacement=1.0)
    """
    start = jnp.asarray(sample, jnp.float32)
    cap = reach(start, mask) if max_displacement is None else max_displacement

    def step(_: int, carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        point, height, length = carry
        direction, agreement = _consensus(state, point, mask)
        moved = point + length * agreement * _unit(direction.ravel()).reshape(point.shape)
        new_height = score(state, moved, mask=mask)
        better = (new_height > height) & (jnp.linalg.norm((moved - start).ravel()) <= cap * (1 + 1e-6))
        return jax.lax.cond(better, lambda: (moved, new_height, length), lambda: (point, height, length / 2))

    length = jnp.asarray(cap / jnp.maximum(steps, 1), jnp.float32)
    return jax.lax.fori_loop(0, steps, step, (start, score(state, start, mask=mask), length))[0]


def visible(sample: ArrayLike, mask: ArrayLike | None) -> jax.Array:
    """`sample` with its masked tokens set to zero."""
    return jnp.asarray(sample) if mask is None else jnp.where(jnp.reshape(mask, (-1, 1)) != 0, sample, 0)


def reach(sample: ArrayLike, mask: ArrayLike | None) -> jax.Array:
    return DEFAULT_REACH * jnp.linalg.norm(visible(sample, mask).ravel())


def _consensus(state: ValueState, sample: jax.Array, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """The members' mean gradient, and the mean cosine between two members' gradients, floored at 0."""
    gradients = jax.jacrev(lambda point: member_scores(state, point, mask=mask))(sample)
    members = len(gradients)
    if members == 1:
        return gradients[0], jnp.float32(1)
    units = _unit(gradients.reshape(members, -1))
    cosines = jnp.square(units.sum(0)).sum() - jnp.square(units).sum()
    return gradients.mean(0), jnp.clip(cosines / (members * (members - 1)), 0, 1)


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(-1, keepdims=True), 1e-36))
