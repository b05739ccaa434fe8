"""Supervised fine-tuning."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.inference.checks import check_inputs
from jaxlora.lora.adapter import Adapter
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import label_logprobs


@dataclasses.dataclass(frozen=True)
class SFT(Objective):
    """Supervised fine-tuning. The loss is cross-entropy, as a mean over the labels of a whole update.

    Example:
        >>> run = jl.train(model, adapter, data, objective=jl.objectives.SFT())  # The same as objective="sft".
    """

    kind: ClassVar[str] = "sft"

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind, model, adapter, data)
        check_predicts_tokens(adapter)

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        check_predicts_tokens(adapter)
        logprobs = label_logprobs(model, adapter, batch, key)
        return Loss(-jnp.sum(logprobs * batch.label_weight), jnp.sum(batch.label_weight))
