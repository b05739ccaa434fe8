"""Calling reward functions with the arguments that TRL gives them, and checking what they return."""

import copy
import dataclasses
import functools
import inspect
import json
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError, TrainingError, first_line
from jaxlora.inference.answers import Answer
from jaxlora.inference.episodes import observed
from jaxlora.inference.functions import arguments_of, calling, started
from jaxlora.rl import matching

ARGUMENTS = ["prompts", "completions", "completion_ids", "finish_reasons", "final_answers", "reasonings"]
ARGUMENTS += ["trainer_state", "log_metric", "log_extra", "turns"]
_LARGEST = float(np.finfo(np.float32).max)
_MOST_METRICS, _LONGEST_NAME = 100, 100
# The history's own columns. A reward's metric with one of these names gets "_metric" after it.
_TAKEN = {"step", "epoch", "loss", "grad_norm", "skipped", "learning_rate", "examples", "seconds", "tokens", "labels"}
_TAKEN |= {"reward", "reward_std", "flat_groups", "answer_length", "truncated", "entropy", "kl", "clipped"}
_TAKEN |= {"logprob_gap", "tokens_per_second", "sampling_seconds", "sync_seconds", "sync_share", "devices", "turns"}


class Answered(NamedTuple):
    """A prompt and the answers to it."""

    fields: Fields
    answers: list[Answer]
    observations: Sequence[str] = ()  # With an environment, what it added to the prompt for each answer.
    environments: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The parts of transformers' TrainerState that say how far a run is."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class Logs:
    """What rewards have passed to `log_metric` and `log_extra`."""

    BYTES = 2**16  # Room for `means` as JSON.

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[tuple[str, str], list[Any]] = {}
        self.rows: list[int] = []  # The groups that they scored.
        self.readers: set[str] = set()  # The rewards that have looked at `environments`.

    def log_metric(self, name: str, value: float) -> None:
        name = f"{name}_metric" if name in _TAKEN or str(name).startswith(("eval_", "tools/")) else str(name)
        if len(json.dumps(name)) > 6 * _LONGEST_NAME or len(self._metrics.keys() | {name}) > _MOST_METRICS:
            raise InputError(f"log_metric takes up to {_MOST_METRICS} names of up to {_LONGEST_NAME} characters")
        self._metrics.setdefault(name, []).append(float(value))

    def log_extra(self, reward: str, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault((reward, str(column)), []).extend(values)

    def means(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in sorted(self._metrics.items())}

    def extra(self, answer: int) -> dict[str, Any]:
        """Each column's value for one answer, as it will be read back from a file."""
        found = {column: values[answer] for (_, column), values in self._columns.items() if answer < len(values)}
        written = json.dumps(found, skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
        return json.loads(written, parse_constant=str)


class _Watched(list[Any]):
    """A list that says when it is read. What a reward makes of an environment cannot be asked again after a resume."""

    on_read: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:
        self.on_read()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.on_read()
        return super().__getitem__(index)


@dataclasses.dataclass(frozen=True)
class Calls:
    fields: Sequence[str]  # The names of all the records' other fields.
    state: TrainerState
    logs: Logs

    def all(self, functions: Mapping[str, Callable[..., Any]], groups: Sequence[Answered]) -> dict[str, list[float]]:
        """Each function's rewards, with NaN for None. The async ones run at the same time, after the others."""
        results: dict[str, Any] = {}
        try:
            for name, function in sorted(functions.items(), key=lambda each: inspect.iscoroutinefunction(each[1])):
                with self._blaming(name, function, groups):
                    results[name] = self._start(name, function, groups)
            for name, function in functions.items():
                with self._blaming(name, function, groups):
                    results[name] = _finished(results[name])
        finally:
            for each in results.values():
                if isinstance(each, Future):
                    each.cancel()
        return {name: checked(name, result, groups) for name, result in results.items()}

    @contextmanager
    def _blaming(self, name: str, function: Callable[..., Any], groups: Sequence[Answered]) -> Iterator[None]:
        with calling(f"the reward {name!r}"):
            try:
                yield
            except TrainingError:  # The function hung.
                raise
            except (Exception, SystemExit) as error:  # The user's function can raise anything.
                culprit = next((group for group in groups if self._fails(name, function, group)), None)
                where = f"the prompt {_quoted(culprit or groups[0])}" + ("" if culprit else ", or one after it")
                raise InputError(
                    f"The reward {name!r} raised {type(error).__name__} ({first_line(error)}) on {where}."
                ) from error

    def _fails(self, name: str, function: Callable[..., Any], group: Answered) -> bool:
        try:
            _finished(dataclasses.replace(self, logs=Logs())._start(name, function, [group]))
        except (Exception, SystemExit):
            return True
        return False

    def _start(self, name: str, function: Callable[..., Any], groups: Sequence[Answered]) -> Any:
        pairs = [(group.fields, answer) for group in groups for answer in group.answers]
        answers = [answer for _, answer in pairs]
        lists: dict[str, Any] = {
            "final_answers": [answer.text for answer in answers],
            "reasonings": [answer.reasoning for answer in answers],
            "turns": [answer.messages or _as_given([{}], answer) for answer in answers],
            **{field: [fields.others.get(field) for fields, _ in pairs] for field in self.fields},
            "prompts": [
                observed(x.fields.prompt, text) for x in groups for text in x.observations or [""] * len(x.answers)
            ],
            "completions": [_as_given(fields.prompt, answer) for fields, answer in pairs],
            "completion_ids": [answer.token_ids for answer in answers],
            "finish_reasons": [answer.finish_reason for answer in answers],
        }
        if matching.built_in(function) and answers[0].text is not None:
            lists["completions"] = lists["final_answers"] = [answer.text for answer in answers]
        others: dict[str, Any] = {
            "trainer_state": self.state,
            "log_metric": self.logs.log_metric,
            "log_extra": functools.partial(self.logs.log_extra, name),
        }
        if any(group.observations for group in groups):
            others["environments"] = _Watched(each for group in groups for each in group.environments)
            others["environments"].on_read = functools.partial(self.logs.readers.add, name)
        taken = arguments_of(f"The reward {name!r}", function, lists | others)
        # Copies, so that a function which changes its arguments cannot change the data.
        result = function(**{key: others[key] if key in others else copy.deepcopy(lists[key]) for key in taken})
        return started(result) if inspect.isawaitable(result) else result


def _finished(result: Any) -> Any:
    if isinstance(result, Future):
        try:
            result = result.result()
        except BaseException:
            result.cancel()
            raise
    return list(result) if isinstance(result, Iterator) else result


def _as_given(prompt: Any, answer: Answer) -> Any:
    """As in TRL, the answer to a conversation is a list of messages."""
    if answer.text is None:
        return answer.token_ids
    written, reasoning = answer.written or answer.text, answer.reasoning
    if not (isinstance(prompt, list) and isinstance(prompt[0], dict)):
        return written
    if answer.messages is not None:
        return answer.messages
    return [{"role": "assistant", "content": written} | ({} if reasoning is None else {"reasoning_content": reasoning})]


def checked(name: str, result: Any, groups: Sequence[Answered]) -> list[float]:
    owners = [group for group in groups for _ in group.answers]
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(owners):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{result!r:.60}"
        raise InputError(
            f"The reward {name!r} returned {found} for {len(owners)} answers, the first of them to the prompt "
            f"{_quoted(groups[0])}. Return a list with a number or None for each."
        )
    values = [each.item() if getattr(each, "shape", None) == () else each for each in values]
    for value, owner in zip(values, owners, strict=True):
        if value is not None and not (isinstance(value, numbers.Real) and abs(value) <= _LARGEST):  # type: ignore[operator]
            raise InputError(
                f"The reward {name!r} returned {value!r:.60} for an answer to the prompt {_quoted(owner)}. "
                "Return a finite number, or None if it does not apply."
            )
    return [math.nan if value is None else float(value) for value in values]


def _quoted(group: Answered) -> str:
    text = matching.text_of(group.fields.prompt)
    return repr(text if len(text) <= 120 else f"{text[:117]}...")
