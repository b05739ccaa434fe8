"""Elementwise losses on `difference`: the preferred item's score minus the other's."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def bradley_terry(difference: ArrayLike, *, margin: ArrayLike = 0.0) -> jax.Array:
    """-log sigmoid(difference - margin): ln 2 at a tie, and finite however wrong the order is."""
    return -jax.nn.log_sigmoid(jnp.subtract(difference, margin))


def hinge(difference: ArrayLike, *, margin: ArrayLike = 1.0) -> jax.Array:
    """max(0, margin - difference): zero once the preferred item leads by `margin`."""
    return jax.nn.relu(jnp.subtract(margin, difference))
