"""Kahneman-Tversky optimisation, for single answers that are marked as good or bad."""

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.batch import Array, Batch, Layout
from jaxlora.data import Dataset, Loader, Update
from jaxlora.data.pack.forest import continued
from jaxlora.data.pack.loader import pack_update
from jaxlora.data.pack.row_lengths import steady_packer
from jaxlora.data.source import Order, Policy, Source, TextSource
from jaxlora.errors import INT32_MAX, InputError, check_number
from jaxlora.inference.checks import can_share_prefixes, check_inputs
from jaxlora.lora.adapter import Adapter
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.logprobs import label_logprobs, sum_by_sequence

_SEARCHED = 1024  # Examples, for one with another prompt.


@struct.dataclass
class KTOBatch(Batch):
    kl: Array  # [R] float32: the update's estimate of how far the policy has moved, the same in every row


@dataclasses.dataclass(frozen=True, kw_only=True)
class KTO(Objective):
    """Make good answers likelier and bad ones less likely, against the policy that training started from.

    The loss is a mean over the answers of a whole update, and so is the estimate of the KL divergence in it.

    Args:
        beta: Scales the log-probabilities into rewards.
        desirable_weight: The weight of each good answer's loss.
        undesirable_weight: That of each bad answer's. Raise the weight of the rarer kind until both count alike.

    Example:
        >>> rated = jl.load_data("thumbs.jsonl", tokenizer, objective="kto")
        >>> run = jl.train(model, adapter, rated, objective=jl.objectives.KTO(beta=0.1))
    """

    kind: ClassVar[str] = "unpaired"
    needs_reference: ClassVar[bool] = True
    needs_the_loop: ClassVar[bool] = True

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_number(field.name, getattr(self, field.name), above=0)

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind, model, adapter, data)
        check_predicts_tokens(adapter)
        if len(data) < 2:
            raise InputError("KTO compares each prompt with the answer to another, so it needs two examples or more.")

    def source(self, model: Model, adapter: Any, data: Dataset) -> Source:
        return _KTOSource(data, can_share_prefixes(model, 2 * data.longest), model.config.position_limit)

    def reference(self, model: Model, adapter: Adapter | None, batch: Batch) -> jax.Array:
        return sum_by_sequence(batch, label_logprobs(model, adapter, batch, None))

    def __call__(self, model: Model, adapter: Adapter | None, batch: KTOBatch, key: jax.Array | None) -> Loss:
        ratios = sum_by_sequence(batch, label_logprobs(model, adapter, batch, key)) - batch.reference
        ratios, is_good = jnp.take_along_axis(ratios, batch.chosen, 1), batch.margin > 0
        sign, kl = jnp.where(is_good, 1, -1), batch.kl[:, None]
        weights = jnp.where(is_good, self.desirable_weight, self.undesirable_weight)
        losses = weights * jax.nn.sigmoid(-self.beta * sign * (ratios - kl))
        metrics = {"accuracy": sign * ratios > 0, "margin": self.beta * sign * ratios, "kl": kl}
        sums = {name: jnp.sum(values * batch.pair_weight) for name, values in metrics.items()}
        return Loss(jnp.sum(losses * batch.pair_weight), jnp.sum(batch.pair_weight), sums)


class _KTOLoader(Loader):
    def update(self, step: int) -> Update:
        update = super().update(step)
        return dataclasses.replace(update, batches=[_with_kl(batch, 0) for batch in update.batches])

    def largest_batch(self) -> Batch:
        return _with_kl(super().largest_batch(), 0)


def _with_kl(batch: Batch, kl: float) -> KTOBatch:
    return KTOBatch(**vars(batch) | {"kl": np.full(len(batch.row), kl, np.float32)})


class _KTOSource(TextSource):
    """Before each update, it estimates the KL divergence as TRL does: on each prompt with the answer to another."""

    def __init__(self, dataset: Dataset, share_prefixes: bool, position_limit: int | None) -> None:
        super().__init__(dataset, share_prefixes)
        self._position_limit = position_limit

    def loader(self, order: Order, layout: Layout) -> Loader:
        if order.batch_size < 2:
            raise InputError("KTO compares each prompt with the answer to another, so batch_size must be 2 or more.")
        layout = dataclasses.replace(layout, share_prefixes=self._shares)
        return _KTOLoader(self.dataset, layout=layout, **order._asdict())

    def for_evaluation(self, batch_size: int) -> tuple[Source, Order]:
        order = super().for_evaluation(batch_size)[1]
        return _KTOSource(self.dataset.unweighted(), self._shares, self._position_limit), order

    def updates(
        self, loader: Any, steps: Iterable[int], policy: Policy, held: Mapping[str, np.ndarray] | None = None
    ) -> Generator[Update, None, None]:
        for update in map(loader.update, steps):
            kl = self._divergence(loader, update.step, policy)
            yield dataclasses.replace(update, batches=[_with_kl(batch, kl) for batch in update.batches])

    def _halves(self, index: int) -> tuple[list[int], np.ndarray]:
        """The tokens of an example's prompt and of its answer."""
        example = self.dataset[index]
        start, end = int(example.trained[0].argmax()), example.trained[0].tobytes().rfind(1) + 1
        return example.tokens[0][:start].tolist(), example.tokens[0][start:end]

    def _divergence(self, loader: Loader, step: int, policy: Policy) -> float:
        indices, mismatched = loader.indices(step), []
        examples = [self._halves(index) for index in indices]
        for number, (prompt, _) in enumerate(examples):
            # Where the update has no other prompt, as when it is an epoch's last, one comes from the data before it.
            earlier = (examples[number - back] for back in range(1, len(examples)))
            further = (self._halves(indices[number] - back) for back in range(1, min(len(self.dataset), _SEARCHED)))
            others = (answer for other, answer in itertools.chain(earlier, further) if other != prompt)
            answer = next(others, None)
            if answer is None:  # All the answers are to one prompt.
                answer = examples[number - 1][1] if len(examples) > 1 else self._halves(indices[0] - 1)[1]
            mismatched.append(continued(prompt, [answer[: (self._position_limit or INT32_MAX) - len(prompt)]], number))
        layout = loader.layout
        length = max((each for each in loader.row_lengths if each <= 2 * layout.row_length), default=layout.row_length)
        packer = steady_packer([length], layout)
        batches = pack_update(step, mismatched, packer, layout).batches
        now, before = policy.values(batches, policy.adapter()), policy.values(batches)
        ratios = [(a - b)[batch.sequence_id >= 0] for batch, a, b in zip(batches, now, before, strict=True)]
        total = np.concatenate(ratios).astype(np.float64)
        return max(math.fsum(total) / len(examples), 0) if np.isfinite(total).all() else math.nan
