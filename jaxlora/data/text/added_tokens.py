"""Tokens that tokenizer.json lacks: those that its config lists, and the user's new ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxlora.data.read.values import as_text
from jaxlora.errors import InputError

_SWITCHES = ("lstrip", "normalized", "rstrip", "single_word", "special")


def add_listed_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], special: dict[str, str], folder: Path
) -> None:
    """Add the tokens that only tokenizer_config.json lists, as transformers does."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    try:
        listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
        backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed if token["content"] not in known])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'tokenizer_config.json'} has a broken added_tokens_decoder: {error}.") from error
    backend.add_special_tokens([text for text in special.values() if text not in known])


def add_new_tokens(
    backend: tokenizers.Tokenizer, wanted: Sequence[str], templates: list[str], texts: dict[str, str]
) -> dict[int, list[int]]:
    """Add tokens to `backend` and to the `texts` of its files. Gives each one's id, and the ids that spelt it before.

    A token that a template writes is special, so that it is left out of answers. Any other is part of the text.
    """
    if not isinstance(wanted, list | tuple):
        raise InputError(f"add_tokens is {wanted!r}; give a list of texts, such as ['<answer>', '</answer>'].")
    if not all(as_text(text, "add_tokens").strip() for text in wanted):
        raise InputError("add_tokens holds a token that is empty or only space. Give each some text.")
    if not wanted:
        return {}
    spellings = {text: backend.encode(text, add_special_tokens=False).ids for text in wanted}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for text in spellings:
        if text not in known:
            special = any(text in template for template in templates)
            backend.add_tokens([tokenizers.AddedToken(text, normalized=False, special=special)])
    config = json.loads(texts.get("tokenizer_config.json", "{}"))
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {
            str(number): {"content": token.content} | {name: getattr(token, name) for name in _SWITCHES}
            for number, token in sorted(backend.get_added_tokens_decoder().items())
        }
    texts |= {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return {backend.encode(text, add_special_tokens=False).ids[0]: ids for text, ids in spellings.items()}
