"""Laying groups of sampled answers out in rows, with each prompt held once."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from flax import struct

from jaxlora.batch import Array, Batch, Layout
from jaxlora.data import Update
from jaxlora.data.pack.forest import Example, continued
from jaxlora.data.pack.loader import empty_batch, pack_update
from jaxlora.data.pack.packing import Capacity
from jaxlora.data.pack.row_lengths import GRAIN, round_up, steady_packer

_BY_LABEL = ("advantage", "loss_share", "sampled_logprob", "old_logprob", "starting_logprob")


@struct.dataclass
class RolloutBatch(Batch):
    """The shares are of the whole update, in which answers with no advantage count though they are in no row."""

    advantage: Array  # [R, L] float32, like the next four
    loss_share: Array
    sampled_logprob: Array
    old_logprob: Array  # Under the adapter that sampled, as training computes it.
    starting_logprob: Array  # Under the adapter that training started from.
    is_on_policy: Array  # [R] bool: whether the adapter is still the one that sampled
    token_share: Array  # [R] float32: one over the number of tokens that are not masked
    trained_share: Array  # [R] float32: one over the number of those in rows


class RolloutRows:
    """Packs rows of a few lengths, which follow from the prompts' lengths and the settings alone."""

    def __init__(
        self, prompt_lengths: np.ndarray, generations: int, max_new_tokens: int, layout: Layout, batch_size: int
    ) -> None:
        self.layout, longest = layout, int(prompt_lengths.max())
        top = round_up(max(layout.row_length, longest + max_new_tokens), GRAIN)
        lengths = [top]
        usual = round_up(np.quantile(prompt_lengths, 0.8) + generations * max_new_tokens, GRAIN)
        for length in (usual, round_up(min(usual, top) / 2, GRAIN)):
            if length < 0.9 * lengths[-1] and length > prompt_lengths.min():
                lengths.append(length)
        self.row_lengths = tuple(sorted(lengths[: layout.max_shapes]))
        # Answers that start alike share slots but not labels, so even the shortest row has room for a group's labels.
        packer = steady_packer(self.row_lengths, layout, 1, min(top, generations * max_new_tokens))

        def capacity(length: int) -> Capacity:
            sequences = min(max(length // 8, generations), batch_size * generations)
            return packer.capacity(length)._replace(sequences=sequences)

        self._packer = dataclasses.replace(packer, capacity=capacity)

    def empty(self, length: int) -> RolloutBatch:
        return with_answers(empty_batch(self._packer, self.layout, length), np.zeros(0, int), {}, {})

    def pack(
        self, step: int, prompts: Sequence[np.ndarray], tokens: np.ndarray, lengths: np.ndarray
    ) -> tuple[Update, np.ndarray]:
        """Rows with the answers [B, G, N] whose length is not 0, and each sequence's place among the B x G answers."""
        examples: list[Example] = []
        first, room = 0, self.row_lengths[-1]
        for prompt, answers, sizes in zip(prompts, tokens, lengths, strict=True):
            # A group that outgrows the longest row is cut, and its prompt is then in each part.
            parts: list[list[np.ndarray]] = []
            used = room
            for answer, size in zip(answers[sizes > 0], sizes[sizes > 0], strict=True):
                need = size + (0 if self.layout.share_prefixes else len(prompt))
                if used + need > room:
                    parts.append([])
                    used = len(prompt) if self.layout.share_prefixes else 0
                parts[-1].append(answer[:size])
                used += need
            for part in parts:
                examples.append(continued(prompt, part, first))
                first += len(part)
        return pack_update(step, examples, self._packer, self.layout), np.flatnonzero(lengths)


def label_places(batch: Batch, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which labels [R, L] are real, and for each of those its answer and its place in that answer."""
    real, sequence = np.asarray(batch.label_weight) > 0, np.asarray(batch.label_sequence)
    index = np.arange(real.shape[1])
    starts = np.maximum.accumulate(np.where(np.diff(sequence, prepend=-1) != 0, index, 0), axis=1)
    return real, answers[np.take_along_axis(np.asarray(batch.sequence_id), sequence, 1)[real]], (index - starts)[real]


def with_answers(
    batch: Batch, answers: np.ndarray, by_token: Mapping[str, np.ndarray], by_row: Mapping[str, float]
) -> RolloutBatch:
    """`batch` with the values [B x G, N] of its labels. What is not given is zero."""
    real, answer, place = label_places(batch, answers)
    values: dict[str, np.ndarray] = {name: np.zeros(real.shape, np.float32) for name in _BY_LABEL}
    for name, table in by_token.items():
        values[name][real] = table[answer, place]
    for name, kind in {"is_on_policy": bool, "token_share": np.float32, "trained_share": np.float32}.items():
        values[name] = np.full(len(real), by_row.get(name, 0), kind)
    return RolloutBatch(**vars(batch) | values)
