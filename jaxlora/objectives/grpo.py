"""Group relative policy optimisation: learning from rewards on the model's own answers."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlora.data import Dataset
from jaxlora.data.source import Source
from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.inference.checks import check_inputs
from jaxlora.inference.sampling import sampling
from jaxlora.lora.adapter import Adapter
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import label_logprobs, sum_by_sequence
from jaxlora.objectives.rollout_rows import RolloutBatch
from jaxlora.objectives.rollout_source import RolloutSource

_MOST_GENERATIONS, _MOST_TOKENS = 1024, 2**17


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPO(Objective):
    """Sample a group of answers to each prompt, and make those with the higher rewards likelier.

    `batch_size` counts prompts. The defaults are TRL's. Adapter dropout is off, since sampling has none.

    Args:
        reward: A function with TRL's signature, "exact_match", "last_number", "FILE.py:FUNCTION", a reward adapter or
            its folder, or a value function. Give several in a list or a dict, each alone or as (reward, weight).
        generations: How many answers to sample for each prompt.
        max_new_tokens: The most tokens in an answer.
        temperature: The temperature of sampling, and of the log-probabilities in the loss.
        top_k, top_p: As for `generate`. They narrow the sampling only.
        loss: "dapo" is a mean over all tokens, and "grpo" over answers of each one's mean. "dr_grpo" divides by the
            number of answers times `max_new_tokens`.
        beta: The weight of the KL divergence from the adapter that training started from.
        epsilon_low: How far the ratio of new to old probabilities may fall below 1 before it is clipped.
        epsilon_high: How far it may rise. By default, as far.
        ratio: Take that ratio for each "token", or its geometric mean over each "sequence", as GSPO does.
        scale_rewards: Divide advantages by the deviation of the rewards in the "group" or the "batch", or by "none".
        leave_one_out: Compare each reward with the mean of the others in its group, as RLOO does.
        iterations: How many updates to make on each batch of answers.
        mask_truncated: Learn nothing from answers that `max_new_tokens` cut off.
        sampled_at_once: The most answers that a device samples at a time. It changes speed, memory and rounding.

    Example:
        >>> prompts = jl.load_data("sums.jsonl", tokenizer, objective="grpo")
        >>> run = jl.train(model, adapter, prompts, objective=jl.objectives.GRPO(reward="last_number"))
    """

    kind: ClassVar[str] = "prompts"
    needs_the_loop: ClassVar[bool] = True

    reward: Any = dataclasses.field(default=(), compare=False)  # No compiled program depends on it.
    generations: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    loss: str = "dapo"
    beta: float = 0.0
    epsilon_low: float = 0.2
    epsilon_high: float | None = None
    ratio: str = "token"
    scale_rewards: str = "group"
    leave_one_out: bool = False
    iterations: int = 1
    mask_truncated: bool = False
    sampled_at_once: int | None = None

    def __post_init__(self) -> None:
        check_number("generations", self.generations, whole=True, least=2, most=_MOST_GENERATIONS)
        check_number("max_new_tokens", self.max_new_tokens, whole=True, least=1, most=_MOST_TOKENS)
        check_number("iterations", self.iterations, whole=True, least=1)
        if self.sampled_at_once is not None:
            check_number("sampled_at_once", self.sampled_at_once, whole=True, least=1)
        if self.temperature == 0:
            raise InputError("At temperature 0 all answers to a prompt are the same. Set a temperature such as 1.")
        sampling(self.temperature, self.top_k, self.top_p)
        check_number("beta", self.beta, least=0)
        check_number("epsilon_low", self.epsilon_low, above=0)
        if self.epsilon_high is not None:
            check_number("epsilon_high", self.epsilon_high, above=0)
        check_choice("loss", self.loss, ("dapo", "grpo", "dr_grpo"))
        check_choice("ratio", self.ratio, ("token", "sequence"))
        check_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        for name in ("leave_one_out", "mask_truncated"):
            check_choice(name, getattr(self, name), (False, True))
        if self.reward is None or isinstance(self.reward, str):  # So that it is not recorded as one of the settings.
            object.__setattr__(self, "reward", [self.reward] if self.reward else ())

    @property
    def compares_passes(self) -> bool:
        return self.beta > 0 or self.iterations > 1

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind, model, adapter, data)
        check_predicts_tokens(adapter)

    def source(self, model: Model, adapter: Any, data: Dataset) -> Source:
        return RolloutSource(self, model, adapter, data)

    def reference(self, model: Model, adapter: Adapter | None, batch: RolloutBatch) -> jax.Array:
        """[R, L]: the labels' log-probabilities."""
        return label_logprobs(model, adapter, batch, None, self.temperature)

    def idle_loss(self) -> Loss:
        names = ["clipped", "logprob_gap", *["kl"] * (self.beta > 0)]
        return Loss(jnp.zeros(()), jnp.ones(()), {name: jnp.zeros(()) for name in names})

    def __call__(self, model: Model, adapter: Adapter | None, batch: RolloutBatch, key: jax.Array | None) -> Loss:
        logprobs = self.reference(model, adapter, batch)
        old = jnp.where(batch.is_on_policy[:, None], jax.lax.stop_gradient(logprobs), batch.old_logprob)
        log_ratios = own_log_ratios = logprobs - old
        if self.ratio == "sequence":
            means = sum_by_sequence(batch, log_ratios) / jnp.maximum(sum_by_sequence(batch, jnp.ones_like(old)), 1)
            # A masked sum, because the gradient of a lookup is a scatter, which adds in no fixed order on a GPU.
            member = batch.label_sequence[..., None] == jnp.arange(means.shape[1])
            log_ratios = jnp.where(member, means[:, None], 0).sum(-1)
        ratios, low, high = jnp.exp(log_ratios), 1 - self.epsilon_low, 1 + (self.epsilon_high or self.epsilon_low)
        plain, clipped = ratios * batch.advantage, jnp.clip(ratios, low, high) * batch.advantage
        losses, metrics = -jnp.minimum(plain, clipped), {"clipped": clipped < plain}
        if self.beta:
            gap = batch.starting_logprob - logprobs
            # The ratio makes the gradient that of the KL divergence itself, as in TRL.
            metrics["kl"] = (jnp.expm1(gap) - gap) * jnp.exp(own_log_ratios)
            losses += self.beta * metrics["kl"]
        sums = {name: jnp.sum(x * batch.label_weight * batch.token_share[:, None]) for name, x in metrics.items()}
        sums["logprob_gap"] = jnp.sum(abs(old - batch.sampled_logprob) * batch.trained_share[:, None])
        return Loss(jnp.sum(losses * batch.loss_share), jnp.sum(batch.row == 0), sums)
