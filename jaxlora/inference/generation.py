"""`generate` and `stream`: from prompts as people write them to text."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.device_memory import memory_limit, spelt_size
from jaxlora.errors import INT32_MAX, InputError, check_number
from jaxlora.inference.decoding import Request, continuations
from jaxlora.inference.sampling import sampling
from jaxlora.kernels import default_device
from jaxlora.lora.adapter import Adapter, as_base
from jaxlora.lora.apply import check_fits
from jaxlora.models.cache import Adapters
from jaxlora.models.model import Model
from jaxlora.models.serving import adapters_by_row

StopTokens = Sequence[int | str] | None

# An answer may run past the model's positions. A limit that is this many times further, and that needs this much
# memory for keys and values, is a mistake: the whole cache is allocated at once, and every token attends over it.
_FAR_PAST, _LARGE_CACHE = 16, 2**28


def generate(
    model: Model,
    tokenizer: Tokenizer | None,
    prompts: Any,
    *,
    adapter: Adapters = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: StopTokens = None,
    seed: int = 0,
    batch_size: int = 16,
) -> Any:
    """Write an answer to each prompt.

    Args:
        model: From `load_model`.
        tokenizer: From `load_tokenizer`. With None, prompts and answers are lists of token ids.
        prompts: Strings, which are continued as they stand; lists of messages, which go through the chat template; or
            lists of token ids.
        adapter: One adapter, or a list with an adapter or None for each prompt.
        max_new_tokens: The most tokens in an answer.
        temperature: 0 is greedy. Above 0 tokens are drawn, from those that `top_k` and then `top_p` leave.
        top_k: Draw only from this many of the likeliest tokens. It needs a temperature above 0.
        top_p: Draw only from the fewest likeliest tokens whose probabilities add up to this. It needs a temperature
            above 0 too.
        stop_tokens: Ids or tokens' texts, in place of the model's own. The one that ends an answer is left out of it.
        seed: The same seed draws the same answers. Equal prompts in one call get different draws.
        batch_size: How many prompts are continued at once.

    Returns:
        A list with the new text for each prompt, in order. One prompt that is not in a list gives one answer.

    Example:
        >>> jl.generate(model, tokenizer, [{"role": "user", "content": "Name three rivers."}], adapter=adapter)
    """
    check_number("batch_size", batch_size, whole=True, least=1)
    listed, single = list_prompts(prompts)
    request = _request(model, tokenizer, listed, adapter, max_new_tokens, temperature, top_k, top_p, stop_tokens, seed)
    _check_cache_size(request, min(batch_size, len(listed)))
    ids: list[list[int]] = [[] for _ in listed]
    for number, tokens in continuations(request, batch_size=batch_size):
        ids[number] += tokens
    if tokenizer is None:
        return ids[0] if single else ids
    texts = [_text(tokenizer, prompt, tokens) for prompt, tokens in zip(request.prompts, ids, strict=True)]
    return texts[0] if single else texts


def stream(
    model: Model,
    tokenizer: Tokenizer | None,
    prompt: Any,
    *,
    adapter: Adapter | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: StopTokens = None,
    seed: int = 0,
) -> Iterator[Any]:
    """Give the answer to one prompt in pieces, as it is made.

    Args:
        model: From `load_model`.
        tokenizer: From `load_tokenizer`. With None, the prompt and the pieces are token ids.
        prompt: A string, which is continued as it stands; a list of messages, which goes through the chat template; or
            a list of token ids.
        adapter: The adapter to answer with, or None for the base alone.
        max_new_tokens: The most tokens in an answer.
        temperature: 0 is greedy. Above 0 tokens are drawn, from those that `top_k` and then `top_p` leave.
        top_k: Draw only from this many of the likeliest tokens. It needs a temperature above 0.
        top_p: Draw only from the fewest likeliest tokens whose probabilities add up to this. It needs a temperature
            above 0 too.
        stop_tokens: Ids or tokens' texts, in place of the model's own. The one that ends an answer is left out of it.
        seed: The same seed draws the same answer.

    Returns:
        An iterator over the pieces. Joined, they are what `generate` gives for the same options.

    Example:
        >>> for piece in jl.stream(model, tokenizer, "Once upon a time", adapter=adapter):
        ...     print(piece, end="", flush=True)
    """
    listed, _ = list_prompts(prompt)
    if len(listed) != 1:
        raise InputError(f"stream takes one prompt, and this is a list of {len(listed)}. For several, use generate.")
    request = _request(model, tokenizer, listed, adapter, max_new_tokens, temperature, top_k, top_p, stop_tokens, seed)
    _check_cache_size(request, 1)
    tokens = (token for _, made in continuations(request, batch_size=1, stride=1) for token in made)
    return tokens if tokenizer is None else _pieces(tokenizer, request.prompts[0], tokens)


def list_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts in a list, and whether what was given is a single prompt."""
    if isinstance(prompts, str):
        return [prompts], True
    if isinstance(prompts, Mapping | bytes | set) or not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts is a {type(prompts).__name__}; give a string, a list of messages or a list of those."
        )
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    single = bool(items) and isinstance(items[0], Mapping | numbers.Number)
    return [items] if single else items, single


def is_token_ids(prompt: Any) -> bool:
    listed = isinstance(prompt, Iterable) and not isinstance(prompt, str)
    return listed and all(isinstance(item, numbers.Number) for item in prompt)


def _request(
    model: Model,
    tokenizer: Tokenizer | None,
    prompts: list[Any],
    adapter: Adapters,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    stop_tokens: StopTokens,
    seed: int,
) -> Request:
    """Every check is made here, before anything is compiled."""
    as_base(model)
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must come from jaxlora.load_tokenizer; this is a {type(tokenizer).__name__}.")
    check_number("max_new_tokens", max_new_tokens, whole=True, least=1, most=INT32_MAX)
    check_number("seed", seed, whole=True, least=0, below=2**32)
    adapters = adapters_by_row(adapter, len(prompts))
    for each in {id(each): each for each in adapters if each is not None}.values():
        check_fits(model, each)
    encoded = []
    for number, prompt in enumerate(prompts):
        try:
            encoded.append(_encode(model, tokenizer, prompt))
        except InputError as error:
            raise InputError(f"Prompt {number}: {error}") from error
    settings = sampling(temperature, top_k, top_p)
    return Request(model, encoded, adapters, max_new_tokens, settings, _stops(model, tokenizer, stop_tokens), seed)


def _check_cache_size(request: Request, rows: int) -> None:
    config, positions = request.model.config, request.model.config.max_position_embeddings
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    size = rows * int(request.max_new_tokens) * token_bytes * request.model.dtype.itemsize
    need = f"max_new_tokens is {request.max_new_tokens:,}, which needs {spelt_size(size)} for keys and values"
    if request.max_new_tokens > _FAR_PAST * positions and size > _LARGE_CACHE:
        raise InputError(f"{need}, and the model was made for only {positions:,} positions. Lower it.")
    if size > (limit := memory_limit(default_device())):
        raise InputError(f"{need} of {rows} prompt(s), and the device has {spelt_size(limit)}. Lower it or batch_size.")


def _encode(model: Model, tokenizer: Tokenizer | None, prompt: Any) -> tuple[int, ...]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, str | list | tuple):
        raise InputError(f"It is a {type(prompt).__name__}; give a string, a list of messages or a list of token ids.")
    if not is_token_ids(ids):
        if tokenizer is None:
            raise InputError("Text and messages need a tokenizer. Pass one from load_tokenizer.")
        ids = tokenizer.encode_prompt(ids)
    if not ids:
        raise InputError("It is empty; the model needs at least one token to continue.")
    size = model.config.vocab_size
    if wrong := [each for each in ids if not isinstance(each, numbers.Integral) or not 0 <= int(each) < size]:
        raise InputError(f"Token id {wrong[0]} is outside the vocabulary of {size}. Use this model's own tokenizer.")
    return tuple(ids)


def _stops(model: Model, tokenizer: Tokenizer | None, given: StopTokens) -> np.ndarray:
    size = model.config.vocab_size
    if given is None:
        return np.isin(np.arange(size), tokenizer.stop_ids if tokenizer else ())
    stops = np.zeros(size, bool)
    for token in [given] if isinstance(given, str) or not isinstance(given, Iterable) else given:
        ids = tokenizer.encode(token, add_special_tokens=False) if tokenizer and isinstance(token, str) else [token]
        if len(ids) != 1:
            raise InputError(f"The stop token {token!r} is {len(ids)} tokens to this tokenizer; each must be one.")
        check_number("A stop token", ids[0], whole=True, least=0, below=size)
        stops[ids[0]] = True
    return stops


def _text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    # SentencePiece drops a text's leading space, so the answer is read after the prompt's last token.
    before, after = tokenizer.decode(prompt[-1:]), tokenizer.decode([*prompt[-1:], *tokens])
    return after[len(before) :] if after.startswith(before) and "\ufffd" not in before else tokenizer.decode(tokens)


def _pieces(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
    seen, text, shown = [], "", 0
    for token in tokens:
        seen.append(token)
        text = _text(tokenizer, prompt, seen)
        # A character can span tokens, and reads as U+FFFD until its last byte comes.
        if len(text) > shown and not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    if len(text) > shown:
        yield text[shown:]
