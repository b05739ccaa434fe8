"""`generate_records` and `score_records`: each record of a file with its answer or its score, as those are made."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxlora.data import Tokenizer
from jaxlora.data.records import records_of
from jaxlora.errors import InputError, check_number, logger
from jaxlora.inference.answers import Answer
from jaxlora.inference.checks import check_readable
from jaxlora.inference.generation import generate
from jaxlora.inference.record_prompts import prompts_in, read_prompts
from jaxlora.inference.scoring import Prediction, scores_in_turn
from jaxlora.inference.tools.toolbox import TIMEOUT, toolbox_for
from jaxlora.lora.adapter import Adapter
from jaxlora.models.model import Model

_READING = ("columns", "system", "chat", "encoding", "text_as", "split", "subset", "revision")
_BATCHES = 4  # Answered in one call, within which prompts of like length go together and a row that ends is refilled.


def generate_records(
    model: Model,
    tokenizer: Tokenizer | None,
    data: Any,
    *,
    adapter: Adapter | None = None,
    progress: bool = True,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Answer every record of a file or a data set. All are read and checked before the first is answered.

    Args:
        model, tokenizer, adapter: As for `generate`.
        data: Anything that `load_data` reads, or its result. A record's own answer is left out of its prompt.
        progress: Show a progress bar on a terminal.
        **options: Those of `generate`, such as `max_new_tokens`, and of `load_data`, such as `columns` and `split`.

    Returns:
        An iterator over the records, in order, each with its own fields, `generated` and `finish_reason`. Reasoning is
        in `generated_reasoning`, and the turns of an answer with tools in `generated_messages`.

    Example:
        >>> answers = list(jl.generate_records(model, tokenizer, "test.jsonl", adapter=adapter, max_new_tokens=64))
    """
    if not isinstance(adapter, Adapter | None):
        raise InputError("generate_records takes one adapter. For one for each prompt, use generate.")
    check_number("batch_size", size := options.get("batch_size", 16), whole=True, least=1)
    check_number("seed", seed := options.pop("seed", 0), whole=True, least=0, below=2**32)
    reading = {name: options.pop(name) for name in _READING if name in options}
    prompts = read_prompts(data, tokenizer, adapter, **reading)
    check_readable(model, prompts.longest, "The longest record has")
    calls_tools = toolbox_for(options.get("tools"), options.get("environment"), None, TIMEOUT, None) is not None
    as_text = any(map(options.get, ("tools", "environment", "chat_template_kwargs")))
    options["details"] = True

    def answers() -> Iterator[dict[str, Any]]:
        waiting, cut = prompts_in(prompts, calls_tools=calls_tools, as_text=as_text), 0
        for number in itertools.count():
            if not (some := list(itertools.islice(waiting, _BATCHES * size))):
                break
            own = int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) if number else seed
            for answer in generate(model, tokenizer, some, adapter=adapter, seed=own, **options):
                cut += answer.finish_reason == "length"
                yield _of_answer(answer)
        if cut:
            logger.warning("%d of the %d answers did not stop, and were cut at max_new_tokens.", cut, len(prompts))

    return _joined(answers(), records_of(prompts), len(prompts), progress)


def _of_answer(answer: Answer) -> dict[str, Any]:
    parts = {"generated_reasoning": answer.reasoning, "generated_messages": answer.messages}
    found = {"generated": answer.token_ids if answer.text is None else answer.text}
    return {name: value for name, value in parts.items() if value} | found | {"finish_reason": answer.finish_reason}


def score_records(
    model: Model,
    tokenizer: Tokenizer | None,
    data: Any,
    *,
    adapter: Adapter | None = None,
    progress: bool = True,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Score or classify every record of a file or a data set.

    Args:
        model, tokenizer, adapter: As for `score`.
        data: Anything that `load_data` reads, or the result of `jaxlora.data.load_inputs`.
        progress: Show a progress bar on a terminal.
        **options: Those of `load_inputs`, such as `columns` and `split`.

    Returns:
        An iterator over the records, in order, each with its own fields, its `index`, and its `score` or a classifier's
        `label` and `probabilities`. A field of its own that has such a name becomes `original_label` and so on.

    Example:
        >>> best = max(jl.score_records(model, tokenizer, "answers.jsonl", adapter=reward), key=lambda x: x["score"])
    """
    inputs, scores = scores_in_turn(model, tokenizer, data, adapter, **options)
    found = (
        {"index": index, "label": each.label, "probabilities": each.probabilities}
        if isinstance(each, Prediction)
        else {"index": index, "score": float(each)}
        for index, each in enumerate(scores)
    )
    return _joined(found, records_of(inputs), len(inputs), progress)


def _joined(
    results: Iterable[Mapping[str, Any]], records: Iterable[dict[str, Any]], count: int, progress: bool
) -> Iterator[dict[str, Any]]:
    with tqdm(results, total=count, unit=" records", leave=False, disable=None if progress else True) as bar:
        for result, record in zip(bar, records, strict=True):
            kept = {}
            for name, value in record.items():
                key = name
                while key in result or (key != name and key in record):
                    key = f"original_{key}"
                kept[key] = value
            yield {**kept, **result}
