"""Short text and HTML summaries in which users' text stays text."""

import html
import re
from collections.abc import Mapping

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with the characters that a terminal would obey written as escapes. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escaped(text: object) -> str:
    """`text` for use inside HTML."""
    return html.escape(printable(text))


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
        cell = 'style="text-align:left"'
        rows = "".join(
            f"<tr><td {cell}>{escaped(name)}</td><td {cell}>{escaped(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f'<table><tr><th colspan="2" {cell}>{type(self).__name__}</th></tr>{rows}</table>'
