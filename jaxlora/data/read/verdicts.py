"""Fields that mark an answer as good or bad: reading them for KTO, and keeping the bad answers out of SFT."""

import re
import unicodedata
from typing import Any

from jaxlora.data.read.values import FieldFault, describe, field_name, is_missing
from jaxlora.errors import InputError

FIELDS = frozenset(
    {"label", "kto_tag", "kto_label", "desirable", "thumbs", "thumbs_up", "feedback", "rating", "vote", "verdict"}
    | {prefix + word for prefix in ("", "is_") for word in ("good", "correct", "accepted", "liked", "desirable")}
)
KTO = (
    "Answers marked as good or bad are data for KTO, and SFT would train the bad ones as good. Pass objective='kto' "
    "to load_data (--objective kto), or keep only the good ones."
)
_REMEDY = f"{KTO} If the field does not judge the answer, rename it."
_BAD = {"false", "bad", "down", "thumbs_down", "dislike", "undesirable", "rejected", "incorrect", "wrong", "👎"}
# These may be verdicts, or they may be the numbers or the names of classes.
_LOW, _HIGH = {"0", "_1", "no", "negative"}, {"1", "yes", "positive"}
_GOOD = {"true", "good", "up", "thumbs_up", "like", "desirable", "chosen", "accepted", "correct", "right", "👍"}
# A spreadsheet writes truth in its user's language.
_GOOD |= {"liked", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"}
_BAD |= {"disliked", "falsch", "faux", "falso", "onwaar"}
_UNDECIDED = {"none", "neutral", "unsure", "unknown", "unrated", "skip", "skipped", "tie"}


def _word(value: Any) -> str:
    """One spelling of each mark. That of -1 is "_1"."""
    if not isinstance(value, str | int | float):
        return "other"
    word = field_name(unicodedata.normalize("NFKC", str(value)).replace("\u2212", "-")).rstrip(".!")
    return re.sub(r"^\+?(_?[01])(?:[.,]0{1,2}|\.0+)?(?:e\+00)?$", r"\1", word)


class Marks:
    """Reads KTO's marks. A field on another scale is refused whole, since its 1 may be the worst of five stars."""

    def __init__(self) -> None:
        self._kinds: set[bool] = set()
        self._first: dict[tuple[str, str], str] = {}  # Where each field first held each mark.
        self._unmarked = ""

    def read(self, value: Any, key: str, where: str) -> bool:
        if is_missing(value) or (word := _word(value)) in _UNDECIDED:
            self.lacks(where)
            raise InputError(f"The field {key!r} is {describe(value)}; give true for a good answer, or false.")
        word = {"y": "yes", "n": "no", "t": "true", "f": "false"}.get(word, word)
        if word not in _GOOD | _HIGH | _BAD | _LOW:
            raise FieldFault(
                f"The field {key!r} is {describe(value)}, so it is not a mark of good or bad. In every record, give "
                "true for a good answer and false for a bad one. Turn ratings into those with a threshold of your own."
            )
        self._first.setdefault((key, word), where)
        if (key, "0") in self._first and (key, "_1") in self._first:
            raise FieldFault(
                f"The field {key!r} holds both -1 ({self._first[key, '_1']}) and 0 ({self._first[key, '0']}), so 0 "
                "may mean no vote. Remove the records that have no vote, or mark every bad answer in one way."
            )
        return self.add(word in _GOOD or word in _HIGH)

    def add(self, is_good: bool) -> bool:
        self._kinds.add(is_good)
        return is_good

    def lacks(self, where: str) -> None:
        self._unmarked = self._unmarked or where

    def finish(self) -> str | None:
        """A warning, if the marks call for one."""
        if len(self._kinds) != 1:
            return None
        found, other = ("good", "bad") if True in self._kinds else ("bad", "good")
        if self._unmarked:
            raise FieldFault(
                f"{self._unmarked}: The record has no mark, and every mark in the data is {found}, so no mark may "
                f"mean {other}. Mark every answer as true or false."
            )
        return f"Every answer is marked as {found}. KTO learns from the contrast of both kinds, so add {other} ones."


class Verdicts:
    """Watches the values of one field. `false` is refused at once, and 0 when all the values have been seen."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._first_low = self._first_other = ""
        self._has_bad = False
        self._two_valued = True
        self._answers: dict[str, Any] = {}  # The first answer for each value.
        self._repeated = self._varied = False

    def check(self, value: Any, answer: Any, where: str) -> None:
        word = _word(value)
        if word in _BAD or word in _LOW or word in _HIGH:
            if isinstance(answer, str | int) and _word(answer) == word:
                return  # The field holds the answer itself.
            if word in _BAD:
                self._has_bad = True
                raise InputError(f"The field {self._key!r} is {describe(value)}, which marks a bad answer. {_REMEDY}")
            if word in _LOW and not self._first_low:
                self._first_low = f"{where}: The field {self._key!r} is {describe(value)}"
            self._repeated |= word in self._answers
            self._varied |= self._answers.setdefault(word, answer) != answer
        elif not is_missing(value) and word not in _GOOD:
            self._two_valued = False
            self._first_other = self._first_other or f"{where}: The field {self._key!r} is {describe(value)}"

    def finish(self) -> None:
        if self._has_bad and (unclear := self._first_other or self._first_low):
            raise FieldFault(
                f"{unclear}. It marks other answers as bad, and this one may be bad too. Keep only the good answers, "
                "or mark each as true or false."
            )
        # Where each value always comes with the same answer, the answer is the name of a class.
        names_classes = self._repeated and not self._varied
        if self._first_low and self._two_valued and not names_classes:
            raise InputError(f"{self._first_low}, which seems to mark a bad answer. {_REMEDY}")
