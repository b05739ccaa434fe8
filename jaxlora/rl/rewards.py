"""Scoring answers with functions, reward models, reward adapters and value functions, alone or as a weighted sum."""

import copy
import dataclasses
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.data import Tokenizer, load_tokenizer
from jaxlora.data.load import answers_as_inputs
from jaxlora.data.read.unread import is_blank, repeats
from jaxlora.data.read.values import field_name
from jaxlora.data.text.sides import Fields
from jaxlora.device_memory import bytes_of
from jaxlora.errors import InputError, check_number, logger, printable, suggest
from jaxlora.inference import scoring
from jaxlora.inference.checks import check_inputs, check_scores
from jaxlora.inference.functions import arguments_of, function_in_file, names_a_function
from jaxlora.inference.tuned import as_trained
from jaxlora.kernels import default_device
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import check_fits
from jaxlora.lora.folders import load_adapter
from jaxlora.lora.sources import is_whole_model
from jaxlora.models.loading import load_model, outline_model
from jaxlora.models.model import Model
from jaxlora.rl import calls, formulas, matching
from jaxlora.rl.calls import Answered, Logs, TrainerState
from jaxlora.rl.matching import reference_fields, references_in

_OF_THE_QUESTION = ("question", "context", "passage", "input", "choices", "options")
_NOISE = 1e-12  # What is left of terms that cancel in float64.


@dataclasses.dataclass(frozen=True)
class RewardModel:
    """A whole model with a head, which reads answers with a tokenizer and a chat template of its own."""

    model: Model
    tokenizer: Tokenizer


class Term(NamedTuple):
    """One reward of the sum."""

    name: str
    judge: Any  # A function, an adapter, a `RewardModel` or a value function.
    weight: float

    @property
    def uses_model(self) -> bool:
        return isinstance(self.judge, Adapter | RewardModel) or hasattr(self.judge, "score_many")


def read_rewards(
    model: Model, given: Any, fields: Iterable[str] = (), more: Mapping[str, Any] = {}
) -> tuple[Term, ...]:
    """Rewards as users give them, checked against the model and the records' `fields`.

    Those are names, or a value for each prompt by name, in which case the right answers are checked as well.
    `more` has the environments' own rewards.
    """
    terms: dict[str, Term] = {}
    for name, each, weight in _entries(given) + _entries(more):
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
    if isinstance(fields, Mapping) and all(isinstance(each, list | tuple) for each in fields.values()):
        rows = enumerate(zip(*fields.values(), strict=False), 1)
        records = [Fields("", {}, dict(zip(fields, row, strict=True)), f"Prompt {number}") for number, row in rows]
        check_references(terms.values(), records)
    return tuple(terms.values())


def reward_bytes(given: Any, device: Any) -> int:
    """The memory that the whole models among rewards take on `device`. Of one that is named, the config is enough."""

    def model_of(each: Any) -> Any:
        if not _names_a_folder(each):
            return each.model if isinstance(each, RewardModel) else each
        try:
            is_whole = is_whole_model(each)
        except InputError as error:  # A run may be planned before its reward adapter is trained.
            logger.warning("The memory of the reward %s is not counted. %s", each, error)
            return None
        return outline_model(each, device, dtype=None, quantize=None, revision=None) if is_whole else None

    models = (model_of(each) for _, each, _ in _entries(given))
    return sum(bytes_of(jax.tree.leaves(each)) for each in models if isinstance(each, Model))


def check_references(terms: Iterable[Term], records: Sequence[Fields]) -> None:
    """Refuse right answers that a built-in reward cannot read, before anything is sampled."""
    if not records or not (used := [term for term in terms if matching.built_in(term.judge)]):
        return
    keys = reference_fields(dict.fromkeys(name for record in records for name in record.others))
    references = references_in({key: [record.others.get(key) for record in records] for key in keys})
    missing = [record.where for record, each in zip(records, references, strict=True) if each is None]
    if len(missing) == len(records):
        raise InputError(f"{missing[0]}: The field {keys[0]!r} is empty, as in every record. Give the right answers.")
    for term in used:
        faults = []
        for record, reference in zip(records, references, strict=True):
            try:
                if reference is not None:
                    matching.read_reference(term.judge, reference)
            except formulas.Unavailable:
                raise
            except InputError as error:
                faults.append((record.where, error))
        if faults:
            places = "; ".join(where for where, _ in faults[1:4])
            others = f" It cannot read {len(faults) - 1:,} more ({places}{'; ...' * bool(faults[4:])})." * bool(places)
            raise InputError(f"{faults[0][0]}: {faults[0][1]} Correct it for the reward {term.name!r}.{others}")
    if missing:
        names = " and ".join(term.name for term in used)
        line = f"Records with no right answer, which get no {names}: {len(missing):,} (first: {missing[0]})"
        logger.warning("%s", printable(line))


def report_unseen(terms: Iterable[Term], records: Iterable[Fields]) -> None:
    """Warn of a field that seems to be a part of the question, if neither the model nor a reward reads it."""
    if all(term.uses_model or matching.built_in(term.judge) for term in terms):
        for record in records:
            for key, value in record.others.items():
                if field_name(key) in _OF_THE_QUESTION and not is_blank(value) and not repeats(value, [record.context]):
                    advice = "If the model needs it, write it into the prompt."
                    return logger.warning("%s", printable(f"{record.where}: The field {key!r} is not read. {advice}"))


def _entries(given: Any) -> list[tuple[Any, Any, Any]]:
    """Each reward with its name, if it has one, and its weight."""
    if isinstance(given, Mapping):
        named: Any = given.items()
    else:
        is_list = isinstance(given, list | tuple) and not _is_weighted(given)
        named = [(None, each) for each in (given if is_list else [given])]
    return [(name, *each) if _is_weighted(each) else (name, each, 1) for name, each in named]


def _names_a_folder(given: Any) -> bool:
    """On disk or on the Hub."""
    if not isinstance(given, str | os.PathLike) or given in matching.BUILT_IN or names_a_function(given):
        return False
    return not str(given).endswith(".py") and ("/" in str(given) or Path(given).expanduser().exists())


def _is_weighted(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], numbers.Real)


def _judge(model: Model, given: Any) -> Any:
    if isinstance(given, Model) and given.origin:
        check_scores(None, given)
        return RewardModel(given, load_tokenizer(given.origin.name, revision=given.origin.commit))
    if not isinstance(given, str | os.PathLike):
        return given
    if given in matching.BUILT_IN:
        return matching.BUILT_IN[str(given)]
    if names_a_function(given):
        return function_in_file(str(given), "reward")
    if not _names_a_folder(given):
        raise InputError(
            f"The reward {str(given)!r} is unknown.{suggest(str(given), matching.BUILT_IN)} "
            f"Give {', '.join(matching.BUILT_IN)}, FILE.py:FUNCTION, or the folder or Hub id of a reward model or "
            "a reward adapter."
        )
    if not is_whole_model(given):
        return load_adapter(given, model)
    check_scores(None, outline_model(given, default_device(), dtype=None, quantize=None, revision=None))
    tokenizer = load_tokenizer(given)
    return RewardModel(load_model(given), tokenizer)


def _name_of(judge: Any) -> str:
    if isinstance(judge, str):
        return judge.rpartition(":")[2]
    if hasattr(judge, "score_many"):
        return "value"
    if isinstance(judge, RewardModel):
        return "model"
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
    elif isinstance(judge, RewardModel):
        check_scores(None, judge.model)
    elif not callable(judge):
        check_scores(judge)
        check_fits(model, judge)
    elif matching.built_in(judge):
        reference_fields(fields)
    else:
        arguments_of(f"The reward {term.name!r}", judge, [*calls.ARGUMENTS, *fields])


@dataclasses.dataclass(frozen=True)
class Rewards:
    terms: tuple[Term, ...]
    model: Model
    tokenizer: Tokenizer | None
    fields: tuple[str, ...] = ()  # The names of all the records' other fields.
    pooling: str | None = None  # For a value function, in place of its own.
    in_a_run: bool = False  # Then models read rows of one length, so that no later step compiles.

    def __post_init__(self) -> None:
        for term in self.terms:
            if hasattr(term.judge, "score_many"):
                scoring.pooling_of(term.judge, self.pooling)

    @property
    def is_sharded(self) -> bool:
        """Whether every process must take part in scoring."""
        judges = (term.judge.model for term in self.terms if isinstance(term.judge, RewardModel))
        return any(each.mesh is not None for each in (self.model, *judges))

    def of(
        self,
        groups: Sequence[Answered],
        state: TrainerState | None = None,
        logs: Logs | None = None,
        *,
        chosen: Sequence[int] | None = None,
    ) -> np.ndarray:
        """[answers, terms] in float32, with NaN where a function gave None. Functions score only `chosen` groups."""
        # Models go first, since with a sharded base all processes take part, and a function may raise in one.
        found = {
            term.name: calls.checked(term.name, self._with_model(term, groups), groups)
            for term in self.terms
            if term.uses_model
        }
        owners = np.repeat(np.arange(len(groups)), [len(group.answers) for group in groups])
        table = np.array([found.get(term.name, [np.nan] * len(owners)) for term in self.terms], np.float32).T.copy()
        if chosen := range(len(groups)) if chosen is None else chosen:
            found = self.of_functions([groups[number] for number in chosen], state, logs)
            for column, term in enumerate(self.terms):
                if term.name in found:
                    table[np.isin(owners, chosen), column] = found[term.name]
        return table

    def of_functions(
        self, groups: Sequence[Answered], state: TrainerState | None = None, logs: Logs | None = None
    ) -> dict[str, list[float]]:
        functions = {term.name: term.judge for term in self.terms if not term.uses_model}
        return calls.Calls(self.fields, state or TrainerState(), logs or Logs()).all(functions, groups)

    def total(self, each: np.ndarray) -> np.ndarray:
        """The weighted sum of the terms. It is NaN for an answer that none with a weight has scored."""
        weights = np.array([term.weight for term in self.terms], np.float32)
        return np.where(np.isnan(each[..., weights != 0]).all(-1), np.nan, np.nansum(each * weights, -1))

    def group_totals(self, each: np.ndarray) -> np.ndarray:
        """`total` of [groups, answers, terms]. In a group whose totals differ only by rounding, all are the same."""
        totals, weights = self.total(each), np.array([term.weight for term in self.terms])
        size = np.nansum(abs(each * weights), -1).max(-1, keepdims=True)
        rounding = (np.count_nonzero(weights) + 1) * np.finfo(np.float32).eps * size + _NOISE
        high, low = (extreme.reduce(totals, -1, keepdims=True) for extreme in (np.fmax, np.fmin))
        return np.where((high - low <= rounding) & ~np.isnan(totals), high, totals)

    def _with_model(self, term: Term, groups: Sequence[Answered]) -> np.ndarray:
        if self.tokenizer is None or not all(group.fields.context for group in groups):
            raise InputError(f"The reward {term.name!r} reads text, so it needs prompts that are not token ids.")
        records = [group.fields.context | {"completion": each.text} for group in groups for each in group.answers]
        read = scoring.read_steadily if self.in_a_run else scoring.read_packed
        if isinstance(term.judge, RewardModel):
            own, tokenizer = term.judge.model, term.judge.tokenizer
            data = answers_as_inputs(records, tokenizer, add_eos=tokenizer.adds_eos)
            check_inputs(data.kind, own, None, data)
            return read(own, None, data, scoring.read_scores)
        if isinstance(term.judge, Adapter):
            tokenizer = copy.copy(self.tokenizer)  # The policy's limit on an image's tokens is not the reward's.
            tokenizer.made_with = {**tokenizer.made_with, "max_image_tokens": None}
            data = answers_as_inputs(records, as_trained(tokenizer, term.judge))
            return read(self.model, term.judge, data, scoring.read_scores)
        data, pooling = answers_as_inputs(records, self.tokenizer), scoring.pooling_of(term.judge, self.pooling)
        return term.judge.score_many(read(self.model, None, data, scoring.POOLS[pooling]))
