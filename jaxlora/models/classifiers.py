"""Whole reward models and classifiers, which have a small head named `score` in place of `lm_head`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError, check_number
from jaxlora.models.config import ModelConfig

_MOST_LABELS = 10**6


def is_classifier(given: Mapping[str, Any]) -> bool:
    """From config.json's values. A model with a head of any other kind is refused by name."""
    names = given["architectures"] if isinstance(given.get("architectures"), list) else ()
    for name in map(str, names):
        if name.endswith("ForSequenceClassification"):
            return True
        if re.search("Classification|Reward|QuestionAnswering|MultipleChoice", name):
            raise InputError(
                f"architectures has {name}, whose head jaxlora does not implement. It reads language models, and "
                "reward models and classifiers whose architecture ends in ForSequenceClassification."
            )
    return False


def with_head(config: ModelConfig, given: Mapping[str, Any]) -> ModelConfig:
    """`config`, with the head that config.json's values name."""
    if not is_classifier(given):
        return config
    names = given.get("id2label") or {}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"id2label is {names!r:.100}; it must give a name to each number from 0 up.")
    check_number(
        "num_labels", count := len(names) or given.get("num_labels", 2), whole=True, least=1, most=_MOST_LABELS
    )
    if count > 1 and (problem := given.get("problem_type")) not in (None, "single_label_classification"):
        raise InputError(f"problem_type is {problem!r}, and jaxlora reads only one score or a choice of one class.")
    labels = tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(count))
    if len(set(labels)) < count:
        raise InputError("id2label gives two classes the same name. Rename one.")
    storage = config.storage._replace(unused=rf"{config.storage.unused}|lm_head\.weight")
    return dataclasses.replace(
        config,
        labels=labels,
        tie_word_embeddings=False,
        storage=storage,
    )


def before_padding(batch: Batch, pad: int | None) -> Batch:
    """With each sequence's last slot where transformers reads a model's own head: its last token that is not `pad`."""
    if pad is None:
        return batch
    slots, last = jnp.arange(batch.tokens.shape[1]), batch.last_slot[..., None]
    is_own = (slots <= last) & (last < batch.end[:, None])
    is_read = is_own & ((batch.tokens != pad) | (batch.positions == 0))[:, None]
    return dataclasses.replace(batch, last_slot=jnp.where(is_read, slots, 0).max(-1))
