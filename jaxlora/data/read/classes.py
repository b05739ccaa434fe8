"""Reading the label of a text as the name of one class."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from jaxlora.data.read.values import SPREADSHEET_ERROR, FieldFault, as_text, describe, is_missing
from jaxlora.errors import InputError

_LONGEST = 200
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(E[-+]\d\d?)?")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\xad]")


def is_no_label(label: Any) -> bool:
    """Whether a label is surely none. One such as NA may be a class, and is `doubtful`."""
    return isinstance(label, str) and (not label.strip() or bool(SPREADSHEET_ERROR.fullmatch(label.strip())))


def class_name(label: Any, key: str) -> str:
    """One name for all the ways in which programs write the same label."""
    if is_no_label(label):
        raise InputError(f"The field {key!r} is {describe(label)}, so the record has no label. Give it one.")
    name = as_text(str(label), key) if isinstance(label, str | int | float | Decimal) else ""
    name = " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).split())
    if name.isdecimal():
        name = unicodedata.normalize("NFKC", name)
    # An empty cell turns a table's whole numbers into floats, and each program spells truth in its own way.
    if (is_number := _NUMBER.fullmatch(name)) and re.search(r"[.,E]", name) and not name.endswith("."):
        number = Decimal(name.replace(",", "."))
        name = str(int(number)) if number == int(number) and not re.search(r",\d{3}$", name) else ""
    if not 0 < len(name) <= _LONGEST or name.lower().lstrip("-") in ("inf", "infinity"):
        kind = "a score" if is_number else "no class"
        raise FieldFault(
            f"The field {key!r} is {describe(label)}, which is {kind}; give the name or the number of one class in "
            "every record."
        )
    return name.lower() if name.lower() in ("true", "false") else name


def check_spellings(classes: Mapping[str, str]) -> None:
    """Refuse classes that are one class spelt in several ways. `classes` has the first place of each."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(_essence(name), []).append(name)
    for names in spellings.values():
        if len(names) > 1:
            listed = ", ".join(f"{name!r} ({classes[name]})" for name in names[:6])
            raise FieldFault(
                f"One class seems to be spelt in {len(names)} ways: {listed}. Use one spelling or, if they are "
                "different classes, names that differ by more than case and punctuation."
            )


def _essence(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u2212", "-").replace("\u2019", "'")
    name = name.strip("\"'\u201c\u201d ").rstrip(".,;:\u3002 ") or name
    name = re.sub(r"(?<=\w\w)!+$", "", name)
    if number := re.fullmatch(r"(?:\+|(-))?0*(\d+)", name):
        return f"{number[1] or ''}{number[2]}"
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=[^\W\d])", " ", name)


def check_classes(classes: Mapping[str, str]) -> None:
    """Refuse what only all of a field's labels together can show."""
    check_spellings(classes)
    for name, where in classes.items():
        parts = {part.strip("'\" ") for part in re.split(r"[,;|]", name.strip("[]"))}
        if name.startswith(("['", '["')) or (len(parts) > 1 and parts <= classes.keys()):
            raise FieldFault(f"{where}: The label {name!r} lists classes, and a text can have only one class.")
    words = [name for name in classes if not re.fullmatch(r"[-+]?\d+", name) and not is_missing(name)]
    stray = [name for name in words if re.fullmatch(r"(about|approx\.?|ca\.|circa|~) ?\d+|\d+ ?\?", name.lower())]
    if stray and len(stray) == len(words) < len(classes):
        raise FieldFault(f"{classes[stray[0]]}: The label is {stray[0]!r}, and the others are numbers. Correct it.")


def doubtful(classes: Collection[str]) -> list[str]:
    """Those that may mean "no label": words such as NA, and -1 unless it is a pole or a step of a longer scale."""
    is_scale = "-2" in classes or set(classes) in ({"-1", "1"}, {"-1", "+1"}, {"-1", "0", "+1"})
    return [name for name in classes if is_missing(name) or (name == "-1" and not is_scale)]
