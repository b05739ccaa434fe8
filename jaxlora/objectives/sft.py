"""Supervised fine-tuning."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.balance import logprobs_and_balance
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import sum_by_sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFT(Objective):
    """Supervised fine-tuning. The loss is cross-entropy, as a mean over the labels of a whole update.

    Args:
        router_aux_loss_coef: The weight of the experts' load-balancing loss. By default, as the model's config says.

    Example:
        >>> run = jl.train(model, adapter, data, objective=jl.objectives.SFT())  # The default for such data.
    """

    kind: ClassVar[str] = "sft"

    router_aux_loss_coef: float | None = None

    def __post_init__(self) -> None:
        if self.router_aux_loss_coef is not None:
            self.check_number("router_aux_loss_coef", least=0)

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        logprobs, balance = logprobs_and_balance(model, adapter, batch, key, coefficient=self.router_aux_loss_coef)
        loss = Loss(-jnp.sum(logprobs * batch.label_weight), jnp.sum(batch.label_weight))
        if balance.losses is None:
            return loss
        return balance.add_to(loss, sum_by_sequence(batch, jnp.ones_like(logprobs)))
