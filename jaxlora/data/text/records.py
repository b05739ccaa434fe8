"""From a record of any shape to the sequences it stands for, and the pairs among them."""

import itertools
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.limits import ANSWERS
from jaxlora.data.read.shapes import Shape
from jaxlora.data.read.unread import is_blank, matters, repeats, report_field, report_keys
from jaxlora.data.read.values import as_ids, as_list, as_number, as_text, common_start, field_name
from jaxlora.data.text.messages import read_messages
from jaxlora.data.text.sides import Chat, Plain, Record, Side, Tokens
from jaxlora.data.text.template import Message, read_variables
from jaxlora.data.text.tool_calls import without_padding
from jaxlora.errors import InputError

IGNORED = -100
_TEXT_ROLES = ("context", "system", "history", "tools", "variables")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


class Reading:
    """One record's values, by role, and the options of `load_data` that say how to read them."""

    def __init__(
        self, shape: Shape, values: dict[str, Any], system: str | None, chat: bool, for_training: bool, log: Log
    ) -> None:
        self.shape, self.values, self.keys = shape, values, shape.keys
        self.chat, self.for_training, self.log = chat, for_training, log
        self.system = self.text("system") or system
        # Llama's template announces tools even for an empty list.
        self.tools = (as_list(values["tools"], self.keys["tools"]) or None) if values.get("tools") else None

    def text(self, role: str) -> str:
        return as_text(self.values[role], self.keys[role]) if role in self.values else ""

    def pass_over(self, reason: str, *roles: str, read: Any = None) -> None:
        """Report the fields in `roles`, which this record's shape has but cannot use, unless they repeat `read`."""
        for role in roles:
            if not is_blank(self.values.get(role)) and not repeats(self.values[role], [read]):
                report_field(self.log, self.keys[role], f"{reason} Merge the two, or remove it.")

    def record(self) -> Record:
        form, values, keys = self.shape.form, self.values, self.keys
        if form == "tokens":
            return Record([self.tokens()])
        if form == "text":
            if self.system or self.chat:
                raise InputError(
                    "This record is plain text, which has no turns. Leave out the system and chat options."
                )
            text, context = self.filled("text"), self.text("context")
            return Record([Plain(f"{text}\n\n{context}" if context.strip() else text, 0)])
        if form == "messages":
            messages = read_messages(values["messages"], keys["messages"], self.log)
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
        if not self.for_training:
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
        if self.for_training and not text.strip():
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
            others = {str(key): each for key, each in value.items() if key not in ("messages", "tools")}
            others.pop("parallel_tool_calls", None)
            report_keys(self.log, others, f"the field {self.keys[role]!r}", "a prompt")
            value, self.tools = value["messages"], value.get("tools") or self.tools
        if value is not None and (role == "messages" or isinstance(value, list | dict)):
            self.pass_over("The prompt is a list of messages.", "context", "history", read=value)
            messages = read_messages(value, self.keys[role], self.log)
            is_replaced = role == "messages" and "answer" in self.values and messages[-1:]
            return messages[:-1] if is_replaced and messages[-1]["role"] == "assistant" else messages
        text, context = self.text("prompt"), self.text("context")
        if context.strip():
            text = f"{text}\n\n{context}" if text.strip() else context
        names = self.shape.names
        as_written = names.get("prompt", "prompt") == "prompt" and names.get("answer", "completion") == "completion"
        if "prompt" in self.values and not text.strip():
            self.filled("prompt")
        if as_written and not (self.chat or self.system or self.tools or self.values.get("history")):
            return text
        if "prompt" not in self.values:
            self.pass_over("The record has no prompt field for it to go with.", "context", "history")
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
        tools, start, variables = self.tools, len(prompt), None
        if tools or max(map(len, messages)) > 2:
            messages, tools = without_padding(messages, tools, self.log)
        if self.values.get("variables"):
            variables = read_variables(self.values["variables"], self.keys["variables"])
        if self.system and messages[0]["role"] != "system":
            messages, start = [{"role": "system", "content": self.system}, *messages], start + 1
        elif "system" in self.values:
            self.pass_over("The conversation has a system message of its own.", "system", read=messages[0])
        return Chat(messages, start, tools, variables)

    def sides(self, answers: list[tuple[Any, str]]) -> list[Side]:
        """A sequence for each (answer, field), all after one prompt, be it given or only shared."""
        if any(_is_ids(answer) or field_name(field).endswith("_ids") for answer, field in answers):
            return self.token_sides([as_ids(answer, field) for answer, field in answers])
        self.pass_over("The answers are text, and it holds token ids.", "prompt_ids")
        prompt = self.prompt()
        if not any(isinstance(answer, list | dict) for answer, _ in answers) and isinstance(prompt, str):
            texts = [prompt + as_text(answer, field) for answer, field in answers]
            if "prompt" not in self.values:
                prompt = common_start(texts).removesuffix(" ")
            if self.values.get("variables"):
                advice = "A prompt string goes through the chat template only with chat=True (--chat)."
                report_field(self.log, self.keys["variables"], advice)
            return [Plain(text, len(prompt)) for text in texts]

        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt else []
        turns = [
            read_messages(answer, field, self.log)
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
        if shared and given[-len(shared) :] == shared:
            return given, rest
        if given and not repeats(given, shared):
            report_field(self.log, self.keys.get("prompt", "messages"), f"The prompt in {names} is used in its place.")
        return shared, rest

    def token_sides(self, answers: list[list[int]]) -> list[Side]:
        role = "prompt_ids" if "prompt_ids" in self.values else "prompt"
        prompt = as_ids(self.values[role], self.keys[role]) if role in self.values else []
        self.pass_over("The answers are token ids, which are used as they stand.", *_TEXT_ROLES)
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
            answer, merit = _rated(item, f"{field}[{index}]", self.log)
            answers.append((answer, f"{field}[{index}]"))
            merits.append(merit)
        for role, sign in (("ranks", -1), ("scores", 1)):
            if role in self.values:
                merits = [sign * as_number(x, self.keys[role]) for x in as_list(self.values[role], self.keys[role])]
                if len(merits) != len(items):
                    raise InputError(
                        f"The field {self.keys[role]!r} has {len(merits)} entries for {len(items)} answers."
                    )
        if "scores" in self.values:
            self.pass_over("The scores say which answers are better.", "ranks")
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


def _rated(item: Any, field: str, log: Log) -> tuple[Any, float | None]:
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
            answer = fields.pop(key)
            report_keys(log, {name: each for name, each in fields.items() if matters(name)}, field, "an answer")
            return answer, merit
    raise InputError(f"The field {field!r} has no text. Give it as {{'text': ..., 'score': ...}}.")
