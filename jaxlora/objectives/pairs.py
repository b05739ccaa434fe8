"""From a value for each sequence to a loss over a batch's pairs."""

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.objectives.base import Loss


def sides(batch: Batch, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """values [R, S] at each pair's chosen and rejected sequence, as two arrays [R, P]."""
    return jnp.take_along_axis(values, batch.chosen, axis=1), jnp.take_along_axis(values, batch.rejected, axis=1)


def over_pairs(batch: Batch, losses: jax.Array, chosen_reward: jax.Array, rejected_reward: jax.Array) -> Loss:
    """Sum losses [R, P] over the real pairs, and with them the metrics that every pairwise objective reports."""
    metrics = {
        "accuracy": chosen_reward > rejected_reward,
        "margin": chosen_reward - rejected_reward,
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
    }
    sums = {name: jnp.sum(values * batch.pair_weight) for name, values in metrics.items()}
    return Loss(jnp.sum(losses * batch.pair_weight), jnp.sum(batch.pair_weight), sums)
