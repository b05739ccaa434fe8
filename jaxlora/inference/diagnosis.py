"""`diagnose`: whether a model's real weights work in jaxlora."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxlora.data import Tokenizer, load_inputs
from jaxlora.errors import InputError
from jaxlora.inference.scoring import POOLS, read_steadily
from jaxlora.models.cache import decode_step, prefill
from jaxlora.models.decoder import check_model, forward
from jaxlora.models.model import Model

# Plain English, since every model has read some. The first two start alike, so a packed row shares that part.
TEXTS = (
    "The river rises in the mountains and flows south to the sea. In spring, when the snow melts, the water is high "
    "and fast, and the fields along its banks are often flooded for several weeks.",
    "The river rises in the mountains and is fed by many small streams. Most of the people who live in the valley are "
    "farmers, and they depend on it for the water that their crops and animals need.",
    "To make bread, mix the flour, water, salt and yeast in a large bowl. Knead the dough for ten minutes, cover it "
    "with a cloth, and leave it in a warm place until it has doubled in size.",
    "She looked at her watch and saw that it was almost midnight. The last train had already left, so she picked up "
    "her bag and began to walk home through the empty streets.",
)
# Nothing predicts these the first time. The second time they cost little, if attention and positions work.
WORDS = (
    "lantern, cabbage, orbit, velvet, hammer, pigeon, glacier, ticket, violin, meadow, copper, ladder, onion, harbor, "
    "pencil, tiger, blanket, comet, saddle, lemon, tunnel, mirror, falcon, basket, marble, candle, desert, anchor."
)
_REQUEST = [{"role": "user", "content": "Write a few sentences about anything."}]
_LOSS_LIMIT, _RECALL_LIMIT = 1.5, 0.6  # Bits a byte, which do not depend on the tokenizer.
_DECODED = 8
# The most that rounding explains, in float32 and in 16 bits.
_CACHED_LIMITS, _PACKED_LIMITS = (0.002, 0.1), (0.002, 0.15)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One measurement, which passes if it is no more than its limit."""

    name: str
    value: float
    limit: float
    meaning: str
    advice: str  # For when it fails.

    @property
    def ok(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        verdict = "ok" if self.ok else f"FAILED. {self.advice}"
        return f"{self.name}: {self.value:.3g} {self.meaning} (at most {self.limit:g}): {verdict}"


def diagnose(model: Model, tokenizer: Tokenizer) -> list[Finding]:
    """Check a model on a few built-in texts: its loss, its recall, its cached decoding and its packed rows.

    Args:
        model: From `load_model`. A reward model or a classifier gets only the last check.
        tokenizer: From `load_tokenizer`.

    Returns:
        A finding for each check, with its `name`, `value`, `limit` and `ok`. Printing one explains it.

    Example:
        >>> print(*jl.diagnose(model, tokenizer), sep="\\n")
    """
    check_model(model)
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(f"tokenizer must come from jaxlora.load_tokenizer; this is a {type(tokenizer).__name__}.")
    texts, is_rounded = [tokenizer.encode(text) for text in TEXTS], model.dtype != np.float32
    advice = 'If it also fails with dtype="float32" (--dtype float32), that is a fault in jaxlora; please report it.'
    findings = []
    if not model.config.labels:
        suspects = "The weights, config.json and the tokenizer may not belong together, or a file may be damaged."
        overflow = " Or float16 has overflowed." * (model.dtype == np.float16)
        loss, recall = _losses(model, tokenizer)
        moved = _cached(model, texts)
        findings += [
            Finding("Loss", loss, _LOSS_LIMIT, "bits a byte of plain English", suspects + overflow),
            Finding("Recall", recall, _RECALL_LIMIT, "bits a byte of a list read before", suspects + overflow),
            Finding("Cached decoding", moved, _CACHED_LIMITS[is_rounded], "of the probability moves", advice),
        ]
    meaning = "of the distance between texts"
    return [*findings, Finding("Packed examples", _packed(model, texts), _PACKED_LIMITS[is_rounded], meaning, advice)]


def _log_softmax(logits: object) -> np.ndarray:
    wide = np.asarray(logits, np.float64)
    wide = wide - wide.max(-1, keepdims=True)
    return wide - np.log(np.exp(wide).sum(-1, keepdims=True))


def _logprobs(model: Model, ids: list[int], first: int, length: int) -> np.ndarray:
    """Of the token after each of `ids`, from the `first` on. They are padded to `length`, so few programs serve all."""
    return _log_softmax(np.asarray(forward(model, np.pad(ids, (0, length - len(ids)))))[first : len(ids)])


def _losses(model: Model, tokenizer: Tokenizer) -> tuple[float, float]:
    """Of the texts and of the repeated words. Some chat models are poor at bare text, so they may be an answer too."""
    starts = [tokenizer.encode(""), *([tokenizer.encode_prompt(_REQUEST)] if tokenizer.has_chat_template else [])]

    def bits_a_byte(pairs: Sequence[tuple[str, str]]) -> float:
        """Of each pair's second text after its first."""
        parts = [[tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in pairs]
        length = max(map(len, starts)) + max(len(context + text) for context, text in parts)
        nats = np.zeros(len(starts))
        for (number, start), (context, text) in itertools.product(enumerate(starts), parts):
            logprobs = _logprobs(model, start + context + text[:-1], len(start + context), length)
            nats[number] -= logprobs[np.arange(len(text) - 1), text[1:]].sum()
        return float(nats.min()) / math.log(2) / sum(len(text.encode()) for _, text in pairs)

    return bits_a_byte([("", text) for text in TEXTS]), bits_a_byte([(f"{WORDS} {' '.join(TEXTS[:2])}\n\n", WORDS)])


def _cached(model: Model, texts: list[list[int]]) -> float:
    """The total variation distance between the two ways to predict a token, as a mean over each text's last few."""
    length = max(map(len, texts))
    logits, cache = prefill(model, [ids[:-_DECODED] for ids in texts], capacity=length)
    steps = [_log_softmax(logits)]
    for step in range(-_DECODED, 0):
        logits, cache = decode_step(cache, np.array([ids[step] for ids in texts]), donate=True)
        steps.append(_log_softmax(logits))
    whole = np.stack([_logprobs(model, ids, len(ids) - len(steps), length) for ids in texts], 1)
    return float(np.abs(np.exp(steps) - np.exp(whole)).sum(-1).mean() / 2)


def _packed(model: Model, texts: list[list[int]]) -> float:
    """How far packing moves a text's mean hidden state, as a share of how far the texts lie from their own mean."""

    def states(some: list[list[int]]) -> np.ndarray:
        data = load_inputs([{"input_ids": ids} for ids in some], progress=False)
        return read_steadily(model, None, data, POOLS["mean"])

    try:
        packed, single = states(texts), np.concatenate([states([ids]) for ids in texts])
    except InputError:  # They are not finite.
        return math.nan
    spread = np.linalg.norm(single - single.mean(0), axis=-1).mean()
    return float(np.linalg.norm(packed - single, axis=-1).max() / spread) if spread else math.nan
