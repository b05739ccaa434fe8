"""Distillation's updates: the student answers its share of the examples, and the others keep the data's answers."""

import dataclasses
import math
import time
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from jaxlora.batch import Layout
from jaxlora.core.policy import Policy
from jaxlora.core.prompts import PromptLoader, PromptSource
from jaxlora.data import Dataset, Update
from jaxlora.data.forest import Example
from jaxlora.data.pack.groups import Labelled, group_packer, pack_groups
from jaxlora.data.pack.update import with_blanks
from jaxlora.data.source import Order
from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError
from jaxlora.inference.rollouts import Rollout, Sampler
from jaxlora.inference.sampling import sampling
from jaxlora.models.model import Model
from jaxlora.objectives import Distill
from jaxlora.parallel.group import Group
from jaxlora.rl.grpo import EVALUATION_ROUND, Answers


class DistillSource(PromptSource):
    """Prompts, or SFT examples of which the student answers a share anew."""

    def __init__(self, settings: Distill, model: Model, adapter: Any, data: Dataset) -> None:
        prompts: Any = data if data.kind == "prompts" else _Prompts(data)
        rules = sampling(settings.temperature, settings.top_k, settings.top_p)
        super().__init__(Sampler(model, adapter, prompts, 1, settings.max_new_tokens, rules, settings.sampled_at_once))
        self.dataset, self.share = data, settings.on_policy
        self._compiled_for: Group | None = None
        if self.share < 1:
            self.slots = np.maximum(self.slots, data.each("longest"))
        self.longest = int(self.slots.max())

    def loader(self, order: Order, layout: Layout) -> PromptLoader:
        """Its rows also have room for the data's own answers."""
        loader, new = super().loader(order, layout), self.sampler.max_new_tokens
        most = int(self.dataset.each("sequences").max()) * min(order.batch_size, len(self))
        packer = group_packer(self.slots - new, 1, new, loader.layout, most)
        loader.packer = dataclasses.replace(packer, images=loader.packer.images)
        loader.row_lengths = loader.packer.usual[::-1]
        return loader

    def loader_for(self, policy: Policy) -> PromptLoader:
        return self.loader(Order(policy.config.batch_size), policy.plan.layout(policy.config, policy.group.size))

    def answered(self, policy: Policy, prompts: Update, pending: Any = None) -> Answers:
        """The rows for an update of prompts. Each epoch shifts the turns, so that other examples are sampled."""
        epoch, place = divmod(prompts.step, self.steps_per_epoch(policy.config.batch_size))
        started, first = time.perf_counter(), epoch + place * policy.config.batch_size
        chosen, kept = self._divided(prompts.indices, first)
        rollout = None
        if chosen:
            rollout = policy.draw(self.sampler, chosen, prompts.step, compile_all=self._compiled_for != policy.group)
            self._compiled_for = policy.group
        figures = {"sampling_seconds": time.perf_counter() - started}
        update = dataclasses.replace(self._packed(policy, rollout, kept), origin=prompts.origin)
        if rollout is None:
            return Answers(update, figures)
        answers = [each.answer for (each,) in rollout if each.answer]
        figures["answer_length"] = float(rollout.lengths.mean())
        figures["truncated"] = sum(each.finish_reason != "stop" for each in answers) / len(answers)
        return Answers(update, figures, [self._sample(rollout)])

    def held_out(self, policy: Policy) -> Generator[Update, None, None]:
        """Updates that hold every example once."""
        order, size = self.dataset.unweighted().order(0, 0, shuffle=False).tolist(), policy.config.batch_size
        for first in range(0, len(order), size):
            chosen, kept = self._divided(order[first : first + size], first)
            yield self._packed(policy, policy.draw(self.sampler, chosen, EVALUATION_ROUND) if chosen else None, kept)

    def _divided(self, indices: Sequence[int], first: int) -> tuple[list[int], list[int]]:
        """Those that the student answers, which are evenly spread over the places from `first` on, and the others."""
        chosen: list[int] = []
        kept: list[int] = []
        for place, index in enumerate(indices, first):
            is_due = math.ceil((place + 1) * self.share) > math.ceil(place * self.share)
            (chosen if is_due else kept).append(index)
        return chosen, kept

    def _packed(self, policy: Policy, rollout: Rollout | None, kept: Sequence[int]) -> Update:
        sequences: list[Labelled] = [(each.tokens, each.sampled) for (each,) in rollout or ()]
        sampled, loader = len(sequences), self.loader_for(policy)
        for example in map(self.dataset.__getitem__, kept):
            for tokens, trained in zip(example.tokens, example.trained, strict=True):
                if end := trained.tobytes().rfind(1) + 1:
                    sequences.append((tokens[:end], trained[:end]))
        update = pack_groups(policy.steps_done, [[each] for each in sequences], loader.packer, loader.layout)
        update = update.with_extras(is_sampled=np.arange(len(sequences)) < sampled)
        # The steps were compiled for rows with the data's extras, which this loss does not read.
        batches = [with_blanks(batch, self.dataset.extras) for batch in update.batches]
        return dataclasses.replace(update, examples=sampled + len(kept), batches=batches)

    def _sample(self, rollout: Rollout) -> dict[str, Any]:
        ((first,), *_), tokenizer = rollout, self.dataset.tokenizer
        answer = first.answer
        assert answer is not None
        ids = [token for token in first.tokens[~first.sampled].tolist() if token >= 0]
        shown = {"text": str(answer.token_ids if answer.text is None else answer.text)}
        shown |= {"finish_reason": answer.finish_reason}
        prompt = tokenizer.decode(ids) if tokenizer else str(ids)
        return {"prompt": prompt, "answers": [{**shown, "reward": None, "advantage": 0.0}]}


class _Prompts:
    """SFT data as a sampler reads it. A prompt is all that comes before an example's last answer."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._lengths = np.array([len(self[index].tokens[0]) for index in range(len(data))])
        if (self._lengths == 1).all():
            raise InputError(
                "The student needs prompts to answer, and every token of this data is a label. Set on_policy=0 "
                "(--on-policy 0), or give records with prompts and answers. To have these texts continued, read them "
                "with objective='distill'."
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Example:
        example = self._data[index]
        trained = example.trained[-1].tobytes()
        return example._replace(tokens=[example.tokens[-1][: trained.rfind(0, 0, trained.rfind(1)) + 1]], extras={})

    def each(self, fact: str) -> np.ndarray:
        return self._lengths if fact == "longest" else self._data.each(fact)

    def fields(self, index: int) -> Fields:
        return Fields("", {}, {}, "")
