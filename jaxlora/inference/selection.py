"""Drawing several answers and keeping the one that a reward model or a value function likes best."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.inference.checks import check_scores
from jaxlora.inference.generation import StopStrings, StopTokens, generate, is_token_ids, list_prompts
from jaxlora.inference.scoring import embed, score
from jaxlora.lora.adapter import Adapter, as_base
from jaxlora.lora.apply import check_fits
from jaxlora.models.model import Model


@dataclasses.dataclass(frozen=True)
class Best:
    """The best answer to one prompt, and every answer that was drawn with its score."""

    text: str
    score: float
    answers: list[str]
    scores: list[float]
    finish_reason: str = "stop"  # The best answer's.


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
) -> Any:
    """Draw `n` answers to each prompt, and keep the one that `reward` scores highest.

    Args:
        model: From `load_model`.
        tokenizer: From `load_tokenizer`.
        prompts: Strings or lists of messages, as for `generate`. Token ids are refused.
        reward: A reward adapter for the same base, or a value function: anything with `score_many(vectors)`. A value
            function is given `embed(model, tokenizer, [{"prompt": prompt, "completion": answer}, ...])`, so train it on
            those.
        n: How many answers to draw for each prompt.
        adapter: The adapter that writes the answers, or None for the base alone.
        max_new_tokens: The most tokens in an answer.
        temperature: Higher gives more varied answers. It must be above 0 when `n` is more than 1.
        top_k: Draw only from this many of the likeliest tokens. It needs a temperature above 0.
        top_p: Draw only from the fewest likeliest tokens whose probabilities add up to this. It needs a temperature
            above 0 too.
        stop_tokens: Ids or tokens' texts, in place of the model's own. The one that ends an answer is left out of it.
        seed: The same seed draws the same answers.
        batch_size: How many answers are drawn at once.
        min_p, repetition_penalty, stop_strings, tools, chat_template_kwargs: As for `generate`.
        pooling: The pooling of `embed` that a value function was trained on. By default it is the one that the value
            function noted from its samples, or else "mean".

    Returns:
        A list with a `Best` for each prompt, or one `Best` for a prompt that is not in a list. It has the winner's
        `text`, `score` and `finish_reason`, and all the `answers` and `scores`.

    Example:
        >>> jl.best_of_n(model, tokenizer, "Once upon a time", adapter=adapter, reward=reward, n=4).text
    """
    check_number("n", n, whole=True, least=1)
    _check_reward(model, reward)
    check_choice("pooling", pooling, (None,) if isinstance(reward, Adapter) else (None, "mean", "last"))
    if n > 1 and temperature == 0:
        raise InputError("At temperature 0 all n answers are the same. Set a temperature such as 1.")
    listed, single = list_prompts(prompts)
    if tokenizer is None or any(map(is_token_ids, listed)):
        raise InputError("best_of_n scores text, so it needs a tokenizer, and strings or messages, not token ids.")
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
    texts, context = [each.text for each in drawn], {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    records = [{"prompt": prompt, "completion": text, **context} for prompt, text in zip(repeated, texts, strict=True)]
    if isinstance(reward, Adapter):
        scores = score(model, tokenizer, records, adapter=reward)
    else:
        pooling = pooling or getattr(reward, "embed_pooling", None) or "mean"
        scores = np.asarray(reward.score_many(embed(model, tokenizer, records, pooling=pooling)))
    results = []
    for start in range(0, len(texts), n):
        answers, marks = texts[start : start + n], scores[start : start + n]
        best = drawn[start + marks.argmax()]
        results.append(Best(best.text, float(marks.max()), answers, marks.tolist(), best.finish_reason))
    return results[0] if single else results


def _check_reward(model: Model, reward: Any) -> None:
    as_base(model)
    if not hasattr(reward, "score_many"):
        check_scores(reward)
        check_fits(model, reward)
        return
    # Refused now, not after all the answers have been drawn.
    if hasattr(reward, "is_ready") and not reward.is_ready():
        raise InputError("The value function has too little feedback to rank answers. Train it on a few more first.")
    reward.score_many(np.zeros((1, model.config.hidden_size), np.float32))
