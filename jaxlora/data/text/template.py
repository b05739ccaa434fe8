"""Chat templates, rendered as transformers renders them, in a sandbox that also bounds their work."""

import contextlib
import copy
import datetime
import functools
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import LoopContext

from jaxlora.data.images.marks import SLOT, as_parts, expanded, marked, replaced
from jaxlora.data.limits import TEMPLATE_CHARACTERS, TEMPLATE_SECONDS, TEMPLATE_STEPS
from jaxlora.data.read.values import describe, from_json
from jaxlora.data.text import reasoning
from jaxlora.data.text.reasoning import PAIRS, THINK, Markup, shared_header
from jaxlora.errors import InputError

Message = dict[str, Any]

# Needs no token that a base model lacks, and ends each answer with the model's own EOS.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
OPEN, CLOSE = "\ufdd0", "\ufdd1"  # Unicode noncharacters, set aside for marks like these.
_RESERVED = ("messages", "tools", "add_generation_prompt", "_open", "_close")
_QUESTION, _THOUGHT, _ANSWER = "97531", "75319", "86420"  # For made-up conversations.
TODAY = datetime.datetime(2024, 7, 26)  # Llama 3's own default. The real date would change the tokens overnight.


class SetupFault(InputError):
    """The template or the tokenizer is at fault, so skipping the record would not help."""


class _Meter(threading.local):
    steps = 0
    deadline = 0.0


_meter = _Meter()


def _spend(steps: int) -> None:
    _meter.steps += steps
    if _meter.steps > TEMPLATE_STEPS or time.thread_time() > _meter.deadline:
        raise jinja2.sandbox.SecurityError("it loops without end, or for far too long")


def _metered(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


def _check_size(size: float) -> None:
    if size > TEMPLATE_CHARACTERS:
        raise jinja2.sandbox.SecurityError(f"it builds a value of more than {TEMPLATE_CHARACTERS:,} characters")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_arguments(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, int):
            _check_size(value)  # A width, as in center(n).
        _bounded(value)


def _checking(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_arguments((*args, *kwargs.values()))
        return function(*args, **kwargs)

    return checked


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template's author marks the text to train on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (nodes.Output([nodes.Name(name, "load")]) for name in ("_open", "_close"))
        return nodes.Scope([before, *body, after]).set_lineno(line)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _check_size(abs(right) * int(left).bit_length() * 1000)
        elif isinstance(left, int) and isinstance(right, int):
            _check_size((left.bit_length() + right.bit_length()) * 1000)
        elif isinstance(left, Sized) or isinstance(right, Sized):
            _check_size(len(left) * right if isinstance(left, Sized) else left * len(right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(5)
        _check_arguments((*args, *kwargs.values()))
        if isinstance(function, LoopContext):
            args = tuple(map(_metered, args))
        return super().call(context, function, *args, **kwargs)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches outside the sandbox, for {attribute!r}")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    sandbox.filters.update(tojson=_to_json, _metered=_metered, _bounded=_bounded)
    for name in ("center", "indent", "batch", "tojson"):
        sandbox.filters[name] = _checking(sandbox.filters[name])
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: TODAY.strftime(format))
    del sandbox.globals["lipsum"]
    return sandbox


def read_variables(value: Any, field: str) -> dict[str, Any]:
    """chat_template_kwargs, from an object or from JSON text."""
    variables = from_json(value, field)
    if not isinstance(variables, dict) or not all(isinstance(name, str) for name in variables):
        raise InputError(f'{field} must be an object such as {{"enable_thinking": false}}, not {describe(variables)}.')
    if taken := sorted(variables.keys() & _RESERVED):
        raise InputError(f"{field} sets {taken[0]!r}, which comes from the record's own fields. Remove it.")
    return variables


class Template:
    """A compiled chat template. `variables` are the special tokens, such as `bos_token`, and the user's own."""

    def __init__(self, source: str, variables: Mapping[str, Any], origin: str) -> None:
        self.source, self.origin = source, origin
        sandbox = _environment()
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_metered", [], [], None, None, lineno=loop.lineno)
            for assignment in list(tree.find_all(nodes.Assign)):
                assignment.node = nodes.Filter(
                    assignment.node, "_bounded", [], [], None, None, lineno=assignment.lineno
                )
            self.names = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.marks_answers = "_open" in self.names
            tree.set_environment(sandbox)
            self._compiled = sandbox.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f", line {error.lineno}," if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise SetupFault(f"The chat template from {origin}{line} is not valid Jinja: {error}") from error
        self._compiled.globals = {}  # They are among the variables, and Jinja would list them again at each render.
        self._variables = {**sandbox.globals, "documents": None, **variables}
        self._takes_images: dict[str, bool] = {}  # By the placeholder that it should write for one.

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        if not variables:
            return self
        other = copy.copy(self)
        other._variables = self._variables | dict(variables)
        for name in ("reasoning_field", "markup", "header", "needs_parts"):
            vars(other).pop(name, None)
        return other

    @functools.cached_property
    def reasoning_field(self) -> str | None:
        """The key of a message from which this template writes reasoning, if there is one."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        for answer in ({"content": "."}, {"content": "", "tool_calls": [call]}):  # Some write it only before a call.
            for name in reasoning.FIELDS:
                probe: list[Message] = [
                    {"role": "user", "content": "?"},
                    {"role": "assistant", name: "86420", **answer},
                ]
                with contextlib.suppress(InputError):
                    if "86420" in self.render(probe):
                        return name
        return None

    @functools.cached_property
    def markup(self) -> Markup:
        """How it marks reasoning. One that knows of none is taken to use <think> tags."""
        answer = {"role": "assistant", "content": _ANSWER}
        written = self._after_question(answer | {self.reasoning_field or reasoning.REASONING: _THOUGHT})
        before, _, rest = written.partition(_THOUGHT)
        closing, is_written, _ = rest.partition(_ANSWER)
        known = next((each for each in PAIRS if each.end in (closing if is_written else self.source)), None)
        if not (is_written and closing.strip()):
            return known or THINK
        if known:
            return Markup(known.start + before[len(before.rstrip()) :], closing)
        plain = self._after_question(answer).partition(_ANSWER)[0]
        size = len(shared_header([before, plain, self._after_question()]))
        return Markup(before[size:], closing, plain[size:]) if before[size:].strip() else THINK

    @functools.cached_property
    def header(self) -> str:
        """What it writes between a question and the answer that is to be generated, short of any reasoning tags."""
        text = self._after_question()
        return text.removesuffix(self.markup.tags_before(text))

    def _after_question(self, *answer: Message) -> str:
        with contextlib.suppress(InputError):
            messages = [{"role": "user", "content": _QUESTION}, *answer]
            return self.render(messages, prompt=not answer).partition(_QUESTION)[2]
        return ""

    def adapted(self, messages: list[Message]) -> list[Message]:
        """The messages with their reasoning under the name that this template reads."""
        if not any(reasoning.REASONING in message for message in messages):
            return messages
        # A template that showed none of the names may yet read one in some other conversation, so it gets them all.
        names = [self.reasoning_field] if self.reasoning_field else reasoning.FIELDS
        return [reasoning.renamed(message, names) for message in messages]

    def render(
        self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False, marks: bool = False
    ) -> str:
        """The conversation's text. `prompt` adds the next answer's header; `marks` shows `generation` blocks."""
        pictures = marked([message.get("content") for message in messages])
        if pictures and not self._writes_images(pictures[0].processor.placeholder):
            messages = [
                message | {"content": replaced(message["content"], lambda each: each.processor.written)}
                for message in messages
            ]
        if pictures or self.needs_parts:
            messages = [as_parts(each) if self.needs_parts or SLOT in each["content"] else each for each in messages]
        text = self._render(messages, tools, prompt, marks)
        return expanded(text, pictures) if pictures else text

    @functools.cached_property
    def needs_parts(self) -> bool:
        """Whether it writes a message's text only if that is in a list of parts."""
        return _QUESTION not in self._probe(_QUESTION) and _QUESTION in self._probe(
            [{"type": "text", "text": _QUESTION}]
        )

    def _writes_images(self, placeholder: str) -> bool:
        if placeholder not in self._takes_images:
            written = self._probe([{"type": "image"}, {"type": "text", "text": _QUESTION}])
            self._takes_images[placeholder] = placeholder in written
        return self._takes_images[placeholder]

    def _probe(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}], None, False, False)
        except SetupFault:
            raise
        except InputError:
            return ""

    def _render(self, messages: Sequence[Message], tools: Any, prompt: bool, marks: bool) -> str:
        values = self._variables | {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        if marks:
            values |= {"_open": OPEN, "_close": CLOSE}
        _meter.steps, _meter.deadline = 0, time.thread_time() + TEMPLATE_SECONDS
        parts, size = [], 0
        try:
            for part in self._compiled.root_render_func(self._compiled.new_context(values, shared=True)):
                parts.append(part)
                size += len(part)
                _check_size(size)
        except (jinja2.sandbox.SecurityError, RecursionError, OverflowError, MemoryError) as error:
            raise SetupFault(
                f"The chat template from {self.origin} was stopped: {error}. Pass another chat_template."
            ) from error
        except Exception as error:  # A template can raise whatever Python can.
            raise InputError(f"The chat template refuses this conversation: {error}") from error
        return "".join(parts)
