"""Laying prompts out in rows, to start a cache from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlora.batch import Array, Images
from jaxlora.models.config import ModelConfig

Tokens = Sequence[int]


class PromptRows(NamedTuple):
    """P prompts in R rows of T slots, which are forests as in `Batch`."""

    tokens: Array  # [R, T]
    positions: Array  # [R, T]
    end: Array  # [R, T]
    row: Array  # [P]: the row that holds each prompt
    slots: Array  # [P, T]: the slot of each of its tokens
    lengths: Array  # [P]
    images: Images | None = None


def padded(tokens: Array, lengths: np.ndarray) -> PromptRows:
    """A prompt in each row of tokens [R, T]."""
    slots = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
    positions, end = np.where(slots < lengths[:, None], slots, 0), np.maximum(lengths[:, None], slots + 1)
    return PromptRows(tokens, positions, end, np.arange(len(lengths), dtype=np.int32), slots, lengths)


def can_pack(config: ModelConfig) -> bool:
    """Other mixers than attention leave one state a row, and long RoPE depends on a whole sequence's length."""
    return config.long_after is None and not any(block.mixer.follows_parents for block in config.blocks)


def slots_after(earlier: Tokens, prompt: Tokens) -> int:
    """The slots that `prompt` adds to a packed row whose last prompt is `earlier`."""
    size = min(len(earlier), len(prompt))
    return len(prompt) - next((n for n in range(size) if earlier[n] != prompt[n]), size)


def packed(prompts: Sequence[Tokens], width: int) -> PromptRows:
    """All the prompts in one row. What each has in common with the one before is held once."""
    tokens, positions = np.zeros((2, 1, width), np.int32)
    end, slots = np.arange(1, width + 1, dtype=np.int32)[None], np.zeros((len(prompts), width), np.int32)
    used = 0
    for number, (earlier, prompt) in enumerate(zip([(), *prompts], prompts, strict=False)):
        start, path = len(prompt) - slots_after(earlier, prompt), slots[number, : len(prompt)]
        fresh = np.arange(used, used := used + len(prompt) - start)
        path[:start], path[start:] = slots[number - 1, :start], fresh
        tokens[0, fresh], positions[0, fresh], end[0, path] = prompt[start:], np.arange(start, len(prompt)), used
    lengths = np.array(list(map(len, prompts)), np.int32)
    return PromptRows(tokens, positions, end, np.zeros_like(lengths), slots, lengths)
