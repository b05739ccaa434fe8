"""What the training step asks of an objective."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import struct

from jaxlora import errors
from jaxlora.config import USUAL_RATE
from jaxlora.data import Update
from jaxlora.inference.checks import check_inputs
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.objectives.logprobs import label_logprobs, sum_by_sequence
from jaxlora.objectives.teacher import teacher_of
from jaxlora.storage.stored_names import stored_as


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
    weight: jax.Array
    metrics: dict[str, jax.Array] = struct.field(default_factory=dict)


class Objective(abc.ABC):
    """A pure function of a micro-batch, with hooks. A plain function that needs no hook is an objective too.

    Make a subclass a frozen dataclass, so that objectives with equal settings share their compiled programs.

    The hooks are `kind`, `needs_reference` with `reference`, `added_extras` with `add_extras`, `check`, `prepare`
    and `default_learning_rate`. KTO, for example, computes its KL estimate in `add_extras`, before each update.
    """

    @abc.abstractmethod
    def __call__(self, model: Any, adapter: Any, batch: Any, key: jax.Array | None) -> Loss:
        """`key` drives dropout, and is None in evaluation. Padding must add exactly zero to everything."""

    @property
    def kind(self) -> str | None:
        """The `kind` of data that it takes, or None for whatever it is given."""
        return None

    @property
    def needs_reference(self) -> bool:
        """Whether it reads `batch.reference`, which then holds the results of `reference`."""
        return False

    @property
    def added_extras(self) -> Mapping[str, str]:
        """The extras that it reads and that are not in the data. Each is for a "sequence" or for a "label"."""
        return {}

    @property
    def default_learning_rate(self) -> float:
        """AdamW's rate, where the `TrainConfig` has none."""
        return USUAL_RATE

    @property
    def compares_passes(self) -> bool:
        """Whether the loss compares the step's values with those of an earlier pass, so that both must round alike."""
        return self.needs_reference

    def reference(self, model: Any, adapter: Any, batch: Any) -> jax.Array:
        """[R, S]: each sequence's value under the starting adapter. By default, its labels' log-probability."""
        return sum_by_sequence(batch, label_logprobs(model, adapter, batch, None))

    def add_extras(self, trainer: Any, update: Update) -> Update:
        """`update` with the `added_extras`, which may come from the trainer's `logprobs`."""
        raise errors.InputError(
            f"This objective reads the extras {', '.join(self.added_extras)}. Add them with update.with_extras."
        )

    def check(self, model: Any, adapter: Any, data: Any) -> None:
        """Refuse bad input before anything compiles. By default, the data must be of its `kind`, if it has one."""
        if self.kind is not None:
            check_inputs(self.kind, model, adapter, data)
            check_predicts_tokens(adapter)
        if teacher := teacher_of(self):
            teacher.check(model, adapter, data, getattr(data, "longest", 0))

    def for_data(self, adapter: Any, data: Any) -> "Objective":
        """This objective, with any settings that it takes from the adapter or the training data."""
        return self

    def prepare(self, model: Any, adapter: Any, seed: int) -> Any:
        """The adapter that training starts from."""
        return adapter

    def prepare_data(self, data: Any) -> Any:
        """The data as its batches are to be drawn from it."""
        return data

    def with_teacher(self, teacher: Any) -> "Objective":
        """A copy with another value in its field `teacher`, which is how a step is given the placed weights."""
        other = copy.copy(self)
        object.__setattr__(other, "teacher", teacher)
        return other

    def check_number(self, name: str, **limits: Any) -> None:
        """Refuse a setting that is not a number, or not `whole`, `above`, at `least` or at `most` as `limits` say."""
        errors.check_number(name, getattr(self, name), **limits)

    def check_choice(self, name: str, choices: Iterable[Any]) -> None:
        """Refuse a setting that is not one of `choices`."""
        errors.check_choice(name, getattr(self, name), list(choices))


@dataclasses.dataclass(frozen=True)
class CustomObjective(Objective):
    """A user's function, or a callable object with any of these hooks."""

    function: Callable[..., Loss]

    def __call__(self, model: Any, adapter: Any, batch: Any, key: jax.Array | None) -> Loss:
        return self.function(model, adapter, batch, key)

    @property
    def kind(self) -> str | None:
        return getattr(self.function, "kind", None)

    @property
    def needs_reference(self) -> bool:
        return getattr(self.function, "needs_reference", False)

    def check(self, model: Any, adapter: Any, data: Any) -> None:
        getattr(self.function, "check", lambda *_: None)(model, adapter, data)

    def prepare(self, model: Any, adapter: Any, seed: int) -> Any:
        return getattr(self.function, "prepare", super().prepare)(model, adapter, seed)

    def reference(self, model: Any, adapter: Any, batch: Any) -> jax.Array:
        return getattr(self.function, "reference", super().reference)(model, adapter, batch)


def as_given(objective: Any) -> Any:
    """What the user passed, which is what a run records."""
    return objective.function if isinstance(objective, CustomObjective) else objective
