"""Reward models: a scalar head read at each sequence's last token."""

import dataclasses
from typing import ClassVar

import jax

from jaxlora.batch import Batch
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.base import Loss
from jaxlora.objectives.heads import ScoreObjective, head_outputs
from jaxlora.objectives.pairs import bradley_terry, pair_loss, pair_sides


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward(ScoreObjective):
    """Train a reward model on pairs. An adapter that has no scoring head gains one.

    The loss is Bradley-Terry on the scores of each pair, less the pair's margin if the data gives one.

    Args:
        center: Adds this multiple of (chosen + rejected)^2 to the loss, which keeps scores near zero.

    Example:
        >>> reward = jl.train(model, adapter, pairs, objective=jl.objectives.Reward(center=0.01)).adapter
    """

    kind: ClassVar[str] = "preference"

    center: float = 0.0

    def __post_init__(self) -> None:
        self.check_number("center", least=0)

    def __call__(self, model: Model, adapter: Adapter, batch: Batch, key: jax.Array | None) -> Loss:
        chosen, rejected = pair_sides(batch, head_outputs(model, adapter, batch, key).squeeze(-1))
        losses = bradley_terry(chosen - rejected, margin=batch.margin) + self.center * (chosen + rejected) ** 2
        return pair_loss(batch, losses, chosen, rejected)
