"""The load-balancing loss of a mixture of experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError, check_number
from jaxlora.lora.adapter import Adapter
from jaxlora.models.decoder import check_model, check_predicts_tokens
from jaxlora.models.layers import Experts
from jaxlora.models.layers.layer import Routing
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss
from jaxlora.objectives.logprobs import decode, logprobs_of


class LoadBalance(NamedTuple):
    """How unevenly each sequence uses the experts: `losses` [R, S], or None if their `coefficient` is 0."""

    coefficient: float
    losses: jax.Array | None

    def add_to(self, loss: Loss, weights: jax.Array) -> Loss:
        """Add the sequences' losses to an objective's, and report them as `aux_loss`. If there are none, do nothing.

        Args:
            loss: The objective's own.
            weights: An array [R, S] with each sequence's part of the weight of `loss`.

        Example:
            >>> loss = balance.add_to(jl.objectives.Loss(total, is_real.sum()), is_real)
        """
        if self.losses is None:
            return loss
        total = jnp.sum(self.losses * weights)
        return Loss(loss.total + self.coefficient * total, loss.weight, loss.metrics | {"aux_loss": total})


def logprobs_and_balance(
    model: Model,
    adapter: Adapter | None,
    batch: Batch,
    key: jax.Array | None = None,
    *,
    temperature: float = 1.0,
    coefficient: float | None = None,
) -> tuple[jax.Array, LoadBalance]:
    """Compute `label_logprobs` and, in the same pass, the load-balancing loss of each sequence.

    For one sequence, the loss is E * sum(f(e) * p(e)) over the E experts. f(e) is how often a token is sent to expert
    e, and p(e) is the router's softmax for it. Both are means over the layers with experts and over the tokens that the
    model reads, the prompt's included. A shared prefix counts in each sequence, and padding does not count, so the
    result does not depend on how the update is cut up. The `add_to` of the result adds it to your `Loss`.

    The built-in objectives take a mean over sequences. SFT weighs each by its labels, DPO by half of its pair, KTO by
    1, and GRPO by its answer's tokens, leaving out answers that are not trained on.

    An even routing gives the number of experts that a token goes through. The reported `loss` includes this one times
    its coefficient, also in evaluation.

    Args:
        model, adapter, batch, key, temperature: As for `label_logprobs`.
        coefficient: The weight of that loss. At 0 it costs nothing, and any model will do. By default, it is the
            config's `router_aux_loss_coef` if that sets `output_router_logits`, and otherwise 0.

    Example:
        >>> logprobs, balance = jl.objectives.logprobs_and_balance(model, adapter, batch, key, coefficient=0.001)
    """
    check_model(model)
    check_predicts_tokens(adapter)
    config = model.config
    if coefficient is None:
        coefficient = config.output_router_logits * (config.router_aux_loss_coef or 0)
    check_number("router_aux_loss_coef", coefficient, least=0)
    if coefficient and config.router_aux_loss_coef is None:
        raise InputError(
            f"router_aux_loss_coef is {coefficient}, but this {config.model_type} model has no router with a "
            "load-balancing loss. Leave it out."
        )
    bound, (states, _, routing) = decode(model, adapter, batch, key, with_routing=bool(coefficient))
    losses = None if routing is None else _by_sequence(model, batch, routing)
    return logprobs_of(model, adapter, bound, states, batch, key, temperature), LoadBalance(coefficient, losses)


def _by_sequence(model: Model, batch: Batch, routing: Routing) -> jax.Array:
    slots, last = jnp.arange(batch.end.shape[1]), batch.last_slot[..., None]
    holds = (slots <= last) & (last < batch.end[:, None]) & (batch.sequence_id >= 0)[..., None]
    layers = sum(isinstance(block.mlp, Experts) for block in model.config.blocks)
    shares = holds / (layers * jnp.maximum(holds.sum(-1, keepdims=True), 1))
    probabilities, choices = (jnp.matmul(shares, x.reshape(*batch.end.shape, -1), precision="highest") for x in routing)
    return choices.shape[-1] * (probabilities * choices).sum(-1)
