"""Distillation: learning a teacher's distribution over the next token, on given answers or the student's own."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.data import Update
from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import for_each_label
from jaxlora.objectives.sft import SFT
from jaxlora.objectives.teacher import Teacher
from jaxlora.objectives.two_heads import compare_logits

_MOST_TOKENS = 2**17


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distill(Objective):
    """Match a teacher's distribution over the whole vocabulary. The loss is a mean over the labels of a whole update.

    It takes SFT data or, if the student samples every answer, prompts alone. The defaults are TRL's.

    Args:
        teacher: A `Teacher`, or what one is made from: a model with the student's tokens, an adapter for the student's
            base, or the folder or Hub id of either.
        on_policy: The share of the examples that the student answers itself. The others keep the data's answers.
        beta: 0 is the forward KL divergence, KL(teacher, student), and 1 the reverse. In between, it is the teacher's
            share of the mixture in the generalised Jensen-Shannon divergence.
        max_new_tokens: The most tokens in a sampled answer.
        temperature: The temperature of sampling, and of both distributions in the loss.
        top_k, top_p: As for `generate`. They narrow the sampling only.
        sampled_at_once: The most answers that a device samples at a time. It changes speed, memory and rounding.

    Example:
        >>> objective = jl.objectives.Distill(teacher="HuggingFaceTB/SmolLM2-360M-Instruct", on_policy=0.5, beta=0.5)
        >>> run = jl.train(model, adapter, data, objective=objective)
    """

    teacher: Any = None
    on_policy: float = 1.0
    beta: float = 1.0
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    sampled_at_once: int | None = None

    def __post_init__(self) -> None:
        self.check_number("on_policy", least=0, most=1)
        self.check_number("beta", least=0, most=1)
        self.check_number("max_new_tokens", whole=True, least=1, most=_MOST_TOKENS)
        self.check_number("temperature", above=0)
        for name in ("top_k", "sampled_at_once"):
            if getattr(self, name) is not None:
                self.check_number(name, whole=True, least=1)
        if self.top_p is not None:
            self.check_number("top_p", above=0, most=1)
        if not isinstance(self.teacher, Teacher | None):
            object.__setattr__(self, "teacher", Teacher(self.teacher))

    @property
    def kind(self) -> str:
        return "prompts" if self.on_policy == 1 else "sft"

    @property
    def added_extras(self) -> Mapping[str, str]:
        return {"is_sampled": "sequence"} if self.on_policy else {}

    def add_extras(self, trainer: Any, update: Update) -> Update:
        if update.data is not None:
            raise InputError(
                f"on_policy is {self.on_policy}, but this update holds the data's own answers. In your own loop, set "
                "on_policy=0 for those, or give step trainer.pack(trainer.sample(prompts, generations=1))."
            )
        return update.with_extras(is_sampled=1)

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        if self.teacher is None:
            raise InputError("Distillation needs a teacher. Give one, as in Distill(teacher=model) (--teacher MODEL).")
        if getattr(data, "kind", None) != "prompts":
            SFT().check(model, adapter, data)
        elif self.on_policy < 1:
            raise InputError(
                f"on_policy is {self.on_policy}, so some answers come from the data, but it was read as prompts alone. "
                "Set on_policy=1, or read records with answers, and leave objective out of load_data."
            )
        else:
            super().check(model, adapter, data)
        self.teacher.check(model, adapter, data, data.longest + self.max_new_tokens * (self.on_policy > 0))

    def __call__(self, model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> Loss:
        losses, figures = compare_logits(self._divergence, model, adapter, batch, key, teacher=self.teacher)
        if 0 < self.on_policy < 1:
            figures["sampled_labels"] = for_each_label(batch, jnp.asarray(batch.extras["is_sampled"]))
        sums = {name: jnp.sum(values * batch.label_weight) for name, values in figures.items()}
        return Loss(jnp.sum(losses * batch.label_weight), jnp.sum(batch.label_weight), sums)

    def _divergence(self, logits: jax.Array, teacher_logits: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        student, teacher = (jax.nn.log_softmax(each / self.temperature) for each in (logits, teacher_logits))

        def kl(first: jax.Array, second: jax.Array) -> jax.Array:
            return jnp.sum(jnp.exp(first) * (first - second), -1)

        figures = {"forward_kl": kl(teacher, student), "reverse_kl": kl(student, teacher)}
        figures["entropy"] = -jnp.sum(jnp.exp(student) * student, -1)
        if self.beta in (0, 1):
            return figures["reverse_kl" if self.beta else "forward_kl"], figures
        # The gradients that pass through the mixture cancel exactly.
        mixture = jnp.logaddexp(jax.lax.stop_gradient(student) + math.log1p(-self.beta), teacher + math.log(self.beta))
        return self.beta * kl(teacher, mixture) + (1 - self.beta) * kl(student, mixture), figures
