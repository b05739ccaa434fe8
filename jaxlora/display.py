"""Short text and HTML summaries in which users' text stays text."""

import contextlib
import html
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlora.errors import printable


def escaped(text: object) -> str:
    """`text` for use inside HTML."""
    return html.escape(printable(text))


def shortened(text: str, kept: int) -> str:
    """`text` without its middle, if that is long enough to be worth leaving out."""
    half = kept // 2
    return text if len(text) < kept + 100 else f"{text[:half]} [{len(text) - kept:,} characters] {text[-half:]}"


def json_line(values: Mapping[str, Any]) -> str:
    """Strict JSON, which has null in place of NaN."""
    unwritable = [name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**values, **dict.fromkeys(unwritable)})


def html_table(rows: Iterable[tuple[object, object]], *, title: str = "") -> str:
    """Names and their values for a notebook, which is told not to read dollar signs in them as mathematics."""
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
    head = f'<tr><th colspan="2" {style}>{escaped(title)}</th></tr>' if title else ""
    body = "".join(
        f"<tr><td {style}>{escaped(name)}</td><td {style}>{escaped(value)}</td></tr>" for name, value in rows
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}{body}</table>'


class ForgivingStream:
    """A text stream for progress and logs that drops what it cannot write.

    A run should not fail because the reader of its log has gone, as `tee` does at a Ctrl-C, or the log's disk is full.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if self._stream is not None:
            with contextlib.suppress(OSError):
                self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        if self._stream is not None:
            with contextlib.suppress(OSError):
                self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._stream == other  # tqdm gives a bar on standard error the terminal's width.

    def __hash__(self) -> int:
        return hash(self._stream)


class Summarised:
    """Gives a class its text and notebook displays from one `_summary` method.

    A dataclass must be declared with `repr=False` to keep them.
    """

    def _summary(self) -> Mapping[str, object]:
        raise NotImplementedError

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}: {value}" for name, value in self._summary().items())
        return printable(f"{type(self).__name__}({facts})")

    def _repr_html_(self) -> str:
        return html_table(self._summary().items(), title=type(self).__name__)
