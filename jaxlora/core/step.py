"""The pure pieces of an update, for any model, adapter and objective: differentiate, accumulate, apply."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxlora.batch import Array, Batch
from jaxlora.core.loss_scale import LossScale
from jaxlora.core.optimizer import Optimizer
from jaxlora.errors import InputError
from jaxlora.kernels.scopes import stage
from jaxlora.objectives.base import Loss
from jaxlora.storage.stored_names import stored_as

LossFunction = Callable[[Any, Any, Any, jax.Array | None], Loss]  # (model, adapter, batch, key)

# Sums are divided by their weight in `apply`, and the caller says when that is, so this never emits by itself.
_ACCUMULATOR = optax.MultiSteps(optax.identity(), np.iinfo(np.int32).max, use_grad_mean=False)
_REPORTED = ("loss", "examples", "labels")  # Results that a metric of the same name must not replace.


@stored_as(loss="loss", gradients="gradients")
@struct.dataclass
class Sums:
    """A loss and the gradient of its total, not yet divided by the weight."""

    loss: Loss
    gradients: Any


@stored_as(adapter="adapter", moments="moments", step="step", skipped="skipped", scale="loss_scale")
@struct.dataclass
class Learner:
    """What an update changes."""

    adapter: Any
    moments: optax.OptState
    step: Array  # [] int32: updates so far, skipped ones included
    skipped: Array  # [] int32
    scale: LossScale | None = None  # Only for a model in float16.


@struct.dataclass
class Stats:
    """What one call measured. All are scalars."""

    loss: jax.Array  # The weighted mean over the update so far.
    stepped: jax.Array  # Whether the optimiser changed the adapter.
    skipped: jax.Array  # Whether an update was due and was dropped: it was not finite, or had nothing to learn from.
    grad_norm: jax.Array  # Before clipping; 0 while only accumulating.
    metrics: dict[str, jax.Array]
    learning_rate: jax.Array | None = None  # Only a `Trainer` with AdamW gives this.
    sync_seconds: float | None = None  # How long its devices took to exchange their sums.


def dropout_key(seed: Array, step: Array, part: Array) -> jax.Array:
    """The key for one part of one update. When nothing draws from it, it is not even compiled."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), part)


def loss_sums(objective: LossFunction, model: Any, adapter: Any, batch: Any, key: jax.Array | None = None) -> Loss:
    """The objective's sums, as float32 scalars."""
    try:
        loss = objective(model, adapter, batch, key)
    except (KeyError, TypeError) as error:
        if isinstance(batch, Batch):
            error.add_note(
                f"The batch's extras are {list(batch.extras)}; load_data(extras=...) and update.with_extras add others."
                + " Its reference is None unless the objective sets needs_reference = True." * (batch.reference is None)
            )
        raise
    if not isinstance(loss, Loss) or any(jnp.ndim(leaf) for leaf in jax.tree.leaves(loss)):
        raise InputError("The objective must return jaxlora.objectives.Loss(total, weight), with scalar sums in it.")
    metrics = {f"{name}_metric" if name in _REPORTED else name: value for name, value in loss.metrics.items()}
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), Loss(loss.total, loss.weight, metrics))


def differentiate(
    objective: LossFunction, model: Any, adapter: Any, batch: Any, key: jax.Array, scale: LossScale | None = None
) -> tuple[Sums, Any]:
    """The sums, and the function from `jax.vjp`, which holds what the forward pass saved."""

    def total(adapter: Any) -> tuple[jax.Array, Loss]:
        loss = loss_sums(objective, model, adapter, batch, key)
        return loss.total, loss

    value, backward, loss = jax.vjp(total, adapter, has_aux=True)
    if scale is None:
        return Sums(loss, *backward(jnp.ones_like(value))), backward
    return Sums(loss, *scale.unscaled(backward(scale.factor))), backward


def without_metrics(sums: Sums) -> Sums:
    """What the optimiser needs, whose structure is the same for every objective."""
    return Sums(Loss(sums.loss.total, sums.loss.weight), sums.gradients)


def mean_metrics(loss: Loss) -> dict[str, Any]:
    return {name: mean(value, loss.weight) for name, value in loss.metrics.items()}


def no_sums(like: Sums) -> optax.MultiStepsState:
    return _ACCUMULATOR.init(like)


@stage("accumulate")
def accumulate(pending: optax.MultiStepsState | None, sums: Sums) -> optax.MultiStepsState:
    """Add one micro-batch. The result's `acc_grads` holds the running Sums, and `mini_step` counts them."""
    return _ACCUMULATOR.update(sums, no_sums(sums) if pending is None else pending)[1]


def mean(total: jax.Array, weight: jax.Array) -> jax.Array:
    return total / (weight + (weight <= 0))  # Plain arithmetic, which NumPy does without compiling.


def with_scale(stats: Stats, scale: LossScale | None) -> Stats:
    """`stats`, with any loss scale among its metrics."""
    return stats if scale is None else dataclasses.replace(stats, metrics=stats.metrics | {"loss_scale": scale.factor})


@struct.dataclass
class UpdateRule:
    """How an update's sums become a new adapter, in `Trainer` and in `train_step`. A sweep maps it over its trials."""

    optimizer: Optimizer
    first_scale: LossScale | None = struct.field(default=None, kw_only=True)

    def start(self, adapter: Any) -> Learner:
        zero = jnp.zeros((), jnp.int32)
        return Learner(adapter, self.optimizer.at(zero).init(adapter), step=zero, skipped=zero, scale=self.first_scale)

    def backed_off(self, scale: LossScale, sums: Sums) -> tuple[LossScale, jax.Array]:
        """A loss scale, and whether `sums` must be computed again with it."""
        return scale.backed_off(sums.loss, sums.gradients)

    @stage("optimizer")
    def apply(self, learner: Learner, sums: Sums) -> tuple[Learner, Stats]:
        """Divide by the weight, clip and step. If anything is not finite, only the counters move."""
        weight, optimizer = sums.loss.weight, self.optimizer.at(learner.step)
        loss = mean(sums.loss.total, weight)
        gradients = optax.tree.cast_like(jax.tree.map(lambda x: mean(x, weight), sums.gradients), learner.adapter)
        norm = optax.tree.norm(gradients).astype(jnp.float32)
        updates, moments = optimizer.update(gradients, learner.moments, learner.adapter, value=loss)
        adapter = optax.apply_updates(learner.adapter, updates)
        good = (weight > 0) & jnp.isfinite(jnp.stack([loss, weight, norm, optax.tree.norm(adapter)])).all()
        adapter, moments = jax.tree.map(
            lambda new, old: jnp.where(good, new, old).astype(old.dtype),
            (adapter, moments),
            (learner.adapter, learner.moments),
        )
        scale = learner.scale and learner.scale.grown(good & (norm > 0))
        after = Learner(adapter, moments, step=learner.step + 1, skipped=learner.skipped + ~good, scale=scale)
        return after, Stats(loss=loss, stepped=good, skipped=~good, grad_norm=norm, metrics={})


def apply_rule(rule: UpdateRule, learner: Learner, sums: Sums, scale: LossScale | None) -> tuple[Learner, Stats]:
    """The last program of a `Trainer`'s update. `scale` is the one at which `sums` were found."""
    learner = dataclasses.replace(learner, scale=scale and scale.unless_lowest(learner.scale))
    after, stats = rule.apply(learner, sums)
    rate = rule.optimizer.rate(learner.step) if rule.optimizer.custom is None else None
    return after, with_scale(dataclasses.replace(stats, learning_rate=rate), learner.scale)
