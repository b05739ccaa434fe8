"""Ratings and preferences: the pairs that an update draws from them, and the comparison to ask for next."""

import dataclasses

import numpy as np

from jaxlora.arrays import aligned
from jaxlora.value.config import ValueConfig


@dataclasses.dataclass(frozen=True)
class Feedback:
    """Checked, pooled samples [hidden_dim]: rated ones with their rewards, and (better, worse) pairs."""

    samples: list[np.ndarray]
    rewards: list[float]
    preferences: list[tuple[np.ndarray, np.ndarray]]

    def __add__(self, later: "Feedback") -> "Feedback":
        return Feedback(
            self.samples + later.samples, self.rewards + later.rewards, self.preferences + later.preferences
        )

    def latest(self, size: int) -> "Feedback":
        """The last `size` ratings, and the last preferences that hold `size` samples between them."""
        return Feedback(self.samples[-size:], self.rewards[-size:], self.preferences[-(size // 2) :])

    def has_pairs(self) -> bool:
        return bool(self.preferences) or len(set(self.rewards)) > 1


def draw_pairs(rewards: list[float], preferences: int, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Row numbers [*shape, 2], the better first, uniform over the unequally rated pairs and the preferences.

    The rated samples are the first rows, and each preference has the next two.
    """
    order = np.argsort(rewards, kind="stable")
    ascending = np.asarray(rewards)[order]
    # Each candidate winner beats a run of `losers`: the lower ratings, or the other half of its preference.
    stated = len(rewards) + 2 * np.arange(preferences)
    winners, losers = np.concatenate([order, stated]), np.concatenate([order, stated + 1])
    run_starts = np.concatenate([np.zeros_like(order), len(rewards) + np.arange(preferences)])
    run_lengths = np.concatenate([np.searchsorted(ascending, ascending), np.ones_like(stated)])
    chosen = rng.choice(len(winners), shape, p=run_lengths / run_lengths.sum())
    beaten = run_starts[chosen] + rng.integers(run_lengths[chosen])
    return np.stack([winners[chosen], losers[beaten]], axis=-1).astype(np.int32)


def draw_update(
    config: ValueConfig, feedback: Feedback, rng: np.random.Generator
) -> tuple[np.ndarray, np.int32, np.ndarray]:
    """The `features`, `count` and `pairs` for `update`. The shapes depend on the kinds of feedback, not the amount."""
    samples, rewards, preferences = feedback.samples, feedback.rewards, feedback.preferences
    if len(samples) > config.buffer_size:
        # Picking by pairs, not by samples, cannot pick ties alone.
        kept = np.unique(draw_pairs(rewards, 0, (config.buffer_size // 2,), rng)) if len(set(rewards)) > 1 else [0]
        samples, rewards = [samples[row] for row in kept], [rewards[row] for row in kept]
    rows = samples + [sample for pair in preferences for sample in pair]
    features = aligned(
        (config.buffer_size * (bool(samples) + bool(preferences)), config.hidden_dim), np.dtype(np.float32)
    )
    np.concatenate(rows, out=features[: len(rows)].ravel())
    features[len(rows) :] = 0
    shape = (config.steps, config.members, config.pairs_per_step)
    return features, np.int32(len(rows)), draw_pairs(rewards, len(preferences), shape, rng)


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
