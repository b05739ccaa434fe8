"""Records from files and from objects in memory, each with the place it came from."""

import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.data.read import verdicts
from jaxlora.data.read.json_files import read_json
from jaxlora.data.read.paths import ALIGNED, AS_DOCUMENTS, JSON, PARQUET, PROSE, SUFFIXES, TABLES, suffix
from jaxlora.data.read.shapes import KNOWN_FIELDS
from jaxlora.data.read.tables import Header, find_header, read_table
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.values import TOO_LARGE, field_name, plain_value
from jaxlora.errors import InputError, import_extra

Records = Iterator[tuple[str, Any]]  # (where, record), with an InputError in place of a record that cannot be read.

_ROWS, _IMAGE_ROWS = 256, 8  # Converted at a time from a table in columns.
_NAME = re.compile(r"([\w#/()-]+( [\w#/()-]+){0,2})?")  # A column's name has a few words and no punctuation.
_CHOOSE = "To choose, pass text_as='lines', 'table' or 'documents' (--text-as)."


def read_files(
    paths: list[Path],
    columns: Mapping[str, str],
    encoding: str | None,
    text_as: str | None,
    log: Log,
    *,
    every_column: bool = False,
    also: Collection[str] = (),
    numbers: Collection[str] = (),
) -> Records:
    """Of a Parquet file, only the columns with known names are read, unless `every_column` is wanted.

    `also` has further names to know, and so has `numbers`, whose columns may have decimal commas.
    """
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise InputError(f"encoding is {encoding!r}, which Python does not know. Try one such as 'cp1251'.") from None
    fields = KNOWN_FIELDS.union(
        also, numbers, columns.values(), (column.partition(".")[0] for column in columns.values())
    )
    remaining = iter(paths)
    for path in remaining:
        file, log.file = TextFile(path, encoding, log), path
        if suffix(path) in ALIGNED:
            yield from _read_aligned(file, TextFile(next(remaining), encoding, log))
        elif suffix(path) in PARQUET:
            yield from _read_parquet(path, fields, every_column)
        else:
            yield from _read_text(file, fields, columns, numbers, "table" if suffix(path) in TABLES else text_as)


def _read_text(
    file: TextFile, fields: Collection[str], columns: Mapping[str, str], numbers: Collection[str], text_as: str | None
) -> Records:
    ending = suffix(file.path)
    if ending in JSON:
        return read_json(file, fields)
    if text_as in ("lines", "documents"):
        return _read_lines(file) if text_as == "lines" else _read_document(file)
    if re.match(r'\s*(\[\s*)*\{\s*"', "".join(itertools.islice(filter(str.strip, file.pieces()), 3))):
        return read_json(file, fields)
    header = find_header(file, fields)
    if header is None:
        return iter(())
    if text_as == "table" or _is_table(file, header, columns.values()):
        texts = {column for name, column in columns.items() if name != "margin"}
        return read_table(file, header, fields, {columns.get("margin", "margin"), *numbers} - texts)
    if ending in (".txt", ".text"):
        return _read_lines(file)
    advice = AS_DOCUMENTS if ending in PROSE else f"Give its name one of the endings {', '.join(SUFFIXES)}."
    raise InputError(f"The format of {file.path} is not clear. {advice}")


def _read_aligned(sources: TextFile, targets: TextFile) -> Records:
    # Blank lines that do not line up shift every later pair, so the counts must agree before any is trusted.
    counts = [
        max((n for n, line in enumerate(file.lines(), 1) if line.strip()), default=0) for file in (sources, targets)
    ]
    if counts[0] != counts[1]:
        raise InputError(f"{sources.path} has {counts[0]} lines and {targets.path} has {counts[1]}. They must line up.")
    for number, (source, target) in enumerate(zip(sources.lines(), targets.lines(), strict=False), 1):
        if isinstance(source, Oversize) or isinstance(target, Oversize):
            yield (sources if isinstance(source, Oversize) else targets).where(number), InputError(TOO_LARGE)
        elif source.strip() or target.strip():
            record = {"source": source.removesuffix("\n"), "target": target.removesuffix("\n")}
            yield (sources if target.strip() else targets).where(number), record


def _read_parquet(path: Path, fields: Collection[str], every_column: bool) -> Records:
    pyarrow, parquet = (import_extra(name, "parquet", f"Reading {path}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        streamed = {"pre_buffer": False, "buffer_size": 1 << 20}  # A group of rows may hold gigabytes of images.
        with parquet.ParquetFile(path, page_checksum_verification=True, **streamed) as file:
            names = file.schema_arrow.names
            flags = [column.name for column in file.schema_arrow if column.type == pyarrow.bool_()]
            flags += [column.name for column in file.schema_arrow if every_column and "binary" not in str(column.type)]
            wanted = [name for name in names if field_name(name) in {*fields, *verdicts.FIELDS} or name in flags]
            wanted = wanted or names[:1]
            unread = dict.fromkeys(names, "(not read)")  # Other columns may be images, and only their names are of use.
            size = _IMAGE_ROWS if any("binary" in str(file.schema_arrow.field(x).type) for x in wanted) else _ROWS
            rows = (unread | row for batch in file.iter_batches(size, columns=wanted) for row in batch.to_pylist())
            yield from converted(enumerate(rows, 1), f"{path}, row", columnar=True)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Copy or download it again.") from error


def read_objects(source: Any) -> Records:
    """The rows of a pandas or Polars DataFrame, an Arrow table or a `datasets.Dataset`, or any iterable's items."""
    if isinstance(source, Mapping):
        raise InputError(
            f"The data is a mapping with the keys {', '.join(map(repr, list(source)[:6]))}. Pass one split, as in "
            "data['train'], or a list of records."
        )
    if hasattr(source, "with_format") and "Image(" in repr(getattr(source, "features", None)):
        source = with_images_as_stored(source)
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
    return converted(enumerate(rows), "The record at index", columnar=rows is not source or hasattr(source, "features"))


def with_images_as_stored(source: Any) -> Any:
    """A view of a `datasets` object that gives each image's bytes or path, unless a transform may need pixels."""
    if not hasattr(source, "format") or source.format["type"] == "custom":
        return source
    view = source.with_format(None, columns=source.format["columns"])
    features = list(view.info.features.values())
    for feature in features:
        if type(feature).__name__ == "Image":
            feature.decode = False
        features += feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
    return view


def converted(rows: Iterable[tuple[int, Any]], place: str, *, columnar: bool) -> Records:
    for number, row in rows:
        try:
            # Arrow gives every object in a column the keys of all the others, as nulls.
            value = plain_value(row, keep_nulls=not columnar)
        except InputError as error:
            value = error
        yield f"{place} {number}", value


def _read_lines(file: TextFile) -> Records:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield file.where(number), InputError(TOO_LARGE) if isinstance(line, Oversize) else line.removesuffix("\n")


def _read_document(file: TextFile) -> Records:
    if (text := file.read(RECORD_CHARACTERS)) is None:
        yield str(file.path), InputError(TOO_LARGE)
    elif text.strip():
        yield str(file.path), text
    else:
        file.log.warn(f"{file.path} is empty, so it gives no document.")


def _is_table(file: TextFile, header: Header, mapped: Collection[str]) -> bool:
    """Whether `header` really is one. Where the file could be read either way, a warning says how it was read."""
    top = [(number, line[:100_000]) for number, line in enumerate(itertools.islice(file.lines(), header.line + 20))]
    top = [(number, line) for number, line in top if line.strip()]
    tabs, first = header.delimiter == "\t", header.line == top[0][0]
    names = all(_NAME.fullmatch(cell.strip()) for cell in header.cells)
    spaced = not tabs and f"{header.delimiter} " in dict(top)[header.line]  # As commas are in a sentence.

    if header.known > 1 and (tabs or header.line == 0):  # A spreadsheet saves tab-separated text as .txt.
        table, sure = names or not spaced, first and (tabs or (names and not spaced))
    elif header.known and names:
        enough = any(field_name(cell) in ("text", *mapped) for cell in header.cells)
        table, sure = enough and first and len(header.cells) > 1 and not spaced, len(header.cells) == 1 and not first
    else:
        widths = {line.strip().count("\t") for _, line in top}
        table, sure = False, len(top) < 2 or len(widths) > 1 or widths == {0}
    if not sure:
        how = "as the header of a table" if table else "as text, like every other line, though it may head a table"
        file.log.warn(f"{file.where(header.line + 1)} is read {how}. {_CHOOSE}")
    return table
