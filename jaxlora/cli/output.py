"""A JSON line for each record, written as it is made."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from jaxlora.cli.flags import option
from jaxlora.errors import InputError, logger

Out = Annotated[str | None, option("A new file for the JSON lines. Default: standard output.", metavar="FILE")]


def check_free(out: str | None) -> None:
    """Call it before the work begins. In a job of several processes, every one must pass before any writes."""
    if out is not None and ((path := Path(out).expanduser()).is_dir() or (path.is_file() and path.stat().st_size)):
        raise InputError(f"{out} exists, and would be overwritten. Choose another --out, or delete it.")


def write_lines(records: Iterable[Mapping[str, Any]], out: str | None) -> None:
    if out is not None:
        out = os.devnull if sys.modules["jax"].process_index() else os.path.expanduser(out)
        Path(out).parent.mkdir(parents=True, exist_ok=True)
    count = 0
    with (
        contextlib.nullcontext(sys.stdout)
        if out is None
        else open(out, "w", encoding="utf-8", errors="backslashreplace") as file
    ):
        for count, record in enumerate(records, 1):  # noqa: B007
            strict = json.loads(json.dumps(record, default=_written), parse_constant=lambda _: None)
            print(json.dumps(strict, ensure_ascii=out is None), file=file, flush=True)  # A terminal obeys some text.
    if out is not None:
        logger.info("Wrote %s records to %s.", f"{count:,}", out)


def _written(value: Any) -> str | None:
    """Dates and decimals become text. Bytes and images have no place in a line of JSON."""
    return None if isinstance(value, bytes) or hasattr(value, "tobytes") else str(value)
