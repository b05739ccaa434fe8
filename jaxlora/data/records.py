"""From a record of any shape to the sequences it stands for, and the pairs among them."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlora.data.limits import ANSWERS
from jaxlora.data.messages import read_messages
from jaxlora.data.shapes import Shape, detect
from jaxlora.data.template import Message
from jaxlora.data.values import as_ids, as_list, as_number, as_text, common_start, describe, field_name
from jaxlora.errors import InputError

IGNORED = -100
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")  # As JSON, or as Python prints them.


class Plain(NamedTuple):
    text: str
    answer: int  # The character at which labels start.


class Chat(NamedTuple):
    messages: list[Message]
    answer: int  # The assistant's messages from this one on are labels.
    tools: Any


class Tokens(NamedTuple):
    ids: list[int]
    trained: bytearray  # 1 for each token that is a label.


Side = Plain | Chat | Tokens
Pair = tuple[int, int, float]  # The chosen side, the rejected side and the margin.


class Record(NamedTuple):
    sides: list[Side]
    pairs: list[Pair] | None = None  # None unless this is preference data.
    ties: int = 0
    doubt: str | None = None  # A key of EVENTS, if the record may not mean what it is read as.


@dataclasses.dataclass
class Parser:
    columns: Mapping[str, str]
    system: str | None = None
    chat: bool = False
    for_training: bool = True
    seen: Counter[str] = dataclasses.field(default_factory=Counter)
    unused: set[str] = dataclasses.field(default_factory=set)
    _shapes: dict[tuple[str, ...], tuple[Shape, str]] = dataclasses.field(default_factory=dict)

    def parse(self, value: Any) -> Record:
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"input_ids" if value and isinstance(value[0], int) else "messages": value}
        elif not isinstance(value, dict):
            raise InputError(f"A record must be an object, a conversation or text, not {describe(value)}.")
        keys = tuple([key for key, each in value.items() if each is not None])
        if keys not in self._shapes:
            shape = detect(keys, self.columns, needs_answer=self.for_training)
            if len(self._shapes) > 1000:
                self._shapes.clear()
            self._shapes[keys] = shape, str(shape)
            self.unused.update(shape.unused[: max(0, 50 - len(self.unused))])
        shape, name = self._shapes[keys]
        record = _Reading(self, shape, {role: value[key] for role, key in shape.keys.items()}).record()
        self.seen[name] += 1
        if shape.form == "prompt" and len(value) > len(shape.keys):
            return record._replace(doubt="no_answer")
        for role in ("prompt", "answer", "chosen"):
            if (
                role in shape.keys
                and isinstance(text := value[shape.keys[role]], str)
                and _WRITTEN_MESSAGES.match(text)
            ):
                return record._replace(doubt="messages_as_text")
        return record


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


class _Reading:
    """One record's values, by role."""

    def __init__(self, parser: Parser, shape: Shape, values: dict[str, Any]) -> None:
        self.parser, self.shape, self.values, self.keys = parser, shape, values, shape.keys
        self.system = self.text("system") or parser.system
        # Llama's template announces tools even for an empty list.
        self.tools = (as_list(values["tools"], self.keys["tools"]) or None) if values.get("tools") else None

    def text(self, role: str) -> str:
        return as_text(self.values[role], self.keys[role]) if role in self.values else ""

    def record(self) -> Record:
        form, values, keys = self.shape.form, self.values, self.keys
        if form == "tokens":
            return Record([self.tokens()])
        if form == "text":
            if self.parser.system or self.parser.chat:
                raise InputError(
                    "This record is plain text, which has no turns. Leave out the system and chat options."
                )
            return Record([Plain(self.filled("text"), 0)])
        if form == "messages":
            messages = read_messages(values["messages"], keys["messages"])
            if self.shape.spare_answer and messages and messages[-1]["role"] != "assistant":
                raise InputError(
                    f"The conversation ends without an answer, and the field {self.shape.spare_answer!r} would be left "
                    f"out. If that is the answer, pass columns={{'prompt': {keys['messages']!r}}}; if not, remove it."
                )
            return Record([self.conversation([], messages, "messages")])
        if form == "prompt":
            prompt = self.prompt()
            return Record([Plain(prompt, 0) if isinstance(prompt, str) else self.conversation([], prompt, "prompt")])
        if form == "pair":
            if isinstance(values["answer"], str):
                self.filled("answer")
            return Record(self.sides([(values["answer"], keys["answer"])]))
        if not self.parser.for_training:
            raise InputError("This record holds several answers. Choose one, as in columns={'completion': 'chosen'}.")
        if form == "ranked":
            return self.ranked()
        for role in ("chosen", "rejected"):
            if isinstance(values[role], str):
                self.filled(role)
        margin = as_number(values["margin"], keys["margin"]) if values.get("margin", "") != "" else 0.0
        return Record(self.sides([(values[role], keys[role]) for role in ("chosen", "rejected")]), [(0, 1, margin)])

    def filled(self, role: str) -> str:
        text = self.text(role)
        if self.parser.for_training and not text.strip():
            raise InputError(f"The field {self.keys[role]!r} is empty. Fill it in.")
        return text

    def tokens(self) -> Tokens:
        ids = as_ids(self.values["input_ids"], self.keys["input_ids"])
        given = {}
        for role in ("labels", "mask", "attention_mask"):
            if role in self.values:
                items = as_list(self.values[role], self.keys[role])
                given[role] = as_ids(
                    [int(x) if x is True or x is False else x for x in items], self.keys[role], also=IGNORED
                )
                if len(items) != len(ids):
                    raise InputError(
                        f"The field {self.keys[role]!r} has {len(items)} entries for {len(ids)} input_ids."
                    )
        labels = given.get("labels", ids)
        if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
            raise InputError(
                f"The field {self.keys['labels']!r} must repeat input_ids, with {IGNORED} where there is no label. "
                "Do not shift it."
            )
        ones = [1] * len(ids)
        trained = [label != IGNORED and on > 0 for label, on in zip(labels, given.get("mask", ones), strict=True)]
        real = given.get("attention_mask", ones)
        if not any(real):
            raise InputError(f"The field {self.keys['input_ids']!r} holds no tokens.")
        return Tokens(list(itertools.compress(ids, real)), bytearray(itertools.compress(trained, real)))

    def prompt(self) -> str | list[Message]:
        """The prompt: a string if it is to be continued as it stands, and otherwise messages."""
        role = "prompt" if "prompt" in self.values else "messages"
        value = self.values.get(role)
        if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files.
            value, self.tools = value["messages"], value.get("tools") or self.tools
        if value is not None and (role == "messages" or isinstance(value, list | dict)):
            return read_messages(value, self.keys[role])
        text, context = self.text("prompt"), self.text("context")
        if context.strip():
            text = f"{text}\n\n{context}" if text.strip() else context
        names = self.shape.names
        as_written = names.get("prompt", "prompt") == "prompt" and names.get("answer", "completion") == "completion"
        if "prompt" in self.values and not text.strip():
            self.filled("prompt")
        if as_written and not (self.parser.chat or self.system or self.tools or self.values.get("history")):
            return text
        if "prompt" not in self.values:
            return []
        return [*self.history(), {"role": "user", "content": text}]

    def history(self) -> list[Message]:
        messages = []
        for exchange in as_list(self.values.get("history") or [], field := self.keys.get("history", "")):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise InputError(f"The field {field!r} must be a list of [question, answer] pairs.")
            for role, content in zip(("user", "assistant"), exchange, strict=True):
                messages.append({"role": role, "content": as_text(content, field)})
        return messages

    def conversation(self, prompt: list[Message], answer: list[Message], role: str) -> Chat:
        messages = prompt + answer
        if not messages:
            raise InputError(f"The field {self.keys.get(role, role)!r} has no messages.")
        if self.system and messages[0]["role"] != "system":
            return Chat([{"role": "system", "content": self.system}, *messages], len(prompt) + 1, self.tools)
        return Chat(messages, len(prompt), self.tools)

    def sides(self, answers: list[tuple[Any, str]]) -> list[Side]:
        """A sequence for each (answer, field), all after one prompt, be it given or only shared."""
        if any(_is_ids(answer) or field_name(field).endswith("_ids") for answer, field in answers):
            return self.token_sides([as_ids(answer, field) for answer, field in answers])
        prompt = self.prompt()
        if not any(isinstance(answer, list | dict) for answer, _ in answers) and isinstance(prompt, str):
            texts = [prompt + as_text(answer, field) for answer, field in answers]
            if "prompt" not in self.values:
                prompt = common_start(texts).removesuffix(" ")
            return [Plain(text, len(prompt)) for text in texts]

        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt else []
        turns = [
            read_messages(answer, field)
            if isinstance(answer, list | dict)
            else [{"role": "assistant", "content": as_text(answer, field)}]
            for answer, field in answers
        ]
        if not prompt or any(each and each[0]["role"] != "assistant" for each in turns):
            prompt, turns = self.shared_prompt(prompt, turns, [field for _, field in answers])
        for each, (_, field) in zip(turns, answers, strict=True):
            if not any(message["role"] == "assistant" for message in each):
                raise InputError(f"The field {field!r} has no message from the assistant. Add the answer.")
        return [self.conversation(prompt, each, "prompt") for each in turns]

    def shared_prompt(
        self, given: list[Message], turns: list[list[Message]], fields: list[str]
    ) -> tuple[list[Message], list[list[Message]]]:
        """Split whole conversations into the prompt that they share and their answers."""
        if len(turns) == 1 and turns[0][: len(given)] != given:
            return given, turns
        count = 0
        while all(count < len(each) - 1 and each[count] == turns[0][count] for each in turns):
            count += 1
        if len(turns) == 1:
            count = len(given)
        shared, rest = turns[0][:count], [each[count:] for each in turns]
        names = " and ".join(map(repr, fields[:2]))
        if len(turns) > 1 and any(each and each[0]["role"] != "assistant" for each in rest):
            raise InputError(f"The fields {names} have different prompts. They must be the same up to an answer.")
        if not shared and len(turns) > 1:
            raise InputError(f"The fields {names} have no prompt. Add a prompt field, or start both with the question.")
        if given and not any(given[-1]["content"].strip() == message["content"].strip() for message in shared):
            raise InputError(f"The prompt differs from the one that {names} start with. Make them agree, or remove it.")
        return given if shared and given[-len(shared) :] == shared else shared, rest

    def token_sides(self, answers: list[list[int]]) -> list[Side]:
        role = "prompt_ids" if "prompt_ids" in self.values else "prompt"
        prompt = as_ids(self.values[role], self.keys[role]) if role in self.values else []
        start = len(prompt)
        if role not in self.values:
            start = min(len(common_start(answers)), min(map(len, answers)) - 1)
        if not all(answers):
            raise InputError("An answer holds no tokens. Give each at least its end token.")
        whole = [prompt + answer for answer in answers]
        return [Tokens(ids, bytearray(start) + b"\1" * (len(ids) - start)) for ids in whole]

    def ranked(self) -> Record:
        field = self.keys["answers"]
        items = as_list(self.values["answers"], field)
        if not 2 <= len(items) <= ANSWERS:
            raise InputError(f"The field {field!r} must hold from 2 to {ANSWERS} answers, not {len(items)}.")
        answers, merits = [], []
        for index, item in enumerate(items):
            answer, merit = _rated(item, f"{field}[{index}]")
            answers.append((answer, f"{field}[{index}]"))
            merits.append(merit)
        for role, sign in (("ranks", -1), ("scores", 1)):
            if role in self.values:
                merits = [sign * as_number(x, self.keys[role]) for x in as_list(self.values[role], self.keys[role])]
                if len(merits) != len(items):
                    raise InputError(
                        f"The field {self.keys[role]!r} has {len(merits)} entries for {len(items)} answers."
                    )
        if self.shape.names["answers"] == "ranked" and None in merits:
            merits = [-float(index) for index in range(len(items))]
        known = [merit for merit in merits if merit is not None]
        if len(known) < len(items):
            raise InputError(
                f"The field {field!r} does not say which answers are better. Add scores (higher is better) or ranks "
                "(lower is better), or name the field 'ranked' if the best comes first."
            )
        pairs = [(a, b, 0.0) for a, b in itertools.permutations(range(len(items)), 2) if known[a] > known[b]]
        return Record(self.sides(answers), pairs, ties=len(items) * (len(items) - 1) // 2 - len(pairs))


def _rated(item: Any, field: str) -> tuple[Any, float | None]:
    """An answer and its merit, higher being better, from an object such as {"text": ..., "score": ...}."""
    if not isinstance(item, dict):
        return item, None
    fields = {field_name(key): value for key, value in item.items() if value is not None}
    rating = next((key for key in ("score", "rating", "reward", "overall_score", "rank") if key in fields), None)
    merit = (
        None if rating is None else as_number(fields.pop(rating), f"{field}.{rating}") * (-1 if rating == "rank" else 1)
    )
    if "role" in fields:
        return fields, merit
    for key in ("text", "content", "completion", "response", "answer", "output", "messages"):
        if key in fields:
            return fields[key], merit
    raise InputError(f"The field {field!r} has no text. Give it as {{'text': ..., 'score': ...}}.")
