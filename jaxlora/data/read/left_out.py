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
_PICKS = frozenset(
    ["better", "best", "safer", "winner", "preferred", "preference", "choice", "chosen", "label", "vote", "score"]
)
# The name of a field that holds the other half of what is classified.
_SECOND_TEXT = re.compile(
    r"aspect(_term|_category)?|hypothesis|premise|claim|evidence|passage|context|entity|text_pair"
    r"|(text|sentence|question|response|answer)(_?\d|_[ab])"
)
_OF_THE_LABEL = frozenset(["annotator", "rater", "worker", "judge", "user", "author", "reviewer", "split", "unnamed"])
_LEAST_SHARE = 0.05  # Of the records. Fewer conflicts than this are the usual noise in labels.


def refuse_unread_choice(keys: Collection[str], columns: Mapping[str, str]) -> None:
    """Two answers such as response_0 and response_1, and a field that says which is better."""
    names = {field_name(key): key for key in keys}
    stems: dict[str, list[str]] = {}
    for name in names:
        if (found := _NUMBERED.fullmatch(name)) and _ANSWERS.intersection(unread.words_in(found[1])):
            stems.setdefault(found[1], []).append(name)
    answers = next((each for each in stems.values() if len(each) > 1), [])
    if not answers:
        return
    given = {role: name for role, name in columns.items() if role in ("chosen", "rejected")} or columns
    has_others = names.keys() & {"chosen", "messages", "text", *ANSWER_FIELDS} and "chosen" not in columns
    picks = [name for name in names if name not in answers and _PICKS.intersection(unread.words_in(name))]
    picks = [name for name in picks if name not in columns.values() and not _NUMBERED.fullmatch(name)] or picks
    if picks and (
        set(answers) & set(given.values()) or not (has_others or columns.keys() & {"chosen", *ANSWER_FIELDS})
    ):
        first, second, pick = (names[name] for name in (*answers[:2], picks[0]))
        raise FieldFault(
            f"The field {pick!r} seems to say which of {first!r} and {second!r} is better, and it is not read. Write "
            "each record's better answer in a field named chosen, and the other in one named rejected."
        )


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
        self._count = 0
        self._first: dict[bytes, tuple[str, str, dict[str, int]]] = {}  # For each text: its place, class and fields.
        self._conflicts: dict[str, tuple[int, str, str]] = {}  # For each field: how many, and the first two places.

    def add(self, where: str, text: Any, label: str, others: Mapping[str, Any], read: list[Any]) -> None:
        watched = {}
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
                raise FieldFault(f"The class may depend on the field {key!r}, which is not read. {_remedy(key)}")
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
                    f"is not read. {_remedy(key)}"
                )


def _remedy(key: str) -> str:
    return (
        f"To join it to the text, pass columns={{'context': {key!r}}} (--column context={key}). If the class does not "
        "depend on it, remove it."
    )
