"""Choosing a benchmark's examples, in the forms that jaxlora and TRL tokenise alike."""

from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Job, Skip
from bench.lm import generated
from bench.lm import work as shared
from bench.lm.work import Work

Record = dict[str, Any]
_GENERATED = 256


def source(job: Job, *, pairs: bool = False, least: int = 0) -> list[Record]:
    """The user's records, or else at least `least` generated ones."""
    if job.data is None:
        return generated.records(max(_GENERATED, 2 * least), pairs=pairs, scale=0.08 if job.quick else 1)
    records = shared.read_records(job.data)
    if records and ("chosen" in records[0]) != pairs:
        wanted = "chosen and rejected answers" if pairs else "one answer to each prompt"
        raise Skip(f"this benchmark needs {wanted}, which {job.data.name} does not have")
    return [_common_form(record, job.data, number) for number, record in enumerate(records, 1)]


def _common_form(record: Record, path: Path, number: int) -> Record:
    """TRL does not read Alpaca records, and would train on the user's turns of `messages`."""
    if "instruction" in record and "output" in record:
        question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
        return {"prompt": _turn("user", question), "completion": _turn("assistant", record["output"])}
    if "messages" in record:
        return {"prompt": record["messages"][:-1], "completion": record["messages"][-1:]}
    for form in (("prompt", "chosen", "rejected"), ("chosen", "rejected"), ("prompt", "completion"), ("text",)):
        if all(key in record for key in form):
            return {key: record[key] for key in form}
    raise ValueError(
        f"{path}, record {number}: the benchmarks read text, messages, prompt and completion, "
        "instruction and output, or chosen and rejected."
    )


def _turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def fill(job: Job, work: Work, *, system_tokens: int = 0) -> Work:
    """Give `work` the first records that need no truncating, since the contestants would cut them differently."""
    import jaxlora as jl

    tokenizer = jl.load_tokenizer(work.model)
    count = work.updates * work.batch_size
    words = generated.words(system_tokens, np.random.default_rng(1))
    system = tokenizer.decode(tokenizer.encode(words, add_special_tokens=False)[:system_tokens])
    chosen = []
    for record in source(job, pairs=work.objective != "sft", least=count):
        if system:
            if not isinstance(record.get("prompt"), list):
                raise Skip("a system prompt needs conversations, and these records are plain text")
            others = [turn for turn in record["prompt"] if turn["role"] != "system"]
            record = record | {"prompt": _turn("system", system) + others}
        if "chosen" in record and record["chosen"] == record["rejected"]:
            continue
        if jl.load_data([record], tokenizer, max_length=None).longest <= work.max_length:
            chosen.append(record)
        if len(chosen) == count:
            data = jl.load_data(chosen, tokenizer, max_length=None)
            return work.with_records(chosen, tokens=data.n_tokens, labels=data.n_labels)
    raise Skip(f"{count} examples of at most {work.max_length} tokens are needed, and the data has {len(chosen)}")


def prepare(job: Job, *, updates: int, batch_size: int, system_tokens: int = 0, **fields: Any) -> dict[str, Any]:
    """All the preparation of a benchmark that trains on examples. `updates` is the default for --updates."""
    work = shared.create(job, updates=job.updates or updates, batch_size=batch_size, **fields)
    work = fill(job, work, system_tokens=system_tokens)
    return {"data": name(job)} | shared.describe(job, work)


def name(job: Job) -> str:
    return job.data.name if job.data else "generated"
