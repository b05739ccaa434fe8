"""From a value for each sequence to a loss over a batch's pairs."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlora.batch import Batch
from jaxlora.objectives.base import Loss


def pair_sides(batch: Batch, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Read a value at the two sequences of each pair.

    Args:
        batch: What the objective was given.
        values: An array [R, S].

    Returns:
        The chosen sequences' values and the rejected ones', as two arrays [R, P].

    Example:
        >>> chosen, rejected = jl.objectives.pair_sides(batch, logprobs - batch.reference)
    """
    return jnp.take_along_axis(values, batch.chosen, axis=1), jnp.take_along_axis(values, batch.rejected, axis=1)


def bradley_terry(difference: ArrayLike, *, margin: ArrayLike = 0.0) -> jax.Array:
    """Compute -log sigmoid(difference - margin), which is ln 2 at a tie, and finite however wrong the order is.

    Args:
        difference: The preferred item's score minus the other's.
        margin: How far the preferred item should lead.

    Example:
        >>> losses = jl.objectives.bradley_terry(0.1 * (chosen - rejected))
    """
    return -jax.nn.log_sigmoid(jnp.subtract(difference, margin))


def pair_loss(batch: Batch, losses: jax.Array, chosen_reward: jax.Array, rejected_reward: jax.Array) -> Loss:
    """Add up losses over the real pairs, with the metrics that every pairwise objective reports.

    Args:
        batch: What the objective was given.
        losses, chosen_reward, rejected_reward: Arrays [R, P].

    Example:
        >>> loss = jl.objectives.pair_loss(batch, jl.objectives.bradley_terry(chosen - rejected), chosen, rejected)
    """
    metrics = {
        "accuracy": chosen_reward > rejected_reward,
        "margin": chosen_reward - rejected_reward,
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
    }
    sums = {name: jnp.sum(values * batch.pair_weight) for name, values in metrics.items()}
    return Loss(jnp.sum(losses * batch.pair_weight), jnp.sum(batch.pair_weight), sums)
