"""`generate` and `stream`: from prompts as people write them to text."""

import collections
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.data.images.picture import PromptIds
from jaxlora.data.read.values import as_list, plain_value
from jaxlora.data.text.template import read_variables
from jaxlora.data.text.tokenizer import warn_of_unread
from jaxlora.data.text.tool_calls import tool_name
from jaxlora.device_memory import memory_limit, spelt_size
from jaxlora.errors import INT32_MAX, InputError, check_number, logger
from jaxlora.inference.answers import Answer, Stream, Transcript
from jaxlora.inference.checks import check_characters, check_images, check_readable
from jaxlora.inference.decoding import Request, continuations, most_tokens
from jaxlora.inference.images import adapts_tower
from jaxlora.inference.record_prompts import holds_records, prompts_in, read_prompts
from jaxlora.inference.sampling import Sampling, sampling
from jaxlora.inference.tools.toolbox import TIMEOUT, toolbox_for
from jaxlora.inference.tuned import as_trained, warn_of_another_template
from jaxlora.inference.with_tools import Conversations, EpisodeStream
from jaxlora.kernels import default_device
from jaxlora.lora.adapter import Adapter, as_base, vocabulary_of
from jaxlora.lora.apply import check_fits
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.models.cache import Adapters, cache_bytes
from jaxlora.models.model import Model
from jaxlora.models.serving import adapters_by_row

StopTokens = Sequence[int | str] | None
StopStrings = str | Sequence[str] | None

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
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop_strings: StopStrings = None,
    tools: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    details: bool = False,
    environment: Any = None,
    max_turns: int | None = None,
    tool_timeout: float | None = TIMEOUT,
    tool_threads: int | None = None,
) -> Any:
    """Write an answer to each prompt.

    Args:
        model: From `load_model`.
        tokenizer: From `load_tokenizer`. With None, prompts and answers are lists of token ids.
        prompts: Strings, which are continued as they stand; lists of messages, which go through the chat template; or
            lists of token ids. Or records, such as `{"question": ..., "images": [...]}`, in a list, a table, a data set
            or a `pathlib.Path`. A record's own answer is left out of its prompt.
        adapter: One adapter, or a list with an adapter or None for each prompt.
        max_new_tokens: The most tokens in an answer.
        temperature: 0 is greedy. Above 0 tokens are drawn, from those that `top_k` and then `top_p` leave.
        top_k: Draw only from this many of the likeliest tokens. It needs a temperature above 0.
        top_p: Draw only from the fewest likeliest tokens whose probabilities add up to this. It needs a temperature
            above 0 too.
        stop_tokens: Ids or tokens' texts, in place of the model's own. The one that ends an answer is left out of it.
        seed: The same seed draws the same answers. Equal prompts in one call get different draws.
        batch_size: How many prompts are continued at once.
        min_p: Draw only from tokens that are at least this share as likely as the likeliest. It needs a temperature.
        repetition_penalty: Above 1, tokens that are already in the prompt or the answer become less likely.
        stop_strings: Texts that end an answer and are left out of it, in place of any that the adapter records.
        tools: Functions that the model may call, as for `GRPO`. Their results count in `max_new_tokens`. Given JSON
            schemas instead, the chat template describes them, and nothing is called.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        details: Give an `Answer` for each prompt, with its `text`, `reasoning`, `finish_reason` and `token_ids`.
        environment, max_turns, tool_timeout, tool_threads: As for `GRPO`. For `reset`, a prompt may be a record with
            its messages under "prompt".

    Returns:
        A list with the new text for each prompt, in order. One prompt that is not in a list gives one answer.

    Example:
        >>> jl.generate(model, tokenizer, [{"role": "user", "content": "Name three rivers."}], adapter=adapter)
    """
    check_number("batch_size", batch_size, whole=True, least=1)
    toolbox = toolbox_for(tools, environment, max_turns, tool_timeout, tool_threads)
    if holds_records(prompts, calls_tools=toolbox is not None):
        data = read_prompts(prompts, tokenizer, adapter)
        rewrites = tools or environment or chat_template_kwargs or isinstance(adapter, list | tuple)
        prompts = list(prompts_in(data, calls_tools=toolbox is not None, as_text=bool(rewrites)))
    listed, single = list_prompts(prompts, takes_records=toolbox is not None)
    options = adapter, max_new_tokens, sampling(temperature, top_k, top_p, min_p, repetition_penalty), stop_tokens, seed
    if toolbox:
        talks = Conversations(model, tokenizer, listed, adapter, toolbox, chat_template_kwargs, seed)
        request = make_request(model, tokenizer, talks.prompts, *options)
        _check_cache_size(request, min(batch_size, len(listed)))
        collections.deque(talks.play(request, _transcripts(request, tokenizer, stop_strings), batch_size), 0)
        found = [each.exchange.answer() for each in talks.episodes]
    else:
        template = _template_options(tokenizer, listed, tools, chat_template_kwargs)
        found = answers_to(
            make_request(model, tokenizer, listed, *options, template), tokenizer, stop_strings, batch_size
        )
    results = found if details else [each.text if tokenizer else each.token_ids for each in found]
    return results[0] if single else results


def answers_to(
    request: Request,
    tokenizer: Tokenizer | None,
    stop_strings: StopStrings,
    batch_size: int,
    beat: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """The answer to each prompt. `beat` is called whenever some tokens have been made."""
    _check_cache_size(request, min(batch_size, len(request.prompts)))
    transcripts = _transcripts(request, tokenizer, stop_strings)
    for number, tokens in continuations(request, batch_size=batch_size, ended=lambda n: transcripts[n].stopped):
        transcripts[number].add(tokens)
        beat()
    return [each.answer() for each in transcripts]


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
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop_strings: StopStrings = None,
    tools: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    environment: Any = None,
    max_turns: int | None = None,
    tool_timeout: float | None = TIMEOUT,
    tool_threads: int | None = None,
) -> Stream:
    """Give the answer to one prompt in pieces, as it is made.

    Args:
        prompt: One string, list of messages or list of token ids.
        adapter: The adapter to answer with, or None for the base alone.
        model, tokenizer, max_new_tokens, temperature, top_k, top_p, stop_tokens, seed: As for `generate`.
        min_p, repetition_penalty, stop_strings, tools, chat_template_kwargs: As for `generate`.
        environment, max_turns, tool_timeout, tool_threads: As for `generate`. With tools, a turn comes in one piece.

    Returns:
        An iterator over the pieces. Joined, they are what `generate` gives for the same options. After the last,
        its `finish_reason` is "stop" or "length".

    Example:
        >>> for piece in jl.stream(model, tokenizer, "Once upon a time", adapter=adapter):
        ...     print(piece, end="", flush=True)
    """
    toolbox = toolbox_for(tools, environment, max_turns, tool_timeout, tool_threads)
    listed, _ = list_prompts(prompt, takes_records=toolbox is not None)
    if len(listed) != 1:
        raise InputError(f"stream takes one prompt, and this is a list of {len(listed)}. For several, use generate.")
    options = adapter, max_new_tokens, sampling(temperature, top_k, top_p, min_p, repetition_penalty), stop_tokens, seed
    if toolbox:
        talks = Conversations(model, tokenizer, listed, adapter, toolbox, chat_template_kwargs, seed)
        _check_cache_size(request := make_request(model, tokenizer, talks.prompts, *options), 1)
        return EpisodeStream(talks.episodes[0], talks.play(request, _transcripts(request, tokenizer, stop_strings), 1))
    template = _template_options(tokenizer, listed, tools, chat_template_kwargs)
    _check_cache_size(request := make_request(model, tokenizer, listed, *options, template), 1)
    tokens = (token for _, made in continuations(request, batch_size=1, stride=1) for token in made)
    return Stream(_transcripts(request, tokenizer, stop_strings)[0], tokens)


def list_prompts(prompts: Any, *, takes_records: bool = False) -> tuple[list[Any], bool]:
    """The prompts in a list, and whether what was given is a single prompt."""

    def is_record(prompt: Any) -> bool:
        return _has_images(prompt) or (takes_records and isinstance(prompt, Mapping) and "prompt" in prompt)

    if isinstance(prompts, str) or is_record(prompts):
        return [prompts], True
    if isinstance(prompts, Mapping | bytes | set) or not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts is a {type(prompts).__name__}; give a string, a list of messages or a list of those."
        )
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    single = bool(items) and isinstance(items[0], Mapping | numbers.Number) and not any(map(is_record, items))
    return [items] if single else items, single


def _has_images(prompt: Any) -> bool:
    """Whether it is a record with a field for images, and not a message."""
    return isinstance(prompt, Mapping) and "role" not in prompt and ("image" in prompt or "images" in prompt)


def is_token_ids(prompt: Any) -> bool:
    listed = isinstance(prompt, Iterable) and not isinstance(prompt, str | Mapping)
    return listed and all(isinstance(item, numbers.Number) for item in prompt)


def _template_options(tokenizer: Tokenizer | None, prompts: list[Any], tools: Any, variables: Any) -> dict[str, Any]:
    """The checked options for `encode_prompt`."""
    tools = as_list(plain_value(tools), "tools") if tools else None
    variables = read_variables(plain_value(variables or {}), "chat_template_kwargs")
    if not (tools or variables) or not isinstance(tokenizer, Tokenizer | None):
        return {}
    if tokenizer is None or any(isinstance(prompt, str) or is_token_ids(prompt) for prompt in prompts):
        raise InputError("tools and chat_template_kwargs are for the chat template, so give each prompt as messages.")
    template = tokenizer.template(tools)
    warn_of_unread(template, variables)
    if tools and "tools" not in template.names:
        names = ", ".join(map(tool_name, tools))
        logger.warning("The chat template from %s does not read tools, so it leaves out %s.", template.origin, names)
    return {"tools": tools, "chat_template_kwargs": variables}


def make_request(
    model: Model,
    tokenizer: Tokenizer | None,
    prompts: list[Any],
    adapter: Adapters,
    max_new_tokens: int,
    settings: Sampling,
    stop_tokens: StopTokens,
    seed: int,
    template: Mapping[str, Any] | None = None,
) -> Request:
    """Every check is made here, before anything is compiled."""
    as_base(model)
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must come from jaxlora.load_tokenizer; this is a {type(tokenizer).__name__}.")
    check_number("max_new_tokens", max_new_tokens, whole=True, least=1, most=INT32_MAX)
    check_number("seed", seed, whole=True, least=0, below=2**32)
    adapters = adapters_by_row(adapter, len(prompts))
    distinct = {id(each): each for each in adapters if each is not None}
    for each in distinct.values():
        check_fits(model, each)
        if tokenizer and not all(isinstance(prompt, str) or is_token_ids(prompt) for prompt in prompts):
            warn_of_another_template(tokenizer, each)
    tokenizers = {key: as_trained(tokenizer, each) for key, each in distinct.items()} if tokenizer else {}
    size, encoded = max([vocabulary_of(model, each) for each in adapters], default=1), []
    for number, prompt in enumerate(prompts):
        try:
            own = tokenizers.get(id(adapters[number]), tokenizer)
            encoded.append(_encode(model, vocabulary_of(model, adapters[number]), own, prompt, template or {}))
        except InputError as error:
            raise InputError(f"Prompt {number}: {error}") from error
    stops = _stops(size, tokenizer, stop_tokens, adapters)
    pictures = [picture for ids in encoded for picture in ids.pictures]
    model = model.with_tower() if pictures and adapts_tower(adapters) else model
    return Request(model, list(map(tuple, encoded)), adapters, max_new_tokens, settings, stops, seed, pictures)


def _check_cache_size(request: Request, rows: int) -> None:
    positions = request.model.config.max_position_embeddings
    size = cache_bytes(request.model, rows, int(request.max_new_tokens))
    need = f"max_new_tokens is {request.max_new_tokens:,}, which needs {spelt_size(size)} for keys and values"
    if request.max_new_tokens > _FAR_PAST * positions and size > _LARGE_CACHE:
        raise InputError(f"{need}, and the model was made for only {positions:,} positions. Lower it.")
    if size > (limit := memory_limit(default_device())):
        raise InputError(f"{need} of {rows} prompt(s), and the device has {spelt_size(limit)}. Lower it or batch_size.")
    longest = max(map(len, request.prompts), default=0)
    if (size := cache_bytes(request.model, 1, longest + int(request.max_new_tokens))) > limit:
        raise InputError(
            f"A prompt of {longest:,} tokens and its answer need {spelt_size(size)} for keys and values, and the "
            f"device has {spelt_size(limit)}. Shorten it."
        )


def _encode(
    model: Model, size: int, tokenizer: Tokenizer | None, prompt: Any, template: Mapping[str, Any]
) -> PromptIds:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, str | list | tuple | Mapping):
        raise InputError(f"It is a {type(prompt).__name__}; give a string, a list of messages or a list of token ids.")
    if not is_token_ids(ids):
        if tokenizer is None:
            raise InputError("Text and messages need a tokenizer. Pass one from load_tokenizer.")
        check_characters(model, ids)
        ids = tokenizer.encode_prompt(ids, **template)
    check_readable(model, len(ids), "It has")
    if not ids:
        raise InputError("It is empty; the model needs at least one token to continue.")
    least = -(2**31) if model.config.vision else 0
    if wrong := [each for each in ids if not isinstance(each, numbers.Integral) or not least <= int(each) < size]:
        raise InputError(f"Token id {wrong[0]} is outside the vocabulary of {size}. Use this model's own tokenizer.")
    check_images(model, (ids := PromptIds(ids)).pictures)
    return ids


def _stops(size: int, tokenizer: Tokenizer | None, given: StopTokens, adapters: list[Adapter | None]) -> np.ndarray:
    """Whether each token ends an answer. One that ends any adapter's turns stops every row."""
    if given is None:
        trained = [number for adapter in adapters for number in (format_of(adapter) or ChatFormat()).stop_token_ids]
        return np.isin(np.arange(size), [*tokenizer.stop_ids, *trained] if tokenizer else ())
    stops = np.zeros(size, bool)
    for token in [given] if isinstance(given, str) or not isinstance(given, Iterable) else given:
        ids = tokenizer.encode(token, add_special_tokens=False) if tokenizer and isinstance(token, str) else [token]
        if len(ids) != 1:
            raise InputError(
                f"The stop token {token!r} is {len(ids)} tokens to this tokenizer; each must be one. "
                "For longer text, use stop_strings (--stop)."
            )
        check_number("A stop token", ids[0], whole=True, least=0, below=size)
        stops[ids[0]] = True
    return stops


def _transcripts(request: Request, tokenizer: Tokenizer | None, stop_strings: StopStrings) -> list[Transcript]:
    given = [stop_strings] if isinstance(stop_strings, str) else stop_strings
    if given is not None and not (isinstance(given, list | tuple) and all(isinstance(x, str) and x for x in given)):
        raise InputError(f"stop_strings is {stop_strings!r}; give a list of texts, none of them empty.")
    limits = [most_tokens(request.model, len(prompt), request.max_new_tokens) for prompt in request.prompts]
    if tokenizer is None:
        if given:
            raise InputError("stop_strings need a tokenizer. Pass one from load_tokenizer, or use stop_tokens.")
        return [Transcript(None, prompt, limit) for prompt, limit in zip(request.prompts, limits, strict=True)]
    transcripts = []
    for prompt, limit, adapter in zip(request.prompts, limits, request.adapters, strict=True):
        formats = tokenizer.format, format_of(adapter) or ChatFormat()
        stops = tuple(text for each in formats for text in each.stop_strings) if given is None else tuple(given)
        shown = [number for each in formats for number in each.answer_token_ids]
        transcripts.append(Transcript(tokenizer, prompt, limit, stops, tokenizer.special_ids.difference(shown)))
    return transcripts
