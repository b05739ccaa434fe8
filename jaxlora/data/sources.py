"""Records from files and from objects in memory, each with the place it came from."""

import codecs
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlora.data.json_files import read_json
from jaxlora.data.shapes import KNOWN_FIELDS
from jaxlora.data.tables import find_header, read_table
from jaxlora.data.text_files import TextFile
from jaxlora.data.values import field_name, plain_value
from jaxlora.errors import InputError, suggest

Records = Iterator[tuple[str, Any]]  # (where, record), with an InputError in place of a record that cannot be read.

_JSON, _TABLES, _PARQUET = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".pq")
_ALIGNED = {".src": ".tgt", ".tgt": ".src", ".source": ".target", ".target": ".source"}
_SUFFIXES = (*_JSON, *_TABLES, *_PARQUET, ".txt", *_ALIGNED)
_ROWS = 256  # Converted at a time from a table in columns.


def find_files(source: Any) -> list[Path] | None:
    """The files that `source` names, in reading order, or None if it is not a path or a list of paths."""
    given = list(source) if isinstance(source, list | tuple) else [source]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        return None
    paths: list[Path] = []
    for path in (path for each in given for path in _expand(Path(os.path.expanduser(each)))):
        if _suffix(path) not in _ALIGNED:
            paths.append(path)
        elif path not in paths:
            if not _partner(path).is_file():
                raise InputError(f"{path} is one of a line-aligned pair, and {_partner(path)} is missing.")
            paths += sorted([path, _partner(path)])
    return paths


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _partner(path: Path) -> Path:
    suffix = _suffix(path)
    start = path.name.lower().rindex(suffix)
    other = _ALIGNED[suffix].upper() if path.name[start:].isupper() else _ALIGNED[suffix]
    return path.with_name(path.name[:start] + other + path.name[start + len(suffix) :])


def _expand(path: Path) -> list[Path]:
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _in_folder(path)
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file first.")
    names = [str(path), f"{glob.escape(str(path))}.src", f"{glob.escape(str(path))}.src.gz"]
    if matches := [Path(match) for name in names for match in sorted(glob.glob(name)) if os.path.isfile(match)]:
        return matches
    near = suggest(path.name, map(os.path.basename, glob.glob(os.path.join(glob.escape(str(path.parent)), "*"))))
    hint = " To pass texts directly, write each as {'text': ...}." if " " in path.name else ""
    raise InputError(f"The data file {str(path)[:200]} does not exist.{near or hint}")


def _in_folder(folder: Path) -> list[Path]:
    paths = sorted(Path(name) for name in glob.glob(os.path.join(glob.escape(str(folder)), "*")))
    paths = [
        p for p in paths if p.is_file() and _suffix(p) in _SUFFIXES and not re.match("(?i)readme|licen[cs]e", p.name)
    ]
    if not paths:
        raise InputError(f"The folder {folder} holds no data file ({', '.join(_SUFFIXES)}). Subfolders are not read.")
    held_out = [p for p in paths if re.search(r"(?i)(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", p.name)]
    notes = [path for path in paths if _suffix(path) == ".txt"]
    for part, kind in ((held_out, "looks held out from training"), (notes, "is plain text, unlike the rest")):
        if 0 < len(part) < len(paths):
            raise InputError(
                f"In the folder {folder}, {part[0].name} {kind}. Name the files to read, or give a pattern such as "
                f"'{folder / 'train*'}'."
            )
    return paths


def read_files(paths: list[Path], columns: Mapping[str, str], encoding: str | None) -> Records:
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"encoding is {encoding!r}, which Python does not know. Try one such as 'cp1251'.") from None
    fields = KNOWN_FIELDS | set(columns.values())
    remaining = iter(paths)
    for path in remaining:
        if _suffix(path) in _ALIGNED:
            yield from _read_aligned(TextFile(path, encoding), TextFile(next(remaining), encoding))
        elif _suffix(path) in _PARQUET:
            yield from _read_parquet(path, fields)
        else:
            yield from _read_text(TextFile(path, encoding), fields)


def _read_text(file: TextFile, fields: Collection[str]) -> Records:
    suffix = _suffix(file.path)
    start = "".join(itertools.islice(filter(str.strip, file.pieces()), 3))
    if suffix in _JSON or re.match(r'\s*(\[\s*)*\{\s*"', start):
        return read_json(file)
    header = find_header(file, fields)
    if header is None:
        return iter(())
    # A spreadsheet saves tab-separated text as .txt.
    if suffix in _TABLES or (header.known > 1 and (header.delimiter == "\t" or header.line == 0)):
        return read_table(file, header, fields)
    if suffix in (".txt", ".text"):
        return ((file.where(n), line.removesuffix("\n")) for n, line in enumerate(file.lines(), 1) if line.strip())
    raise InputError(
        f"The format of {file.path} is not clear. Give its name one of the endings {', '.join(_SUFFIXES)}."
    )


def _read_aligned(sources: TextFile, targets: TextFile) -> Records:
    # Blank lines that do not line up shift every later pair, so the counts must agree before any is trusted.
    counts = [
        max((n for n, line in enumerate(file.lines(), 1) if line.strip()), default=0) for file in (sources, targets)
    ]
    if counts[0] != counts[1]:
        raise InputError(f"{sources.path} has {counts[0]} lines and {targets.path} has {counts[1]}. They must line up.")
    for number, (source, target) in enumerate(zip(sources.lines(), targets.lines(), strict=False), 1):
        if source.strip() or target.strip():
            record = {"source": source.removesuffix("\n"), "target": target.removesuffix("\n")}
            yield (sources if target.strip() else targets).where(number), record


def _read_parquet(path: Path, fields: Collection[str]) -> Records:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow: pip install pyarrow.") from error
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if field_name(name) in fields] or names[:1]
            unread = dict.fromkeys(names, "")  # Other columns may be images, and only their names are of use.
            rows = (unread | row for batch in file.iter_batches(_ROWS, columns=wanted) for row in batch.to_pylist())
            yield from _converted(enumerate(rows, 1), f"{path}, row", columnar=True)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Copy or download it again.") from error


def read_objects(source: Any) -> Records:
    """The rows of a pandas or Polars DataFrame, an Arrow table or a `datasets.Dataset`, or any iterable's items."""
    if isinstance(source, Mapping):
        raise InputError(
            f"The data is a mapping with the keys {', '.join(map(repr, list(source)[:6]))}. Pass one split, as in "
            "data['train'], or a list of records."
        )
    if hasattr(source, "itertuples"):
        if source.columns.has_duplicates:
            raise InputError(f"Two columns are named {source.columns[source.columns.duplicated()][0]!r}. Remove one.")
        rows: Any = (dict(zip(source.columns, row, strict=True)) for row in source.itertuples(index=False, name=None))
    elif hasattr(source, "iter_rows"):
        rows = source.iter_rows(named=True)
    elif hasattr(source, "to_batches"):
        rows = (row for batch in source.to_batches(_ROWS) for row in batch.to_pylist())
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        rows = source
    else:
        raise InputError(f"The data must be a path, a list of records or a table, not a {type(source).__name__}.")
    return _converted(
        enumerate(rows), "The record at index", columnar=rows is not source or hasattr(source, "features")
    )


def _converted(rows: Iterable[tuple[int, Any]], place: str, *, columnar: bool) -> Records:
    for number, row in rows:
        try:
            # Arrow gives every object in a column the keys of all the others, as nulls.
            value = plain_value(row, keep_nulls=not columnar)
        except InputError as error:
            value = error
        yield f"{place} {number}", value
