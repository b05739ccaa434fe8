"""What the training step asks of an objective."""

import abc
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxlora.data import Dataset
from jaxlora.data.source import Source, TextSource
from jaxlora.errors import InputError
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.storage.stored_names import stored_as

logger = logging.getLogger("jaxlora")


@stored_as(total="total", weight="weight", metrics="metrics")
@struct.dataclass
class Loss:
    """What an objective returns: float32 sums over a batch.

    They are added over rows, micro-batches and devices, then divided by `weight` once.

    Args:
        total: The sum of the losses, as a scalar.
        weight: How many things the loss is a mean over: labels, pairs or examples.
        metrics: Other scalar sums to report, by name. They are divided by `weight` too.

    Example:
        >>> loss = jl.objectives.Loss((errors**2).sum(), len(errors), metrics={"absolute": abs(errors).sum()})
    """

    total: jax.Array
    weight: jax.Array  # How many things the loss is a mean over: labels, pairs or examples.
    metrics: dict[str, jax.Array] = struct.field(default_factory=dict)


class Objective(abc.ABC):
    """A pure, hashable function of a batch, with hooks that most objectives leave as they are."""

    # Whether its work is the model's decoder, and relies on no thread-local JAX setting. It then gets every speed-up.
    runs_the_decoder: ClassVar[bool] = True
    # Whether its examples depend on the adapter, so that only `train` and `evaluate` can make them.
    needs_the_loop: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, model: Any, adapter: Any, batch: Any, key: jax.Array | None) -> Loss:
        """`key` drives dropout, and is None in evaluation. Padding must add exactly zero to everything."""

    @property
    def kind(self) -> str | None:
        """The `kind` of data that it takes, or None for whatever the user gives."""
        return None

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def compares_passes(self) -> bool:
        """Whether the loss compares the step's values with those of `reference`, so that both must round alike."""
        return self.needs_reference

    @property
    def given(self) -> Any:
        """What the user passed, which is what a run records."""
        return self

    def check(self, model: Any, adapter: Any, data: Any) -> None:  # noqa: B027
        """Refuse bad input before anything compiles."""

    def for_data(self, adapter: Any, data: Any) -> "Objective":
        """This objective, with any settings that it takes from the adapter or the training data."""
        return self

    def source(self, model: Any, adapter: Any, data: Dataset) -> Source:
        """Where the updates of tokenised `data` come from."""
        if not (shares := can_share_prefixes(model, data.longest)):
            logger.info("Examples share no prefixes, because some are long enough for long RoPE.")
        return TextSource(data, shares)

    def idle_loss(self) -> Loss:
        """The sums of an update that has no micro-batch."""
        return Loss(jnp.zeros(()), jnp.zeros(()))

    def prepare(self, model: Any, adapter: Any, seed: int) -> Any:
        """The adapter that training starts from."""
        return adapter

    def reference(self, model: Any, adapter: Any, batch: Any) -> jax.Array:
        """A value for each sequence under the starting adapter, for an objective that `needs_reference`."""
        raise InputError("An objective that sets needs_reference must have a method reference(model, adapter, batch).")


@dataclasses.dataclass(frozen=True)
class CustomObjective(Objective):
    """A user's function, or a callable object with any of the hooks."""

    runs_the_decoder: ClassVar[bool] = False

    function: Callable[..., Loss]

    def __call__(self, model: Any, adapter: Any, batch: Any, key: jax.Array | None) -> Loss:
        return self.function(model, adapter, batch, key)

    @property
    def kind(self) -> str | None:
        return getattr(self.function, "kind", None)

    @property
    def needs_reference(self) -> bool:
        return getattr(self.function, "needs_reference", False)

    @property
    def given(self) -> Any:
        return self.function

    def check(self, model: Any, adapter: Any, data: Any) -> None:
        getattr(self.function, "check", super().check)(model, adapter, data)

    def prepare(self, model: Any, adapter: Any, seed: int) -> Any:
        return getattr(self.function, "prepare", super().prepare)(model, adapter, seed)

    def reference(self, model: Any, adapter: Any, batch: Any) -> jax.Array:
        return getattr(self.function, "reference", super().reference)(model, adapter, batch)
