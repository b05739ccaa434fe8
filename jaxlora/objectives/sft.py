"""Supervised fine-tuning."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import label_logprobs


@dataclasses.dataclass(frozen=True)
class SFT(Objective):
    """Supervised fine-tuning. The loss is cross-entropy, as a mean over the labels of a whole update.

    Example:
        >>> run = jl.train(model, adapter, data, objective=jl.objectives.SFT())  # The default for such data.
    """

    kind: ClassVar[str] = "sft"

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        logprobs = label_logprobs(model, adapter, batch, key)
        return Loss(-jnp.sum(logprobs * batch.label_weight), jnp.sum(batch.label_weight))
