"""The ids that go between two sampled turns: a tool's results or a user's reply, and the next turn's header.

They are cut out of a short made-up conversation. So the turns that were sampled are never written again, and it does
not matter if the template would write them otherwise.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlora.data import Tokenizer
from jaxlora.data.text.reasoning import shared_header
from jaxlora.data.text.template import Message, SetupFault
from jaxlora.data.text.tool_calls import tool_name
from jaxlora.errors import InputError
from jaxlora.inference.tools.parsing import SYNTAXES, Call, Syntax

_QUESTION, _ANSWER, _RESULT = "97531", "8642097", "7531986"
_CUT = "\ufdd2"  # A noncharacter. The text on either side of it is tokenised apart.
_CUTS = re.compile(r"\ufdd2|\\ufdd2")  # A template may write a result as JSON.
_NO_CHARACTERS = re.compile("[\ud800-\udfff\ufdd0-\ufdef]")  # Halves of pairs, and what jaxlora marks text with.
_ANOTHER_TEMPLATE = "Use a model that was made for tools, or pass such a template as chat_template (--chat-template)."


class Joiner:
    """How one chat template, with these tools and variables, goes from a turn of the model to the next."""

    def __init__(self, tokenizer: Tokenizer, schemas: Sequence[Any], variables: Mapping[str, Any]) -> None:
        self.tokenizer, self.schemas, self.variables = tokenizer, list(schemas) or None, variables
        self.template = tokenizer.template(self.schemas).with_variables(variables)
        self._control, self._starts = _control_tokens(tokenizer)
        self.syntax: Syntax | None = None
        self.call_end: int | None = None  # The token that ends a turn of calls.
        if schemas:
            self._study_calls(tool_name(schemas[0]))

    def _study_calls(self, name: str) -> None:
        subject, calls = f"The chat template from {self.template.origin}", _calling([name])
        try:
            asked, written = self._render(), self._render(calls, prompt=False)
            answered = self._render(calls, *_results([(name, _RESULT)]))
        except SetupFault:
            raise
        except InputError as error:
            raise InputError(f"{subject} takes no tool calls. {error}. {_ANOTHER_TEMPLATE}") from error
        if _ANSWER not in written or _RESULT not in answered:
            raise InputError(f"{subject} leaves out tool calls or their results. {_ANOTHER_TEMPLATE}")
        # Some templates open the results with the token at which the model stops.
        tails = [text.rpartition(_ANSWER)[2].partition(_RESULT)[0] for text in (written, answered)]
        marks: Any = [list(map(self.tokenizer.token_id, self._control.findall(tail))) for tail in tails]
        ends = [each for each in marks[1] if each in self.tokenizer.stop_ids] or marks[0][-1:]
        turn = written.partition(_QUESTION)[2]
        if ends:
            self.call_end = ends[0]
            turn = turn.removesuffix(tails[0]) + tails[0].partition(self.tokenizer.token_text(ends[0]))[0]
        turn = turn.removeprefix(shared_header([turn, asked.partition(_QUESTION)[2]]))
        expected, schemas = [Call(name, {"x": _ANSWER})], {name: {"x": {"type": "string"}}}
        self.syntax = next((each for each in SYNTAXES if each(turn, turn, schemas)[1] == expected), None)
        if self.syntax is None or self.call_end is None:
            raise InputError(
                f"{subject} writes a tool call as {turn.strip()[-200:]!r}, which jaxlora cannot read. It reads those "
                "of Qwen 2.5 to 3.5, Llama 3, Gemma 4 and gpt-oss. Pass such a template as chat_template "
                "(--chat-template), and teach the model its format with SFT first."
            )

    def after_calls(self, results: Sequence[tuple[str, str]], stop: int) -> list[int]:
        """The ids that follow a turn of calls which ended in `stop`, given each call's name and result."""
        assert self.call_end is not None
        results = [(re.sub(r"[^\w.-]", "", name)[:64] or "unknown", self.as_text(text)) for name, text in results]
        names, end = [name for name, _ in results], self.tokenizer.token_text(self.call_end)
        try:
            text = self._render(_calling(names), *_results(results))
        except InputError:  # It writes only one call a turn.
            text = self._render(_calling(names[:1]), *_results(results))
        rest = text.partition(_ANSWER)[2].partition(end)[2]
        # Where that token also opens the results, they need it after any other stop token too.
        is_opening = stop != self.call_end and rest[:1].strip() and not self._control.match(rest)
        return self._encode(end + rest)[0 if is_opening else 1 :]

    def after_answer(self, reply: str) -> list[int]:
        """The ids that follow a turn to which the user replies."""
        answer, question = {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": self.as_text(reply)}
        rest = self._render(answer, question).partition(_ANSWER)[2]
        if (end := self._control.match(rest.lstrip())) is None:
            raise InputError(
                f"The chat template from {self.template.origin} does not end an answer with a token of its own, which "
                "several turns need. Make its ending a token with add_tokens (--add-token), or use {{ eos_token }}."
            )
        return self._encode(rest[rest.index(end[0]) :])[1:]

    def as_text(self, text: str, cut: str = _CUT) -> str:
        """`text` with a `cut` inside each control token, which is then read as plain characters."""
        return self._starts.sub(lambda first: first[0] + cut, _NO_CHARACTERS.sub("\ufffd", text))

    def _render(self, *messages: Message, prompt: bool = True) -> str:
        return self.template.render([{"role": "user", "content": _QUESTION}, *messages], self.schemas, prompt=prompt)

    def _encode(self, text: str) -> list[int]:
        return [each for part in _CUTS.split(text) for each in self.tokenizer.encode(part, add_special_tokens=False)]


@functools.lru_cache(4)
def _control_tokens(tokenizer: Tokenizer) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for such a token, and for the first character of one. Tags such as <tool_call> are often not special."""
    texts = {each: tokenizer.token_text(each) for each in tokenizer.whole_ids}
    chosen = [
        text for each, text in texts.items() if each in tokenizer.special_ids or re.fullmatch(r"[<\[].+[>\]]", text)
    ]
    pattern = "|".join(map(re.escape, sorted(chosen, key=len, reverse=True))) or "(?!)"
    return re.compile(pattern), re.compile(f"(?={pattern}).", re.DOTALL)


def _calling(names: Sequence[str]) -> Message:
    calls = [{"name": name, "arguments": {"x": _ANSWER}} for name in names]
    listed = [{"id": f"{number:09}", "type": "function", "function": call} for number, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _results(results: Sequence[tuple[str, str]]) -> list[Message]:
    return [
        {"role": "tool", "name": name, "content": text, "tool_call_id": f"{number:09}"}
        for number, (name, text) in enumerate(results)
    ]
