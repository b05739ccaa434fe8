"""The format that a data set teaches: how its prompts are written, and what ends its answers."""

import dataclasses
from typing import Any

import numpy as np

from jaxlora.data.dataset import Dataset
from jaxlora.data.text.endings import Ending, turn_ending
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tokenizer_files import with_files
from jaxlora.lora.chat_format import READING, ChatFormat

_SCANNED_TOGETHER = 1 << 22


def ending_of(data: Dataset) -> Ending:
    """What ends the answers of `data`. Of text that no template wrote, that is the EOS."""
    tokenizer, forms = data.tokenizer, _forms(data)
    if tokenizer is None or not forms & {"chat", "plain"}:
        return Ending(None, "", is_templated=False)
    if "chat" in forms:
        return turn_ending(tokenizer)
    return Ending(tokenizer.eos_id, tokenizer.special.get("eos_token", ""), is_templated=False)


def trained_format(data: Dataset) -> ChatFormat | None:
    """The format to generate in after training on `data`, without its files. Bare token ids have none."""
    if (tokenizer := data.tokenizer) is None:
        return None
    earlier, forms, ending = tokenizer.format, _forms(data), ending_of(data)
    chat = {frozenset({"chat"}): True, frozenset({"plain"}): False}.get(forms)
    stops = tuple(dict.fromkeys(each for each in (ending.token, *tokenizer.stop_ids) if each is not None))
    named = {tokenizer.token_id(text) for text in tokenizer.special.values()}
    answers = _trained_among(data, tokenizer.special_ids - ending.own_tokens - named - set(stops))
    variables = (_shared(data, "variables") or {}) | (_shared(data, "switch") or {})
    return dataclasses.replace(
        earlier,
        chat=earlier.chat if forms == {"other"} else chat,
        system=_shared(data, "system") or earlier.system,
        chat_template_kwargs={**earlier.chat_template_kwargs, **variables},
        stop_token_ids=stops,
        stop_strings=(ending.text,) if ending.text and ending.token is None else earlier.stop_strings,
        answer_token_ids=tuple(sorted({*earlier.answer_token_ids, *answers})),
    )


def format_to_save(data: Dataset, *, has_head: bool = False) -> ChatFormat | None:
    """`trained_format`, with the tokenizer's files."""
    if (found := trained_format(data)) is None or data.tokenizer is None:
        return None
    ending = ending_of(data)
    found = dataclasses.replace(found, pad_token_id=padding_for(data.tokenizer, ending) if has_head else None)
    return with_files(data.tokenizer, found, ending.token)


def reading_of(data: Dataset) -> dict[str, Any]:
    """The options of `load_data` that decided which tokens are trained."""
    first, *others = (source.made_with for source in data.sources)
    shared = {
        name: first[name] for name in READING if name in first and all(x.get(name) == first[name] for x in others)
    }
    return {name: value for name, value in shared.items() if value not in (None, {}) or name == "max_length"}


def padding_for(tokenizer: Tokenizer, ending: Ending) -> int | None:
    """A token that ends no input, so that a reader can tell padding from the token at which the head is read."""
    named = [tokenizer.token_id(tokenizer.special.get(name, "")) for name in ("pad_token", "unk_token", "bos_token")]
    taken = {None, tokenizer.unknown_id, *tokenizer.stop_ids, *ending.own_tokens}
    free = [each for each in (*named, *sorted(tokenizer.special_ids)) if each not in taken]
    return free[0] if free else tokenizer.unfinished_piece()


def _forms(data: Dataset) -> frozenset[str]:
    return frozenset(form for source in data.sources for form in source.origin.prompts.get("forms", ()))


def _shared(data: Dataset, name: str) -> Any:
    """What all the conversations have in common, if they do."""
    values = [source.origin.prompts[name] for source in data.sources if name in source.origin.prompts]
    return values[0] if values and values.count(values[0]) == len(values) else None


def _trained_among(data: Dataset, wanted: frozenset[int]) -> set[int]:
    found: set[int] = set()
    for source in data.sources if wanted else ():
        tokens, trained = source.store.columns["tokens"], source.store.columns["trained"].view(bool)
        for start in range(0, len(tokens), _SCANNED_TOGETHER):
            labels = tokens[start : start + _SCANNED_TOGETHER][trained[start : start + _SCANNED_TOGETHER]]
            found.update(np.unique(labels[np.isin(labels, list(wanted))]).tolist())
    return found
