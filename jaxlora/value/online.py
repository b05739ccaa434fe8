"""The objects that users hold: a state, the feedback it learns from, and checks on what comes in."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxlora.arrays import Pooled
from jaxlora.display import Summarised
from jaxlora.errors import INT32_MAX, InputError, TrainingError, check_choice, check_number, logger, suggest
from jaxlora.storage import store
from jaxlora.storage.files import PathLike
from jaxlora.value import steering
from jaxlora.value.config import ValueConfig
from jaxlora.value.feedback import Feedback, draw_update, most_informative_pair
from jaxlora.value.network import Params, ValueState, init_state, score_features
from jaxlora.value.samples import choose_device, host_array, host_features, host_mask, host_reward, pool
from jaxlora.value.training import update

_KIND, _VERSION = "value function", 1
_SCORED_AT_ONCE = 16  # One shape serves any number of samples; reading the weights costs more than the padding.
_RATINGS_A_ROUND = 10
_MOST_CANDIDATES = 1_000_000


class OnlineValueFunction(Summarised):
    """A model of one person's taste that learns from each rating as it is given.

    A sample is an array [D], [T, D] or [1, T, D] from NumPy, JAX or torch. It is averaged over its T tokens.

    Args:
        hidden_dim: D, the width of a sample.
        seed: Sets the starting weights and the pairs that are drawn for training.
        embed_pooling: For use as a reward: the pooling of `embed` that the samples come from, "mean" or "last". It is
            noted by itself from arrays that `embed` gave, but not from copies of them.
        **settings: Any fields of `jaxlora.value.ValueConfig` except `pooling`, such as `members` or `buffer_size`.

    Example:
        >>> taste = jl.OnlineValueFunction(5120)
        >>> taste.train_on(embedding, reward=4)
        >>> steered = taste.ascend(prompt_embedding)
    """

    _pooling = "mean"

    def __init__(self, hidden_dim: int, seed: int = 0, *, embed_pooling: str | None = None, **settings: Any) -> None:
        check_choice("embed_pooling", embed_pooling, (None, "mean", "last"))
        known = [field.name for field in dataclasses.fields(ValueConfig) if field.name != "pooling"]
        for name in settings:
            if name not in known:
                raise InputError(f"{name!r} is not a setting.{suggest(name, known)} There are: {', '.join(known)}.")
        check_number("seed", seed, whole=True, least=0, below=2**32)
        config = ValueConfig(hidden_dim, pooling=self._pooling, **settings)
        self.buffer_c: list[Any] = []  # Pooled samples, the oldest first.
        self.buffer_r: list[Any] = []  # Their rewards.
        self.preferences: list[tuple[Any, Any]] = []  # Pooled (better, worse) pairs.
        self.n_trained = 0
        self.last_train_device: str | None = None
        self.embed_pooling = embed_pooling
        self._seed = int(seed)
        self._logged = False
        self._checked: list[np.ndarray] = []  # The read-only samples last put in `buffer_c`.
        self._state = _placed(init_state(config, jax.random.key(self._seed)))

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

    def is_ready(self) -> bool:
        """Say whether the scores can be used: the buffer holds `min_samples`, or is full. A preference counts as two.

        Example:
            >>> taste.is_ready()
        """
        samples = len(self.buffer_c) + 2 * len(self.preferences)
        return samples >= min(self.config.min_samples, self.config.buffer_size)

    def train_on(self, sample: Any, reward: Any, *, mask: Any = None) -> float | None:
        """Keep a rating, and train on the feedback in the buffer.

        Args:
            sample: An array [D], [T, D] or [1, T, D], where D is `hidden_dim`. A latent may have any shape.
            reward: A number on any scale, where higher is better. Only the order of the rewards counts.
            mask: A weight for each token, [T] or [1, T]: 1 keeps it and 0 skips it. A latent takes no mask.

        Returns:
            The mean loss, or None while there are no two different rewards and no preference to learn from.

        Example:
            >>> loss = taste.train_on(embedding, reward=4)
        """
        new = Feedback([host_features(self.config, sample, mask)], [host_reward(reward, "reward")], [])
        return self._learn((self._feedback() + new).latest(self.config.buffer_size), [sample])

    def train_on_pair(self, better: Any, worse: Any, *, masks: Sequence[Any] | None = None) -> float | None:
        """Keep the preference "`better` beats `worse`", which says nothing of other samples, train, and give the loss.

        Args:
            better: The sample that was preferred.
            worse: The other sample. The two must differ once they are pooled.
            masks: A mask or None for each of the two.

        Example:
            >>> loss = taste.train_on_pair(liked, disliked)
        """
        winner, loser = self._pool_each([better, worse], masks)
        if np.array_equal(winner, loser):
            raise InputError("better and worse are the same once pooled. Give two different samples.")
        feedback = self._feedback() + Feedback([], [], [(winner, loser)])
        return self._learn(feedback.latest(self.config.buffer_size), [better, worse])

    def train_on_many(
        self, samples: Iterable[Any], rewards: Iterable[Any], *, masks: Any = None, rounds: int | None = None
    ) -> float | None:
        """Train on a rated set, all of it even if it outgrows the buffer.

        Args:
            samples: A list of samples of any lengths, or an array whose first axis runs over the samples.
            rewards: A number for each sample, where higher is better.
            masks: A mask or None for each sample.
            rounds: How long to train. A round is the training of one `train_on`. The default is one round for every ten
                samples.

        Returns:
            The last round's mean loss, or None while there are no two different rewards and no preference.

        Example:
            >>> loss = taste.train_on_many(embeddings, ratings)
        """
        given = samples if hasattr(samples, "shape") else _listed(samples, "samples")
        features = self._pool_each(given, masks)
        values = [host_reward(reward, f"rewards[{row}]") for row, reward in enumerate(_listed(rewards, "rewards"))]
        if not features or len(features) != len(values):
            raise InputError(f"There are {len(features)} samples and {len(values)} rewards; give one or more of each.")
        rounds = math.ceil(len(features) / _RATINGS_A_ROUND) if rounds is None else rounds
        check_number("rounds", rounds, whole=True, least=1)
        feedback = self._feedback().latest(self.config.buffer_size) + Feedback(features, values, [])
        return self._learn(feedback, given if isinstance(given, list) else [given], rounds)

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

    def save(self, path: PathLike) -> None:
        """Write the weights, buffers and settings, for `load` to read.

        Args:
            path: The folder to write. An earlier save there is replaced only once the new one is whole.

        Example:
            >>> taste.save("taste")
        """
        feedback, width = self._feedback(), self.config.hidden_dim
        arrays = {
            **store.flatten(self._state),
            "samples": np.array(feedback.samples, np.float32).reshape(-1, width),
            "rewards": np.array(feedback.rewards, np.float64),
            "preferences": np.array(feedback.preferences, np.float32).reshape(-1, 2, width),
        }
        metadata = {
            "config": dataclasses.asdict(self.config),
            "seed": self._seed,
            "n_trained": self.n_trained,
            "last_train_device": self.last_train_device,
            "embed_pooling": self.embed_pooling,
        }
        store.save(path, arrays, metadata, kind=_KIND, version=_VERSION)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a value function that was saved by the same class. It goes on exactly as the original would have.

        Args:
            path: The folder that `save` wrote. A damaged one raises `StorageError`.

        Example:
            >>> taste = jl.OnlineValueFunction.load("taste")
        """
        arrays, metadata = store.load(path, kind=_KIND, version=_VERSION)
        settings = metadata["config"]
        pooling = settings.pop("pooling")
        if pooling != cls._pooling:
            owner = "LatentValueFunction" if pooling == "adaptive" else "OnlineValueFunction"
            raise InputError(f"{path} was saved by the other kind of value function. Use {owner}.load.")
        function = cls(seed=metadata["seed"], **settings)
        function.buffer_c = list(arrays.pop("samples"))
        function.buffer_r = arrays.pop("rewards").tolist()
        function.preferences = [(better, worse) for better, worse in arrays.pop("preferences")]
        function.n_trained, function.last_train_device = metadata["n_trained"], metadata["last_train_device"]
        function.embed_pooling = metadata.get("embed_pooling")
        function._state = _placed(store.restore(function._state, arrays))
        return function

    def _learn(self, feedback: Feedback, given: Sequence[Any], rounds: int = 1) -> float | None:
        """Train on `feedback` if it has pairs, then keep it. Nothing changes unless all of that works."""
        poolings = {sample.pooling for sample in given if isinstance(sample, Pooled)} | ({self.embed_pooling} - {None})
        if len(poolings) > 1:
            raise InputError("These samples mix embed's poolings 'mean' and 'last', which cannot be compared. Use one.")
        loss = None
        if feedback.has_pairs():
            device = choose_device(given, jax.local_devices())
            state = self._state
            if state.params["last"]["bias"].devices() != {device}:
                state = jax.device_put(state, device)
            rng = np.random.default_rng([self._seed, self.n_trained])
            for _ in range(rounds):
                state, mean_loss = update(state, *draw_update(self.config, feedback, rng))
                loss = float(mean_loss)
                if not math.isfinite(loss):
                    raise TrainingError("Training diverged, so nothing was kept. Lower learning_rate or scale down.")
            self._state, self.n_trained, self.last_train_device = state, self.n_trained + 1, device.platform
            if not self._logged:
                logger.info("%s trains on %s: %d parameters", type(self).__name__, device, self.parameter_count())
                self._logged = True
        self.embed_pooling = next(iter(poolings), None)
        kept = feedback.latest(self.config.buffer_size)
        for sample in kept.samples:
            sample.setflags(write=False)
        self._checked = kept.samples
        # In place, because callers may hold these lists.
        self.buffer_c[:], self.buffer_r[:], self.preferences[:] = kept.samples, kept.rewards, kept.preferences
        return loss

    def _feedback(self) -> Feedback:
        """The buffers, with whatever callers have put in them checked and pooled."""
        if len(self.buffer_c) != len(self.buffer_r):
            raise InputError(
                f"buffer_c has {len(self.buffer_c)} samples and buffer_r {len(self.buffer_r)} rewards; append to both."
            )
        known = {id(sample) for sample in self._checked if not sample.flags.writeable}
        return Feedback(
            [
                sample if id(sample) in known else host_features(self.config, sample, None, f"buffer_c[{row}]")
                for row, sample in enumerate(self.buffer_c)
            ],
            [host_reward(reward, f"buffer_r[{row}]") for row, reward in enumerate(self.buffer_r)],
            [
                (host_features(self.config, better, None, "preferences"), host_features(self.config, worse))
                for better, worse in self.preferences
            ],
        )

    def _pool_each(self, samples: Any, masks: Any) -> list[np.ndarray]:
        samples = _listed(samples, "samples")
        masks = [None] * len(samples) if masks is None else _listed(masks, "masks")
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

    def _summary(self) -> dict[str, object]:
        counts = {"ratings": len(self.buffer_c), "preferences": len(self.preferences)}
        return {**self._state._summary(), **counts, "n_trained": self.n_trained, "ready": self.is_ready()}


class LatentValueFunction(OnlineValueFunction):
    """A value function of latents of any shape and size, flattened and averaged in `hidden_dim` windows.

    It has the methods of `OnlineValueFunction`, but a latent takes no mask.

    Args:
        hidden_dim: How many numbers each latent is reduced to.
        seed, **settings: As for `OnlineValueFunction`.

    Example:
        >>> taste = jl.LatentValueFunction()
        >>> taste.train_on(latent, reward=4)
    """

    _pooling = "adaptive"

    def __init__(self, hidden_dim: int = 512, seed: int = 0, **settings: Any) -> None:
        super().__init__(hidden_dim, seed, **settings)


def _placed(state: ValueState) -> ValueState:
    """`state` committed to a device, as training leaves it, so that scoring compiles only once."""
    return jax.device_put(state, choose_device([], jax.local_devices()))


def _listed(items: Any, name: str) -> list[Any]:
    try:
        iterator = iter(np.asarray(items) if isinstance(items, jax.Array) else items)
    except TypeError as error:
        raise InputError(f"{name} must be a list or an array with one item for each sample ({error}).") from error
    return list(iterator)
