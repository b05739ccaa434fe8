"""Drawing several answers and keeping the one with the highest reward."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.data.images.picture import PromptIds
from jaxlora.data.text.sides import Fields
from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.inference.generation import StopStrings, StopTokens, generate, is_token_ids, list_prompts
from jaxlora.inference.record_prompts import read_prompts
from jaxlora.inference.scoring import pooling_of
from jaxlora.lora.adapter import Adapter, as_base
from jaxlora.models.model import Model
from jaxlora.rl.rewards import Answered, Rewards, read_rewards

_MOST_ANSWERS = 10_000  # To one prompt.


@dataclasses.dataclass(frozen=True)
class Best:
    """The best answer to one prompt, and every answer that was drawn with its score."""

    text: str
    score: float
    answers: list[str]
    scores: list[float]
    finish_reason: str = "stop"  # The best answer's, as is its reasoning.
    reasoning: str | None = None


def best_of_n(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    reward: Any,
    n: int = 4,
    adapter: Adapter | None = None,
    max_new_tokens: int = 128,
    temperature: float = 1.0,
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
    pooling: str | None = None,
    fields: Mapping[str, Sequence[Any]] | None = None,
) -> Any:
    """Draw `n` answers to each prompt, and keep the one that `reward` scores highest.

    Args:
        prompts: Strings, lists of messages or records with images, as for `generate`. Token ids are refused.
        reward: A function with TRL's signature, "exact_match", "last_number", "math", a whole reward model, a reward
            adapter for the same base, a value function, or a list of these with optional weights, as for `GRPO`. A
            value function is given
            `embed(model, tokenizer, [{"prompt": prompt, "completion": answer}, ...])`, so train it on those.
        n: How many answers to draw for each prompt, at most 10,000.
        adapter: The adapter that writes the answers, or None for the base alone.
        temperature: Higher gives more varied answers. It must be above 0 when `n` is more than 1.
        model, tokenizer, max_new_tokens, top_k, top_p, stop_tokens, seed, batch_size: As for `generate`.
        min_p, repetition_penalty, stop_strings, tools, chat_template_kwargs: As for `generate`.
        pooling: The pooling of `embed` that a value function was trained on. By default, its `embed_pooling`.
        fields: Other arguments for reward functions, each with a value for each prompt, such as `{"answer": ["4"]}`.

    Returns:
        A list with a `Best` for each prompt, or one `Best` for a prompt that is not in a list. It has the winner's
        `text`, `score` and `finish_reason`, and all the `answers` and `scores`.

    Example:
        >>> jl.best_of_n(model, tokenizer, "Once upon a time", adapter=adapter, reward=reward, n=4).text
    """
    check_number("n", n, whole=True, least=1, most=_MOST_ANSWERS)
    as_base(model)
    listed, single = list_prompts(prompts)
    records = _as_records(listed, tokenizer, adapter) if isinstance(tokenizer, Tokenizer) else []
    names = dict.fromkeys(name for each in records for name in each.others)
    fields = {**{name: [each.others.get(name) for each in records] for name in names}, **(fields or {})}
    terms = read_rewards(model, reward, fields)
    value_functions = [term.judge for term in terms if hasattr(term.judge, "score_many")]
    check_choice("pooling", pooling, (None, "mean", "last") if value_functions else (None,))
    for each in value_functions:
        pooling_of(each, pooling)
    if n > 1 and temperature == 0:
        raise InputError("At temperature 0 all n answers are the same. Set a temperature such as 1.")
    if tokenizer is None or any(map(is_token_ids, listed)):
        raise InputError("best_of_n scores text, so it needs a tokenizer, and strings or messages, not token ids.")
    for name, values in fields.items():
        if not isinstance(values, list | tuple) or len(values) != len(listed):
            raise InputError(f"fields[{name!r}] must be a list with a value for each of the {len(listed)} prompts.")
    repeated = [prompt for prompt in listed for _ in range(n)]
    drawn = generate(
        model,
        tokenizer,
        repeated,
        adapter=adapter,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        stop_tokens=stop_tokens,
        seed=seed,
        batch_size=batch_size,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop_strings=stop_strings,
        tools=tools,
        chat_template_kwargs=chat_template_kwargs,
        details=True,
    )
    groups, template = [], {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    for number, record in enumerate(records):
        context = record.context | {name: value for name, value in template.items() if value}
        own = Fields(record.prompt, context, {name: values[number] for name, values in fields.items()})
        groups.append(Answered(own, drawn[number * n : (number + 1) * n]))
    rewards, results = Rewards(terms, model, tokenizer, tuple(fields), pooling), []
    for group, scores in zip(groups, rewards.total(rewards.of(groups)).reshape(-1, n) if groups else (), strict=True):
        best = int(np.nan_to_num(scores, nan=-np.inf).argmax())
        texts = [str(each.text) for each in group.answers]
        won = group.answers[best]
        results.append(Best(texts[best], float(scores[best]), texts, scores.tolist(), won.finish_reason, won.reasoning))
    return results[0] if single else results


def _as_records(prompts: list[Any], tokenizer: Tokenizer, adapter: Adapter | None) -> list[Fields]:
    """Rewards get a record, or messages that hold images, as they do in GRPO."""

    def is_read(prompt: Any) -> bool:
        if isinstance(prompt, Mapping):
            return True
        has_parts = isinstance(prompt, list | tuple) and any(
            isinstance(each, Mapping) and (len(each) > 2 or not isinstance(each.get("content"), str)) for each in prompt
        )
        return has_parts and tokenizer.reads_images and isinstance(tokenizer.encode_prompt(prompt), PromptIds)

    found = [Fields(each, {"prompt": each}, {}) for each in prompts]
    if numbers := [number for number, each in enumerate(prompts) if is_read(each)]:
        records = [prompts[n] if isinstance(prompts[n], Mapping) else {"prompt": prompts[n]} for n in numbers]
        data = read_prompts(records, tokenizer, adapter)
        for index, number in enumerate(numbers):
            found[number] = data.fields(index)
    return found
