"""Several adapters in one compiled program, with one copy of the base.

The trials are padded to one shape and stacked. To a `Trainer` they are one adapter, whose sums and statistics have a
first axis of trials. Each micro-batch says in an extra which of them learn from it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxlora.core import Trainer, programs, step
from jaxlora.core.loss_scale import LossScale
from jaxlora.core.policy import Policy
from jaxlora.core.step import Learner, Stats, Sums, UpdateRule
from jaxlora.lora.adapter import Adapter
from jaxlora.objectives import Loss, Objective

_MARKS = "sweep/trials"
_BY_TRIAL = Learner(adapter=0, moments=0, step=None, skipped=0, scale=0)  # type: ignore[arg-type]
# For each site, [trial][layer]: what B is multiplied by, so that the stack's scale becomes the trial's own.
Factors = tuple[tuple[str, tuple[tuple[float, ...], ...]], ...]


class Trials(Trainer):
    """A `Trainer` that has been prepared for its first trial, and is then given them all."""

    together = 1  # How many trials are computed side by side. The rest take turns, in the same memory.

    def stack(self, starts: Sequence[Adapter], rates: Sequence[float]) -> None:
        self.starts, count = starts, len(starts)
        self.start, self._factors = _stacked(starts)
        scale = jax.tree.map(lambda x: np.full(count, x), self.rule.first_scale)
        ones = np.ones(count, bool)
        self.rule = EachTrialRule(self.rule.optimizer, np.array(rates, np.float32), ones, ~ones, first_scale=scale)

    def differentiated(self, objective: Objective) -> "EachTrial":
        return EachTrial(objective, self._factors, self.together)

    def blank(self, batch: Any, objective: Objective) -> Any:
        return for_trials(super().blank(batch, objective), np.ones(len(self.starts)))

    def trial(self, number: int, stack: Any = None) -> Policy:
        """One trial as an ordinary adapter on the devices. All have the same shapes, and so the same programs."""
        policy = Policy(self.model, self.starts[number], self.reference, self.config, self.group)
        policy.placed, policy.plan, policy.steps_done = self.placed, self.plan, self.steps_done
        stack = self.placed_adapter if stack is None else stack
        policy.placed_adapter = self.placed.run_small(
            _one, self._factors, stack, np.int32(number), static=(0,), shared=(2,)
        )
        policy.placed_reference = self.placed_reference
        return policy

    def unstacked(self, stack: Adapter, number: int) -> Adapter:
        start = self.starts[number]
        weights = jax.tree.map(
            lambda own, all_: all_[number][tuple(map(slice, own.shape))], start.weights, stack.weights
        )
        return dataclasses.replace(start, weights=jax.device_put(weights))


def for_trials(batch: Any, chosen: np.ndarray) -> Any:
    """`batch`, marked for the trials that are `chosen`."""
    marks = np.tile(chosen.astype(np.float32), (len(batch.row), 1))
    return dataclasses.replace(batch, extras={**batch.extras, _MARKS: marks})


@dataclasses.dataclass(frozen=True)
class EachTrial:
    """The sums of every trial. Each takes its own gradient, since that of a loop would keep all their activations."""

    objective: Objective
    factors: Factors
    together: int

    @property
    def teacher(self) -> Any:
        return getattr(self.objective, "teacher", None)

    def with_teacher(self, teacher: Any) -> "EachTrial":
        return dataclasses.replace(self, objective=self.objective.with_teacher(teacher))

    def __call__(self, model: Any, stack: Adapter, batch: Any, key: jax.Array, scales: LossScale | None) -> Sums:
        extras = dict(batch.extras)
        chosen, batch = extras.pop(_MARKS)[0] > 0, programs.contents(dataclasses.replace(batch, extras=extras))

        @jax.jit
        def sums(own: Adapter, factors: dict[str, jax.Array], scale: LossScale | None) -> Sums:
            def objective(model: Any, adapter: Adapter, batch: Any, key: jax.Array | None) -> Loss:
                return self.objective(model, _rescaled(adapter, factors), batch, key)

            return step.differentiate(objective, model, own, batch, key, scale)[0]

        def if_chosen(trial: tuple[Any, ...]) -> Sums:
            shapes = sums.eval_shape(*trial[1:])
            return jax.lax.cond(trial[0], sums, lambda *_: optax.tree.zeros_like(shapes), *trial[1:])

        trials = chosen, stack, _as_arrays(self.factors), scales
        return jax.lax.map(if_chosen, trials, batch_size=self.together if self.together > 1 else None)


def _as_arrays(factors: Factors) -> dict[str, jax.Array]:
    return {name: jnp.array(values, jnp.float32) for name, values in factors}


def _one(factors: Factors, stack: Adapter, number: jax.Array) -> Adapter:
    return _rescaled(*jax.tree.map(lambda leaf: leaf[number], (stack, _as_arrays(factors))))


def _rescaled(adapter: Adapter, factors: Mapping[str, jax.Array]) -> Adapter:
    weights = dict(adapter.weights)
    for name, factor in factors.items():
        b = weights[name]["B"]
        weights[name] = weights[name] | {"B": b * factor.reshape(-1, *[1] * (b.ndim - 1))}
    return dataclasses.replace(adapter, weights=weights)


def _stacked(starts: Sequence[Adapter]) -> tuple[Adapter, Factors]:
    """The trials as one pytree, and their factors. Padding is zero in both A and B, so it gets no gradient."""
    widest = max(starts, key=lambda start: start.config.r)

    def stack(like: jax.Array, *leaves: jax.Array) -> np.ndarray:
        padded = np.zeros((len(leaves), *like.shape), like.dtype)
        for into, leaf in zip(padded, leaves, strict=True):
            into[tuple(map(slice, leaf.shape))] = leaf
        return padded

    weights = jax.tree.map(stack, widest.weights, *(start.weights for start in starts))
    config = dataclasses.replace(widest.config, lora_alpha=1, alpha_pattern={})
    common = dataclasses.replace(widest, weights=weights, config=config)
    factors = tuple(
        (shared.site.name, tuple(tuple(np.divide(own.scales, [s or 1 for s in shared.scales])) for own in owns))
        for shared, *owns in zip(common.targets, *(start.targets for start in starts), strict=True)
        if any(shared.ranks)
    )
    return common, factors


@struct.dataclass
class EachTrialRule(UpdateRule):
    """Each trial is scaled, clipped, checked and stepped on its own."""

    rates: Any  # [trials] float32
    active: Any  # [trials] bool: those that have neither diverged nor stopped early
    idle: Any  # [trials] bool: those of them that have no rows in this update, and still step

    def start(self, adapter: Any) -> Learner:
        def start(own: Adapter, scale: LossScale | None) -> Learner:
            return UpdateRule(self.optimizer, first_scale=scale).start(own)

        return jax.vmap(start, out_axes=_BY_TRIAL)(adapter, self.first_scale)

    def _for_each(self, sums: Sums) -> Sums:
        """The sums of an update with no rows at all have no axis of trials."""
        weight = jnp.where(self.idle, 1, sums.loss.weight) * self.active
        return Sums(Loss(jnp.broadcast_to(sums.loss.total, weight.shape), weight, sums.loss.metrics), sums.gradients)

    def backed_off(self, scale: LossScale, sums: Sums) -> tuple[LossScale, jax.Array]:
        scale, again = jax.vmap(super().backed_off)(scale, self._for_each(sums))
        return scale, again.any()

    def apply(self, learner: Learner, sums: Sums) -> tuple[Learner, Stats]:
        def apply(rate: jax.Array, learner: Learner, sums: Sums) -> tuple[Learner, Stats]:
            return UpdateRule(dataclasses.replace(self.optimizer, learning_rate=rate)).apply(learner, sums)

        return jax.vmap(apply, (0, _BY_TRIAL, 0), (_BY_TRIAL, 0))(self.rates, learner, self._for_each(sums))
