"""Refusing records that would teach the wrong thing without a field that their shape leaves unread."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxlora.data.read import unread
from jaxlora.data.read.shapes import ANSWER_FIELDS
from jaxlora.data.read.values import FieldFault, field_name

_NUMBERED = re.compile(r"(.*?[a-z])(?:_?\d|_[ab])")
_ANSWERS = frozenset(["response", "answer", "completion", "output", "summary", "reply", "ref", "candidate"])
_VERDICTS = frozenset(["better", "best", "safer", "winner", "preferred", "preference", "choice", "chosen"])
_PICKS = _VERDICTS | {"label", "vote", "score"}
# The name of a field that holds the other half of what is classified.
_SECOND_TEXT = re.compile(
    r"aspect(_term|_category)?|hypothesis|premise|claim|evidence|passage|context|entity|text_pair"
    r"|(text|sentence|question|response|answer)(_?\d|_[ab])"
)
_OF_THE_LABEL = frozenset(["annotator", "rater", "worker", "judge", "user", "author", "reviewer", "split", "unnamed"])
_LEAST_SHARE = 0.05  # Of the records. Fewer conflicts than this are the usual noise in labels.


def _numbered_answers(names: Collection[str]) -> list[str]:
    stems: dict[str, list[str]] = {}
    for name in names:
        if (found := _NUMBERED.fullmatch(name)) and _ANSWERS.intersection(unread.words_in(found[1])):
            stems.setdefault(found[1], []).append(name)
    return next((each for each in stems.values() if len(each) > 1), [])


def refuse_unread_choice(keys: Collection[str], columns: Mapping[str, str]) -> None:
    """Two answers such as response_0 and response_1, and a field that says which is better."""
    names = {field_name(key): key for key in keys}
    if not (answers := _numbered_answers(names)):
        return
    given = {role: name for role, name in columns.items() if role in ("chosen", "rejected")} or columns
    has_others = names.keys() & {"chosen", "messages", "text", *ANSWER_FIELDS} and "chosen" not in columns
    picks = [name for name in names if name not in answers and _PICKS.intersection(unread.words_in(name))]
    picks = [name for name in picks if name not in columns.values() and not _NUMBERED.fullmatch(name)] or picks
    if picks and (
        set(answers) & set(given.values()) or not (has_others or columns.keys() & {"chosen", *ANSWER_FIELDS})
    ):
        raise FieldFault(_unread_choice(*(names[name] for name in (picks[0], *answers[:2]))))


def _unread_choice(pick: str, first: str, second: str) -> str:
    return (
        f"The field {pick!r} seems to say which of {first!r} and {second!r} is better, and it is not read. Write "
        "each record's better answer in a field named chosen, and the other in one named rejected."
    )


class Choices:
    """Watches for a choice between numbered answers. Where `columns` makes one, no field's values may contradict it."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._chosen, self._rejected = columns.get("chosen", ""), columns.get("rejected", "")
        self._is_made = len(_numbered_answers({self._chosen, self._rejected})) == 2
        self._keys: tuple[str, ...] = ()  # Of the latest record.
        self._numbers: dict[str, dict[float, str]] = {}  # For each field, the first place of its first few values.

    def add(self, where: str, record: Mapping[str, Any]) -> None:
        if not self._is_made:
            if tuple(record) != self._keys:
                refuse_unread_choice(record, self._columns)
                self._keys = tuple(record)
            return
        values = {field_name(key): value for key, value in record.items()}
        ours, theirs = self._chosen[-1], self._rejected[-1]
        mark = re.compile(rf"(?<![^_]){ours}(?![^_])" if ours.isalpha() else rf"(?<!\d){ours}(?!\d)")
        twins = {name: twin for name in values if (twin := mark.sub(theirs, name)) != name and twin in values}
        for name, value in values.items():
            if name in self._columns.values() or name in twins.values() or _PICKS.isdisjoint(unread.words_in(name)):
                continue
            number = _number(value)
            if name in twins:  # Such as score_1 and score_2.
                other = _number(values[twins[name]])
                is_against = number is not None and other is not None and other > number
            elif number is None:  # Such as "B", "model_b" or the answer itself.
                is_against = isinstance(value, str) and (
                    value == values.get(self._rejected) != values.get(self._chosen)
                    or self._names_the_rejected(field_name(value[:80]))
                )
            else:
                is_against, seen = False, self._numbers.setdefault(name, {})
                if len(seen) < 20:
                    seen.setdefault(number, where)
            if is_against:
                raise FieldFault(_unread_choice(name, self._chosen, self._rejected))

    def _names_the_rejected(self, word: str) -> bool:
        place = ("second", "right") if self._rejected > self._chosen else ("first", "left")
        return word in place or bool(re.fullmatch(rf"([a-z]+_|[a-z]+(?=\d))?{self._rejected[-1]}(_is\w*)?", word))

    def finish(self) -> None:
        """Only all of a field's numbers show whether they stand for the answers, or are ratings."""
        first, second = sorted((self._chosen, self._rejected))
        for name, seen in self._numbers.items():
            words = _PICKS.intersection(unread.words_in(name))
            is_verdict = words & _VERDICTS and not re.search("strength|confidence|margin", name)
            is_code = seen.keys() <= {0, 0.5, 1, 2} or min(seen) < 0 < max(seen)
            if seen.keys() != {0, 1} and seen.keys() != {1, 2} and not (is_verdict or (is_code and words != {"score"})):
                continue
            # A 1 is the second answer if they are counted from 0. With letters and no other number, it could be either.
            if 0 in seen and 2 not in seen and min(seen) == 0:
                one = second
            else:
                one = second if first[-1] == "0" else first if first[-1] == "1" or 2 in seen else self._rejected
            for number, where in seen.items():
                is_tie = number == 0.5 or (number == 0 and (min(seen) < 0 or (2 in seen and first[-1] != "0")))
                side = first if number <= 0 else one if number == 1 and min(seen) >= 0 else second
                if side == self._rejected and not is_tie:
                    raise FieldFault(f"{where}: {_unread_choice(name, first, second)}")


def _number(value: Any) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def refuse_unread_turns(record: Mapping[str, Any], unused: Collection[str]) -> None:
    """A text that is one turn of a conversation, as in OpenAssistant's trees."""
    names = {field_name(key): key for key in unused}
    for name, key in names.items():
        turns = record.get(key)
        holds_turns = isinstance(turns, list) and any(isinstance(each, dict) and "role" in each for each in turns)
        if "role" in names and (holds_turns or name in ("replies", "children", "parent_id")):
            raise FieldFault(
                f"The text is one turn of a conversation, and the field {key!r}, which leads to the other turns, is "
                "not read. Write each conversation as a list in a field named messages."
            )


class SecondFields:
    """Watches the unread fields of texts to classify, for one on which the class depends."""

    def __init__(self) -> None:
        self._count, self._can_join = 0, True
        self._first: dict[bytes, tuple[str, str, dict[str, int]]] = {}  # For each text: its place, class and fields.
        self._conflicts: dict[str, tuple[int, str, str]] = {}  # For each field: how many, and the first two places.

    def add(
        self, where: str, text: Any, label: str, others: Mapping[str, Any], read: list[Any], *, can_join: bool
    ) -> None:
        watched = {}
        self._can_join &= can_join
        for key, value in others.items():
            words = unread.words_in(key)
            if unread.is_blank(value) or unread.is_metadata(key) or unread.is_judgement(key) or not words:
                continue
            is_second = _SECOND_TEXT.fullmatch(field_name(key))
            if (
                is_second
                and isinstance(value, str)
                and (words[0] in ("aspect", "entity") or not unread.repeats(value, read))
            ):
                advice = remedy(key, can_join=can_join)
                raise FieldFault(f"The class may depend on the field {key!r}, which is not read. {advice}")
            if isinstance(value, str) and not value.isdecimal() and _OF_THE_LABEL.isdisjoint(words):
                watched[key] = hash(value)
        self._count += 1
        if watched:
            digest = hashlib.blake2b(repr(text).encode(), digest_size=8).digest()
            place, known, fields = self._first.setdefault(digest, (where, label, watched))
            for key in watched if known != label else ():
                if fields.get(key, watched[key]) != watched[key]:
                    count, *places = self._conflicts.get(key, (0, place, where))
                    self._conflicts[key] = count + 1, places[0], places[1]

    def finish(self) -> None:
        for key, (count, first, second) in self._conflicts.items():
            if count >= _LEAST_SHARE * self._count:
                raise FieldFault(
                    f"{second}: The text is that of {first}, with another class and another {key!r}, and that field "
                    f"is not read. {remedy(key, can_join=self._can_join)}"
                )


def remedy(key: str, *, can_join: bool) -> str:
    """What to do about a second field. It can be joined to a text, but not to a conversation or to token ids."""
    if not can_join:
        return "If the class depends on it, write it into the messages or the tokens. Then remove the field."
    return (
        f"To join it to the text, pass columns={{'context': {key!r}}} (--column context={key}). If the class does not "
        "depend on it, remove it."
    )
