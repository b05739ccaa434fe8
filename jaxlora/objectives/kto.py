"""Kahneman-Tversky optimisation, for single answers that are marked as good or bad."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.batch import Batch
from jaxlora.data import Dataset, Update
from jaxlora.errors import InputError
from jaxlora.inference import Trajectory
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.balance import logprobs_and_balance
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import sum_by_sequence

_SEARCHED = 1024  # Examples, for one with another prompt.


@dataclasses.dataclass(frozen=True, kw_only=True)
class KTO(Objective):
    """Make good answers likelier and bad ones less likely, against the policy that training started from.

    The loss is a mean over the answers of a whole update, and so is the estimate of the KL divergence in it.

    That estimate pairs each prompt with the answer to the nearest different prompt before it, in the update or else in
    the data. It is the mean of those pairs' log-probabilities less the reference's, or 0 if that is negative. An
    answer's reward is `beta` times the same difference. `margin` is the mean reward, with that of a bad answer negated,
    and `accuracy` is the share of answers for which that value is positive.

    In the data, `skip_bad` leaves out records whose mark is empty, "N/A" or "neutral". Turn ratings such as stars into
    true and false with a threshold of your own.

    Args:
        beta: Scales the log-probabilities into rewards.
        desirable_weight: The weight of each good answer's loss.
        undesirable_weight: That of each bad answer's. Raise the weight of the rarer kind until both count alike.
        router_aux_loss_coef: The weight of the experts' load-balancing loss. By default, as the model's config says.

    Example:
        >>> rated = jl.load_data("thumbs.jsonl", tokenizer, objective="kto")
        >>> run = jl.train(model, adapter, rated, objective=jl.objectives.KTO(beta=0.1))
    """

    kind: ClassVar[str] = "unpaired"
    needs_reference: ClassVar[bool] = True
    added_extras: ClassVar[Mapping[str, str]] = {"kl": "sequence"}
    default_learning_rate: ClassVar[float] = 2e-5  # At SFT's rate, the good answers soon become far less likely too.

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    router_aux_loss_coef: float | None = None

    def __post_init__(self) -> None:
        for name in ("beta", "desirable_weight", "undesirable_weight"):
            self.check_number(name, above=0)
        if self.router_aux_loss_coef is not None:
            self.check_number("router_aux_loss_coef", least=0)

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        super().check(model, adapter, data)
        if len(data) < 2:
            raise InputError("KTO compares each prompt with the answer to another, so it needs two examples or more.")

    def add_extras(self, trainer: Any, update: Update) -> Update:
        """Estimate how far the policy has moved as TRL does: on each prompt with the answer to another."""
        mismatched = trainer.pack([[each] for each in _mismatched(update, trainer.model.config.position_limit)])
        now, before = trainer.logprobs(mismatched), trainer.logprobs(mismatched, reference=True)
        ratios = np.concatenate([now[number].astype(np.float64) - before[number] for number in now])
        return update.with_extras(kl=max(math.fsum(ratios) / len(now), 0) if np.isfinite(ratios).all() else math.nan)

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        logprobs, balance = logprobs_and_balance(model, adapter, batch, key, coefficient=self.router_aux_loss_coef)
        ratios = sum_by_sequence(batch, logprobs) - batch.reference  # type: ignore[operator]
        is_good, kl, is_real = batch.extras["desirable"] > 0, batch.extras["kl"], batch.sequence_id >= 0
        sign, weights = jnp.where(is_good, 1, -1), jnp.where(is_good, self.desirable_weight, self.undesirable_weight)
        losses = weights * jax.nn.sigmoid(-self.beta * sign * (ratios - kl))
        metrics = {"accuracy": sign * ratios > 0, "margin": self.beta * sign * ratios, "kl": kl}
        sums = {name: jnp.sum(values * is_real) for name, values in metrics.items()}
        return balance.add_to(Loss(jnp.sum(losses * is_real), jnp.sum(is_real), sums), jnp.asarray(is_real))


def _prompt_and_answer(data: Dataset, index: int) -> tuple[list[int], list[int]]:
    example = data[index]
    start, end = int(example.trained[0].argmax()), example.trained[0].tobytes().rfind(1) + 1
    return example.tokens[0][:start].tolist(), example.tokens[0][start:end].tolist()


def _mismatched(update: Update, position_limit: int | None) -> list[Trajectory]:
    data, indices, found = update.data, update.indices, []
    examples = [_prompt_and_answer(data, index) for index in indices]
    for number, (prompt, _) in enumerate(examples):
        # Where the update has no other prompt, as when it is an epoch's last, one comes from the data before it.
        earlier = (examples[number - back] for back in range(1, len(examples)))
        further = (_prompt_and_answer(data, indices[number] - back) for back in range(1, min(len(data), _SEARCHED)))
        answer = next((answer for other, answer in itertools.chain(earlier, further) if other != prompt), None)
        if answer is None:  # All the answers are to one prompt.
            answer = (examples[number - 1] if len(examples) > 1 else _prompt_and_answer(data, indices[0] - 1))[1]
        tokens = np.array(prompt + answer)[:position_limit]
        found.append(Trajectory(tokens, np.arange(len(tokens)) >= len(prompt)))
    return found
