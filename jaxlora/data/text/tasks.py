"""Records for the objectives that need more than text: marked answers, texts with classes, and prompts to answer."""

import re
from collections.abc import Mapping
from typing import Any

from jaxlora.data.read import unread, verdicts
from jaxlora.data.read.shapes import ANSWER_FIELDS, PROMPT_FIELDS
from jaxlora.data.read.values import as_text, describe, field_name
from jaxlora.data.text.parser import Parser
from jaxlora.data.text.sides import Chat, Fields, Plain, Record
from jaxlora.errors import InputError, suggest

# The kind of data that each objective takes. None is SFT or preference data, whichever the records are.
KINDS = {
    None: None,
    "sft": None,
    "dpo": None,
    "reward": None,
    "kto": "unpaired",
    "classify": "classes",
    "grpo": "prompts",
}
_CLASS_FIELDS = ("label", "class", "category", "sentiment", "labels")
_BESIDE_A_PROMPT = frozenset({"prompt", "system", "system_prompt", "history", "tools", "chat_template_kwargs"})
# Where a prompt's right answer may be, the likeliest first.
REFERENCE_FIELDS = tuple(dict.fromkeys(("answer", "solution", "reference", "ground_truth", *ANSWER_FIELDS, "label")))
_LONGEST_CLASS = 200


class TaskParser:
    """Takes out what a `Parser` does not know, and has it read the rest."""

    def __init__(
        self, kind: str, columns: Mapping[str, str], class_names: Mapping[str, list[str]], parser: Parser
    ) -> None:
        self._kind, self._columns, self._class_names, self._parser = kind, columns, class_names, parser

    @staticmethod
    def columns_for_parser(kind: str | None, columns: Mapping[str, str]) -> dict[str, str]:
        return {
            name: key
            for name, key in columns.items()
            if (name in PROMPT_FIELDS if kind == "prompts" else name != "label")
        }

    def parse(self, value: Any) -> Record:
        return {"unpaired": self._marked, "classes": self._classified, "prompts": self._prompt}[self._kind](value)

    def _label(self, value: Any, names: Any) -> str | None:
        """The record's key for its label."""
        keys = (
            {field_name(key): key for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
        )
        found = [
            keys[name] for name in ([self._columns["label"]] if "label" in self._columns else names) if name in keys
        ]
        if len(found) > 1 and field_name(found[0]) != "label":
            raise InputError(
                f"Both {found[0]!r} and {found[1]!r} could be the label. "
                f"Choose one, as in columns={{'label': {found[0]!r}}}."
            )
        return found[0] if found else None

    def _missing(self, meaning: str) -> InputError:
        return InputError(
            f"The field {self._columns.get('label', 'label')!r} is missing or null. It must hold {meaning}. "
            "For another name, pass columns={'label': NAME} (--column label=NAME)."
        )

    def _marked(self, value: Any) -> Record:
        key = self._label(value, ["label", *sorted(verdicts.FIELDS - {"label"})])
        record = self._parser.parse(_without(value, key) if key else value)
        if key is None and record.pairs == [(0, 1, 0.0)]:  # A pair is a good answer and a bad one.
            return Record(record.sides, marks=[True, False])
        if key is None:
            raise self._missing("true for a good answer, or false for a bad one")
        (side, *others) = record.sides
        if others or (isinstance(side, Plain) and not side.answer):
            raise InputError("For KTO, a record needs a prompt, one answer and a label.")
        if isinstance(side, Chat) and not any(each["role"] != "system" for each in side.messages[: side.answer]):
            answers = [number for number, each in enumerate(side.messages) if each["role"] == "assistant"]
            side = side._replace(answer=max(answers, default=0))  # The label is about the last answer.
        return Record([side], marks=[verdicts.is_good(value[key], key)])

    def _classified(self, value: Any) -> Record:
        if (key := self._label(value, _CLASS_FIELDS)) is None:
            raise self._missing("the name or the number of a class")
        label = value[key]
        if (names := self._class_names.get(key)) and isinstance(label, int):
            if not 0 <= label < len(names):
                raise InputError(f"The field {key!r} is {label}, so the record has no label. Use a labelled split.")
            label = names[label]
        is_score = re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(label))
        if is_score or not isinstance(label, str | int | float) or not 0 < len(str(label).strip()) <= _LONGEST_CLASS:
            raise InputError(f"The field {key!r} is {describe(label)}; give the name or the number of one class.")
        # An empty cell turns a table's whole numbers into floats, and each program spells truth in its own way.
        name = as_text(str(label), key).strip()
        name = name.lower() if name.lower() in ("true", "false") else name
        name = name.removesuffix(".0") if name.removesuffix(".0").lstrip("-").isdecimal() else name
        sides = self._parser.parse(_without(value, key)).sides
        for other in self._parser.shape.unused:  # Such as the second of two sentences.
            if isinstance(text := value.get(other), str) and text.count(" ") > 2 and not unread.is_metadata(other):
                unread.report_field(self._parser.log, other, "If the class depends on it, join it to the text.")
        return Record(sides, marks=[name])

    def _prompt(self, value: Any) -> Record:
        if not isinstance(value, dict):
            value = {
                "input_ids" if isinstance(value, list) and value and isinstance(value[0], int) else "prompt": value
            }
        by_name, mapped = {field_name(name): each for name, each in value.items()}, self._parser.columns
        # As in TRL, a field named prompt is the whole prompt, and the others are for the rewards.
        usual = _BESIDE_A_PROMPT if by_name.get("prompt") is not None else PROMPT_FIELDS - {"source", "src"}
        own = usual | set(mapped.values())
        prompting = {key: each for key, each in value.items() if field_name(key) in own and each is not None}
        if len(prompting) > 1 and "text" not in mapped:
            prompting = {key: each for key, each in prompting.items() if field_name(key) != "text"}
        (side,) = self._parser.parse(prompting or value).sides
        shape = self._parser.shape
        key = next(shape.keys[role] for role in ("prompt", "messages", "text", "input_ids") if role in shape.keys)
        others = {str(name): each for name, each in value.items() if name != key}
        for name, column in self._columns.items():
            if name not in PROMPT_FIELDS:
                others[name] = by_name.get(column)
                if others[name] is None:
                    hint = suggest(column, by_name)
                    raise InputError(f"The field {column!r}, which columns names, is missing or null.{hint}")
        if isinstance(value[key], str) and not value[key].strip():
            raise InputError(f"The field {key!r} is empty. Fill it in.")
        if isinstance(side, Plain):
            return Record([side], fields=Fields(side.text, {"prompt": side.text}, others))
        if not isinstance(side, Chat):
            return Record([side], fields=Fields(side.ids, {}, others))
        if side.messages[-1]["role"] == "assistant" and len(side.messages) > 1:
            self._parser.log.flag("answered_prompts")
            if all(by_name.get(name) is None for name in REFERENCE_FIELDS):
                others["answer"] = others.get("answer") or side.messages[-1]["content"]
            side = side._replace(messages=side.messages[:-1])
        context = {"prompt": side.messages, "tools": side.tools, "chat_template_kwargs": side.variables}
        return Record(
            [side], fields=Fields(value[key] if isinstance(value[key], str) else side.messages, context, others)
        )


def _without(value: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: each for name, each in value.items() if name != key}
