"""One sampled sequence, as it is trained on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlora.errors import InputError
from jaxlora.inference.answers import Answer


@dataclasses.dataclass(frozen=True, eq=False)
class Trajectory:
    """A prompt and an answer to it, as token ids. `Trainer.sample` makes these, and `Trainer.pack` trains on them.

    Args:
        tokens: [T] int32, the prompt and then the answer. An answer that stopped ends in its stop token.
        sampled: [T] bool, which of the tokens the model drew. They become the labels.
        logprobs: The log-probability of each of those when it was drawn.
        answer: The answer's `text`, `reasoning` and `finish_reason`.
        fields: The other fields of the prompt's record, such as its right answer.
        extras: Numbers by name, which `pack` puts in `batch.extras`. Those of `sample` are the prompt's.
        environment: The object that it was played in, if any, until that is reset for the next batch.

    Example:
        >>> own = jl.Trajectory(prompt_ids + answer_ids, [False] * len(prompt_ids) + [True] * len(answer_ids))
    """

    tokens: np.ndarray
    sampled: np.ndarray
    logprobs: np.ndarray | None = None
    answer: Answer | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, float] = dataclasses.field(default_factory=dict)
    environment: Any = None

    def __post_init__(self) -> None:
        tokens, sampled = np.asarray(self.tokens), np.asarray(self.sampled, bool)
        if tokens.ndim != 1 or tokens.shape != sampled.shape or tokens.dtype.kind not in "iu":
            raise InputError("A trajectory needs a list of token ids, and as many values of True or False in sampled.")
        if not sampled.any() or sampled[0]:
            raise InputError("A trajectory needs a prompt of one token or more, and at least one sampled token.")
        object.__setattr__(self, "tokens", tokens.astype(np.int32))
        object.__setattr__(self, "sampled", sampled)
