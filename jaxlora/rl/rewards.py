"""Scoring answers with functions, reward adapters and value functions, alone or as a weighted sum."""

import asyncio
import copy
import dataclasses
import inspect
import math
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.data.load import answers_as_inputs
from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError, TrainingError, check_number, first_line, suggest
from jaxlora.inference import scoring
from jaxlora.inference.answers import Answer
from jaxlora.inference.checks import check_scores
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import check_fits
from jaxlora.lora.folders import load_adapter
from jaxlora.models.model import Model
from jaxlora.rl import matching
from jaxlora.rl.functions import arguments_of, calling, function_in_file, names_a_function

_LARGEST = float(np.finfo(np.float32).max)
_ARGUMENTS = ("prompts", "completions", "completion_ids", "finish_reasons", "trainer_state")


class Term(NamedTuple):
    """One reward of the sum."""

    name: str
    judge: Any  # A function, an adapter or a value function.
    weight: float

    @property
    def uses_model(self) -> bool:
        return isinstance(self.judge, Adapter) or hasattr(self.judge, "score_many")


class Answered(NamedTuple):
    """A prompt and the answers to it."""

    fields: Fields
    answers: list[Answer]


def read_rewards(model: Model, given: Any, fields: Iterable[str] = ()) -> tuple[Term, ...]:
    """Rewards as users give them, checked against the model and the names of the records' `fields`."""
    if isinstance(given, Mapping):
        named: Any = given.items()
    else:
        is_list = isinstance(given, list | tuple) and not _is_weighted(given)
        named = [(None, each) for each in (given if is_list else [given])]
    terms: dict[str, Term] = {}
    for name, each in named:
        each, weight = each if _is_weighted(each) else (each, 1)
        judge = _judge(model, each)
        name = name or _name_of(each if names_a_function(each) else judge)
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"A reward has the name {name!r}; use letters, digits, '_', '-' and '.'.")
        name = name if name not in terms else f"{name}_{len(terms) + 1}"
        check_number(f"The weight of the reward {name!r}", weight)
        terms[name] = Term(name, judge, float(weight))
        _check(model, terms[name], list(fields))
    if not any(term.weight for term in terms.values()):
        raise InputError(
            "There is no reward to learn from. Give one, as in GRPO(reward=function) (--reward FILE.py:FUNCTION), "
            "with a weight other than 0."
        )
    return tuple(terms.values())


def _is_weighted(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], numbers.Real)


def _judge(model: Model, given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    if given in matching.BUILT_IN:
        return matching.BUILT_IN[str(given)]
    if names_a_function(given):
        return function_in_file(str(given), "reward")
    if str(given).endswith(".py") or not ("/" in str(given) or Path(given).expanduser().exists()):
        raise InputError(
            f"The reward {str(given)!r} is unknown.{suggest(str(given), matching.BUILT_IN)} "
            f"Give {', '.join(matching.BUILT_IN)}, FILE.py:FUNCTION, or the folder of a reward adapter."
        )
    return load_adapter(given, model)


def _name_of(judge: Any) -> str:
    if isinstance(judge, str):
        return judge.rpartition(":")[2]
    if hasattr(judge, "score_many"):
        return "value"
    function = getattr(judge, "func", judge)  # As of a partial.
    return re.sub(r"[^\w.-]", "", getattr(function, "__name__", type(judge).__name__.lower()))


def _check(model: Model, term: Term, fields: list[str]) -> None:
    """Refused now, not after all the answers have been drawn."""
    judge = term.judge
    if hasattr(judge, "score_many"):
        if hasattr(judge, "is_ready") and not judge.is_ready():
            raise InputError(
                "The value function has too little feedback to rank answers. Train it on a few more first."
            )
        judge.score_many(np.zeros((1, model.config.hidden_size), np.float32))
    elif not callable(judge):
        check_scores(judge)
        check_fits(model, judge)
    elif judge in matching.BUILT_IN.values():
        matching.reference_fields(fields)
    else:
        arguments_of(f"The reward {term.name!r}", judge, [*_ARGUMENTS, *fields])


@dataclasses.dataclass(frozen=True)
class Rewards:
    terms: tuple[Term, ...]
    model: Model
    tokenizer: Tokenizer | None
    fields: tuple[str, ...] = ()  # The names of all the records' other fields.
    pooling: str | None = None  # For a value function, in place of its own.
    in_a_run: bool = False  # Then models read rows of one length, so that no later step compiles.

    def of(self, groups: Sequence[Answered], step: int = 0, *, only_models: bool = False) -> np.ndarray:
        """[answers, terms] in float32, with NaN where a function gave None or was left out."""
        count = sum(len(group.answers) for group in groups)
        found = np.full((count, len(self.terms)), np.nan, np.float32)
        # Models go first, since with a sharded base all processes take part, and a function may raise in one.
        for column, term in sorted(zip(found.T, self.terms, strict=True), key=lambda each: not each[1].uses_model):
            if term.uses_model or not only_models:
                values = self._with_model(term, groups) if term.uses_model else self._called(term, groups, step)
                column[:] = _checked(term, values, groups)
        return found

    def total(self, each: np.ndarray) -> np.ndarray:
        """The weighted sum of the terms. It is NaN for an answer that none with a weight has scored."""
        weights = np.array([term.weight for term in self.terms], np.float32)
        return np.where(np.isnan(each[..., weights != 0]).all(-1), np.nan, np.nansum(each * weights, -1))

    def _with_model(self, term: Term, groups: Sequence[Answered]) -> np.ndarray:
        if self.tokenizer is None or not all(group.fields.context for group in groups):
            raise InputError(f"The reward {term.name!r} reads text, so it needs prompts that are not token ids.")
        records = [group.fields.context | {"completion": each.text} for group in groups for each in group.answers]
        data = answers_as_inputs(records, self.tokenizer)
        read = scoring.read_steadily if self.in_a_run else scoring.read_packed
        if isinstance(term.judge, Adapter):
            return read(self.model, term.judge, data, scoring.read_scores)
        pooling = self.pooling or getattr(term.judge, "embed_pooling", None) or "mean"
        return term.judge.score_many(read(self.model, None, data, scoring.POOLS[pooling]))

    def _called(self, term: Term, groups: Sequence[Answered], step: int) -> Any:
        try:
            with calling(f"the reward {term.name!r}"):
                return self._call(term, groups, step)
        except TrainingError:  # The function hung.
            raise
        except Exception as error:  # The user's function can raise anything.
            culprit = next((group for group in groups if self._fails(term, group, step)), None)
            where = f"the prompt {_quoted(culprit)}" if culprit else f"the prompts that start with {_quoted(groups[0])}"
            raise InputError(
                f"The reward {term.name!r} raised {type(error).__name__} ({first_line(error)}) on {where}."
            ) from error

    def _fails(self, term: Term, group: Answered, step: int) -> bool:
        try:
            self._call(term, [group], step)
        except Exception:
            return True
        return False

    def _call(self, term: Term, groups: Sequence[Answered], step: int) -> Any:
        pairs = [(group.fields, answer) for group in groups for answer in group.answers]
        arguments: dict[str, Any] = {name: [fields.others.get(name) for fields, _ in pairs] for name in self.fields}
        arguments |= {
            "prompts": [fields.prompt for fields, _ in pairs],
            "completions": [_as_given(fields.prompt, answer) for fields, answer in pairs],
            "completion_ids": [answer.token_ids for _, answer in pairs],
            "finish_reasons": [answer.finish_reason for _, answer in pairs],
            "trainer_state": types.SimpleNamespace(global_step=step),
        }
        # Copies, so that a function which changes its arguments cannot change the data.
        taken = arguments_of(f"The reward {term.name!r}", term.judge, arguments)
        result = term.judge(**{name: copy.deepcopy(arguments[name]) for name in taken})
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
                return thread.submit(asyncio.run, result).result()
        return result


def _as_given(prompt: Any, answer: Answer) -> Any:
    """As in TRL, the answer to a conversation is a list of one message."""
    if answer.text is None:
        return answer.token_ids
    is_conversation = isinstance(prompt, list) and isinstance(prompt[0], dict)
    return [{"role": "assistant", "content": answer.text}] if is_conversation else answer.text


def _checked(term: Term, result: Any, groups: Sequence[Answered]) -> list[float]:
    owners = [group for group in groups for _ in group.answers]
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(owners):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{result!r:.60}"
        raise InputError(
            f"The reward {term.name!r} returned {found} for {len(owners)} answers, the first of them to the prompt "
            f"{_quoted(groups[0])}. Return a list with a number or None for each."
        )
    values = [each.item() if getattr(each, "shape", None) == () else each for each in values]
    for value, owner in zip(values, owners, strict=True):
        if value is not None and not (isinstance(value, numbers.Real) and abs(float(value)) <= _LARGEST):
            raise InputError(
                f"The reward {term.name!r} returned {value!r:.60} for an answer to the prompt {_quoted(owner)}. "
                "Return a finite number, or None if it does not apply."
            )
    return [math.nan if value is None else float(value) for value in values]


def _quoted(group: Answered) -> str:
    text = matching.text_of(group.fields.prompt)
    return repr(text if len(text) <= 120 else f"{text[:117]}...")
