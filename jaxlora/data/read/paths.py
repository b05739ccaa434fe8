"""Which files a path, a folder or a pattern names, and which it passes over."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from jaxlora.data.events import Log
from jaxlora.errors import InputError, suggest

JSON, TABLES, PARQUET = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".pq")
ALIGNED = {".src": ".tgt", ".tgt": ".src", ".source": ".target", ".target": ".source"}
PROSE = (".txt", ".text", ".md", ".markdown")
SUFFIXES = (*JSON, *TABLES, *PARQUET, ".txt", *ALIGNED)
AS_DOCUMENTS = "To read each .txt or .md file as one document, pass text_as='documents' (--text-as documents)."
HELD_OUT = re.compile(r"(?i)(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
IMAGE_NAME = re.compile(r"(?i).*\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif)")
_NAMED = 8  # Skipped files in one message.


def find_files(source: Any, text_as: str | None, log: Log) -> list[Path] | None:
    """The files that `source` names, in reading order, or None if it is not a path or a list of paths."""
    given = list(source) if isinstance(source, list | tuple) else [source]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        return None
    paths: list[Path] = []
    for path in (path for each in given for path in _expand(Path(os.path.expanduser(each)), text_as, log)):
        if suffix(path) not in ALIGNED:
            paths.append(path)
        elif path not in paths:
            if not _partner(path).is_file():
                raise InputError(f"{path} is one of a line-aligned pair, and {_partner(path)} is missing.")
            paths += sorted([path, _partner(path)])
    return paths


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _partner(path: Path) -> Path:
    own = suffix(path)
    start = path.name.lower().rindex(own)
    other = ALIGNED[own].upper() if path.name[start:].isupper() else ALIGNED[own]
    return path.with_name(path.name[:start] + other + path.name[start + len(own) :])


def _expand(path: Path, text_as: str | None, log: Log) -> list[Path]:
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _in_folder(path, text_as, log)
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file first.")
    names = [str(path), f"{glob.escape(str(path))}.src", f"{glob.escape(str(path))}.src.gz"]
    matches = [Path(match) for name in names for match in sorted(glob.glob(name))]
    if files := [match for match in matches if match.is_file()]:
        if others := [match for match in matches if not match.is_file()]:
            log.warn(f"{path} also matches {_listed(others)}, and only files are read. Name a folder to read it.")
        return files
    near = suggest(path.name, map(os.path.basename, glob.glob(os.path.join(glob.escape(str(path.parent)), "*"))))
    hint = " To pass texts directly, write each as {'text': ...}." if " " in path.name else ""
    raise InputError(f"The data file {str(path)[:200]} does not exist.{near or hint}")


def _in_folder(folder: Path, text_as: str | None, log: Log) -> list[Path]:
    entries = sorted(Path(name) for name in glob.glob(os.path.join(glob.escape(str(folder)), "*"), include_hidden=True))
    wanted = (*SUFFIXES, *PROSE) if text_as else SUFFIXES
    paths, skipped, harmless = [], [], []
    for path in entries:
        about_the_data = re.fullmatch(r"(?i)(readme|licen[cs]e)(\.(md|txt|rst))?", path.name)
        is_for_records = IMAGE_NAME.fullmatch(path.name) or (path.name.lower() == "images" and path.is_dir())
        if path.name.startswith(".") or is_for_records or (about_the_data and text_as != "documents"):
            harmless.append(path)
        elif path.is_file() and suffix(path) in wanted and not re.match("(?i)readme|licen[cs]e", path.name):
            paths.append(path)
        else:
            skipped.append(path)
    advice = f" {AS_DOCUMENTS}" if not text_as and any(suffix(path) in PROSE for path in skipped) else ""
    if not paths:
        raise InputError(
            f"The folder {folder} holds no data file ({', '.join(SUFFIXES)}). Subfolders are not read.{advice}"
        )
    held_out = [p for p in paths if HELD_OUT.search(p.name)]
    notes = [path for path in paths if suffix(path) in PROSE]
    for part, kind in ((held_out, "looks held out from training"), (notes, "is plain text, unlike the rest")):
        if 0 < len(part) < len(paths):
            raise InputError(
                f"In the folder {folder}, {part[0].name} {kind}. Name the files to read, or give a pattern such as "
                f"'{folder / 'train*'}'{', or a split (--split train)' * (part is held_out)}."
            )
    if skipped:
        log.warn(f"Not read in the folder {folder}: {_listed(skipped)}.{advice or ' Name any that hold data.'}")
    if harmless:
        log.mention(f"Not read as data in the folder {folder}: {_listed(harmless)}.")
    return paths


def _listed(paths: list[Path]) -> str:
    names = ", ".join(path.name + "/" * path.is_dir() for path in paths[:_NAMED])
    return f"{names} and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else names
