"""The format that a data set teaches: how its prompts are written, and what ends its answers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlora.data.text.endings import Ending, turn_ending
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tokenizer_files import with_files
from jaxlora.lora.chat_format import READING, ChatFormat

_SCANNED_TOGETHER = 1 << 22


class Formatted:
    """The part of a `Dataset` that works out its format, once."""

    tokenizer: Tokenizer | None = None  # The one that it was read with.
    made_with: Mapping[str, Any] = {}  # For a run to record: its "paths" and settings, its "splits", or "weights".
    sources: Any

    @functools.cached_property
    def ending(self) -> Ending:
        """What ends its answers. Of text that no template wrote, that is the EOS."""
        if self.tokenizer is None or not self._forms & {"chat", "plain"}:
            return Ending(None, "", is_templated=False)
        if "chat" in self._forms:
            return turn_ending(self.tokenizer)
        return Ending(self.tokenizer.eos_id, self.tokenizer.special.get("eos_token", ""), is_templated=False)

    @functools.cached_property
    def format(self) -> ChatFormat | None:
        """The format to generate in after training on it, without its files. Bare token ids have none."""
        if (tokenizer := self.tokenizer) is None:
            return None
        earlier, forms, ending = tokenizer.format, self._forms, self.ending
        chat = {frozenset({"chat"}): True, frozenset({"plain"}): False}.get(forms)
        stops = tuple(dict.fromkeys(each for each in (ending.token, *tokenizer.stop_ids) if each is not None))
        named = {tokenizer.token_id(text) for text in tokenizer.special.values()}
        answers = self._trained_among(tokenizer.special_ids - ending.own_tokens - named - set(stops))
        variables = (self._shared("variables") or {}) | (self._shared("switch") or {})
        return dataclasses.replace(
            earlier,
            chat=earlier.chat if forms == {"other"} else chat,
            system=self._shared("system") or earlier.system,
            chat_template_kwargs={**earlier.chat_template_kwargs, **variables},
            stop_token_ids=stops,
            stop_strings=(ending.text,) if ending.text and ending.token is None else earlier.stop_strings,
            answer_token_ids=tuple(sorted({*earlier.answer_token_ids, *answers})),
        )

    def format_to_save(self, *, has_head: bool = False, padding: int | None = None) -> ChatFormat | None:
        """`format`, with the tokenizer's files. `padding` is the token that a head passes over, if it has one."""
        if self.format is None or self.tokenizer is None:
            return None
        padding = padding_for(self.tokenizer, self.ending, padding) if has_head else None
        return with_files(self.tokenizer, dataclasses.replace(self.format, pad_token_id=padding), self.ending.token)

    def format_over(self, earlier: ChatFormat | None, *, has_head: bool, padding: int | None) -> ChatFormat | None:
        """The format of an adapter that was trained on it. `earlier` has the facts of the base and the objective."""
        found = self.format_to_save(has_head=has_head, padding=padding) or earlier
        kept = ("revision", "classes", "quantize", "dtype", "objective", "reference")
        facts = {name: getattr(earlier or ChatFormat(), name) for name in kept}
        return found and dataclasses.replace(found, **facts, reading=self._reading())

    def _reading(self) -> dict[str, Any]:
        """The options of `load_data` that decided which tokens are trained."""
        first, *others = (source.made_with for source in self.sources)
        shared = {key: first[key] for key in READING if key in first and all(x.get(key) == first[key] for x in others)}
        return {name: value for name, value in shared.items() if value not in (None, {}) or name == "max_length"}

    @property
    def _forms(self) -> frozenset[str]:
        return frozenset(form for source in self.sources for form in source.origin.prompts.get("forms", ()))

    def _shared(self, name: str) -> Any:
        """What all the conversations have in common, if they do."""
        values = [source.origin.prompts[name] for source in self.sources if name in source.origin.prompts]
        return values[0] if values and values.count(values[0]) == len(values) else None

    def _trained_among(self, wanted: frozenset[int]) -> set[int]:
        found: set[int] = set()
        for source in self.sources if wanted else ():
            tokens, trained = source.store.columns["tokens"], source.store.columns["trained"].view(bool)
            for start in range(0, len(tokens), _SCANNED_TOGETHER):
                labels = tokens[start : start + _SCANNED_TOGETHER][trained[start : start + _SCANNED_TOGETHER]]
                found.update(np.unique(labels[np.isin(labels, list(wanted))]).tolist())
        return found


def padding_for(tokenizer: Tokenizer, ending: Ending, passed_over: int | None) -> int | None:
    """A token at which the head is never read: the one that it passes over, or else one that ends no input."""
    if passed_over is not None and passed_over < tokenizer.vocab_size:
        return passed_over
    named = [tokenizer.token_id(tokenizer.special.get(name, "")) for name in ("pad_token", "unk_token", "bos_token")]
    taken = {None, tokenizer.unknown_id, *tokenizer.stop_ids, *ending.own_tokens}
    free = [each for each in (*named, *sorted(tokenizer.special_ids)) if each not in taken]
    return free[0] if free else tokenizer.unfinished_piece()
