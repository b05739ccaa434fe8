"""What the training step asks of an objective."""

from typing import Any, Protocol

import jax
from flax import struct

from jaxlora.stored_names import stored_as


@stored_as(total="total", weight="weight", metrics="metrics")
@struct.dataclass
class Loss:
    """Float32 sums over a batch. They are added over rows, micro-batches and devices, then divided by `weight` once."""

    total: jax.Array
    weight: jax.Array  # How many things the loss is a mean over: labels, pairs or examples.
    metrics: dict[str, jax.Array] = struct.field(default_factory=dict)


class Objective(Protocol):
    """A pure, hashable function of a batch. `key` drives dropout, and is None in evaluation.

    Rows that only fill out the batch must add exactly zero to the sums and to the gradient.
    """

    def __call__(self, model: Any, adapter: Any, batch: Any, key: jax.Array | None) -> Loss: ...
