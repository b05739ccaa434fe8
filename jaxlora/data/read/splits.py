"""One split of a data set on the Hugging Face Hub, or in a folder laid out like one, read through `datasets`."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.read.formats import Records, converted, read_files, with_images_as_stored
from jaxlora.data.read.paths import HELD_OUT, JSON, PROSE, SUFFIXES, TABLES, suffix
from jaxlora.errors import HubError, InputError, JaxloraError, StorageError, first_line, import_extra, logger, suggest
from jaxlora.storage import files, hub

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?")
_DECLARED = ("features", "field", "column_names", "names")  # A card can say with these how its files are read.
_SAVED = ("dataset_dict.json", "state.json")  # What `save_to_disk` leaves.


@dataclasses.dataclass(frozen=True)
class Part:
    """Some rows of one split. `name` is an absolute path, or a Hub id with its commit, as in "owner/name@c0ffee"."""

    name: str
    subset: str | None
    split: str
    rows: range
    table: Any  # The whole split, as a `datasets.Dataset`, or as a list of text files.

    @property
    def features(self) -> Mapping[str, Any]:
        return getattr(self.table, "features", {})

    @property
    def files(self) -> list[Path]:
        return self.table if isinstance(self.table, list) else [Path(x["filename"]) for x in self.table.cache_files]

    def __str__(self) -> str:
        return f"{self.name}, {self.split}" + f"[{self.rows.start}:{self.rows.stop}]" * (self.rows.stop < sys.maxsize)


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows that `split` and `subset` choose from one or more data sets."""

    parts: Sequence[Part]
    split: str | None
    subset: str | None

    @property
    def made_with(self) -> dict[str, Any]:
        """What a run records of it."""
        spans = [(part.name, part.subset, part.split, part.rows) for part in self.parts]
        names = list(dict.fromkeys(part.name for part in self.parts))
        return {"paths": names, "split": self.split, "subset": self.subset, "spans": spans}

    @property
    def features(self) -> Mapping[str, Any]:
        return self.parts[0].features

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    def __str__(self) -> str:
        return "; ".join(map(str, self.parts))

    def placed_records(self, log: Log, read_files: Callable[[list[Path]], Records]) -> Records:
        for part in self.parts:
            if isinstance(part.table, list):
                yield from itertools.islice(read_files(part.table), part.rows.start, part.rows.stop)
                continue
            log.file = Path(part.name, "README.md") if os.path.isdir(part.name) else None  # Images' paths start there.
            rows = zip(part.rows, with_images_as_stored(part.table.select(part.rows)), strict=True) if part.rows else ()
            with _explaining(part.name):
                yield from converted(rows, f"{part.name.partition('@')[0]}, split {part.split}, index", columnar=True)


def check_apart(training: Any, validation: Any) -> None:
    """Refuse two results of `load_data` whose slices of one split overlap, unless `Dataset.split` has divided them."""

    def spans(data: Any) -> list[Any]:
        made_with = [source.made_with for source in getattr(data, "sources", ())]
        return [span for each in made_with if "splits" not in each for span in each.get("spans", ())]

    for (name, *split, rows), (*other, others) in itertools.product(spans(training), spans(validation)):
        if [name, *split] == other and (shared := range(max(rows.start, others.start), min(rows.stop, others.stop))):
            count = "All" if shared.stop == sys.maxsize else f"{len(shared):,}"
            raise InputError(
                f"{count} rows of the split {split[1]} of {name} are in both the training and the validation "
                "data. Take another split, or slices such as 'train[:90%]' and 'train[90%:]'."
            )


def open_split(
    source: Any,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    *,
    default: str | None = "train",
) -> Any:
    """A `Split` if `source` names data sets, or else `source` itself. `default` is taken where there are several."""
    options = {"split": split, "subset": subset, "revision": revision}
    asked = [name for name, value in options.items() if value is not None]
    for name in asked:
        if not (isinstance(options[name], str) and options[name]):
            raise InputError(f"{name} is {options[name]!r}; it must be text.")
    given = list(source) if isinstance(source, list | tuple) else [source]
    is_path = all(isinstance(each, str | os.PathLike) for each in given)
    if not (given and is_path and all(is_data_set(each, bool(asked)) for each in given)):
        if asked:
            raise InputError(
                f"{asked[0]} is for a Hub id such as 'owner/name', or for a folder laid out like one, and the data "
                "has a file or records. Leave it out, or read them apart and mix them (mix_data, --weights)."
            )
        if is_path and (sets := [each for each in given if is_data_set(each, False)]):
            raise InputError(f"{sets[0]} is a data set with splits. To mix it with files, use mix_data (--weights).")
        return source
    parts = [part for each in given for part in _parts(os.fspath(each), split, subset, revision, default)]
    if any(_classes(part) != _classes(parts[0]) for part in parts):
        raise InputError("These data sets number their classes differently. Mix them with mix_data (--weights).")
    return Split(parts, split or (parts[0].split if len({part.split for part in parts}) == 1 else None), subset)


def is_data_set(source: Any, has_options: bool) -> bool:
    """Without a split or the like, a name that may be a mistyped path is not sent to the Hub."""
    if not isinstance(source, str | os.PathLike):
        return False
    if os.path.isdir(path := Path(os.path.expanduser(source))):
        return has_options or _is_laid_out(path)
    if os.path.lexists(path) or not (named := _HUB_ID.fullmatch(os.fspath(source))):
        return False
    doubts = os.path.isdir(path.parts[0]) + (suffix(Path(named["name"])) in (*SUFFIXES, *PROSE))
    return doubts <= (has_options or bool(named["revision"]))


def is_on_hub(source: str, has_options: bool) -> bool:
    return is_data_set(source, has_options) and not os.path.isdir(os.path.expanduser(source))


def pinned(source: str, revision: str | None = None) -> str:
    """A Hub id with its commit, as in "owner/name@c0ffee"."""
    import_extra("datasets", "datasets", f"{source} is not a local file or folder, and reading it from the Hub")
    name, _, own = source.partition("@")
    return f"{name}@{hub.data_commit(name, revision or own or None)}"


def _is_laid_out(folder: Path) -> bool:
    if any((folder / name).is_file() for name in _SAVED) and any(folder.glob("**/*.arrow")):
        return True
    if any(suffix(path) in SUFFIXES for path in folder.iterdir() if not path.name.startswith((".", "dataset_info"))):
        return _declares_splits(folder)
    return _declares_splits(folder) or any(folder.glob("data/train*")) or any(folder.glob("data/*-of-[0-9]*"))


def _declares_splits(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"(?s)\W*---\s(?:(?!\n---).)*\bconfigs:", card.read_bytes()))


def _classes(part: Part) -> dict[str, Any]:
    return {name: each.names for name, each in part.features.items() if hasattr(each, "names")}


def _parts(source: str, split: str | None, subset: str | None, revision: str | None, default: str | None) -> list[Part]:
    if os.path.isdir(path := os.path.abspath(os.path.expanduser(source))):
        if revision is not None:
            raise InputError(f"{source} is a local folder, so it has no revision. Leave that out.")
        name, commit = path, None
    else:
        path, _, commit = (name := pinned(source, revision)).partition("@")
    datasets = import_extra("datasets", "datasets", f"Reading the data set {source}")
    with _explaining(source):
        if not commit and any(Path(path, each).is_file() for each in _SAVED):
            saved = datasets.load_from_disk(path)
            tables = saved if isinstance(saved, Mapping) else {"train": saved}
            split = _chosen(source, split, list(tables), default)
            table = tables[_name_of(split)]
        else:
            subset, split, table = _from_repository(datasets, source, path, commit, subset, split, default)
        spans = datasets.ReadInstruction.from_spec(split).to_absolute({_name_of(split): _count(table, split)})
    parts = [Part(name, subset, x.splitname, range(x.from_, x.to), table) for x in spans]
    logger.info("Reading %s.", Split(parts, split, subset))
    return parts


def _from_repository(
    datasets: Any, source: str, path: str, commit: str | None, subset: str | None, split: str | None, default: Any
) -> tuple[str, str, Any]:
    """The subset's name, the split and its table. We read text files, as `datasets` makes 7 of "007"."""
    # Which text files a commit has is kept, so that they are found offline too.
    kept = files.cache_folder("splits") / hashlib.sha256(repr((path, commit, subset)).encode()).hexdigest()[:32]
    if commit and kept.is_file():
        listing = files.read_json(kept)
    else:
        builder = datasets.load_dataset_builder(path, subset, revision=commit)
        config = builder.config
        # Offline, `datasets` takes whatever it read last, and there is no list of files.
        if commit and not config.data_files and commit not in builder.cache_dir:
            raise HubError(f"The Hub cannot be reached, and {path} was last read at another commit.")
        found = config.data_files or dict.fromkeys(builder.info.splits, ())
        listing = {"subset": config.name, "files": {str(name): list(each) for name, each in found.items()}}
        is_declared = builder.info.features or any(getattr(config, name, None) for name in _DECLARED)
        is_text = {suffix(Path(file)) in (*JSON, *TABLES) for each in found.values() for file in each} == {True}
        listing["as_text"] = is_text and not is_declared
        if commit and listing["as_text"]:
            with contextlib.suppress(StorageError):
                files.write_json(kept, listing)
    split = _chosen(source, split, list(listing["files"]), default)
    _check_files(source, name := _name_of(split), listing["files"], is_declared=listing["subset"] != "default")
    if not listing["as_text"]:
        builder.download_and_prepare()
        return listing["subset"], split, builder.as_dataset(name)
    own = listing["files"][name]
    paths = [hub.data_file(path, commit, x.partition(f"{commit}/")[2]) if commit else Path(x) for x in own]
    return listing["subset"], split, paths


def _count(table: Any, split: str) -> int:
    if not isinstance(table, list):
        return len(table)
    return sum(1 for _ in read_files(table, {}, None, None, Log())) if "[" in split else sys.maxsize


def _name_of(split: str) -> str:
    return re.split(r"[\[(]", split)[0].strip()


def _chosen(source: str, split: str | None, known: list[str], default: str | None) -> str:
    listed = ", ".join(known)
    if split is None:
        if len(known) > 1 and default not in known:
            raise InputError(f"{source} has the splits {listed}. Name one with split (--split or --eval-split).")
        if default and len(known) == 1 and HELD_OUT.search(known[0]):
            raise InputError(f"{source} has only the held-out split {listed}. To read it, give split (--split).")
        return known[0] if len(known) == 1 else str(default)
    name, *others = dict.fromkeys(map(_name_of, split.split("+")))
    if others:
        raise InputError(f"The split {split!r} mixes {name} with {others[0]}. Name one split, or slices of one.")
    if name not in known:
        raise InputError(f"{source} has no split {name!r}; it has {listed}.{suggest(name, known)}")
    return split


def _check_files(source: str, split: str, splits: Mapping[str, Sequence[str]], *, is_declared: bool) -> None:
    """Without a card, `datasets` goes by the files' names, and takes all for training if it knows none of them."""
    advice = "Name the files to read, or list each split's files under configs in README.md."
    own = splits[split]
    for other in splits.keys() - {split} if not is_declared else ():
        if shared := sorted(set(own) & set(splits[other])):
            raise InputError(f"In {source}, {Path(shared[0]).name} is in both {split} and {other}. {advice}")
    root = os.path.commonpath([Path(file).parent for file in own]) if own else ""
    names = {x: re.sub("(?i)set|data", "_", str(Path(x).relative_to(root))) for x in own}  # As in testset.csv.
    held_out = [x for x in own if suffix(Path(x)) in SUFFIXES and HELD_OUT.search(names[x])]
    if not is_declared and len(splits) == 1 and split == "train" and 0 < len(held_out) < len(own):
        raise InputError(f"In {source}, {Path(held_out[0]).name} looks held out, and would be trained on. {advice}")
    kinds = {word[0].lower(): Path(x).name for x in held_out if (word := HELD_OUT.search(names[x]))}
    if not is_declared and len(kinds) > 1:
        raise InputError(f"In {source}, {' and '.join(kinds.values())} would be read as one split, {split}. {advice}")


@contextlib.contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except JaxloraError:
        raise
    except Exception as error:  # Those of Arrow, pandas and the Hub's client come through as they are.
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" and error.__cause__ else error
        reason = " ".join(str(cause).partition("Example of usage")[0].split())[:600] or first_line(cause)
        advice = " Give one as subset (--subset)." if re.search("Config name is missing|BuilderConfig", reason) else ""
        raise InputError(f"The data set {source} cannot be read: {reason.rstrip('.')}.{advice}") from error
