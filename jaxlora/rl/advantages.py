"""From the rewards of groups of answers to their advantages, and to each token's share of the loss."""

import numpy as np

_EPSILON = 1e-4  # TRL's, beside the deviation.


def deviation(rewards: np.ndarray) -> np.ndarray:
    """The unbiased deviation along the last axis, of the rewards that are not NaN. It is 0 for fewer than two."""
    count = (~np.isnan(rewards)).sum(-1, keepdims=True)
    return np.sqrt(np.nansum(_centred(rewards) ** 2, -1, keepdims=True) / np.maximum(count - 1, 1))


def _centred(rewards: np.ndarray) -> np.ndarray:
    # Taking the largest off first leaves exact zeros where all are equal.
    shifted = rewards.astype(np.float64) - np.fmax.reduce(rewards, -1, keepdims=True)
    return shifted - np.nansum(shifted, -1, keepdims=True) / np.maximum((~np.isnan(rewards)).sum(-1, keepdims=True), 1)


def advantages(rewards: np.ndarray, scale: str, *, leave_one_out: bool) -> np.ndarray:
    """[B, G] float32. An answer whose reward is NaN has none, and is left out of its group's figures."""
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
