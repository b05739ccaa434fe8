"""The prompts of a file, a table or a data set, as `generate` takes them."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlora.data import Dataset, Tokenizer
from jaxlora.data.images.picture import PromptIds
from jaxlora.data.load import load_prompts
from jaxlora.data.read.shapes import ANSWER_FIELDS, PROMPT_FIELDS, ROLE_FIELDS
from jaxlora.data.read.values import field_name
from jaxlora.data.records import prompt_and_answer
from jaxlora.errors import InputError
from jaxlora.inference.tuned import as_trained, warn_of_another_template, with_trained_columns
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import ChatFormat, format_of


def holds_records(prompts: Any, *, calls_tools: bool) -> bool:
    """Whether it is a data set, a path, a table or a list of records that `generate` cannot take as they stand."""
    if isinstance(prompts, list | tuple):
        keys = [set(map(field_name, each)) if isinstance(each, Mapping) else ROLE_FIELDS for each in prompts]
        if any(each & ROLE_FIELDS for each in keys) or (calls_tools and all("prompt" in each for each in keys)):
            return False
        return any(each.isdisjoint(("image", "images")) or not each.isdisjoint(ANSWER_FIELDS) for each in keys)
    return isinstance(prompts, Dataset | os.PathLike) or any(hasattr(prompts, x) for x in ("features", "columns"))


def read_prompts(source: Any, tokenizer: Tokenizer | None, adapter: Any, **options: Any) -> Dataset:
    """`source`, read as the adapter's own data was. `options` are those of `load_prompts`."""
    if isinstance(source, Dataset):
        if options:
            raise InputError(f"The data is already loaded, so {', '.join(options)} cannot apply. Pass its source.")
        if source.kind not in ("prompts", "sft", "preference", "unpaired"):
            raise InputError("This data was read to be scored or classified. Pass its source.")
        return source
    own = adapter if isinstance(adapter, Adapter) else None
    trained = format_of(own) or (tokenizer.format if isinstance(tokenizer, Tokenizer) else ChatFormat())
    named = trained.reading.get("columns") or {}
    columns = {name: key for name, key in named.items() if name in {*PROMPT_FIELDS, "image", "images"}}
    # For GRPO, as in TRL, a field named prompt is the whole prompt.
    options["reads_context"] = trained.objective.get("name") != "grpo"
    read = functools.partial(load_prompts, source, tokenizer and as_trained(tokenizer, own))
    data = with_trained_columns(dataclasses.replace(trained, reading={"columns": columns}), read, **options)
    if tokenizer and own and "chat" in data.origin.prompts.get("forms", ()):
        warn_of_another_template(tokenizer, own)
    return data


def prompts_in(data: Dataset, *, calls_tools: bool = False, as_text: bool = False) -> Iterator[Any]:
    """Token ids or, for options that have the template write them again, text and records."""
    if as_text and data.kind != "prompts":
        raise InputError("This data is already tokenised, so these options cannot apply to it. Pass its source.")
    for index in range(len(data)):
        if as_text:
            _, context, others, _ = data.fields(index)
            given = {name: value for name, value in context.items() if value}
            if calls_tools:  # An environment is reset with the record's fields.
                yield others | given
            elif isinstance(given.get("prompt", ""), str) and "images" not in given:
                yield given.get("prompt") or data[index].tokens[0].tolist()
            else:
                yield {"images": [], **given}
        elif data.kind == "prompts":
            yield PromptIds(data[index].tokens[0].tolist())
        elif len(prompt := prompt_and_answer(data[index])[0]) > 1:
            yield PromptIds(prompt)
        else:
            raise InputError(f"Example {index} has no prompt, since all its tokens are labels. Pass the data's source.")
