"""Records for the objectives that need more than text: marked answers, texts with classes, and prompts to answer."""

import re
from collections.abc import Mapping
from typing import Any

from jaxlora.data.read import classes, left_out, unread, verdicts
from jaxlora.data.read.shapes import ANSWER_FIELDS, KNOWN_FIELDS, PROMPT_FIELDS
from jaxlora.data.read.values import FieldFault, field_name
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
    "distill": "prompts",
}
_CLASS_FIELDS = ("label", "class", "category", "sentiment", "labels")
_BESIDE_A_PROMPT = frozenset({"prompt", "system", "system_prompt", "history", "tools", "chat_template_kwargs"})
# Where a prompt's right answer may be, the likeliest first.
REFERENCE_FIELDS = tuple(dict.fromkeys(("answer", "solution", "reference", "ground_truth", *ANSWER_FIELDS, "label")))
# Besides those of the record shapes, the names by which a table's header is known.
HEADER_FIELDS = {"unpaired": ("label",), "classes": _CLASS_FIELDS, "prompts": ("ground_truth", "reward_model")}


class TaskParser:
    """Takes out what a `Parser` does not know, and has it read the rest."""

    def __init__(
        self,
        kind: str,
        columns: Mapping[str, str],
        class_names: Mapping[str, list[str]],
        parser: Parser,
        reads_context: bool,
    ) -> None:
        self._reads_context = reads_context
        self._kind, self._columns, self._class_names, self._parser = kind, columns, class_names, parser
        self._marks, self._second_fields = verdicts.Marks(), left_out.SecondFields()
        self._classes: dict[str, str] = {}  # Where each label was first met, unless a ClassLabel named it.
        self._has_gaps = False

    @staticmethod
    def columns_for_parser(kind: str | None, columns: Mapping[str, str]) -> dict[str, str]:
        return {
            name: key
            for name, key in columns.items()
            if (name in PROMPT_FIELDS if kind == "prompts" else name != "label")
        }

    def parse(self, value: Any) -> Record:
        return {"unpaired": self._marked, "classes": self._classified, "prompts": self._prompt}[self._kind](value)

    def finish(self) -> None:
        """Refuse what only all the records together can show."""
        self._parser.finish()
        classes.check_classes(self._classes)
        for name in classes.doubtful(self._classes):
            self._parser.log.warn(
                f"{self._classes[name]}: The label {name!r} may mean that there is none, so it is trained as a class "
                "only if the classes are listed."
            )
        self._second_fields.finish()
        if warning := self._marks.finish():
            self._parser.log.warn(warning)

    def _label(self, value: Any, names: Any) -> str | None:
        """The record's key for its label."""
        keys = (
            {field_name(key): key for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
        )
        found = [
            keys[name] for name in ([self._columns["label"]] if "label" in self._columns else names) if name in keys
        ]
        if len(found) > 1 and field_name(found[0]) != "label":
            raise FieldFault(
                f"Both {found[0]!r} and {found[1]!r} could be the label. "
                f"Choose one, as in columns={{'label': {found[0]!r}}}."
            )
        return found[0] if found else None

    def _missing(self, meaning: str, value: Any, name: str = "label") -> InputError:
        keys = ", ".join(repr(key)[:40] for key in list(value)[:12]) if isinstance(value, dict) else "no fields"
        return InputError(
            f"The field {self._columns.get(name, name)!r} is missing or null; the record has {keys}. It must "
            f"hold {meaning}. For another name, pass columns={{{name!r}: NAME}} (--column {name}=NAME)."
        )

    def _marked(self, value: Any) -> Record:
        key, where = self._label(value, ["label", *sorted(verdicts.FIELDS - {"label"})]), self._parser.log.where
        if key is not None:
            left_out.refuse_unread_choice(value, self._parser.columns)
        record = self._parser.parse(_without(value, key) if key else value)
        if key is None and len(record.sides) == 2 and record.pairs:  # A pair is a good answer and a bad one.
            return Record(record.sides, marks=[self._marks.add(side == record.pairs[0][0]) for side in (0, 1)])
        if key is None:
            self._marks.lacks(where)
            raise self._missing("true for a good answer, or false for a bad one", value)
        (side, *others) = record.sides
        if others or (isinstance(side, Plain) and not side.answer):
            raise InputError("For KTO, a record needs a prompt, one answer and a label.")
        if isinstance(side, Chat) and not any(each["role"] != "system" for each in side.messages[: side.answer]):
            answers = [number for number, each in enumerate(side.messages) if each["role"] == "assistant"]
            side = side._replace(answer=max(answers, default=0))  # The label is about the last answer.
        return Record([side], marks=[self._marks.read(value[key], key, where)])

    def _classified(self, value: Any) -> Record:
        if (key := self._label(value, _CLASS_FIELDS)) is None:
            raise self._missing("the name or the number of a class", value)
        label, where = value[key], self._parser.log.where
        if (names := self._class_names.get(key)) and isinstance(label, int):
            if not 0 <= label < len(names):
                raise InputError(f"The field {key!r} is {label}, so the record has no label. Use a labelled split.")
            name = names[label]
        else:
            if classes.is_no_label(label) and not self._has_gaps:  # Leaving this record out would not cure these.
                self._has_gaps = True
                classes.check_spellings(self._classes)
            name = classes.class_name(label, key)
        given = {field_name(other) for other, each in value.items() if each is not None and other != key}
        if given.isdisjoint(KNOWN_FIELDS) and not self._parser.columns:
            raise self._missing("what is to be classified", value, "text")
        sides, shape = self._parser.parse(_without(value, key)).sides, self._parser.shape
        if not names:
            self._classes.setdefault(name, where)
        others = {other: value.get(other) for other in shape.unused if field_name(other) not in _CLASS_FIELDS}
        can_join = isinstance(value.get(shape.keys.get("text") or shape.keys.get("prompt")), str)
        read = [value[each] for each in shape.keys.values()]
        self._second_fields.add(where, sides, name, others, read, can_join=can_join)
        for other in shape.unused:  # Such as a title.
            if isinstance(text := value.get(other), str) and text.count(" ") > 2 and not unread.is_metadata(other):
                unread.report_field(self._parser.log, other, left_out.remedy(other, can_join=can_join))
        return Record(sides, marks=[name])

    def _prompt(self, value: Any) -> Record:
        if not isinstance(value, dict):
            value = {
                "input_ids" if isinstance(value, list) and value and isinstance(value[0], int) else "prompt": value
            }
        value = {"input_ids" if key == "prompt_ids" else key: each for key, each in value.items()}
        by_name, mapped = {field_name(name): each for name, each in value.items()}, self._parser.columns
        # As in TRL, a field named prompt is the whole prompt, and the others are for the rewards.
        usual = _BESIDE_A_PROMPT if by_name.get("prompt") is not None else PROMPT_FIELDS - {"source", "src"}
        if self._reads_context:
            is_paired = by_name.keys() & {"source", "src"} and by_name.keys() & {"target", "tgt"}
            usual = PROMPT_FIELDS | {"target", "tgt"} if is_paired else PROMPT_FIELDS - {"source", "src"}
        own = usual | set(mapped.values())
        prompting = {key: each for key, each in value.items() if field_name(key) in own and each is not None}
        if len(prompting) > 1 and "text" not in mapped:
            prompting = {key: each for key, each in prompting.items() if field_name(key) != "text"}
        if self._reads_context and not prompting and isinstance(by_name.get("chosen"), list):
            prompting = {"messages": by_name["chosen"]}  # A pair of whole conversations.
            value = value | prompting
        (side,) = self._parser.parse(prompting or value).sides
        shape, where = self._parser.shape, self._parser.log.where
        if shape.form == "pair" and isinstance(side, Plain):
            side = Plain(side.text[: side.answer], 0)
        elif shape.form == "pair" and isinstance(side, Chat):
            side = side._replace(messages=side.messages[: side.answer])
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
            return Record([side], fields=Fields(side.text, {"prompt": side.text}, others, where))
        if not isinstance(side, Chat):
            return Record([side], fields=Fields(side.ids, {}, others, where))
        if side.messages[-1]["role"] == "assistant" and len(side.messages) > 1:
            _refuse_prefill(side.messages[-1], key, is_prompt="prompt" in shape.keys)
            self._parser.log.flag("answered_prompts")
            if all(by_name.get(name) is None for name in REFERENCE_FIELDS):
                others["answer"] = others.get("answer") or side.messages[-1]["content"]
            side = side._replace(messages=side.messages[:-1])
        context = {"prompt": side.messages, "tools": side.tools, "chat_template_kwargs": side.variables}
        return Record(
            [side], fields=Fields(value[key] if isinstance(value[key], str) else side.messages, context, others, where)
        )


def _refuse_prefill(last: Mapping[str, Any], key: str, *, is_prompt: bool) -> None:
    """An assistant's turn at the end may be the right answer, or the opening of an answer that is to be continued."""
    is_open = last.get("prefix") is True or re.search(
        r"<(think|answer|reasoning)>(?!.*</\1>)", last["content"], re.DOTALL
    )
    if is_prompt or is_open:
        rename = f"If it is the right answer, pass columns={{'messages': {key!r}}} (--column messages={key}). "
        raise FieldFault(
            f"The field {key!r} ends with a turn of the assistant, which may be the opening of an answer. "
            f"{'' if is_open else rename}To have it continued, write the prompt and the opening as one string, in "
            "the model's chat format, in a field named prompt."
        )


def _without(value: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: each for name, each in value.items() if name != key}
