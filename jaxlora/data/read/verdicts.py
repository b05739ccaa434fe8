"""Keeping answers that are marked as bad out of SFT, which would teach them as good ones."""

from typing import Any

from jaxlora.data.read.values import describe, field_name
from jaxlora.errors import InputError

FIELDS = frozenset(
    {"label", "kto_tag", "kto_label", "desirable", "thumbs", "thumbs_up", "feedback", "rating", "vote", "verdict"}
    | {prefix + word for prefix in ("", "is_") for word in ("good", "correct", "accepted", "liked", "desirable")}
)
KTO = (
    "Answers marked as good or bad are data for KTO, and SFT would train the bad ones as good. Pass objective='kto' "
    "to load_data and train (--objective kto), or keep only the good ones."
)
_REMEDY = f"{KTO} If the field does not judge the answer, rename it."
_BAD = {"false", "bad", "down", "thumbs_down", "dislike", "undesirable", "rejected", "incorrect", "wrong", "👎"}
# These may be verdicts, or they may be the numbers or the names of classes.
_LOW, _HIGH = {"0", "0.0", "_1", "_1.0", "no", "negative"}, {"1", "1.0", "yes", "positive"}
_GOOD = {"true", "good", "up", "thumbs_up", "like", "desirable", "chosen", "accepted", "correct", "right", "👍"}


def is_good(value: Any, key: str) -> bool:
    word = field_name(value) if isinstance(value, str | int | float) else None
    if word not in _GOOD | _HIGH | _BAD | _LOW:
        raise InputError(
            f"The field {key!r} is {describe(value)}; give true for a good answer, and false for a bad one."
        )
    return word in _GOOD | _HIGH


class Verdicts:
    """Watches the values of one field. `false` is refused at once, and 0 when all the values have been seen."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._first_low = ""
        self._two_valued = True
        self._answers: dict[str, Any] = {}  # The first answer for each value.
        self._repeated = self._varied = False

    def check(self, value: Any, answer: Any, where: str) -> None:
        word = field_name(value) if isinstance(value, str | int | float) else "other"
        if word in _BAD or word in _LOW or word in _HIGH:
            if isinstance(answer, str | int) and field_name(answer).rstrip(".") == word:
                return  # The field holds the answer itself.
            if word in _BAD:
                raise InputError(f"The field {self._key!r} is {describe(value)}, which marks a bad answer. {_REMEDY}")
            if word in _LOW and not self._first_low:
                self._first_low = f"{where}: The field {self._key!r} is {describe(value)}"
            self._repeated |= word in self._answers
            self._varied |= self._answers.setdefault(word, answer) != answer
        elif word:
            self._two_valued = False

    def finish(self) -> None:
        # Where each value always comes with the same answer, the answer is the name of a class.
        names_classes = self._repeated and not self._varied
        if self._first_low and self._two_valued and not names_classes:
            raise InputError(f"{self._first_low}, which seems to mark a bad answer. {_REMEDY}")
