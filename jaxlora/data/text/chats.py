"""Rendering conversations, and reporting whatever in them does not reach the model."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxlora.data.events import Log
from jaxlora.data.images.marks import MARK, SLOT, marked
from jaxlora.data.read.unread import is_blank, report_keys
from jaxlora.data.text.drafts import Draft, Drafter, Loss, holds
from jaxlora.data.text.messages import MARKED, MASK_ADVICE
from jaxlora.data.text.reasoning import REASONING, has_reasoning
from jaxlora.data.text.sides import Chat, Rendered
from jaxlora.data.text.template import Message, SetupFault, Template
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tool_calls import tool_name
from jaxlora.errors import InputError, suggest

_CHECKED = {"role", "content", "tool_calls", "weight", MARKED}  # Other checks show that these keys are read.
_KEPT = 256  # Of what is remembered for each set of template variables, and for each key of a message.
_KEEP = "keep_reasoning=True (--keep-reasoning)"


class _Job(NamedTuple):
    messages: list[Message]
    tools: Any
    turns: list[int]
    split: bool

    def run(self, drafter: Drafter) -> list[Draft]:
        return drafter.drafts(self.messages, self.tools, self.turns, split=self.split)


class ChatRenderer:
    """`labels` is "answers", "last" or "all", or None where no labels are wanted.

    With `as_generated`, each trained answer follows the prompt that generation starts from.
    """

    def __init__(
        self, tokenizer: Tokenizer, labels: str | None, keep_reasoning: bool, log: Log, *, as_generated: bool
    ) -> None:
        self._tokenizer, self._labels, self._keep, self._log = tokenizer, labels, keep_reasoning, log
        self._exact, self._joins = labels in ("answers", "last"), tokenizer.joins if as_generated else None
        self._drafters: dict[tuple[Template, str], Drafter] = {}
        self._keys_seen: set[tuple[str, str]] = set()

    def render(self, sides: list[Chat], *, alone: bool) -> list[Rendered]:
        """The texts of a record's conversations. One that is `alone`, and no side of a pair, may become several."""
        jobs = [_Job(side.messages, side.tools, self._turns(side), alone and self._exact) for side in sides]
        drafter, drafted = self._drafted(sides[0], jobs)
        rendered = []
        for side, job, drafts in zip(sides, jobs, drafted, strict=True):
            control = self._check_messages(side, drafter, drafts[-1].text)
            pictures = marked(message["content"] for message in side.messages)
            if self._labels:
                self._check_answers(job, drafter, drafts)
            for draft in drafts:
                for event in draft.changes:
                    self._log.flag(event)
                labels = draft.labels() if self._exact else []
                rendered.append(Rendered(draft.text, labels, False, control, draft.cut, pictures))
        return rendered

    def _drafted(self, side: Chat, jobs: list[_Job]) -> tuple[Drafter, list[list[Draft]]]:
        """Each job's drafts. If reasoning needs it, and the user has not chosen, the template's thinking is put on."""
        drafter, failure = self._drafter(side), None
        try:
            drafted = [job.run(drafter) for job in jobs]
        except SetupFault:
            raise
        except InputError as error:
            if not any(has_reasoning(message) for job in jobs for message in job.messages):
                raise
            drafted, failure = [], error
        if failure or (self._keep and any(map(_loses_reasoning, drafted))):
            chosen = {*self._tokenizer.format.chat_template_kwargs, *(side.variables or ())}
            for switch in (each for each in _switches(drafter.template) if chosen.isdisjoint(each)):
                other = self._drafter(side._replace(variables=(side.variables or {}) | switch))
                with contextlib.suppress(InputError):
                    if not any(map(_loses_reasoning, switched := [job.run(other) for job in jobs])):
                        self._log.prompted("chat", switch=switch)
                        self._log.flag("kept_reasoning", f"with the template's variables {json.dumps(switch)}")
                        return other, switched
        if failure and (remedy := next((each for job in jobs for each in self._remedies(drafter, job)), None)):
            origin = drafter.template.origin
            raise InputError(f"The reasoning does not fit the chat template from {origin}. Pass {remedy}.") from failure
        if failure:
            raise failure
        self._log.prompted("chat", switch=None)
        return drafter, drafted

    def render_prompt(self, side: Chat) -> Rendered:
        """The conversation and the header of an answer, as generation writes them."""
        drafter = self._drafter(side)
        text = drafter.template.render(drafter.template.adapted(side.messages), side.tools, prompt=True)
        pictures = marked(message["content"] for message in side.messages)
        return Rendered(text, [], False, self._check_messages(side, drafter, text), 0, pictures)

    def _drafter(self, side: Chat) -> Drafter:
        template = self._tokenizer.template(side.tools)
        key = template, repr(side.variables) if side.variables else ""
        if key not in self._drafters:
            if len(self._drafters) > _KEPT:
                self._drafters.clear()
            for name in (side.variables or {}).keys() - template.names:
                self._log.warn(
                    f"{self._log.where}: chat_template_kwargs sets {name[:60]!r}, which the chat template from "
                    f"{template.origin} does not read.{suggest(name, template.names)}",
                    f"variable {name}",
                )
            self._drafters[key] = self._new(template.with_variables(side.variables or {}), self._keep)
        return self._drafters[key]

    def _new(self, template: Template, keep: bool) -> Drafter:
        return Drafter(template, self._tokenizer.control_tokens, keep=keep, exact=self._exact, joins=self._joins)

    def _turns(self, side: Chat) -> list[int]:
        """The numbers of the assistant's messages that are trained, or that are scored as an answer."""
        messages = side.messages
        first = 0 if self._labels == "all" else side.answer
        answers = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not self._exact:
            return answers if self._labels else answers[-1:] if self._keep else []
        if not answers:
            raise InputError("The conversation has no message from the assistant. Add one, or pass labels='all'.")
        return [turn for turn in answers[-1 if self._labels == "last" else 0 :] if "weight" not in messages[turn]]

    def _check_messages(self, side: Chat, drafter: Drafter, text: str) -> str | None:
        """Report context that is not in `text` and keys that nothing reads. Gives a control token in the messages."""
        control, position = None, 0
        for index, message in enumerate(side.messages):
            content = message["content"]
            control = control or self._tokenizer.control_tokens.search(content)
            if SLOT in content:  # The template writes its own words around an image.
                content = max(MARK.split(content)[::2], key=len)
            if message["role"] != "assistant":
                found = text.find(content, position)
                position = max(position, found)
                if found < 0 and not holds(text, content) and not holds(self._whole(side, drafter), content):
                    self._log.flag("left_out", f"the {message['role']} message {_quoted(content)}")
            if len(message) > 2:
                if has_reasoning(message) and isinstance(message.get(REASONING), str):
                    control = control or self._tokenizer.control_tokens.search(message[REASONING])
                self._check_keys(side, drafter, index)
        for name in map(tool_name, side.tools or ()):
            if name not in text:
                self._log.flag("left_out", f"the tool {_quoted(name)}")
        return control[0] if control else None

    def _whole(self, side: Chat, drafter: Drafter) -> str:
        """The whole conversation, of which the last draft may be only a part."""
        return drafter.template.render(drafter.given(side.messages), side.tools)

    def _check_keys(self, side: Chat, drafter: Drafter, index: int) -> None:
        """A key is read if the template writes something else without it. Each is tried once for each role."""
        message = side.messages[index]
        role = message["role"]
        for key, value in message.items():
            if key in _CHECKED or (role, key) in self._keys_seen or is_blank(value) or len(self._keys_seen) > _KEPT:
                continue
            if (role, key) == ("tool", "name") or (role, key, type(value)) == ("assistant", REASONING, str):
                continue
            self._keys_seen.add((role, key))
            given = drafter.given(side.messages)
            without = [{name: each for name, each in other.items() if name != key} for other in given]
            with contextlib.suppress(InputError):
                if drafter.template.render(without, side.tools) == drafter.template.render(given, side.tools):
                    place = f"the {role} message {_quoted(message['content'])}"
                    report_keys(self._log, {key: value}, place, "a message", MASK_ADVICE)

    def _check_answers(self, job: _Job, drafter: Drafter, drafts: list[Draft]) -> None:
        log = self._log
        for turn in job.turns:
            message = job.messages[turn]
            if not message["content"].strip() and "tool_calls" not in message:
                log.flag("empty_answers", advice="Fill it in, remove it, or give it 'weight': 0.")
            if not self._exact and ("weight" in message or MARKED in message):
                log.flag("ignored_masks")
        if len(drafts) > 1:
            log.flag("split_turns")
        for draft in drafts:
            for loss in draft.losses:
                event = "lost_reasoning" if loss.kind == "reasoning" else "lost_text"
                if event in log.first:
                    log.flag(event)
                else:
                    origin = drafter.template.origin
                    what = f"the {loss.kind} {_quoted(loss.text)}"
                    detail = f"where the chat template from {origin} leaves {what} out of the labels"
                    log.flag(event, detail, self._advice(loss, drafter, job))

    def _advice(self, loss: Loss, drafter: Drafter, job: _Job) -> str:
        if loss.kind == "reasoning" and (remedies := list(self._remedies(drafter, job))):
            return f"To train on it, pass {' or '.join(remedies[:2])}."
        other = "pass a chat_template (--chat-template) that writes it."
        if loss.kind == "text" and "tool_calls" in job.messages[loss.turn]:
            return f"To train on it, move it to an assistant message of its own before the tool call, or {other}"
        return f"To train on it, {other}"

    def _remedies(self, drafter: Drafter, job: _Job) -> Iterator[str]:
        """The options under which this conversation keeps all its reasoning. Each is found by trying it."""
        template = drafter.template

        def works(variables: dict[str, bool], keep: bool) -> bool:
            try:
                drafts = job.run(self._new(template.with_variables(variables), keep))
            except InputError:
                return False
            return not _loses_reasoning(drafts)

        keeping = not self._keep and works({}, True)
        if keeping:
            yield _KEEP
        for switch in _switches(template):
            option = f"chat_template_kwargs={switch} to load_tokenizer (--chat-template-kwargs '{json.dumps(switch)}')"
            if works(switch, self._keep):
                yield option
            elif not (self._keep or keeping) and works(switch, True):
                yield f"{_KEEP} with {option}"


def _switches(template: Template) -> list[dict[str, bool]]:
    """The variables that may switch a template's thinking on."""
    names = [name for name in template.names if re.search("think|reason", name)]
    names.sort(key=lambda name: (name != "enable_thinking", name))
    return [{name: value} for name in names for value in (True, False)]


def _loses_reasoning(drafts: list[Draft]) -> bool:
    return any(loss.kind == "reasoning" for draft in drafts for loss in draft.losses)


def _quoted(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
