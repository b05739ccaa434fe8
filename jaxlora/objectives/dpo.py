"""Direct preference optimisation and its relatives."""

import dataclasses
import logging
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.balance import logprobs_and_balance
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import sum_by_sequence
from jaxlora.objectives.pairs import bradley_terry, pair_loss, pair_sides

_DEFAULT_BETA = {"sigmoid": 0.1, "ipo": 0.1, "hinge": 0.1, "simpo": 2.0, "orpo": 0.1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DPO(Objective):
    """Train the policy itself on pairs. The loss is a mean over the pairs of a whole update.

    Args:
        loss: "sigmoid", "ipo" and "hinge" compare the policy with the one that training started from. "simpo" and
            "orpo" need no reference.
        beta: Scales the log-probabilities into rewards or, for ORPO, weighs the odds term. It defaults to 0.1, or 2 for
            SimPO.
        gamma: SimPO's target margin. The other losses ignore it.
        router_aux_loss_coef: The weight of the experts' load-balancing loss. By default, as the model's config says.

    Example:
        >>> run = jl.train(model, adapter, pairs, objective=jl.objectives.DPO(loss="ipo", beta=0.2))
    """

    kind: ClassVar[str] = "preference"

    loss: str = "sigmoid"
    beta: float | None = None
    gamma: float = 0.5
    router_aux_loss_coef: float | None = None

    def __post_init__(self) -> None:
        self.check_choice("loss", _DEFAULT_BETA)
        if self.beta is not None:
            self.check_number("beta", above=0)
        self.check_number("gamma")
        if self.router_aux_loss_coef is not None:
            self.check_number("router_aux_loss_coef", least=0)

    @property
    def needs_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    @property
    def default_learning_rate(self) -> float:
        """At SFT's rate, the chosen answers soon become far less likely too. ORPO's loss holds them up."""
        return super().default_learning_rate if self.loss == "orpo" else 2e-5

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        super().check(model, adapter, data)
        if data.has_margins:
            logging.getLogger("jaxlora").warning(
                "The field 'margin' is not read: DPO counts all pairs alike. Only a reward model uses it."
            )

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        beta = self.beta or _DEFAULT_BETA[self.loss]
        logprobs, balance = logprobs_and_balance(model, adapter, batch, key, coefficient=self.router_aux_loss_coef)
        logprobs = sum_by_sequence(batch, logprobs)
        lengths = jnp.maximum(sum_by_sequence(batch, jnp.ones(batch.label_weight.shape)), 1)
        scores = jnp.subtract(logprobs, batch.reference) if self.needs_reference else logprobs / lengths  # type: ignore[arg-type]
        chosen, rejected = pair_sides(batch, scores)

        if self.loss == "sigmoid":
            losses = bradley_terry(beta * (chosen - rejected))
        elif self.loss == "hinge":
            losses = jax.nn.relu(1 - beta * (chosen - rejected))
        elif self.loss == "ipo":
            losses = (jnp.subtract(*pair_sides(batch, scores / lengths)) - 1 / (2 * beta)) ** 2
        elif self.loss == "simpo":
            losses = bradley_terry(beta * (chosen - rejected), margin=self.gamma)
        else:
            losses = -chosen + beta * bradley_terry(_log_odds(chosen) - _log_odds(rejected))
        sides = jax.nn.one_hot(jnp.stack([batch.chosen, batch.rejected]), logprobs.shape[1]).mean(0)
        weights = (sides * batch.pair_weight[..., None]).sum(1)
        return balance.add_to(pair_loss(batch, losses, beta * chosen, beta * rejected), weights)


def _log_odds(logprob: jax.Array) -> jax.Array:
    logprob = jnp.minimum(logprob, -1e-7)  # A certain answer, or an unused entry, would have infinite odds.
    return logprob - jnp.log(-jnp.expm1(logprob))
