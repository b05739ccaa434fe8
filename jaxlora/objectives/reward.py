"""Reward models: a scalar head read at each sequence's last token."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError, check_number
from jaxlora.kernels import Kernels
from jaxlora.lora.adapter import Adapter, add_head
from jaxlora.lora.apply import project
from jaxlora.lora.sites import SCORE
from jaxlora.models.decoder import Bound
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss
from jaxlora.objectives.checks import check_inputs
from jaxlora.objectives.logprobs import batch_states
from jaxlora.objectives.pairs import over_pairs, sides
from jaxlora.objectives.ranking import bradley_terry


def check_scores(adapter: Adapter | None) -> None:
    """Refuse an adapter that does not give one score a sequence."""
    if not isinstance(adapter, Adapter) or not adapter.has_head:
        raise InputError(
            "Scoring needs a reward adapter, which has a head. Train one with the reward objective, "
            "or load a PEFT adapter whose task_type is SEQ_CLS."
        )
    if (labels := adapter.weights[SCORE]["weight"].shape[-2]) != 1:
        raise InputError(f"This adapter classifies into {labels} labels; a reward adapter has num_labels=1.")


def read_scores(bound: Bound, states: jax.Array, batch: Batch) -> jax.Array:
    """Float32 scores [R, S] from final hidden states [R, T, hidden]."""
    last = jnp.take_along_axis(states, batch.last_slot[..., None], axis=1)
    return project(Kernels(), bound[SCORE], last.astype(jnp.float32))[..., 0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward:
    """Bradley-Terry on the scores of each pair, less the pair's margin if the data gives one.

    `center` adds that multiple of (chosen + rejected)^2, which keeps scores near zero.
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
