"""Ratings and preferences: the pairs that an update draws from them, and the comparison to ask for next."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxlora.arrays import aligned
from jaxlora.value.config import MOST_FITTED, ValueConfig

Update = tuple[np.ndarray, np.int32, np.ndarray]  # The `features`, `count` and `pairs` for `update`.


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

    def rows(self) -> list[np.ndarray]:
        """The rated samples, then the two of each preference."""
        return self.samples + [sample for pair in self.preferences for sample in pair]

    def pick(self, ratings: np.ndarray) -> "Feedback":
        """The ratings at these positions, and every preference."""
        return Feedback(
            [self.samples[row] for row in ratings], [self.rewards[row] for row in ratings], self.preferences
        )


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


def draw_update(config: ValueConfig, feedback: Feedback, rng: np.random.Generator) -> Update:
    """A round of Adam steps on random pairs."""
    rewards = feedback.rewards
    if len(rewards) > config.buffer_size:
        # Picking by pairs, not by samples, cannot pick ties alone.
        kept = draw_pairs(rewards, 0, (config.buffer_size // 2,), rng) if len(set(rewards)) > 1 else [0]
        feedback = feedback.pick(np.unique(kept))
    shape = (config.steps, config.members, config.pairs_per_step)
    return *_padded(config, feedback), draw_pairs(feedback.rewards, len(feedback.preferences), shape, rng)


def whole_updates(config: ValueConfig, feedback: Feedback, rng: np.random.Generator) -> Iterator[Update]:
    """Every pair, for Newton's method. Too many ratings for one fit are dealt into parts with the same spread."""
    count = len(feedback.rewards)
    parts = -(-count // max(MOST_FITTED, config.buffer_size))
    order = np.lexsort((rng.random(count), np.array(feedback.rewards)))
    for part in [feedback.pick(order[first::parts]) for first in range(parts)] if parts > 1 else [feedback]:
        if part.has_pairs():
            features, used = _padded(config, part)
            rated = np.argwhere(np.greater.outer(part.rewards, part.rewards))
            pairs = np.concatenate([rated, np.arange(len(part.rewards), used).reshape(-1, 2)], dtype=np.int32)
            # Repeats fill the shape, and count once.
            yield (
                features,
                used,
                np.resize(pairs, (-(-(len(features) ** 2) // (2 * config.members)), config.members, 1, 2)),
            )


def _padded(config: ValueConfig, feedback: Feedback) -> tuple[np.ndarray, np.int32]:
    """The rows and their count. While the buffer holds them, the shape depends only on the kinds of feedback."""
    rows, size = feedback.rows(), config.buffer_size
    room = size * (-(-len(feedback.samples) // size) + bool(feedback.preferences))
    features = aligned((room, config.hidden_dim), np.dtype(np.float32))
    np.concatenate(rows, out=features[: len(rows)].ravel())
    features[len(rows) :] = 0
    return features, np.int32(len(rows))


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
