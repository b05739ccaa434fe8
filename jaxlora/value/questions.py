"""Choosing the comparison that is most worth asking a person for."""

import numpy as np


def most_informative_pair(scores: np.ndarray) -> tuple[int, int]:
    """The two columns of `scores` [members, N] whose order would say most about which members are right.

    Each sample is compared with those after it in turn, so the memory needed is linear in N.
    """
    best = (-np.inf, -np.inf, 0, 1)
    for first in range(scores.shape[1] - 1):
        chances = (1 + np.tanh((scores[:, first, None] - scores[:, first + 1 :]) / 2)) / 2
        doubt = _entropy(chances.mean(0))
        information = doubt - _entropy(chances).mean(0)
        # A single member has no disagreement, only close calls, so doubt breaks ties.
        tied = np.flatnonzero(information == information.max())
        if tied.size:
            other = tied[doubt[tied] == doubt[tied].max()][-1]
            best = max(best, (information[other], doubt[other], first, first + 1 + int(other)))
    return best[2], best[3]


def _entropy(chance: np.ndarray) -> np.ndarray:
    chance = np.clip(chance, 1e-12, 1 - 1e-12)
    return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
