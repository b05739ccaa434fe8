"""Several adapters in one compiled program, with one copy of the base.

The trials are padded to one shape and stacked, and to the training loop they are one adapter with one objective.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.lora.adapter import Adapter
from jaxlora.objectives.base import Loss, Objective
from jaxlora.training import step
from jaxlora.training.loss_scale import LossScale
from jaxlora.training.step import Learner, Stats, Sums, UpdateRule

_BY_TRIAL = Learner(adapter=0, moments=0, step=None, skipped=0, scale=0)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class EachTrial(Objective):
    """An objective over stacked trials. Trial `k`'s sums are the metrics `k/loss`, `k/accuracy` and so on."""

    runs_the_decoder: ClassVar[bool] = False  # It keeps no activations, since each trial takes its own gradient.

    objective: Objective
    trials: int
    # For each site, [trial][layer]: what B is multiplied by, so that the stack's scale becomes the trial's own.
    factors: tuple[tuple[str, tuple[tuple[float, ...], ...]], ...]
    together: int = 1  # How many trials are computed side by side. The rest take turns, in the same memory.

    @property
    def needs_reference(self) -> bool:
        return self.objective.needs_reference

    @property
    def given(self) -> Any:
        return self.objective.given

    def reference(self, model: Any, adapter: Adapter, batch: Any) -> jax.Array:
        return self.objective.reference(model, adapter, batch)

    def __call__(self, model: Any, stack: Adapter, batch: Any, key: jax.Array | None) -> Loss:
        return self.sums(model, stack, batch, None, None).loss

    def sums(self, model: Any, stack: Adapter, batch: Any, key: jax.Array | None, scales: LossScale | None) -> Sums:
        """With a `key`, each trial takes its own gradient. That of the loop would keep all their activations."""

        def run(trial: tuple[Adapter, dict[str, jax.Array], LossScale | None]) -> Sums:
            own, factors, scale = trial

            def objective(model: Any, adapter: Adapter, batch: Any, key: jax.Array | None) -> Loss:
                return self.objective(model, _rescaled(adapter, factors), batch, key)

            if key is None:
                return Sums(step.loss_sums(objective, model, own, batch), None)
            return step.differentiate(objective, model, own, batch, key, scale)[0]

        trials = stack, {name: jnp.array(values, jnp.float32) for name, values in self.factors}, scales
        sums = jax.lax.map(run, trials, batch_size=self.together if self.together > 1 else None)
        named = {"loss": sums.loss.total, **sums.loss.metrics}
        metrics = {f"{k}/{name}": value for name, values in named.items() for k, value in enumerate(values)}
        # The total says only whether some trial's loss is finite.
        return Sums(Loss(jnp.nanmin(sums.loss.total), sums.loss.weight[0], metrics), sums.gradients)


def _rescaled(adapter: Adapter, factors: Mapping[str, jax.Array]) -> Adapter:
    weights = dict(adapter.weights)
    for name, factor in factors.items():
        b = weights[name]["B"]
        weights[name] = weights[name] | {"B": b * factor.reshape(-1, *[1] * (b.ndim - 1))}
    return dataclasses.replace(adapter, weights=weights)


def stacked(starts: Sequence[Adapter]) -> tuple[Adapter, Any]:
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


def unstacked(stack: Adapter, index: int, start: Adapter) -> Adapter:
    weights = jax.tree.map(lambda own, all_: all_[index][tuple(map(slice, own.shape))], start.weights, stack.weights)
    return dataclasses.replace(start, weights=jax.device_put(weights))


@struct.dataclass
class EachTrialRule(UpdateRule):
    """Each trial is scaled, clipped, checked and stepped on its own. The run as a whole reports its best trial."""

    rates: Any  # [trials] float32

    def start(self, adapter: Any) -> Learner:
        return jax.vmap(step.new_learner, (0, None, None), _BY_TRIAL)(adapter, self.optimizer, self.first_scale)

    def _losses(self, sums: Sums) -> Loss:
        totals = jnp.stack([sums.loss.metrics[f"{k}/loss"] for k in range(len(self.rates))])
        return Loss(totals, jnp.broadcast_to(sums.loss.weight, totals.shape))

    def backed_off(self, scale: LossScale, sums: Sums) -> tuple[LossScale, jax.Array]:
        scale, again = jax.vmap(LossScale.backed_off)(scale, self._losses(sums), sums.gradients)
        return scale, again.any()

    def apply(self, learner: Learner, sums: Sums) -> tuple[Learner, Stats]:
        def apply(rate: jax.Array, learner: Learner, total: jax.Array, gradients: Adapter) -> tuple[Learner, Stats]:
            own = dataclasses.replace(self.optimizer, learning_rate=rate)
            return step.apply(own, learner, Sums(Loss(total, sums.loss.weight), gradients))

        trials, scale = range(len(self.rates)), learner.scale
        each_trial = jax.vmap(apply, (0, _BY_TRIAL, 0, 0), (_BY_TRIAL, 0))
        learner, each = each_trial(self.rates, learner, self._losses(sums).total, sums.gradients)
        metrics = {name: step.mean(total, sums.loss.weight) for name, total in sums.loss.metrics.items()}
        metrics |= {f"{k}/skipped": each.skipped[k] for k in trials}
        metrics |= {f"{k}/loss_scale": scale.factor[k] for k in trials} if scale else {}
        best = jnp.nanargmin(each.loss)
        return learner, Stats(each.loss[best], each.stepped.any(), each.skipped.all(), each.grad_norm[best], metrics)

    def rate(self, step: Any) -> None:
        return None

    def validation_loss(self, found: dict[str, float]) -> float:
        return float(np.fmin.reduce([found[f"{k}/loss"] for k in range(len(self.rates))]))
