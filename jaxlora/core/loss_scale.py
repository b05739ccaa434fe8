"""The dynamic loss scale, which keeps a float16 backward pass clear of both ends of that type's range.

The loss is multiplied by a power of two, and each micro-batch's float32 gradients are divided by it at once. So only
the backward pass sees the scale. Work that overflows is done again at a lower scale, and no example is lost.

The scale starts at 65,536, and each overflow takes it to a quarter, so the first update is usually computed more than
once. That does not count as skipped, and `train_step` does the same for its micro-batch. After 100 updates without an
overflow the scale doubles, up to 2^24. If the gradients are not finite even at 2^-16, the update is skipped with a
warning, and the scale stays as it was. Each trial of a sweep has its own scale, and a model that is not from
`load_model` has none.

An overflow in the forward pass is an error, in training, evaluation and generation alike. A sweep goes on while any
trial is finite, and skips the updates of the others. Inside a user's own `jit` or `pmap`, `train_step` cannot raise,
and reports `skipped`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.batch import Array
from jaxlora.errors import JaxloraError
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss
from jaxlora.storage.stored_names import stored_as

LOWEST, FIRST, HIGHEST = -16, 16, 24  # Exponents.
GROWTH_INTERVAL = 100  # Updates without an overflow, after which the scale doubles.
_BACKOFF = 2  # An overflow quarters the scale.


class ForwardOverflow(JaxloraError):
    """A float16 forward pass was not finite."""


@stored_as(exponent="exponent", good_steps="good_steps")
@struct.dataclass
class LossScale:
    """A scale of 2 ** `exponent`. In a sweep, both fields have an entry for each trial."""

    exponent: Array  # [] int32
    good_steps: Array  # [] int32: updates since the scale last changed

    @property
    def factor(self) -> jax.Array:
        return _power_of_two(self.exponent)

    def unscaled(self, gradients: Any) -> Any:
        return jax.tree.map(lambda x: (x * _power_of_two(-self.exponent)).astype(x.dtype), gradients)

    def backed_off(self, loss: Loss, gradients: Any) -> tuple["LossScale", jax.Array]:
        """The scale to go on with, and whether `gradients` must be computed again with it."""
        is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients)]).all()
        again = jnp.isfinite(loss.total) & ~is_finite & (self.exponent > LOWEST)
        # The first scale suits a mean. If that is too much for a sum of many terms, their number says by how far.
        fall = jnp.maximum(_BACKOFF, jnp.where(self.exponent == FIRST, jnp.frexp(loss.weight)[1], 0))
        exponent = jnp.where(again, jnp.maximum(self.exponent - fall, LOWEST), self.exponent)
        return LossScale(exponent, jnp.where(again, 0, self.good_steps)), again

    def unless_lowest(self, before: "LossScale | None") -> "LossScale":
        """Gradients that drove the scale to its end are at fault themselves, and later ones would underflow there."""
        return jax.tree.map(lambda own, old: jnp.where(self.exponent > LOWEST, own, old), self, before)

    def grown(self, is_good: jax.Array) -> "LossScale":
        """The scale after an update, which counts if it `is_good`."""
        steps = self.good_steps + is_good
        return LossScale(jnp.minimum(self.exponent + steps // GROWTH_INTERVAL, HIGHEST), steps % GROWTH_INTERVAL)


def is_float16(model: Any) -> bool:
    return isinstance(model, Model) and model.dtype == np.float16


def first_scale(model: Any) -> LossScale | None:
    """The scale that a run starts with, if `model` needs one."""
    return LossScale(np.array(FIRST, np.int32), np.zeros((), np.int32)) if is_float16(model) else None


def check_forward(model: Any, values: Any, what: str) -> None:
    """Refuse results of a float16 forward pass that are not finite. No scale can help there."""
    if is_float16(model) and not np.isfinite(values).all():
        raise ForwardOverflow(
            f"{what} is not finite in float16, whose range ends at 65,504, so an activation has probably overflowed. "
            'Load the model with dtype="float32" (--dtype float32), or "bfloat16" on a card that has it. If training '
            "had been going well, lower the learning rate. Either change needs a new out, and can start from the "
            "adapter in the last checkpoint."
        )


def _power_of_two(exponent: Array) -> jax.Array:
    """Made from its bits, since a GPU's exp2 need not be exact."""
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
