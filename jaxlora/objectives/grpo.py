"""Group relative policy optimisation: learning from rewards on the model's own answers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.balance import logprobs_and_balance
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import for_each_label, sum_by_sequence

_MOST_GENERATIONS, _MOST_TOKENS = 1024, 2**17


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPO(Objective):
    """Sample a group of answers to each prompt, and make those with the higher rewards likelier.

    `batch_size` counts prompts. The defaults are TRL's. Adapter dropout is off, since sampling has none.

    The loss includes an answer's stop token. A draw depends only on the seed, the batch's number, the prompt's place in
    the data and the answer's number.

    Beside the prompts, the answers and the records' fields, a reward function may name these arguments:

    - `completion_ids` has each answer's tokens. In training, they include the stop token.
    - `finish_reasons` says why each answer ended: "stop", "length" or, with tools, "tool_calls".
    - `trainer_state` has `global_step`, which is the number of updates so far, `max_steps`, `epoch` and
      `num_train_epochs`.
    - `log_metric(name, value)` adds the mean of a batch's values to the history. A name that the history already uses
      gets "_metric" after it.
    - `log_extra(column, values)` adds a value for each answer to the run's samples, under "extra".

    In a job of several processes, only the first calls the reward functions. All `async` ones run at the same time on
    one lasting event loop, so they can share a client. FILE.py is imported as an ordinary module, once, and again if
    you edit it or a file that it imported. It can import the files beside it and use a process pool. A whole reward
    model that is given by name is loaded in the default dtype, and the memory plan counts it. A run refuses to resume
    if that model's weights or tokenizer have changed.

    If a device can sample all its answers at once, a group shares its prompt's keys and values. If not, each answer
    that ends makes room for another. With `reproducible`, a device samples one group at a time. In training, a prompt
    and its answers share one row of up to 8,192 tokens (2,048 on a CPU), or of `row_length`. A larger group takes
    several rows, each with a copy of the prompt.

    A plain tool whose time is up is interrupted. On Windows, or on any thread but the main one, it is left running. An
    environment's instances are made once and reset often, which in `jaxlora chat` is at each of your lines. One
    answer's calls to them run in order. In a job of several processes, each calls the tools for its own prompts and
    scores its own environments, except that with a sharded base the first does it all. The history's `turns` and
    `tools/call_frequency` are means for an answer, `tools/failure_frequency` is a share of the calls, and the counts of
    failures are for a batch.

    An answer keeps its keys and values from turn to turn. It reads a tool's result one token at a time, while the other
    answers sample. (In `generate`, a long result for a few prompts is read at once.) No draw or rounding depends on
    when a result comes. So a model with experts, or one that is sharded over several processes, reads results only when
    every answer has ended its turn.

    Args:
        reward: A function with TRL's signature, "exact_match", "last_number", "math", "FILE.py:FUNCTION", a whole
            reward model or a reward adapter, or the folder or Hub id of one, or a value function. Give several in a
            list or a dict, each alone or as (reward, weight).
        tools: Functions that the model may call, plain or async, each with type hints and a Google-style docstring.
            One may be named as "FILE.py:FUNCTION".
        environment: A class, or "FILE.py:CLASS", with an instance for each answer. `reset(**record)` starts it, and its
            other public methods are tools. `get_reply(text)` may answer as the user, and `get_reward()` may score it.
            A dict holds several, by the name in each record's field `environment`.
        max_turns: The most turns that the model takes in an answer. Calls in the last are not made.
        tool_timeout: The seconds after which a call becomes an error that the model reads, or None for no limit.
        tool_threads: How many plain functions may run at once. By default, one at a time on the caller's thread.
        generations: How many answers to sample for each prompt.
        max_new_tokens: The most tokens in an answer, with any results and replies between its turns.
        temperature: The temperature of sampling, and of the log-probabilities in the loss.
        top_k, top_p: As for `generate`. They narrow the sampling only.
        loss: "dapo" is a mean over all tokens, and "grpo" over answers of each one's mean. "dr_grpo" divides by the
            number of answers times `max_new_tokens`.
        beta: The weight of the KL divergence from the adapter that training started from.
        epsilon_low: How far the ratio of new to old probabilities may fall below 1 before it is clipped.
        epsilon_high: How far it may rise. By default, as far.
        ratio: Take that ratio for each "token", or its geometric mean over each "sequence", as GSPO does.
        scale_rewards: Divide advantages by the deviation of the rewards in the "group" or the "batch", or by "none".
        leave_one_out: Compare each reward with the mean of the others in its group. With
            `scale_rewards="none"`, that is RLOO's advantage.
        iterations: How many updates to make on each batch of answers.
        mask_truncated: Learn nothing from answers that `max_new_tokens` cut off. Their rewards still count in their
            groups.
        sampled_at_once: The most answers that a device samples at a time. It changes speed, memory and rounding.
            By default it is 256, or 64 on a CPU, and is lowered until their keys and values fit in the larger of
            2 GiB and half the size of the weights.
        router_aux_loss_coef: The weight of the experts' load-balancing loss. By default, as the model's config says.

    Example:
        >>> prompts = jl.load_data("sums.jsonl", tokenizer, objective="grpo")
        >>> run = jl.train(model, adapter, prompts, objective=jl.objectives.GRPO(reward="last_number"))
    """

    kind: ClassVar[str] = "prompts"
    # The shares are of the whole update, in which answers with no advantage count though they are in no row.
    added_extras: ClassVar[Mapping[str, str]] = {
        "advantage": "sequence",
        "loss_share": "sequence",  # The weight in the loss of one of its tokens.
        "token_share": "sequence",  # One over the number of tokens that are not masked.
        "trained_share": "sequence",  # One over the number of those in rows.
        "is_on_policy": "sequence",  # Whether the adapter is still the one that sampled.
        "sampled_logprob": "label",
        "old_logprob": "label",  # Under the adapter that sampled, as training computes it.
        "starting_logprob": "label",  # Under the adapter that training started from.
    }

    reward: Any = dataclasses.field(default=(), compare=False)  # No compiled program depends on it.
    tools: Any = dataclasses.field(default=(), compare=False)
    environment: Any = dataclasses.field(default=(), compare=False)
    max_turns: int | None = None
    tool_timeout: float | None = 60.0
    tool_threads: int | None = None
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
    router_aux_loss_coef: float | None = None

    def __post_init__(self) -> None:
        self.check_number("generations", whole=True, least=2, most=_MOST_GENERATIONS)
        self.check_number("max_new_tokens", whole=True, least=1, most=_MOST_TOKENS)
        self.check_number("iterations", whole=True, least=1)
        for name in ("sampled_at_once", "max_turns", "tool_threads"):
            if getattr(self, name) is not None:
                self.check_number(name, whole=True, least=1)
        if self.temperature == 0:
            raise InputError("At temperature 0 all answers to a prompt are the same. Set a temperature such as 1.")
        self.check_number("temperature", above=0)
        if self.top_k is not None:
            self.check_number("top_k", whole=True, least=1)
        if self.top_p is not None:
            self.check_number("top_p", above=0, most=1)
        self.check_number("beta", least=0)
        if self.router_aux_loss_coef is not None:
            self.check_number("router_aux_loss_coef", least=0)
        self.check_number("epsilon_low", above=0)
        if self.epsilon_high is not None:
            self.check_number("epsilon_high", above=0)
        self.check_choice("loss", ("dapo", "grpo", "dr_grpo"))
        self.check_choice("ratio", ("token", "sequence"))
        self.check_choice("scale_rewards", ("group", "batch", "none"))
        for name in ("leave_one_out", "mask_truncated"):
            self.check_choice(name, (False, True))
        for name in ("reward", "tools", "environment"):  # So that none is recorded as one of the settings.
            if (given := getattr(self, name)) is None or isinstance(given, str):
                object.__setattr__(self, name, () if not given else {None: given} if name == "environment" else [given])

    @property
    def compares_passes(self) -> bool:
        return self.beta > 0 or self.iterations > 1

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        extras = {
            name: for_each_label(batch, jnp.asarray(batch.extras[name])) if unit == "sequence" else batch.extras[name]
            for name, unit in GRPO.added_extras.items()
        }
        logprobs, balance = logprobs_and_balance(
            model, adapter, batch, temperature=self.temperature, coefficient=self.router_aux_loss_coef
        )
        old = jnp.where(extras["is_on_policy"] > 0, jax.lax.stop_gradient(logprobs), extras["old_logprob"])
        log_ratios = own_log_ratios = logprobs - old
        if self.ratio == "sequence":
            lengths = jnp.maximum(sum_by_sequence(batch, jnp.ones_like(old)), 1)
            log_ratios = for_each_label(batch, sum_by_sequence(batch, log_ratios) / lengths)
        ratios, low, high = jnp.exp(log_ratios), 1 - self.epsilon_low, 1 + (self.epsilon_high or self.epsilon_low)
        plain, clipped = ratios * extras["advantage"], jnp.clip(ratios, low, high) * extras["advantage"]
        losses, metrics = -jnp.minimum(plain, clipped), {"clipped": clipped < plain}
        if self.beta:
            gap = extras["starting_logprob"] - logprobs
            # The ratio makes the gradient that of the KL divergence itself, as in TRL.
            metrics["kl"] = (jnp.expm1(gap) - gap) * jnp.exp(own_log_ratios)
            losses += self.beta * metrics["kl"]
        sums = {name: jnp.sum(values * extras["token_share"]) for name, values in metrics.items()}
        sums["logprob_gap"] = jnp.sum(abs(old - extras["sampled_logprob"]) * extras["trained_share"])
        # The shares already make it a mean, so the update's first row alone has a weight.
        loss = Loss(jnp.sum(losses * extras["loss_share"]), jnp.sum(batch.row == 0), sums)
        return balance.add_to(loss, sum_by_sequence(batch, jnp.asarray(extras["trained_share"])))
