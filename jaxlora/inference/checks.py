"""Refusing a model, adapter and data set that do not go together, before anything is compiled."""

from collections.abc import Sequence
from typing import Any

from jaxlora.data.images.picture import Picture
from jaxlora.errors import InputError, logger
from jaxlora.lora.adapter import Adapter, labels_of, vocabulary_of
from jaxlora.lora.apply import check_fits
from jaxlora.lora.chat_format import format_of
from jaxlora.lora.sites import SCORE
from jaxlora.models.decoder import check_length
from jaxlora.models.model import Model

_STRETCH = 4  # Scaled RoPE can take a model this many times past the positions that its config states.
_LONG_TOKEN = 32  # Characters. No text has tokens of this length on average.

# For each kind of data, what it is, and the objectives that take it.
_KINDS = {
    "sft": ("SFT data", "sft"),
    "preference": ("preference data, with chosen and rejected answers", "dpo or reward"),
    "unpaired": ("answers marked as good or bad", "kto"),
    "classes": ("texts with classes", "classify"),
    "prompts": ("prompts to answer", "grpo"),
}


def check_inputs(kind: str, model: Any, adapter: Any, data: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"The built-in objectives need a model from load_model, not a {type(model).__name__}. "
            "For another model, pass your own objective."
        )
    if adapter is not None:
        check_fits(model, adapter)
    if not hasattr(data, "max_token_id"):
        raise InputError(f"Expected data from load_data, not a {type(data).__name__}. Call load_data(it, tokenizer).")
    if data.kind == "inputs" != kind:
        raise InputError("This data was read for scoring. Read it with load_data.")
    if data.kind != kind:
        (given, takers), (needed, name) = _KINDS[data.kind], _KINDS[kind]
        reading = f", or pass objective={name!r} to load_data" if kind not in ("sft", "preference") else ""
        raise InputError(f"This objective needs {needed}. This is {given}, so choose the objective {takers}{reading}.")
    if kind == "preference" and adapter is not None and adapter.has_head and _is_for_generation(data):
        raise InputError(
            "These pairs were written as they are generated, and a reward model reads them as the chat template writes "
            "them. Pass objective='reward' to load_data."
        )
    if data.max_token_id >= (size := vocabulary_of(model, adapter)):
        raise InputError(
            f"The data holds token id {data.max_token_id}, outside the model's vocabulary of {size}. "
            "Use the tokenizer that belongs to this model or, for added tokens, the adapter that was trained with them."
        )
    check_images(model, data.pictures)
    trained = format_of(adapter)
    if trained and data.pictures and data.tokenizer and data.tokenizer.reads_images_unlike(trained):
        logger.warning(
            "These images were prepared with another max_image_tokens than the adapter was trained with. The tokenizer "
            "from load_tuned has that one."
        )
    check = check_readable if kind in ("inputs", "prompts") else check_length
    check(model, data.longest, "Lower max_length (--max-length): the longest example has")
    if data.longest > model.config.max_position_embeddings:
        logger.warning(
            "The longest example has %d tokens, but the model was made for %d. Consider a lower max_length.",
            data.longest,
            model.config.max_position_embeddings,
        )


def check_images(model: Model, pictures: Sequence[Picture]) -> None:
    """Refuse images for a model without a tower, and those that were cut up for another."""
    for picture in {id(each.processor): each for each in pictures}.values():
        tower, (rows, columns) = model.config.tower, picture.grids[0]
        if picture.processor.side != tower.side or tower.tile_tokens not in (None, rows * columns):
            raise InputError(
                f"These images were prepared for another vision tower than that of {model.name}. Use the tokenizer "
                "and the preprocessor_config.json that belong to this model."
            )


def check_readable(model: Model, length: int, subject: str) -> None:
    """Refuse a sequence so far past the model's positions that reading it would take long and give nothing of use."""
    check_length(model, length, subject)
    if length > _STRETCH * (positions := model.config.max_position_embeddings):
        raise InputError(
            f"{subject} {length:,} tokens, over {_STRETCH} times the {positions:,} that the model was made for."
        )


def check_characters(model: Model, prompt: Any) -> None:
    """Refuse text that cannot pass `check_readable`, before time and memory go into tokenising it."""
    messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
    size = sum(
        len(text) for each in messages if isinstance(each, dict) and isinstance(text := each.get("content"), str)
    )
    if size > _LONG_TOKEN * _STRETCH * (positions := model.config.max_position_embeddings):
        raise InputError(f"It has {size:,} characters, and the model was made for {positions:,} tokens. Shorten it.")


class NotFinite(InputError):
    """A model's outputs were not finite."""


def not_finite(model: Model, what: str) -> InputError:
    overflow = ' Or float16 has overflowed: load the model with dtype="float32" or "bfloat16".'
    return NotFinite(
        f"The model's {what} are not finite. Check the adapter: its training may have diverged."
        + overflow * (model.dtype == "float16")
    )


def can_share_prefixes(model: Any, longest: int) -> bool:
    """Long RoPE turns all of a long sequence in another way, so its start is not that of a short one."""
    long_after = model.config.long_after if isinstance(model, Model) else None
    return long_after is None or longest <= long_after


def check_scores(adapter: Adapter | None, model: Any = None) -> None:
    """Refuse an adapter, or without one a whole `model`, that does not give one score a sequence."""
    if adapter is None and (own := labels_of(model)):
        if own[1:]:
            raise InputError(f"{model.name} classifies into {len(own)} labels; a reward model has num_labels=1.")
        return
    if not isinstance(adapter, Adapter) or not adapter.has_head:
        raise InputError(
            "Scoring needs a reward adapter, which has a head. Train one with the reward objective, "
            "or load a PEFT adapter whose task_type is SEQ_CLS, or a whole reward model."
        )
    if (labels := adapter.weights[SCORE]["weight"].shape[-2]) != 1:
        raise InputError(f"This adapter classifies into {labels} labels; a reward adapter has num_labels=1.")


def _is_for_generation(data: Any) -> bool:
    """Whether `data` differs from what the template writes, though nobody asked for that."""
    return bool(data.counts["reprompted"]) or any(each.made_with.get("kept_by_default") for each in data.sources)
