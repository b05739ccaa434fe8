"""One answer of several turns: what the model draws, and what tools or an environment say in between."""

import asyncio
import collections
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlora.errors import first_line
from jaxlora.inference.answers import Answer, Transcript, answer_text
from jaxlora.inference.functions import arguments_of
from jaxlora.inference.tools.joining import Joiner
from jaxlora.inference.tools.parsing import Call
from jaxlora.inference.tools.running import Runner, attempt
from jaxlora.inference.tools.toolbox import EnvironmentFault, Kit, Toolbox, made

FAILURES = ("malformed", "unknown", "errors", "timeouts", "overlong")
Message = dict[str, Any]
Reply = dict[str, Any]  # JSON values: "ids", "messages", the "failures", and the "finish_reason" if the episode ends.


@dataclasses.dataclass
class Exchange:
    """What has happened in an episode."""

    prompt: list[int]
    observation: str = ""  # What the environment's `reset` added to the prompt's last message.
    tokens: list[int] = dataclasses.field(default_factory=list)  # After the prompt.
    sampled: list[bool] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # Of the sampled tokens, in a rollout.
    entropy: float = 0.0  # The sum over the draws.
    messages: list[Message] = dataclasses.field(default_factory=list)
    calls: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)  # One of `FAILURES` for each call that failed.
    finish_reason: str | None = None
    environment: Any = None  # The object itself, which is in no JSON.

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "environment"}

    def counts(self) -> list[int]:
        """The model's turns, its calls, and those that failed in each way."""
        turns = sum(each["role"] == "assistant" for each in self.messages)
        return [turns, self.calls, *map(self.failures.count, FAILURES)]

    def answer(self) -> Answer:
        last = next((each for each in self.messages[::-1] if each["role"] == "assistant"), {"content": ""})
        text, reasoning = last["content"], last.get("reasoning_content")
        return Answer(text, self.finish_reason or "length", self.tokens, reasoning, text, messages=self.messages)


def spelt_message(message: Mapping[str, Any]) -> str:
    """A turn or a result for people to read, with each call as Python would write it."""
    calls = [each["function"] for each in message.get("tool_calls", ())]
    spelt = [f"{x['name']}({', '.join(f'{key}={value!r}' for key, value in x['arguments'].items())})" for x in calls]
    return f"{message['role']}: {' '.join(filter(None, [message['content'], *spelt]))}"


def observed(prompt: Any, observation: str) -> Any:
    """A prompt, as text, as messages or as a record, with an observation at its end."""
    if observation and isinstance(prompt, Mapping):
        key = next((key for key in ("prompt", "messages", "question") if key in prompt), "question")
        return {**prompt, key: observed(prompt.get(key, ""), observation)}
    if not observation or isinstance(prompt, str):
        return prompt + observation if observation else prompt
    last = prompt[-1]["content"]
    added = observation if isinstance(last, str) else [{"type": "text", "text": observation}]
    return [*prompt[:-1], {**prompt[-1], "content": last + added}]


def prompt_ids(joiner: Joiner, messages: Any, observation: str, tools: Any = None) -> list[int]:
    """With the joiner's tools, or else these.

    A space of no width keeps a control token as text in the observation, and in the results of a chat's earlier calls.
    """

    def guarded(value: Any, is_result: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {key: guarded(each, is_result or value.get("role") == "tool") for key, each in value.items()}
        if isinstance(value, list):
            return [guarded(each, is_result) for each in value]
        return joiner.as_text(value, "\u200b") if is_result and isinstance(value, str) else value

    messages, tools = observed(guarded(messages), guarded(observation, True)), joiner.schemas or tools
    return joiner.tokenizer.encode_prompt(messages, tools=tools, chat_template_kwargs=joiner.variables)


@dataclasses.dataclass
class Episode:
    """Only the thread that decodes it changes its `exchange`. The coroutines only return values."""

    number: int  # With the seed, it decides the draws.
    toolbox: Toolbox
    kit: Kit
    joiner: Joiner
    environment: Any = None
    is_spoilt: bool = False  # Whether a call that timed out may still be using the environment.

    async def reset(self, runner: Runner, record: Mapping[str, Any], seed: int) -> str:
        """Start the environment, and give its observation."""
        if self.environment is None:
            return ""
        reset, subject = self.environment.reset, f"{self.kit.kind.__name__}.reset"
        if None not in self.toolbox.kits:  # As in TRL, a field that only chooses the environment is not passed on.
            record = {name: value for name, value in record.items() if name != "environment"}
        record = {"seed": seed, **record} if "seed" in inspect.signature(reset).parameters else record
        arguments = {name: copy.deepcopy(record[name]) for name in arguments_of(subject, reset, record)}
        return await self._ask(runner, subject, functools.partial(reset, **arguments)) or ""

    def begin(self, observation: str, first: Transcript) -> None:
        """`first` is for the first turn. Its limit is that on all the tokens after the prompt, sampled or not."""
        self.exchange = Exchange(list(first.prompt), observation, environment=self.environment)
        self._turn, self._limit, self._turns = first, first.max_new_tokens, 0
        self._calls: list[Call] = []

    @property
    def ids(self) -> list[int]:
        return self.exchange.prompt + self.exchange.tokens

    @property
    def room(self) -> int:
        return self._limit - len(self.exchange.tokens)

    def add(self, tokens: list[int], scores: Sequence[Any], *, stops: bool) -> bool:
        """Take sampled tokens, of which the last may be one that `stops`. Returns whether the turn needs a reply."""
        own, turn, before = self.exchange, self._turn, len(self._turn.tokens)
        turn.add(tokens[: len(tokens) - stops])
        count = len(turn.tokens) - before if turn.stopped else len(tokens)  # By a stop string.
        own.tokens += tokens[:count]
        own.sampled += [True] * count
        for logprob, entropy in list(zip(*scores, strict=True))[:count]:  # One by one, however the turn came in pieces.
            own.logprobs.append(float(logprob))
            own.entropy += float(entropy)
        if not (stops or turn.stopped) and self.room:
            return False
        is_whole, self._turns = stops and not turn.stopped, self._turns + 1
        turn.max_new_tokens = len(turn.tokens) + is_whole
        own.messages.append(self._read(turn, is_whole=is_whole))
        if self._calls and self._turns == self.toolbox.max_turns:
            own.finish_reason = "tool_calls"
        elif not (self._calls or (is_whole and hasattr(self.kit.kind, "get_reply"))):
            own.finish_reason = turn.finish_reason
        return own.finish_reason is None

    def _read(self, turn: Transcript, *, is_whole: bool) -> Message:
        """The turn as a message. Calls in its reasoning are not made, nor are those of a turn that was cut off."""
        answer, joiner, self._calls = turn.answer(), self.joiner, []
        message: Message = {"role": "assistant", "content": answer.text}
        if is_whole and joiner.syntax:
            whole = answer_text(joiner.tokenizer, turn.prompt, turn.tokens, frozenset())
            schemas = {x["function"]["name"]: x["function"]["parameters"]["properties"] for x in self.kit.schemas}
            words, self._calls = joiner.syntax(whole, turn.unhidden_text(), schemas)
            if calls := [{"name": x.name, "arguments": x.arguments} for x in self._calls if x.fault is None]:
                message["content"] = joiner.tokenizer.control_tokens.sub("", words).strip()
                message["tool_calls"] = [{"type": "function", "function": each} for each in calls]
        return message | ({"reasoning_content": answer.reasoning} if answer.reasoning else {})

    async def reply(self, runner: Runner) -> Reply:
        """What follows the turn that has just ended."""
        if self._calls:
            return await self._results(runner)
        get_reply = functools.partial(self.environment.get_reply, self.exchange.messages[-1]["content"])
        text = await self._ask(runner, f"{self.kit.kind.__name__}.get_reply", get_reply)
        if text is None or self._turns == self.toolbox.max_turns:
            return {"finish_reason": "stop"}
        if len(ids := self.joiner.after_answer(text)) >= self.room:
            return {"finish_reason": "length"}
        return {"ids": ids, "messages": [{"role": "user", "content": text}]}

    def take(self, reply: Reply) -> list[int]:
        """Returns the ids that the model is to read before its next turn. If there are none, the episode has ended."""
        own, ids = self.exchange, reply.get("ids", [])
        own.tokens += ids
        own.sampled += [False] * len(ids)
        own.messages += reply.get("messages", [])
        own.calls, own.failures = own.calls + len(self._calls), own.failures + reply.get("failures", [])
        own.finish_reason = reply.get("finish_reason")
        self._turn = dataclasses.replace(self._turn, prompt=self.ids, tokens=[])
        return ids

    async def _ask(self, runner: Runner, subject: str, function: Callable[[], Any]) -> str | None:
        """A fault in the environment's own methods is not the model's, so it ends the run."""
        value, error, _ = await runner.call(subject, function, None)
        if error is not None:
            raise EnvironmentFault(f"{subject} raised {type(error).__name__} ({first_line(error)}).") from error
        if not isinstance(value := _from_parts(subject, value), str | None):
            raise EnvironmentFault(f"{subject} returned {value!r:.60}. Return text, or None.")
        return value

    async def _results(self, runner: Runner) -> Reply:
        in_order = asyncio.Lock()
        outcomes = await asyncio.gather(*(self._result(runner, call, in_order) for call in self._calls))
        names, texts, stop = [call.name for call in self._calls], [text for text, _ in outcomes], self.ids[-1]

        def written(most: int) -> tuple[list[str], list[int]]:
            cut = [text if len(text) <= most else _cut(text, most) for text in texts]
            return cut, self.joiner.after_calls(list(zip(names, cut, strict=True)), stop)

        most = min(max(map(len, texts)), 32 * self.room)  # No text has longer tokens on average.
        shown, ids = written(most)
        if len(ids) >= self.room or shown != texts:  # Then results get half of the room, if anything can be said in it.
            while most and 2 * len(ids) > self.room:
                shown, ids = written(most := min(most * self.room // (2 * len(ids)), most * 9 // 10))
        fits = len(ids) < self.room
        triples = zip(outcomes, shown, strict=True)
        failures = [kind or "overlong" for (text, kind), own in triples if kind or own != text or not fits]
        if not fits:
            return {"failures": failures, "finish_reason": "length"}
        messages = [{"role": "tool", "name": name, "content": text} for name, text in zip(names, shown, strict=True)]
        return {"ids": ids, "messages": messages, "failures": failures}

    async def _result(self, runner: Runner, call: Call, in_order: asyncio.Lock) -> tuple[str, str | None]:
        """The text that the model reads, and any kind of failure. Errors are written as TRL writes them."""
        name, seconds = call.name, self.toolbox.timeout
        if call.fault:
            return _error(f"The call is malformed: {call.fault}."), "malformed"
        function = getattr(self.environment, name) if name in self.kit.methods else self.toolbox.functions.get(name)
        if function is None:
            return _error(f"Tool {name[:64]} not found."), "unknown"
        work = functools.partial(function, **copy.deepcopy(call.arguments))
        # An environment's methods share its state, which must not depend on which of them ends first.
        is_free = inspect.iscoroutinefunction(function) and name not in self.kit.methods
        async with asyncio.Lock() if is_free else in_order:
            value, error, timed_out = await runner.call(f"the tool {name!r}", work, seconds)
        if timed_out:
            self.is_spoilt = True
            return _error(f"Tool {name} took more than {seconds:g} seconds."), "timeouts"
        if error is None:  # Even str can fail, as it does for 10**5000.
            text, error, _ = attempt(functools.partial(str, _from_parts(f"The tool {name!r}", value)))
        return (text, None) if error is None else (_error(str(error) or type(error).__name__), "errors")


def reset_all(
    episodes: Sequence[Episode], records: Sequence[Mapping[str, Any]], seeds: Sequence[int], runner: Runner
) -> list[str]:
    """Give each episode an environment of its own, start it with its record, and return the observations."""
    used = collections.Counter[int]()
    for each in episodes:
        if (kit := each.kit).make:
            if used[id(kit)] == len(kit.pool):
                kit.pool.append(made(kit.make))
            each.environment = kit.pool[used[id(kit)]]
            used[id(kit)] += 1
    if len({id(each.environment) for each in episodes if each.kit.make}) < used.total():
        raise EnvironmentFault(
            "The environment's factory gave the same object twice, so answers would share its state. Make a new one."
        )
    return runner.finish(map(Episode.reset, episodes, [runner] * len(episodes), records, seeds))


def _error(text: str) -> str:
    return str({"error": text})


def _cut(text: str, most: int) -> str:
    return f"{text[:most]}... [too long]"


def _from_parts(subject: str, value: Any) -> Any:
    """The text of a list of content parts. Any other value is left as it is."""
    kinds = [each.get("type") if isinstance(each, dict) else None for each in value] if isinstance(value, list) else []
    if "image" in kinds:
        raise EnvironmentFault(f"{subject} returned an image, and only text can go between turns. Return text.")
    is_text = kinds and all(kind == "text" for kind in kinds) and all("text" in each for each in value)
    return "".join(str(each["text"]) for each in value) if is_text else value
