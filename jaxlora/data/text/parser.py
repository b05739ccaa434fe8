"""Taking records one after another: the shape of each, and the fields that its shape leaves unread."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlora.data.events import Log
from jaxlora.data.read import unread, verdicts
from jaxlora.data.read.shapes import ANSWER_FIELDS, Shape, detect
from jaxlora.data.read.values import WRITTEN_MESSAGES, describe, field_name
from jaxlora.data.text.pictured import ImageReader
from jaxlora.data.text.records import Reading
from jaxlora.data.text.sides import Chat, Plain, Record, Side
from jaxlora.errors import InputError
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.models.families.multimodal import MULTIMODAL

_CLASS = re.compile(r"(^|_)(labels?|class|sentiment)($|_)")


class _Known(NamedTuple):
    """What is worked out once for all the records with the same fields."""

    shape: Shape
    name: str
    watched: list[str]  # Unused fields that are to be reported once a record has something new in them.
    verdicts: list[str]  # Unused fields that may mark the answer as bad.
    media: list[str]  # Unused fields that may hold images, sound or video.


@dataclasses.dataclass
class Parser:
    columns: Mapping[str, str]
    system: str | None
    chat: bool
    for_training: bool
    log: Log
    trained: ChatFormat  # A tuned model's defaults. Unlike `system` and `chat`, they pass over plain text.
    images: ImageReader
    seen: Counter[str] = dataclasses.field(default_factory=Counter)
    shape: Shape = dataclasses.field(init=False)  # That of the latest record.
    _known: dict[tuple[str, ...], _Known] = dataclasses.field(default_factory=dict)
    _verdicts: dict[str, verdicts.Verdicts] = dataclasses.field(default_factory=dict)

    def parse(self, value: Any) -> Record:
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"input_ids" if value and isinstance(value[0], int) else "messages": value}
        elif not isinstance(value, dict):
            raise InputError(f"A record must be an object, a conversation or text, not {describe(value)}.")
        keys = tuple([key for key, each in value.items() if each is not None])
        known = self._known.get(keys) or self._learn(keys, value)
        shape = self.shape = known.shape
        for key in known.media:
            unread.refuse_media(key, value[key])
        values = {role: value[key] for role, key in shape.keys.items()}
        chat = self.chat or (bool(self.trained.chat) and shape.form != "text")
        classifies_chats = self.trained.classes and self.trained.chat
        if shape.form == "text" and not self.for_training and (chat or self.system or classifies_chats):
            record = self._as_question(Reading(shape, values, None, False, False, self.log).record())
        else:
            record = Reading(shape, values, self.system, chat, self.for_training, self.log).record()
        if (sides := self.images.placed(record.sides)) is not record.sides:
            record = record._replace(sides=sides)
        if self.trained.classes and self.trained.chat is False and not (self.for_training or chat or self.system):
            record = record._replace(sides=list(map(_as_text, record.sides)))
        if self.trained.system:
            record = record._replace(sides=[self._with_system(side) for side in record.sides])
        for key in known.verdicts:
            side = record.sides[0]
            answer = side.messages[-1]["content"] if isinstance(side, Chat) else values.get("answer")
            self._verdicts[key].check(value[key], answer, self.log.where)
        if known.watched:
            self._report_unread(known, value, list(values.values()))
        self.seen[known.name] += 1
        if shape.form == "prompt" and len(value) > len(shape.keys):
            self.log.flag("no_answer")
        for role in ("prompt", "answer", "chosen"):
            if role in values and isinstance(values[role], str) and WRITTEN_MESSAGES.match(values[role]):
                self.log.flag("messages_as_text")
        return record

    def _as_question(self, record: Record) -> Record:
        """A text that is to be scored or classified, as a user's turn."""
        turns = [("system", self.system)] * bool(self.system) + [("user", record.sides[0][0])]
        return record._replace(sides=[Chat([{"role": role, "content": text} for role, text in turns], 0, None, None)])

    def _with_system(self, side: Side) -> Side:
        if not isinstance(side, Chat) or side.messages[0]["role"] == "system":
            return side
        opening = {"role": "system", "content": self.trained.system}
        return side._replace(messages=[opening, *side.messages], answer=side.answer + 1)

    def finish(self) -> None:
        """Refuse what only all the records together can show."""
        for each in self._verdicts.values():
            each.finish()
        self.images.finish()

    def _learn(self, keys: tuple[str, ...], value: dict[str, Any]) -> _Known:
        shape = detect(keys, self.columns, needs_answer=self.for_training)
        for key in shape.unused:
            self.log.unused(key)
        # When inputs are scored, a label beside them changes nothing.
        watched = [
            key
            for key in shape.unused
            if key in value
            and (unread.matters(key) or isinstance(value[key], bool) or field_name(key) in verdicts.FIELDS)
            and (self.for_training or (unread.matters(key) and not unread.is_judgement(key)))
        ]
        if not (self.for_training or self.columns.keys().isdisjoint(ANSWER_FIELDS)):  # Nor do the answers passed over.
            watched = [key for key in watched if field_name(key) not in (*ANSWER_FIELDS, "chosen", "rejected")]
        judged = self.for_training and shape.form in ("messages", "pair")
        marks = [key for key in watched if judged and field_name(key) in verdicts.FIELDS]
        for key in marks:
            self._verdicts.setdefault(key, verdicts.Verdicts(key))
        if len(self._known) > 1000:
            self._known.clear()
        # For a model with other towers, users expect such a field to be read. Otherwise a warning is enough.
        media = [key for key in watched if unread.is_media(key)] if self.trained.model_type in MULTIMODAL else []
        self._known[keys] = _Known(shape, str(shape), watched, marks, media)
        return self._known[keys]

    def _report_unread(self, known: _Known, value: dict[str, Any], read: list[Any]) -> None:
        for key in list(known.watched):
            if unread.is_blank(value[key]) or (not unread.is_judgement(key) and unread.repeats(value[key], read)):
                continue
            known.watched.remove(key)
            advice = f"If it judges the answer: {verdicts.KTO}" if key in known.verdicts else ""
            if known.shape.form in ("text", "tokens") and _CLASS.search(field_name(key)):
                text = known.shape.keys.get("text", "text")
                advice = (
                    "Texts with labels are data for classification, and as it stands a language model is trained on "
                    "the texts alone. Pass objective='classify' to load_data (--objective classify). To have "
                    f"the model write the label, pass columns={{'question': {text!r}, 'answer': {key!r}}} "
                    f"(--column question={text} --column answer={key})."
                )
            unread.report_field(self.log, key, advice)


def _as_text(side: Side) -> Side:
    """A user's turn alone, for a classifier that was trained on bare texts."""
    is_lone = isinstance(side, Chat) and [each["role"] for each in side.messages] == ["user"]
    return Plain(side.messages[0]["content"], 0) if isinstance(side, Chat) and is_lone else side
