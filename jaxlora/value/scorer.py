"""What can be asked of a value function: scores, rankings and better samples, with checks on what comes in."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxlora.display import Summarised
from jaxlora.errors import INT32_MAX, InputError, check_number
from jaxlora.value import steering
from jaxlora.value.config import ValueConfig
from jaxlora.value.feedback import most_informative_pair
from jaxlora.value.network import Params, ValueState, score_features
from jaxlora.value.samples import host_array, host_features, host_mask, pool

_SCORED_AT_ONCE = 16  # One shape serves any number of samples; reading the weights costs more than the padding.
_MOST_CANDIDATES = 1_000_000


class Scorer(Summarised):
    """The methods of `OnlineValueFunction` that only read its state."""

    _state: ValueState

    @property
    def config(self) -> ValueConfig:
        return self._state.config

    @property
    def state(self) -> ValueState:
        """A snapshot on the host, for the pure functions in `jaxlora.value`."""
        return jax.device_get(self._state)

    @property
    def params(self) -> Params:
        """The weights as host arrays, with the members as the first axis."""
        return jax.device_get(self._state.params)

    def parameter_count(self) -> int:
        """Count the weights of all the members of the ensemble together.

        Example:
            >>> taste.parameter_count()
        """
        return self._state.parameter_count()

    def score(self, sample: Any, *, mask: Any = None) -> float:
        """Predict how much one sample will be liked.

        Args:
            sample, mask: As for `train_on`.

        Returns:
            The mean of the members' scores, where higher is better. The samples last trained on average 0.

        Example:
            >>> taste.score(embedding)
        """
        return float(self._member_scores([host_features(self.config, sample, mask)]).mean(0)[0])

    def score_many(self, samples: Iterable[Any], *, masks: Any = None) -> np.ndarray:
        """Give the `score` of each of several samples, in order, as a NumPy array [N].

        Args:
            samples, masks: As for `train_on_many`.

        Example:
            >>> scores = taste.score_many(candidates)
        """
        return self._member_scores(self._pool_each(samples, masks)).mean(0)

    def rank(self, samples: Iterable[Any], *, masks: Any = None) -> list[int]:
        """Give the positions of `samples` in the order of their scores, the best first.

        Args:
            samples, masks: As for `train_on_many`.

        Example:
            >>> best = candidates[taste.rank(candidates)[0]]
        """
        return np.argsort(-self.score_many(samples, masks=masks), kind="stable").tolist()

    def uncertainty(self, sample: Any, *, mask: Any = None) -> float:
        """Measure how much the members of the ensemble disagree about a sample: their scores' standard deviation.

        Args:
            sample, mask: As for `train_on`.

        Example:
            >>> taste.uncertainty(embedding)
        """
        return float(self._member_scores([host_features(self.config, sample, mask)]).std())

    def most_informative_pair(self, samples: Iterable[Any], *, masks: Any = None) -> tuple[int, int]:
        """Choose the two positions most worth asking a person about: their order says most of which members are right.

        That is measured by mutual information. Memory is linear in the number of samples, and time is quadratic.

        Args:
            samples, masks: As for `train_on_many`. There must be two or more.

        Example:
            >>> first, second = taste.most_informative_pair(candidates)
        """
        scores = self._member_scores(self._pool_each(samples, masks)).astype(np.float64)
        if scores.shape[1] < 2:
            raise InputError(f"A pair needs at least 2 samples; there are {scores.shape[1]}.")
        return most_informative_pair(scores)

    def gradient(self, sample: Any, *, mask: Any = None) -> np.ndarray:
        """Give the gradient of `score`, shaped like `sample`, damped by how well the members' gradients agree.

        Their agreement is the mean cosine between them, or 0 if that is negative. Skipped tokens get no gradient.

        Args:
            sample, mask: As for `train_on`.

        Example:
            >>> direction = taste.gradient(embedding)
        """
        return np.array(steering.gradient(self._state, host_array(sample, "sample"), mask=host_mask(mask)))

    def ascend(
        self, sample: Any, *, mask: Any = None, steps: int = 10, max_displacement: float | None = None
    ) -> np.ndarray:
        """Move a copy of a sample uphill. Its score does not fall, and skipped tokens are not moved.

        Args:
            sample, mask: As for `train_on`.
            steps: How many steps to try.
            max_displacement: The furthest it may move, as a Euclidean distance. The default is a tenth of its norm.

        Example:
            >>> steered = taste.ascend(embedding, max_displacement=1.0)
        """
        check_number("steps", steps, whole=True, least=0, most=INT32_MAX)
        start, weights, cap = self._neighbourhood(sample, mask, max_displacement)
        return np.array(steering.ascend(self._state, start, mask=weights, steps=steps, max_displacement=cap))

    def search(
        self,
        source: Callable[[int], Any] | Any,
        *,
        n: int = 16,
        mask: Any = None,
        max_displacement: float | None = None,
        seed: int = 0,
    ) -> Any:
        """Score several candidates, and give the one with the highest score.

        `n` may be at most 1,000,000.

        Args:
            source: Where the candidates come from. If it is a function, they are `source(0)` to `source(n - 1)`. If it
                is a sample, they are the sample and random points around it. If it is a list of arrays, they are those.
            n: The number of candidates. A list is searched whole, whatever `n` is.
            mask: One mask for all the candidates, as in `score`.
            max_displacement: How far the random points are from the sample. The default is a tenth of its norm.
            seed: Sets the random points.

        Example:
            >>> best = taste.search(embedding, n=32, max_displacement=1.0)
        """
        check_number("n", n, whole=True, least=1, most=_MOST_CANDIDATES)
        check_number("seed", seed, whole=True, least=0)
        candidates: Iterable[Any]
        if callable(source):
            candidates = map(source, range(n))
        elif isinstance(source, list | tuple) and source and np.ndim(source[0]) > 0:
            candidates = source
        else:
            start, weights, cap = self._neighbourhood(source, mask, max_displacement)
            rng = np.random.default_rng(seed)

            def nearby() -> np.ndarray:
                noise = steering.visible(rng.standard_normal(start.shape, np.float32), weights)
                return start + np.asarray(noise).reshape(start.shape) * (cap / np.linalg.norm(noise))

            candidates = (nearby() if index else start for index in range(n))
        return max(candidates, key=lambda candidate: self.score(candidate, mask=mask))

    def _pool_each(self, samples: Any, masks: Any) -> list[np.ndarray]:
        samples = listed(samples, "samples")
        masks = [None] * len(samples) if masks is None else listed(masks, "masks")
        if len(masks) != len(samples):
            raise InputError(f"There are {len(samples)} samples and {len(masks)} masks; give a mask or None for each.")
        return [host_features(self.config, sample, masks[row], f"samples[{row}]") for row, sample in enumerate(samples)]

    def _member_scores(self, features: list[np.ndarray]) -> np.ndarray:
        """Scores [members, N] of pooled samples."""
        blocks = [np.empty((self.config.members, 0), np.float32)]
        for start in range(0, len(features), _SCORED_AT_ONCE):
            rows = features[start : start + _SCORED_AT_ONCE]
            padded = np.pad(rows, [(0, _SCORED_AT_ONCE - len(rows)), (0, 0)])
            blocks.append(np.asarray(score_features(self._state, padded))[:, : len(rows)])
        return np.concatenate(blocks, axis=1)

    def _neighbourhood(self, sample: Any, mask: Any, cap: float | None) -> tuple[np.ndarray, np.ndarray | None, float]:
        """A checked sample and mask, and how far the sample may move."""
        start, weights = host_array(sample, "sample"), host_mask(mask)
        pool(self.config, start, weights, xp=np)  # For its checks of the shapes.
        cap = float(steering.reach(start, weights)) if cap is None else cap
        check_number("max_displacement", cap, least=0)
        return start, weights, float(cap)


def listed(items: Any, name: str) -> list[Any]:
    try:
        iterator = iter(np.asarray(items) if isinstance(items, jax.Array) else items)
    except TypeError as error:
        raise InputError(f"{name} must be a list or an array with one item for each sample ({error}).") from error
    return list(iterator)
