"""The objects that users hold: a state and the feedback it learns from, saved and loaded together."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxlora.arrays import Pooled
from jaxlora.errors import InputError, TrainingError, check_choice, check_number, logger, suggest
from jaxlora.storage import store
from jaxlora.storage.files import PathLike
from jaxlora.value.config import ValueConfig
from jaxlora.value.feedback import Feedback, draw_update, whole_updates
from jaxlora.value.network import ValueState, init_state
from jaxlora.value.samples import choose_device, host_features, host_reward
from jaxlora.value.scorer import Scorer, listed
from jaxlora.value.training import update

_KIND, _VERSION = "value function", 2  # Version 2 added the method "newton". Saves of version 1 read as they are.
_RATINGS_A_ROUND = 10


class OnlineValueFunction(Scorer):
    """A model of one person's taste that learns from each rating as it is given.

    A sample is an array [D], [T, D] or [1, T, D] from NumPy, JAX or torch. It is averaged over its T tokens.

    `buffer_c` (pooled samples), `buffer_r` (their rewards) and `preferences` are ordinary lists of host values. You may
    append to them, and the next call checks what you added and trains on it. The arrays in `buffer_c` are read-only, so
    replace one rather than writing into it.

    Training runs on the sample's own GPU if it is on one, otherwise on the first accelerator, and otherwise on the CPU.
    That choice is tested only with stand-in devices. It is logged at INFO with `parameter_count()`, and
    `last_train_device` names the platform. The first update compiles, and so does the first that mixes ratings with
    preferences or is given a set that outgrows the buffer.

    Args:
        hidden_dim: D, the width of a sample.
        seed: Sets how the members of the ensemble differ, and the pairs that are drawn for a network.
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

    def is_ready(self) -> bool:
        """Say whether the scores can be used: the buffer holds `min_samples`, or is full. A preference counts as two.

        Example:
            >>> taste.is_ready()
        """
        samples = len(self.buffer_c) + 2 * len(self.preferences)
        return samples >= min(self.config.min_samples, self.config.buffer_size)

    def train_on(self, sample: Any, reward: Any, *, mask: Any = None) -> float | None:
        """Keep a rating, and train on the feedback in the buffer.

        A call that has nothing to learn from yet keeps its sample, and does not count in `n_trained`. NaN, a wrong
        width or a reward that is not a number raises `InputError`, and divergence raises `TrainingError`. After either
        error, the value function is unchanged. The other ways to train follow the same rules.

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
        return self._learn(self._feedback() + new, [sample])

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
        return self._learn(feedback, [better, worse])

    def train_on_many(
        self, samples: Iterable[Any], rewards: Iterable[Any], *, masks: Any = None, rounds: int | None = None
    ) -> float | None:
        """Train on a rated set, all of it even if it outgrows the buffer.

        Args:
            samples: A list of samples of any lengths, or an array whose first axis runs over the samples.
            rewards: A number for each sample, where higher is better.
            masks: A mask or None for each sample.
            rounds: How long to train a network. A round is the training of one `train_on`. The default is one round for
                every ten samples. The method "newton" needs none, since it finds the best fit at once.

        Returns:
            The last round's mean loss, or None while there are no two different rewards and no preference.

        Example:
            >>> loss = taste.train_on_many(embeddings, ratings)
        """
        given = samples if hasattr(samples, "shape") else listed(samples, "samples")
        features = self._pool_each(given, masks)
        values = [host_reward(reward, f"rewards[{row}]") for row, reward in enumerate(listed(rewards, "rewards"))]
        if not features or len(features) != len(values):
            raise InputError(f"There are {len(features)} samples and {len(values)} rewards; give one or more of each.")
        rounds = math.ceil(len(features) / _RATINGS_A_ROUND) if rounds is None else rounds
        check_number("rounds", rounds, whole=True, least=1)
        feedback = self._feedback().latest(self.config.buffer_size) + Feedback(features, values, [])
        return self._learn(feedback, given if isinstance(given, list) else [given], rounds)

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

    def _learn(self, feedback: Feedback, given: Sequence[Any], rounds: int | None = None) -> float | None:
        """Train on what the buffer keeps of `feedback`, or with `rounds` on all. A failure changes nothing."""
        poolings = {sample.pooling for sample in given if isinstance(sample, Pooled)} | ({self.embed_pooling} - {None})
        if len(poolings) > 1:
            raise InputError("These samples mix embed's poolings 'mean' and 'last', which cannot be compared. Use one.")
        config, kept, loss = self.config, feedback.latest(self.config.buffer_size), None
        taught = kept if rounds is None else feedback
        if taught.has_pairs():
            device = choose_device(given, jax.local_devices())
            state = self._state
            if jax.tree.leaves(state)[0].devices() != {device}:
                state = jax.device_put(state, device)
            rng = np.random.default_rng([self._seed, self.n_trained])
            drawn = (draw_update(config, taught, rng) for _ in range(rounds or 1))
            leaving = 1 - len(kept.rows()) / len(feedback.rows())  # Later updates will not see this share again.
            for arguments in whole_updates(config, taught, rng) if config.method == "newton" else drawn:
                state, mean_loss = update(state, *arguments, keep=leaving)
                loss = float(mean_loss)
                if not math.isfinite(loss):
                    raise TrainingError("Training diverged, so nothing was kept. Lower learning_rate or scale down.")
            self._state, self.n_trained, self.last_train_device = state, self.n_trained + 1, device.platform
            if not self._logged:
                logger.info("%s trains on %s: %d parameters", type(self).__name__, device, self.parameter_count())
                self._logged = True
        self.embed_pooling = next(iter(poolings), None)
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

    def _summary(self) -> dict[str, object]:
        counts = {"ratings": len(self.buffer_c), "preferences": len(self.preferences)}
        return {**self._state._summary(), **counts, "n_trained": self.n_trained, "ready": self.is_ready()}


class LatentValueFunction(OnlineValueFunction):
    """A value function of latents of any shape and size, flattened and averaged in `hidden_dim` windows.

    It has the methods of `OnlineValueFunction`, but a latent takes no mask.

    The windows are those of torch's `adaptive_avg_pool1d`.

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
