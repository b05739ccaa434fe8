"""Measuring the task itself: answering the prompts of validation data, and scoring the answers."""

import copy
import dataclasses
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxlora.data import Dataset
from jaxlora.data.dataset import permutation
from jaxlora.data.records import prompt_and_answer, records_of
from jaxlora.errors import InputError, check_number, suggest
from jaxlora.inference.answers import Transcript
from jaxlora.inference.functions import arguments_of, calling, function_in_file, names_a_function
from jaxlora.inference.generation import answers_to, make_request
from jaxlora.inference.sampling import sampling
from jaxlora.lora.adapter import vocabulary_of
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.models.model import Model

Metric = Callable[..., Any]
Metrics = Sequence[str | Metric] | Mapping[str, str | Metric]

_TAKEN = ("loss", "examples", "labels")
_BATCH_SIZE = 16


def exact_match(completions: list[str], references: list[str]) -> list[bool]:
    return [made.strip() == wanted.strip() for made, wanted in zip(completions, references, strict=True)]


def stop_rate(finish_reasons: list[str]) -> list[bool]:
    return [reason == "stop" for reason in finish_reasons]


_BUILT_IN: dict[str, Metric] = {"exact_match": exact_match, "stop_rate": stop_rate}


def read_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Each metric's function by its name."""
    listed: Any = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    if not isinstance(listed, list | tuple | Mapping):
        raise InputError(f"metrics is {metrics!r}; give a list of names and functions, or a dict of them by name.")
    found: dict[str, Metric] = {}
    for name, given in listed.items() if isinstance(listed, Mapping) else ((None, each) for each in listed):
        function = _function(given)
        name = name or (given.rpartition(":")[2] if isinstance(given, str) else getattr(given, "__name__", ""))
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name in (*found, *_TAKEN):
            raise InputError(
                f"A metric has the name {name!r}, which is taken or is not a plain word. Name it in a dict, as in "
                "metrics={'valid_json': function}."
            )
        found[name] = function
    return found


def _function(given: object) -> Metric:
    if callable(given):
        return given
    if isinstance(given, str) and given in _BUILT_IN:
        return _BUILT_IN[given]
    if not names_a_function(given):
        raise InputError(
            f"The metric {given!r} is unknown.{suggest(str(given), _BUILT_IN)} "
            f"Give {', '.join(_BUILT_IN)}, a function, or FILE.py:FUNCTION."
        )
    return function_in_file(str(given), "metric")


@dataclasses.dataclass(frozen=True)
class TaskMetrics:
    """Metrics of the answers to one data set's prompts. A prompt is all that comes before an example's last answer."""

    arguments: ClassVar[tuple[str, ...]] = ("prompts", "completions", "references", "finish_reasons")

    functions: Mapping[str, Metric]
    data: Dataset
    max_new_tokens: int | None  # None: twice the longest reference.
    temperature: float
    samples: int | None  # How many of the examples to answer. None: all.
    seed: int
    # For each metric, the "arguments" that it was last offered and the "scores" that it gave.
    latest: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def check(self, model: Any, adapter: Any) -> None:
        """Refuse what cannot be measured, before any training."""
        if not isinstance(model, Model) or not isinstance(self.data, Dataset) or self.data.tokenizer is None:
            raise InputError(
                "metrics are measured on generated text, so they need a model from load_model, and validation data "
                "that load_data read with a tokenizer."
            )
        if self.data.kind not in ("sft", "preference"):
            raise InputError(
                "metrics need reference answers, as in SFT or preference data. With GRPO, add a reward of weight 0."
            )
        self.check_arguments()
        check_predicts_tokens(adapter)
        sampling(self.temperature, None, None)
        for name in ("max_new_tokens", "samples"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), whole=True, least=1)
        if all(len(prompt) == 1 for prompt, _ in self._examples):
            raise InputError(
                "metrics need prompts to answer, and every token of this data is a label. Give validation data with "
                "prompts and answers, read with labels='answers'."
            )

    def check_arguments(self) -> None:
        for name in self.functions:
            self._taken(name)

    def _taken(self, name: str) -> list[str]:
        return arguments_of(f"The metric {name!r}", self.functions[name], [*self.arguments, *self._fields])

    @functools.cached_property
    def _indices(self) -> list[int]:
        return np.sort(permutation(len(self.data), 0, 5)[: self.samples]).tolist()

    @functools.cached_property
    def _fields(self) -> dict[str, list[Any]]:
        """Each field of the records, by example. They are read only for a metric that may take one."""
        parameters = [x for each in self.functions.values() for x in inspect.signature(each).parameters.values()]
        others = [each for each in parameters if each.name not in self.arguments]
        is_needed = any(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in others)
        if not (is_needed or (others and all(source.read_records for source in self.data.sources))):
            return {}
        wanted = set(self._indices)
        records = [record for index, record in enumerate(records_of(self.data)) if index in wanted]
        names = dict.fromkeys(name for record in records for name in record if name not in self.arguments)
        return {str(name): [record.get(name) for record in records] for name in names}

    @functools.cached_property
    def _examples(self) -> list[tuple[list[int], list[int]]]:
        """The tokens of each prompt and of its reference answer."""
        return [prompt_and_answer(self.data[index]) for index in self._indices]

    @property
    def _limit(self) -> int:
        return self.max_new_tokens or 2 * max(len(answer) for _, answer in self._examples)

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        """For the memory plan: the answers that are made at once, the longest prompt, and the most new tokens."""
        return min(_BATCH_SIZE, len(self._examples)), max(len(prompt) for prompt, _ in self._examples), self._limit

    def measure(self, model: Model, adapter: Any, beat: Callable[[], None] = lambda: None) -> dict[str, float]:
        chat_format = self.data.format
        assert self.data.tokenizer is not None and chat_format is not None
        tokenizer, stops = self.data.tokenizer.with_defaults(**vars(chat_format)), chat_format.stop_token_ids
        hidden = tokenizer.special_ids.difference(chat_format.answer_token_ids)
        prompts, references = [prompt for prompt, _ in self._examples], []
        for prompt, answer in self._examples:
            reference = Transcript(tokenizer, prompt, len(answer), chat_format.stop_strings, hidden)
            reference.add(answer[: next((n for n, token in enumerate(answer) if token in stops), None)])
            references.append(reference.text())

        settings, size = sampling(self.temperature, None, None), vocabulary_of(model, adapter)
        request = make_request(
            model, tokenizer, prompts, adapter, self._limit, settings, [n for n in stops if n < size], self.seed
        )
        answers = answers_to(request, tokenizer, None, _BATCH_SIZE, beat)
        arguments: dict[str, list[Any]] = {
            "prompts": [tokenizer.decode(prompt, skip_special_tokens=False) for prompt in prompts],
            "completions": [answer.text for answer in answers],
            "references": references,
            "finish_reasons": [answer.finish_reason for answer in answers],
        }
        return self.scored(arguments)

    def scored(self, arguments: dict[str, list[Any]]) -> dict[str, float]:
        for name in self.functions:
            self.latest[name] = {"arguments": arguments, "scores": self.scores(name, arguments)}
        return {name: _mean(each["scores"]) for name, each in self.latest.items()}

    def scores(self, name: str, arguments: Mapping[str, list[Any]]) -> list[float | None]:
        """A metric's one number, or its number or None for each answer."""
        function, count = self.functions[name], len(arguments["references"])
        offered = {**self._fields, **arguments}
        with calling(f"the metric {name!r}"):
            result = function(**{each: copy.deepcopy(offered[each]) for each in self._taken(name)})
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, numbers.Real):
            return [float(values)]
        if isinstance(values, list | tuple) and len(values) == count:
            given = [each.item() if hasattr(each, "item") else each for each in values]
            if all(each is None or isinstance(each, numbers.Real) for each in given):
                return [None if each is None else float(each) for each in given]
        raise InputError(
            f"The metric {name!r} returned {result!r:.100}. Return one number, or a list with a number or None for "
            f"each of the {count} answers."
        )


def _mean(scores: Sequence[float | None]) -> float:
    given = [each for each in scores if each is not None]
    return sum(given) / len(given) if given else math.nan
