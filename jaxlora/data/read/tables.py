"""Records from CSV and TSV files. Every cell stays the text that it is."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from jaxlora.data.limits import RECORD_CHARACTERS
from jaxlora.data.read.text_files import Oversize, TextFile
from jaxlora.data.read.values import TOO_LARGE, WRITTEN_MESSAGES, SemicolonCell, decoded, field_name
from jaxlora.errors import InputError

_DELIMITERS = ",\t;|"
_TITLE_LINES = 20
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_FIGURE = re.compile(r"[\s$€£(+\u2212-]*\d[\d\s.,'\u2019]*([eE][-+]?\d+)?[\s$€£%)-]*")
_QUANTITY = re.compile(r"[\s$€£+\u2212-]*\d[\d\xa0\u202f .,]*(E[-+]\d+)?[^\d,()\\]{0,12}")  # Such as 2,5 kg.
_TOTAL = re.compile(
    r"\s*((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt\w*|somme|average|count|итого|合计|合計)\s*:?\s*",
    re.IGNORECASE,
)
_PROMPTS, _SIDES = {"prompt", "messages", "conversations", "conversation"}, {"chosen", "rejected"}


class Header(NamedTuple):
    known: int  # How many of its cells name a field.
    line: int  # Counted from 0.
    delimiter: str
    cells: list[str]


def find_header(file: TextFile, fields: Collection[str]) -> Header | None:
    """The line near the top that names the most `fields`, under the delimiter that makes it so."""
    lines = itertools.islice(((n, line) for n, line in enumerate(file.lines()) if line.strip()), _TITLE_LINES)
    options = []
    for (number, line), delimiter in itertools.product(lines, _DELIMITERS):
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        options.append(Header(len({field_name(cell) for cell in cells} & set(fields)), number, delimiter, cells))
    return max(options, key=lambda each: (each.known, -each.line, len(each.cells)), default=None)


def read_table(
    file: TextFile, header: Header, fields: Collection[str], numbers: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """The rows under `header`. In the columns named in `numbers`, a decimal comma is read as a point."""
    if not header.known and _holds_data(file, header):
        raise InputError(
            f"{file.where(header.line + 1)}: The table seems to have no header, since this row holds data. Add a "
            "first line with the columns' names, such as question,answer or text,label. If it is the header, say "
            "what the columns are, as in columns={'question': NAME} (--column question=NAME)."
        )
    return _without_totals(file, _records(file, header, fields, numbers))


def _holds_data(file: TextFile, header: Header) -> bool:
    """Whether a cell of the first row is a number or a sentence, or comes again below it, as a label does."""
    lines = (line[:100_000] for line in itertools.islice(file.lines(), header.line + 1, header.line + _TITLE_LINES))
    rows = [next(csv.reader([line], delimiter=header.delimiter), []) for line in lines]
    return any(
        _FIGURE.fullmatch(cell)
        or cell.endswith((".", "?", "!"))
        or len(cell.split()) > 4
        or (cell and any(row[place : place + 1] == [cell] and row != header.cells for row in rows))
        for place, cell in enumerate(header.cells)
    )


def _without_totals(file: TextFile, records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Rows at the end that hold a word such as "Total", and otherwise only their columns' totals, are no records."""
    totals: list[tuple[str, Any]] = []
    sums: defaultdict[str, Decimal] = defaultdict(Decimal)
    counts: Counter[str] = Counter()
    for count, (where, record) in enumerate(records):
        cells = _filled(record)
        word = cells[0][1] if count and cells and len(record) > 1 else None
        is_named = isinstance(word, str) and _TOTAL.fullmatch(word)
        if is_named and all(_sums_up(str(word), cell, sums[key], counts[key]) for key, cell in cells[1:]):
            totals.append((where, record))
            continue
        for row in (*totals, (where, record)):
            for key, cell in _filled(row[1]):
                counts[key] += 1
                sums[key] += _figure(cell) or 0
            yield row
        totals.clear()
    if totals:
        file.log.warn(f"{totals[0][0]} is taken as a row of totals, and is left out. If it is a record, move it up.")


def _filled(record: Any) -> list[tuple[str, Any]]:
    cells = record.items() if isinstance(record, dict) else ()
    return [(key, cell) for key, cell in cells if cell and not (isinstance(cell, str) and cell.isspace())]


def _figure(cell: Any) -> Decimal | None:
    if not isinstance(cell, str) or len(cell) > 40 or not _FIGURE.fullmatch(cell):
        return None
    digits = re.sub(r"[^\d.,eE+-]", "", cell.replace("\u2212", "-").replace("(", "-"))
    if _DECIMAL_COMMA.fullmatch(digits.replace(".", "")) and isinstance(cell, SemicolonCell):
        digits = digits.replace(".", "").replace(",", ".")
    digits = _with_point(digits, ",").replace(",", "")
    return Decimal(digits) if re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d{1,3})?", digits) else None


def _sums_up(word: str, cell: Any, total: Decimal, count: int) -> bool:
    """Whether `cell` is what `word` says of its column. Only a figure with decimals may have been rounded."""
    if (figure := _figure(cell)) is None or not count:
        return False
    meant = {"average": total / count, "count": Decimal(count)}.get(word.lower().strip(" :"), total)
    places = int(figure.as_tuple().exponent)
    return abs(figure - meant) <= (Decimal(10) ** places / 2 if places < 0 else 0)


def _with_messages(record: dict[str, Any]) -> dict[str, Any]:
    """A table holds a conversation as text. An answer alone that looks like one may be what is to be written."""
    found = {key: decoded(cell) for key, cell in record.items() if "[" in cell[:8] and WRITTEN_MESSAGES.match(cell)}
    found = {key: each for key, each in found.items() if isinstance(each, list)}
    names = set(map(field_name, found))
    if not (names & _PROMPTS or names >= _SIDES):
        return record
    return record | {key: each for key, each in found.items() if field_name(key) in {*_PROMPTS, *_SIDES, "completion"}}


def _records(
    file: TextFile, header: Header, fields: Collection[str], numbers: Collection[str]
) -> Iterator[tuple[str, Any]]:
    names = [field_name(cell) for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    if twice := [name for name in names if name in fields and names.count(name) > 1]:
        raise InputError(f"{file.where(header.line + 1)}: Two columns are named {twice[0]!r}. Rename or remove one.")
    above = [
        list(filter(str.strip, line.split(header.delimiter))) for line in itertools.islice(file.lines(), header.line)
    ]
    if any(above):
        report = file.log.warn if max(map(len, above)) >= len(names) else file.log.mention
        report(f"{file.where(header.line + 1)} is taken as the header, and the lines above it are skipped.")
    fenced = any(cells[0].startswith("```") for cells in above if cells)  # The table was pasted from Markdown.
    numeric = [cell for cell in header.cells if field_name(cell) in numbers]

    if len(header.cells) == 1 and ".tsv" in file.path.name.lower():
        header = header._replace(delimiter="\t")
    literal = header.delimiter == "\t" and _quotes_are_text(file, header)
    last_may_be_blank, has_turns = False, not (_PROMPTS | _SIDES).isdisjoint(names)
    for number, cells in _rows(file, header, csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL):
        if cells is None:
            yield file.where(number), InputError(TOO_LARGE)
            continue
        if not "".join(cells).strip() or cells == header.cells:  # Joined files repeat the header.
            continue
        if fenced and cells == ["```"]:
            continue
        width = len(header.cells)
        # A spare delimiter at a row's end is harmless, unless an unquoted one has pushed text into a blank column.
        shifted = last_may_be_blank and len(cells) > width and cells[width - 1].strip()
        last_may_be_blank = last_may_be_blank or (len(cells) == width and not cells[-1].strip())
        if shifted or "".join(cells[len(names) :]).strip():
            fault = (
                f"The row has {len(cells)} cells for {len(names)} columns. Quote cells that hold {header.delimiter!r}."
            )
            yield file.where(number), InputError(fault)
        else:
            record = dict(zip(header.cells[: len(names)], cells, strict=False))
            for name in numeric:
                if header.delimiter == ";" and re.fullmatch(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*", record.get(name, "")):
                    raise InputError(
                        f"{file.where(number)}: In {name!r}, the point of {record[name]} may mark thousands or "
                        "decimals. Write it without a mark for thousands, or with a decimal comma."
                    )
                if name in record:
                    record[name] = _with_point(record[name], header.delimiter)
            if header.delimiter == ";":
                record = {name: SemicolonCell(x) if _QUANTITY.fullmatch(x) else x for name, x in record.items()}
            yield file.where(number), _with_messages(record) if has_turns else record


def _with_point(cell: str, delimiter: str) -> str:
    """Spreadsheets write semicolons where the comma is the decimal mark. Elsewhere 1,500 is unclear, and is left."""
    clear = _DECIMAL_COMMA.fullmatch(cell) and (delimiter == ";" or not _THOUSANDS.fullmatch(cell))
    return cell.replace(",", ".") if clear else cell


def _rows(file: TextFile, header: Header, quoting: Any) -> Iterator[tuple[int, list[str] | None]]:
    """The rows under the header, each with the line it starts on. A row over the size limit is None."""
    # The module keeps one limit for the whole process, and its default is too low for long documents.
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    top = list(itertools.islice(file.lines(), header.line, header.line + _TITLE_LINES))
    # A space after a comma is padding if it is typed everywhere. Otherwise it may be the start of an answer.
    rows = [next(csv.reader([line], delimiter=header.delimiter), []) for line in top if '"' not in line]
    padded = (
        all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell) and f"{header.delimiter} " in top[0]
    )
    number, oversize = header.line + 2, False

    def lines() -> Iterator[str]:
        nonlocal oversize
        for line in itertools.islice(file.lines(), header.line + 1, None):
            if isinstance(line, Oversize):
                oversize = True
                if line.quotes % 2 and quoting != csv.QUOTE_NONE:  # Where the next row starts cannot be known.
                    raise InputError(f"{file.where(number)}: {TOO_LARGE}")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            yield number, None if oversize else cells
            oversize = False
            number = header.line + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{file.where(number)}: A quoted cell is not closed properly ({error}). Double each quote inside a cell."
        ) from error


def _quotes_are_text(file: TextFile, header: Header) -> bool:
    """Scripts write TSV with no quoting at all. Then each line is a whole row, and reading quotes would break some."""
    count, quoted = 0, False
    for line in itertools.islice(file.lines(), header.line + 1, None):
        if line.strip() and not isinstance(line, Oversize) and line.count("\t") != len(header.cells) - 1:
            return False
        count, quoted = count + 1, quoted or '"' in line
    try:
        return quoted and len(header.cells) > 1 and sum(1 for _ in _rows(file, header, csv.QUOTE_MINIMAL)) != count
    except InputError:
        return True
