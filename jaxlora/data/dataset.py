"""Tokenised examples in compact arrays."""

import array
import copy
import functools
import hashlib
import itertools
import json
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.data.events import EVENTS, Provenance
from jaxlora.data.forest import Example, forest_size
from jaxlora.data.images.picture import Picture, picture_of, pictures_in
from jaxlora.data.text.sides import Fields, Pair, Tokens
from jaxlora.data.trained_format import Formatted
from jaxlora.display import Summarised
from jaxlora.errors import InputError, StorageError, check_number

# Each column's type code, which `array` and NumPy read alike.
COLUMNS = {"tokens": "i", "trained": "B", "lengths": "i", "pairs": "i", "margins": "f", "examples": "i"}
# A verdict or a class is stored as the margin of a sequence's pair with itself, and leaves the store as this extra.
_MARKS = {"unpaired": "desirable", "classes": "label"}
# The user's extras follow, as float32 columns named "extra-0" and so on.
# "examples" holds these for each example. "slots" is its size in a row of its own, with prefixes shared.
_FACTS = ("sequences", "pairs", "tokens", "labels", "slots", "longest", "max_token_id")
_IN_MEMORY = 32 << 20  # Bytes of one column. A larger one moves to a temporary file.


class Store:
    """The arrays that a data set and its splits share."""

    def __init__(
        self,
        kind: str,
        columns: Mapping[str, np.ndarray],
        digests: Mapping[str, str],
        fields: Sequence[Fields] = (),
        pictures: Sequence[tuple[Picture, ...]] = (),
    ) -> None:
        self.pictures = pictures  # Those of each example, unless none has any.
        self.kind, self.columns, self.digests, self.fields = kind, dict(columns), dict(digests), fields
        self.facts = dict(zip(_FACTS, columns["examples"].reshape(-1, len(_FACTS)).T, strict=True))
        self.starts = {name: _starts(self.facts[name]) for name in ("sequences", "pairs", "tokens", "labels")}


def column_codes(extras: int) -> dict[str, str]:
    return COLUMNS | {f"extra-{number}": "f" for number in range(extras)}


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class Dataset(Summarised, Formatted):
    """Examples ready to train on, from `load_data`. A preference example is one prompt with all its answers.

    `kind` is "sft", "preference", "unpaired" for KTO, "classes", "prompts" for GRPO, or "inputs" for what `load_inputs`
    gives. `counts` says what was truncated, dropped or skipped while the source was read. `classes` has their names.
    `extras` says for each of its batches' extras whether it is for a "sequence" or for each "label".
    `pictures` has each of its images once. Their tokens have negative ids.
    """

    # Where the chat template alone would give other tokens: reads it so, given keep_reasoning, for a run that began so.
    read_again: "Callable[[bool], Dataset] | None" = None

    read_records: Callable[[], Iterator[tuple[str, Any]]] | None = None  # Reads its source again, if that can be done.

    def __init__(self, store: Store, origin: Provenance, rows: np.ndarray | None = None) -> None:
        self.store, self.origin, self._rows = store, origin, rows
        self.kind, mark = store.kind, _MARKS.get(store.kind)
        self.extras: dict[str, str] = origin.extras | ({mark: "sequence"} if mark else {})
        self._first_sequence = store.starts["sequences"] if rows is None else _starts(self.each("sequences"))
        self._take_stock(origin.counts)
        self._name_classes(in_order(origin.classes))

    def _name_classes(self, classes: Sequence[str]) -> None:
        self.classes, numbers = tuple(classes), {name: number for number, name in enumerate(classes)}
        self._class_numbers = np.array([numbers[name] for name in self.origin.classes], np.float32)

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """The same examples, with each label numbered by its place in `classes`, which must have them all."""
        other = copy.copy(self)
        other._name_classes(classes)
        vars(other).pop("fingerprint", None)  # It depends on their order.
        return other

    def fields(self, index: int) -> Fields:
        """What rewards are told of a prompt."""
        return self.store.fields[index if self._rows is None else self._rows[index]]

    def _take_stock(self, counts: Mapping[str, int]) -> None:
        self.counts = dict.fromkeys(EVENTS, 0) | dict(counts)
        self.n_truncated = self.counts["truncated"]
        self.n_dropped = sum(self.counts[event] for event in ("bad_records", "too_long", "no_labels", "no_pairs"))
        self.n_sequences, self.n_pairs, self.n_tokens, self.n_labels = (
            int(self.each(name).sum(dtype=np.int64)) for name in ("sequences", "pairs", "tokens", "labels")
        )
        self.n_pairs *= self.kind == "preference"
        self.longest, self.max_token_id = (int(self.each(name).max(initial=0)) for name in ("longest", "max_token_id"))

    def __len__(self) -> int:
        return len(self._first_sequence) - 1

    @property
    def rows(self) -> np.ndarray:
        """Its examples' places in the store, in rising order."""
        return np.arange(len(self)) if self._rows is None else self._rows

    @property
    def sources(self) -> tuple["Dataset", ...]:
        """The data sets that it draws from, which is itself unless it is a mixture."""
        return (self,)

    @functools.cached_property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(
            dict.fromkeys(each for source in self.sources for own in source.pictures_by_example() for each in own)
        )

    def pictures_by_example(self) -> Sequence[tuple[Picture, ...]]:
        """The pictures of each example, unless none has any. For a mixture, ask its `sources`.

        Example:
            >>> max(map(len, data.pictures_by_example()), default=0)
        """
        every = self.store.pictures
        return [every[row] for row in self._rows.tolist()] if every and self._rows is not None else every

    @property
    def has_margins(self) -> bool:
        """Whether any pair of preference data has a margin."""
        return self.kind == "preference" and any(each.store.columns["margins"].any() for each in self.sources)

    def each(self, fact: str) -> np.ndarray:
        """[examples]: the "sequences", "pairs", "tokens", "labels", "slots" or "longest" of every example."""
        return self.store.facts[fact] if self._rows is None else self.store.facts[fact][self._rows]

    def slots(self, *, share_prefixes: bool) -> np.ndarray:
        """[examples]: the room that each takes in a row of its own."""
        if share_prefixes:
            return self.each("slots")
        return np.where(self.each("sequences") == 1, self.each("slots"), self.each("tokens"))

    def __getitem__(self, index: int) -> Example:
        """An example, whose `tokens` and `trained` hold an array for each of its sequences."""
        index = range(len(self))[index]
        row = index if self._rows is None else self._rows[index]
        columns, starts = self.store.columns, self.store.starts
        start, tokens, trained = int(starts["tokens"][row]), [], []
        for length in columns["lengths"][starts["sequences"][row] : starts["sequences"][row + 1]].tolist():
            place = slice(start, start := start + length)
            tokens.append(columns["tokens"][place])
            trained.append(columns["trained"][place].view(bool))
        # In SFT, the last label and what follows it predict nothing.
        held = [ids[: self.store.facts["slots"][row] if self.kind == "sft" else None].tobytes() for ids in tokens]
        first, last = starts["pairs"][row : row + 2]
        pairs, margins = columns["pairs"][2 * first : 2 * last].reshape(-1, 2), columns["margins"][first:last]
        extras: dict[str, Any] = {}
        for number, (name, unit) in enumerate(self.origin.extras.items()):
            values = columns[f"extra-{number}"][slice(*starts[f"{unit}s"][row : row + 2])]
            extras[name] = np.split(values, np.cumsum(list(map(np.sum, trained)))[:-1]) if unit == "label" else values
        if self.kind in _MARKS:
            extras[_MARKS[self.kind]] = self._class_numbers[margins.astype(int)] if self.classes else margins
            pairs, margins = pairs[:0], margins[:0]
        labels = int(self.store.facts["labels"][row])
        return Example(tokens, trained, held, int(self._first_sequence[index]), pairs, margins, labels, extras)

    def order(self, seed: int, epoch: int, *, shuffle: bool) -> np.ndarray:
        """The indices of an epoch's examples."""
        return permutation(len(self), seed, 1, epoch) if shuffle else np.arange(len(self))

    def unweighted(self) -> "Dataset":
        """The same examples, each once in an epoch, as evaluation needs them."""
        return self

    @functools.cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens, images, labels, pairs and extras and on their order, not on where they came from."""
        digest = hashlib.sha256(" ".join([self.kind, *(self.store.digests[name] for name in COLUMNS)]).encode())
        if self.classes or self.store.fields:
            others = [fields.others for fields in self.store.fields]
            digest.update(json.dumps([self.origin.classes, self.classes, others], default=repr).encode())
        for number, extra in enumerate(self.origin.extras.items()):
            digest.update(json.dumps([extra, self.store.digests[f"extra-{number}"]]).encode())
        if self._rows is not None:
            digest.update(self._rows.astype("<i8").tobytes())
        return digest.hexdigest()

    def split(self, fraction: float, *, seed: int = 0, whole_records: bool = True) -> tuple["Dataset", "Dataset"]:
        """Hold out some examples, drawn at random, for validation.

        Args:
            fraction: The share to hold out, between 0 and 1. Each part gets at least one example.
            seed: The same seed holds out the same examples.
            whole_records: Keep the examples that came from one record in one part, such as the pieces of a
                document, and likewise those about the same images. If every record is far larger than the share, the
                end of one is held out.

        Returns:
            The training data and the validation data.

        Example:
            >>> training, held_out = data.split(0.1)
        """
        check_number("fraction", fraction, above=0, below=1)
        check_number("seed", seed, whole=True, least=0)
        if len(self) < 2:
            raise InputError("One example cannot be split into training and validation data. Add more.")
        count = min(max(round(fraction * len(self)), 1), len(self) - 1)
        rows = self.rows
        records = np.arange(len(self.store.facts["tokens"]))
        for first, size in self.origin.pieces if whole_records else ():
            records[first : first + size] = first
        groups = records[rows]
        alike: dict[frozenset[Picture], list[int]] = {}
        for place, own in enumerate(self.pictures_by_example() if whole_records else ()):
            alike.setdefault(frozenset(own), []).append(place)
        for own_set, places in alike.items():
            if own_set and len(places) <= len(self) // 2:  # An image that most examples have is part of the task.
                groups[places] = groups[places[0]]
        order, held = np.argsort(groups, kind="stable"), np.zeros(len(self), bool)
        held[order] = _held_out(groups[order], count, seed)
        training, validation = (Dataset(self.store, self.origin, rows[part]) for part in (~held, held))
        training.tokenizer = validation.tokenizer = self.tokenizer
        for name, part in (("training", training), ("validation", validation)):
            part.read_again, part.read_records = self.read_again, self.read_records
            splits = [*self.made_with.get("splits", ()), [name, float(fraction), int(seed)]]
            part.made_with = {**self.made_with, "splits": splits}
        return training, validation

    def _summary(self) -> Mapping[str, object]:
        counts = {"examples": len(self), "pairs": self.n_pairs, "tokens": self.n_tokens, "labels": self.n_labels}
        counts |= {"longest": self.longest, "truncated": self.n_truncated, "dropped": self.n_dropped}
        counts |= {"classes": len(self.classes), "images": len(self.pictures)}
        return {"kind": self.kind} | {name: f"{count:,}" for name, count in counts.items() if count}


def _held_out(records: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Which examples to hold out: those of as many `records`, drawn at random, as fit in `count`."""
    _, starts, sizes = np.unique(records, return_index=True, return_counts=True)
    order, held, room = permutation(len(starts), seed, 0, 0), np.zeros(len(records), bool), count
    if sizes.min() > count:
        start, size = starts[order[0]], sizes[order[0]]
        is_near = size <= 2 * count and len(starts) > 1
        held[start if is_near else start + size - count : start + size] = True
        return held
    for start, size in zip(starts[order].tolist(), sizes[order].tolist(), strict=True):
        if size <= room:
            held[start : start + size] = True
            if not (room := room - size):
                break
    return held


def in_order(classes: Iterable[str]) -> list[str]:
    """Numbers by their size, so that the labels 0 to n are their own numbers, and then names."""
    return sorted(set(classes), key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name))


def permutation(count: int, *keys: int) -> np.ndarray:
    # RandomState's stream is frozen, so a NumPy upgrade cannot reorder a run that is being resumed.
    words = np.frombuffer(hashlib.sha256(repr(tuple(map(int, keys))).encode()).digest(), "<u4")
    return np.random.RandomState(words).permutation(count)


class Builder:
    """Gathers examples, holding only a bounded amount in memory."""

    def __init__(self, extras: int = 0) -> None:
        self._codes = column_codes(extras)
        self._pending: dict[str, array.array] = {name: array.array(code) for name, code in self._codes.items()}
        self._files = {name: tempfile.SpooledTemporaryFile(_IN_MEMORY) for name in self._codes}  # noqa: SIM115
        self.fields: list[Fields] = []
        self._pictures: dict[int, tuple[Picture, ...]] = {}  # By the number of the example.
        self._images = hashlib.sha256()  # Of which picture each run of negative ids is.
        self.count = 0  # Of examples.
        self._digests = {name: hashlib.sha256() for name in self._codes}

    def add(self, kind: str, sequences: list[Tokens], pairs: list[Pair], extras: Sequence[Sequence[Any]] = ()) -> None:
        """Each of `extras` has an entry for each sequence. Those of labels that were cut off are dropped."""
        pending, self.count = self._pending, self.count + 1
        for number, entries in enumerate(extras):
            for entry, sequence in zip(entries, sequences, strict=True):
                pending[f"extra-{number}"].extend(entry[: sequence.trained.count(1)] if np.ndim(entry) else [entry])
        tokens = labels = longest = top = 0
        for ids, trained in sequences:
            pending["tokens"].fromlist(ids)
            pending["trained"].frombytes(trained)
            pending["lengths"].append(len(ids))
            tokens, labels = tokens + len(ids), labels + trained.count(1)
            longest, top = max(longest, len(ids)), max(top, max(ids))
        if any(min(ids) < 0 for ids, _ in sequences):
            runs = [number for ids, _ in sequences for number, _ in itertools.groupby(ids) if number < 0]
            self._pictures[self.count - 1] = pictures_in(runs)
            self._images.update("".join(picture_of(number).digest for number in runs).encode())
        for chosen, rejected, margin in pairs:
            pending["pairs"].extend((chosen, rejected))
            pending["margins"].append(margin)
        if kind == "sft" and len(sequences) == 1:
            slots = sequences[0].trained.rfind(1)
        else:
            slots = forest_size([array.array("i", ids).tobytes() for ids, _ in sequences])
        pending["examples"].extend((len(sequences), len(pairs), tokens, labels, slots, longest, top))

    def flush(self) -> None:
        for name, values in self._pending.items():
            try:
                self._files[name].write(values)
                self._files[name].flush()
            except OSError as error:
                raise StorageError(
                    f"Cannot write tokens to {tempfile.gettempdir()}: {error}. Free some space or set TMPDIR."
                ) from error
            # A picture's id can differ between processes, so its digest is hashed in its place.
            is_pictured = name == "tokens" and self._pictures
            self._digests[name].update(np.maximum(values, -1, dtype=np.int32).data if is_pictured else values)
            del values[:]

    def finish(self, kind: str) -> Store:
        self.flush()
        columns = {}
        for name, file in self._files.items():
            large = file.tell() > _IN_MEMORY
            file.seek(0)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
            columns[name] = np.frombuffer(content, self._codes[name])
        self._digests["tokens"].update(self._images.digest() if self._pictures else b"")
        pictures = [self._pictures.get(number, ()) for number in range(self.count)] if self._pictures else ()
        digests = {name: digest.hexdigest() for name, digest in self._digests.items()}
        return Store(kind, columns, digests, self.fields, pictures)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
