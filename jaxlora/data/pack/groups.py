"""Laying out groups of answers in rows, with each group's prompt held once."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.forest import Example
from jaxlora.data.pack.loader import pack_update
from jaxlora.data.pack.packing import Capacity, Packer
from jaxlora.data.pack.row_lengths import GRAIN, round_up, steady_packer
from jaxlora.data.pack.update import Update

Labelled = tuple[np.ndarray, np.ndarray]  # A sequence's tokens, and whether each is a label.


def group_packer(prompt_lengths: np.ndarray, generations: int, new_tokens: int, layout: Layout, prompts: int) -> Packer:
    """A packer with rows of a few lengths, which follow from the prompts' lengths and the settings alone."""
    top = round_up(max(layout.row_length, int(prompt_lengths.max()) + new_tokens), GRAIN)
    lengths, usual = [top], round_up(np.quantile(prompt_lengths, 0.8) + generations * new_tokens, GRAIN)
    for length in (usual, round_up(min(usual, top) / 2, GRAIN)):
        if length < 0.9 * lengths[-1] and length > prompt_lengths.min():
            lengths.append(length)
    # Answers that start alike share slots but not labels, so even the shortest row has room for a group's labels.
    packer = steady_packer(lengths[: layout.max_shapes], layout, 1, min(top, generations * new_tokens))

    def capacity(length: int) -> Capacity:
        return packer.capacity(length)._replace(sequences=min(max(length // 8, generations), prompts * generations))

    return dataclasses.replace(packer, capacity=capacity)


def pack_groups(step: int, groups: Sequence[Sequence[Labelled | None]], packer: Packer, layout: Layout) -> Update:
    """Rows with the sequences that are not None. Their ids count through the groups, and count those too."""
    examples: list[Example] = []
    room, first = packer.usual[0], 0
    for group in groups:
        # A group that outgrows the longest row is cut, and its prompt is then in each part.
        parts: list[list[Labelled]] = []
        used = room
        for tokens, trained in filter(None, group):
            prompt = int(trained.argmax()) if layout.share_prefixes else 0
            # An environment may give the answers of one group different prompts.
            is_shared = parts and np.array_equal(tokens[:prompt], parts[-1][-1][0][:prompt])
            if not is_shared or used + len(tokens) - prompt > room or len(parts[-1]) == packer.capacity(room).sequences:
                parts.append([])
                used = prompt
            parts[-1].append((tokens, trained))
            used += len(tokens) - prompt
        for part in parts:
            examples.append(_example(part, first))
            first += len(part)
    update = pack_update(step, examples, packer, layout)
    ids = np.flatnonzero([each is not None for group in groups for each in group])
    for batch in update.batches:
        batch.sequence_id[:] = np.where(batch.sequence_id >= 0, ids[batch.sequence_id], -1)
    return dataclasses.replace(update, examples=len(groups))


def _example(sequences: Sequence[Labelled], first: int) -> Example:
    """The last token of a sequence predicts nothing, so it needs no slot."""
    tokens, trained = map(list, zip(*sequences, strict=True))
    no_pairs = np.empty((0, 2), np.int32), np.empty(0, np.float32)
    labels = sum(int(each.sum()) for each in trained)
    return Example(tokens, trained, [ids[:-1].tobytes() for ids in tokens], first, *no_pairs, labels)
