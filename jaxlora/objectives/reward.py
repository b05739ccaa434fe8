"""Reward models: a scalar head read at each sequence's last token."""

import dataclasses
from typing import Any, ClassVar

import jax

from jaxlora.batch import Batch
from jaxlora.errors import check_number
from jaxlora.inference.checks import check_inputs, check_scores
from jaxlora.inference.scoring import read_scores
from jaxlora.lora.adapter import Adapter, add_head
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import batch_states
from jaxlora.objectives.pairs import over_pairs, sides
from jaxlora.objectives.ranking import bradley_terry


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward(Objective):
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
        check_number("center", self.center, least=0)

    def prepare(self, model: Model, adapter: Adapter, seed: int) -> Adapter:
        """`adapter`, with a new head if it has none."""
        return add_head(model, adapter, seed=seed) if isinstance(adapter, Adapter) and not adapter.has_head else adapter

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind, model, adapter, data)
        check_scores(adapter)

    def __call__(self, model: Model, adapter: Adapter, batch: Batch, key: jax.Array | None) -> Loss:
        check_scores(adapter)
        chosen, rejected = sides(batch, read_scores(*batch_states(model, adapter, batch, key), batch))
        losses = bradley_terry(chosen - rejected, margin=batch.margin) + self.center * (chosen + rejected) ** 2
        return over_pairs(batch, losses, chosen, rejected)
