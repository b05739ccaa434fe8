"""From the rewards of groups of answers to their advantages, and to each token's share of the loss."""

from typing import Any

import numpy as np

from jaxlora.errors import InputError, check_choice

_EPSILON = 1e-4  # TRL's, beside the deviation.


def deviation(rewards: np.ndarray) -> np.ndarray:
    """The unbiased deviation along the last axis, of the rewards that are not NaN. It is 0 for fewer than two."""
    count = (~np.isnan(rewards)).sum(-1, keepdims=True)
    return np.sqrt(np.nansum(_centred(rewards) ** 2, -1, keepdims=True) / np.maximum(count - 1, 1))


def _centred(rewards: np.ndarray) -> np.ndarray:
    # Taking the largest off first leaves exact zeros where all are equal.
    shifted = rewards.astype(np.float64) - np.fmax.reduce(rewards, -1, keepdims=True)
    return shifted - np.nansum(shifted, -1, keepdims=True) / np.maximum((~np.isnan(rewards)).sum(-1, keepdims=True), 1)


def advantages(rewards: Any, scale: str = "group", *, leave_one_out: bool = False) -> np.ndarray:
    """Compare each answer's reward with the others of its group, as GRPO does.

    Args:
        rewards: Numbers [prompts, generations]. An answer whose reward is NaN has no advantage, and is left out.
        scale: Divide by the deviation of the rewards in the "group" or the "batch", or by "none".
        leave_one_out: Compare with the mean of the other answers, as RLOO does.

    Returns:
        A float32 array of the same shape.

    Example:
        >>> jl.rl.advantages([[1, 0, 0, 1], [1, 1, 1, 1]])
    """
    check_choice("scale", scale, ("group", "batch", "none"))
    rewards = np.asarray(rewards, np.float64)
    if np.isinf(rewards).any():
        raise InputError("A reward is infinite. Give a finite number, or NaN to leave that answer out.")
    found, count = _centred(rewards), (~np.isnan(rewards)).sum(-1, keepdims=True)
    if leave_one_out:
        found *= count / np.maximum(count - 1, 1)
    if scale != "none":
        found /= deviation(rewards if scale == "group" else rewards.ravel()) + _EPSILON
    return np.nan_to_num(found).astype(np.float32)


def loss_shares(lengths: np.ndarray, loss: str, max_new_tokens: int) -> np.ndarray:
    """[B, G]: the weight in the loss of one token of each answer. A masked answer has the length 0."""
    if loss == "grpo":
        return 1 / (np.maximum(lengths, 1) * lengths.size)
    return np.full(lengths.shape, 1 / (max(lengths.sum(), 1) if loss == "dapo" else lengths.size * max_new_tokens))
