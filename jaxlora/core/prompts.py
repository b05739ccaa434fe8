"""Prompts as a source: the rows and the memory that their sampled answers will need."""

import dataclasses
import functools
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from jaxlora.batch import Batch, Layout
from jaxlora.data import Update
from jaxlora.data.pack.groups import group_packer, pack_groups
from jaxlora.data.pack.loader import empty_batch
from jaxlora.data.pack.row_lengths import GRAIN, round_up
from jaxlora.data.pack.update import with_blanks
from jaxlora.data.source import Order, Source
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.rollouts import Sampler
from jaxlora.parallel.group import Group

_LONGEST_USUAL_ROW = 4  # In a device's usual rows.


class PromptSource(Source):
    """Its updates hold only the indices of their prompts. `iterations` updates in a row have the same ones."""

    shortest_rows, advice = (512, 128), ("lower max_new_tokens",)
    slots: np.ndarray

    def __init__(self, sampler: Sampler, iterations: int = 1) -> None:
        self.sampler, self.iterations, self.dataset = sampler, iterations, sampler.data
        self.fingerprint, self.longest = self.dataset.fingerprint, self.dataset.longest + sampler.max_new_tokens
        self.slots = sampler.prompt_lengths + sampler.generations * sampler.max_new_tokens

    def __len__(self) -> int:
        return len(self.dataset)

    def steps_per_epoch(self, batch_size: int) -> int:
        return super().steps_per_epoch(batch_size) * self.iterations

    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int:
        """Room for a whole group, or for several small ones."""
        group = int(self.slots.max())
        several = min(batch_size * group, device_row_length)
        return round_up(min(max(group, several), _LONGEST_USUAL_ROW * device_row_length), GRAIN)

    def working_bytes(self, batch_size: int, group: Group, *, reproducible: bool) -> int:
        shapes, _ = self.sampler.shapes(min(batch_size, len(self)), group, reproducible=reproducible)
        logits = 4 * shapes.rows * len(self.sampler.stops)
        return self.sampler.cache_bytes(shapes) + 4 * logits

    def loader(self, order: Order, layout: Layout) -> "PromptLoader":
        return PromptLoader(self, order, layout)

    def updates(self, loader: Any, steps: Iterable[int]) -> Generator[Update, None, None]:
        return (loader.prompts(step) for step in steps)


class PromptLoader:
    """The prompts of each update, and the packer for their answers."""

    def __init__(self, source: PromptSource, order: Order, layout: Layout) -> None:
        self._source, sampler, self._size = source, source.sampler, min(order.batch_size, len(source))
        self.steps_per_epoch = source.steps_per_epoch(order.batch_size)
        self.layout = dataclasses.replace(layout, share_prefixes=can_share_prefixes(sampler.model, source.longest))
        packer = group_packer(
            sampler.prompt_lengths, sampler.generations, sampler.max_new_tokens, self.layout, self._size
        )
        self.packer = dataclasses.replace(packer, images=bool(source.dataset.pictures))
        self.row_lengths = self.packer.usual[::-1]
        self._order = functools.lru_cache(1)(functools.partial(source.dataset.order, order.seed, shuffle=order.shuffle))

    def prompts(self, step: int) -> Update:
        epoch, place = divmod(step, self.steps_per_epoch)
        indices = self._order(epoch)[place // self._source.iterations * self._size :][: self._size].tolist()
        return Update(step, len(indices), 0, 0, 0, [], data=self._source.dataset, indices=indices)

    def update(self, step: int) -> Update:
        """For planning: the rows that the step would have if every answer ran to its limit."""
        sampler, groups = self._source.sampler, []
        for index in self.prompts(step).indices:
            prompt = sampler.data[index].tokens[0]
            sampled = np.arange(len(prompt) + sampler.max_new_tokens) >= len(prompt)
            answers = (np.full(sampler.max_new_tokens, n, np.int32) for n in range(sampler.generations))
            groups.append([(np.concatenate([prompt, answer]), sampled) for answer in answers])
        return pack_groups(step, groups, self.packer, self.layout).with_extras(**dict.fromkeys(sampler.data.extras, 0))

    def empty_batch(self, length: int) -> Batch:
        return with_blanks(empty_batch(self.packer, self.layout, length), self._source.dataset.extras)

    def largest_batch(self) -> Batch:
        return self.empty_batch(self.row_lengths[-1])
