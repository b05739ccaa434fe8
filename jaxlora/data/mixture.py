"""Several data sets drawn together, each with its own share of the examples."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxlora.data.dataset import Dataset, in_order, permutation
from jaxlora.data.forest import Example
from jaxlora.data.read.classes import check_spellings
from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError, check_number


class Mixture(Dataset):
    """The examples of `sources` end to end. An epoch has as many draws, of which `quotas` come from each source."""

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float], classes: Sequence[str] = ()) -> None:
        self.classes = tuple(classes or in_order(name for source in sources for name in source.classes))
        sources = [source.with_classes(self.classes) for source in sources] if self.classes else sources
        self._sources, self._weights, self.kind = tuple(sources), tuple(weights), sources[0].kind
        self.tokenizer = next((source.tokenizer for source in sources if source.tokenizer), None)
        self.extras = sources[0].extras
        self.made_with = {"weights": [float(weight) for weight in weights]}
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._sequence_starts = [0, *itertools.accumulate(source.n_sequences for source in sources)]
        bounds = np.rint(np.cumsum([0, *weights]) / np.sum(weights) * len(self)).astype(int)
        self.quotas: list[int] = np.diff(bounds).tolist()
        if 0 in self.quotas:
            raise InputError(
                f"With these weights, source {self.quotas.index(0) + 1} gets none of the {len(self):,} in an epoch. "
                "Raise its weight, or leave it out."
            )
        self._take_stock({event: sum(source.counts[event] for source in sources) for event in sources[0].counts})

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def sources(self) -> tuple[Dataset, ...]:
        return self._sources

    def each(self, fact: str) -> np.ndarray:
        return np.concatenate([source.each(fact) for source in self.sources])

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect.bisect(self._starts, index) - 1
        example = self.sources[number][index - self._starts[number]]
        return example._replace(first_sequence=example.first_sequence + self._sequence_starts[number])

    def with_classes(self, classes: Sequence[str]) -> Dataset:
        return Mixture(self.sources, self._weights, classes)

    def fields(self, index: int) -> Fields:
        number = bisect.bisect(self._starts, index) - 1
        return self.sources[number].fields(index - self._starts[number])

    def order(self, seed: int, epoch: int, *, shuffle: bool) -> np.ndarray:
        """Each source goes through all its examples before it repeats one, and carries on in the next epoch."""
        draws = []
        for number, (source, quota) in enumerate(zip(self.sources, self.quotas, strict=True)):
            first, offset = divmod(epoch * quota, len(source))
            passes = range(first, first + -(-(offset + quota) // len(source)))
            orders = [
                permutation(len(source), seed, 3, number, n) if shuffle else np.arange(len(source)) for n in passes
            ]
            draws.append(self._starts[number] + np.concatenate(orders)[offset : offset + quota])
        # Each draw has its own stretch of the epoch, so that every batch has close to the shares asked for.
        within = permutation(len(self), seed, 4, epoch) / len(self) if shuffle else 0.5
        places = np.concatenate([np.arange(quota) for quota in self.quotas]) + within
        return np.concatenate(draws)[np.argsort(places / np.repeat(self.quotas, self.quotas), kind="stable")]

    def unweighted(self) -> Dataset:
        return Mixture(self.sources, list(map(len, self.sources)), self.classes)

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = [f"{source.fingerprint}:{quota}" for source, quota in zip(self.sources, self.quotas, strict=True)]
        return hashlib.sha256(" ".join(["mixture", *parts]).encode()).hexdigest()

    def split(self, fraction: float, *, seed: int = 0, whole_records: bool = True) -> tuple[Dataset, Dataset]:
        """Hold out some examples. Each source is split, so that no validation example is ever drawn for training.

        Args:
            fraction: The share of each source to hold out, between 0 and 1.
            seed: The same seed holds out the same examples.
            whole_records: Keep the examples that came from one record in one part.

        Returns:
            The training data, with the same weights, and the validation data.

        Example:
            >>> training, held_out = jl.mix_data([chats, maths], [3, 1]).split(0.1)
        """
        parts = [source.split(fraction, seed=seed, whole_records=whole_records) for source in self.sources]
        training, validation = zip(*parts, strict=True)
        return Mixture(training, self._weights), Mixture(validation, list(map(len, validation)))

    def _summary(self) -> Mapping[str, object]:
        drawn = " + ".join(f"{quota:,} of {len(each):,}" for each, quota in zip(self.sources, self.quotas, strict=True))
        return {**super()._summary(), "drawn in an epoch": drawn}


def mix_data(sources: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    """Train on several data sets, each with its own share of the examples, whatever its size.

    A source goes through all its examples, over several epochs if need be, before it repeats one. `split` holds out
    from each source, and evaluation counts each example once.

    Args:
        sources: Results of `load_data`, all of one kind.
        weights: A positive number for each. Only their ratios count.

    Returns:
        Data whose epoch has as many examples as the sources together. The draws depend only on the seed and the step.

    Example:
        >>> data = jl.mix_data([chats, maths], [3, 1])  # A quarter of each batch is maths.
    """
    if not isinstance(sources, list | tuple) or not sources or any(type(each) is not Dataset for each in sources):
        raise InputError("sources must be a list of results of load_data, none of which is itself a mixture.")
    if not isinstance(weights, list | tuple | np.ndarray) or len(weights) != len(sources):
        raise InputError(f"weights is {weights!r}; give one number for each of the {len(sources)} sources.")
    for weight in weights:
        check_number("A weight", weight, above=0)
    kinds = [source.kind for source in sources]
    if len(set(kinds)) > 1 or kinds[0] == "inputs":
        raise InputError(f"The sources hold {', '.join(kinds)} data. Mix data of one kind, from load_data.")
    if any(source.extras != sources[0].extras for source in sources):
        raise InputError("The sources have different extras. Read each with the same ones, in the same form.")
    if len({source.classes for source in sources}) > 1:
        check_spellings({name: f"source {n}" for n, source in enumerate(sources, 1) for name in source.classes})
    return Mixture(sources, [weight / max(weights) for weight in weights])
