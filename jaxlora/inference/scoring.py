"""A score or a vector for each text, computed on the packed rows that training uses."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxlora.arrays import LastStates, MeanStates
from jaxlora.batch import Batch, Layout
from jaxlora.data import Dataset, Loader, Tokenizer, load_inputs, prefetch
from jaxlora.data.pack.loader import pack_update
from jaxlora.data.pack.row_lengths import steady_packer
from jaxlora.device_memory import advising
from jaxlora.errors import InputError, check_choice
from jaxlora.inference.checks import can_share_prefixes, check_inputs, check_scores, not_finite
from jaxlora.inference.images import ImageEncoder, adapts_tower
from jaxlora.inference.tuned import as_trained, warn_of_another_template, with_trained_columns
from jaxlora.kernels import Kernels, default_device
from jaxlora.kernels.compiling import KernelJit
from jaxlora.lora.adapter import Adapter, labels_of
from jaxlora.lora.apply import bind, project
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.lora.sites import SCORE
from jaxlora.models.classifiers import before_padding
from jaxlora.models.decoder import Bound, states_of
from jaxlora.models.model import Model

_PACKED_TOGETHER = 256

# (bound adapter, final hidden states [R, T, hidden], batch) -> a value for each sequence [R, S, ...]
Reader = Callable[[Bound, jax.Array, Batch], jax.Array]


class Prediction(NamedTuple):
    """What a classifier makes of one input."""

    label: str
    probabilities: dict[str, float]
    logits: np.ndarray


def score(
    model: Model, tokenizer: Tokenizer | None, inputs: Any, *, adapter: Adapter | None = None, progress: bool = False
) -> Any:
    """Rate each input with a reward adapter or a reward model, or classify it with a classifier.

    Args:
        model: From `load_model`.
        tokenizer: From `load_tokenizer`. Inputs that are already tokenised need none.
        inputs: A list of texts, conversations or records, any source that `load_data` reads, or the result of
            `jaxlora.data.load_inputs`. Each is tokenised as an answer with the same content is in preference data.
        adapter: What `train` gives with the objective "reward" or "classify", or a PEFT adapter for SEQ_CLS. A
            whole reward model or classifier needs none.
        progress: Show a progress bar.

    Returns:
        A float32 NumPy array [inputs] of scores, in order, each read at its input's last token. From a
        classifier, a list with each input's `label`, `probabilities` by class, and `logits`.

    Example:
        >>> jl.score(model, tokenizer, [{"prompt": "2 + 2 =", "completion": " 4"}], adapter=reward)
    """
    found = _read_each(model, tokenizer, inputs, adapter, _head_of(model, adapter), progress)
    return _predictions(found, classes) if (classes := _classes(model, adapter)) else found


def scores_in_turn(
    model: Model, tokenizer: Tokenizer | None, inputs: Any, adapter: Adapter | None, **options: Any
) -> tuple[Dataset, Iterator[Any]]:
    """The inputs as they are read with `options`, and what `score` gives for each, as soon as that is known."""
    reader, classes = _head_of(model, adapter), _classes(model, adapter)
    data = _checked_inputs(model, tokenizer, inputs, adapter, reader, **options)
    parts = _read_in_turn(model, adapter, data, reader, _room_for(model, adapter, data, reader))
    return data, (each for part in parts for each in (_predictions(part, classes) if classes else part))


def _head_of(model: Model, adapter: Adapter | None) -> Reader:
    if _classes(model, adapter):
        return read_logits
    check_scores(adapter, model)
    return read_scores


def _predictions(logits: np.ndarray, classes: tuple[str, ...]) -> list[Prediction]:
    odds = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return [
        Prediction(classes[own.argmax()], dict(zip(classes, shares.tolist(), strict=True)), own)
        for own, shares in zip(logits, odds / odds.sum(-1, keepdims=True), strict=True)
    ]


def _classes(model: Model, adapter: Adapter | None) -> tuple[str, ...]:
    own = labels_of(model) if adapter is None else getattr(adapter, "classes", ())
    return own if own[1:] else ()


def embed(
    model: Model,
    tokenizer: Tokenizer | None,
    inputs: Any,
    *,
    adapter: Adapter | None = None,
    pooling: str = "mean",
    progress: bool = False,
) -> np.ndarray:
    """Turn the inputs into a float32 NumPy array [inputs, hidden], made from the model's final hidden states.

    Args:
        model, tokenizer, inputs, progress: As for `score`.
        adapter: The adapter to apply, or None for the base alone.
        pooling: Take the "mean" of each input's final hidden states, or the "last" one.

    Example:
        >>> vectors = jl.embed(model, tokenizer, ["A calm sea.", "A storm at night."])
    """
    check_choice("pooling", pooling, POOLS)
    vectors = _read_each(model, tokenizer, inputs, adapter, POOLS[pooling], progress)
    return vectors.view(LastStates if pooling == "last" else MeanStates)


def pooling_of(value_function: Any, given: str | None = None) -> str:
    """The pooling of the vectors that a value function is to score."""
    noted = getattr(value_function, "embed_pooling", None)
    if not (pooling := given or noted):
        raise InputError(
            "The value function does not say which pooling of embed it was trained on. Set its embed_pooling to "
            "'mean' or 'last', and save it again if it comes from a folder."
        )
    check_choice("embed_pooling", pooling, POOLS)
    return pooling


def reading_for(adapter: Adapter | None, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The options of `load_inputs` with which an adapter's head, or else the model's, reads as it did in training."""
    if not isinstance(adapter, Adapter):
        return {"add_eos": isinstance(tokenizer, Tokenizer) and tokenizer.adds_eos}
    recorded = (format_of(adapter) or ChatFormat()).reading
    # A reward is about the answer, which comes last, so its input is not cut.
    names = ("keep_reasoning", "max_length") if adapter.classes else ("keep_reasoning",)
    return {name: recorded[name] for name in names if name in recorded} | {"add_eos": not adapter.classes}


def read_logits(bound: Bound, states: jax.Array, batch: Batch) -> jax.Array:
    """Float32 outputs [R, S, labels] of an adapter's head, from final hidden states [R, T, hidden]."""
    return project(Kernels(), bound[SCORE], _last(bound, states, batch).astype(jnp.float32))


def read_scores(bound: Bound, states: jax.Array, batch: Batch) -> jax.Array:
    return read_logits(bound, states, batch)[..., 0]


def _mean(bound: Bound, states: jax.Array, batch: Batch) -> jax.Array:
    # A sequence's tokens are the slots that its last one sees.
    last = batch.last_slot[..., None]
    member = ((jnp.arange(states.shape[1]) <= last) & (last < batch.end[:, None])).astype(jnp.float32)
    return jnp.matmul(member, states.astype(jnp.float32), precision="highest") / member.sum(-1, keepdims=True)


def _last(bound: Bound, states: jax.Array, batch: Batch) -> jax.Array:
    return jnp.take_along_axis(states, batch.last_slot[..., None], axis=1)


POOLS: dict[str, Reader] = {"mean": _mean, "last": _last}


@functools.partial(KernelJit, static_argnums=3)
def _read(model: Model, bound: Bound, batch: Batch, reader: Reader) -> jax.Array:
    states = states_of(model, bound, batch)
    if labels_of(model) and reader in (read_logits, read_scores):
        bound, batch = {SCORE: model.module(SCORE), **bound}, before_padding(batch, model.config.pad_token_id)
    return reader(bound, states, batch)


def _read_each(
    model: Model,
    tokenizer: Tokenizer | None,
    inputs: Any,
    adapter: Adapter | None,
    reader: Reader,
    progress: bool,
) -> np.ndarray:
    data = _checked_inputs(model, tokenizer, inputs, adapter, reader, progress=progress)
    return read_packed(model, adapter, data, reader, progress)


def _checked_inputs(
    model: Model, tokenizer: Tokenizer | None, inputs: Any, adapter: Adapter | None, reader: Reader, **options: Any
) -> Dataset:
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs  # They may be read more than once.
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping) and "role" in inputs[0]:
        inputs = [inputs]
    is_scored = reader in (read_logits, read_scores)
    if isinstance(data := inputs, Dataset):
        if given := options.keys() - {"progress"}:
            raise InputError(f"The data is already loaded, so {', '.join(given)} cannot apply. Pass its source.")
        tokenizer = data.tokenizer
    else:
        read = functools.partial(load_inputs, inputs, tokenizer and as_trained(tokenizer, adapter))
        options = reading_for(adapter, tokenizer) | options if is_scored else options
        data = with_trained_columns(format_of(adapter) if is_scored else None, read, **options)
    if len(data) and data.kind != "inputs":
        raise InputError("This data was prepared for training. Pass its source, or read that with load_inputs.")
    check_inputs(data.kind, model, adapter, data)
    prompts = data.sources[0].origin.prompts
    add_eos = reader is read_scores if adapter else reading_for(None, tokenizer)["add_eos"]
    if is_scored and "plain" in prompts.get("forms", ()) and add_eos == ("ending" in prompts):
        raise InputError(
            f"For this {'adapter' if adapter else 'model'}, give load_inputs add_eos={add_eos}, as it was trained."
        )
    if is_scored and tokenizer:
        _check_prompted_as_trained(adapter, tokenizer, prompts.get("forms", ()))
    return data


def _check_prompted_as_trained(adapter: Adapter | None, tokenizer: Tokenizer, forms: Sequence[str]) -> None:
    chat = (format_of(adapter) or ChatFormat()).chat
    if chat and "plain" in forms:
        raise InputError(
            "This adapter was trained on conversations, and some of these inputs are bare text. Give each as messages, "
            "or as a prompt and a completion. To score them as they stand, use load_tuned(chat=False) (--no-chat)."
        )
    if chat is False and "chat" in forms:
        raise InputError(
            "This adapter was trained on plain text, and some of these inputs go through the chat template. Give each "
            "as text, or as prompt and completion strings. To use the template, use load_tuned(chat=True) (--chat)."
        )
    if "chat" in forms:
        warn_of_another_template(tokenizer, adapter)


def read_packed(
    model: Model, adapter: Adapter | None, data: Dataset, reader: Reader, progress: bool = False
) -> np.ndarray:
    """`score` or `embed` in rows whose length suits the inputs."""
    results = _room_for(model, adapter, data, reader)
    with tqdm(total=len(data), unit=" inputs", disable=not progress, leave=False) as bar:
        for part in _read_in_turn(model, adapter, data, reader, results):
            bar.update(len(part))
    return results


def _read_in_turn(
    model: Model, adapter: Adapter | None, data: Dataset, reader: Reader, results: np.ndarray
) -> Iterator[np.ndarray]:
    """Fill `results` from the start, and give each stretch of them as it is filled."""
    if not len(data):
        return
    loader = Loader(data, batch_size=_PACKED_TOGETHER, layout=_layout(model, data), shuffle=False, pixels=False)
    with contextlib.closing(prefetch(loader, range(loader.steps_per_epoch))) as updates:
        model = model.with_tower() if data.pictures and adapts_tower(adapter) else model
        bound, done = bind(model, adapter), 0
        for update in updates:
            _read_into(results, model, bound, update.batches, reader)
            yield results[done : (done := done + update.examples)]


def read_steadily(model: Model, adapter: Adapter | None, data: Dataset, reader: Reader) -> np.ndarray:
    """`score` or `embed` in rows whose length does not depend on the inputs, so that a run compiles them once."""
    packer, examples = steady_packer([model.kernels.row_length], Layout(), 0), [data[n] for n in range(len(data))]
    results = _room_for(model, adapter, data, reader)
    model = model.with_tower() if data.pictures and adapts_tower(adapter) else model
    _read_into(
        results, model, bind(model, adapter), pack_update(0, examples, packer, _layout(model, data)).batches, reader
    )
    return results


def _room_for(model: Model, adapter: Adapter | None, data: Dataset, reader: Reader) -> np.ndarray:
    width = len(_classes(model, adapter)) if reader is read_logits else model.config.hidden_size
    return np.zeros(len(data) if reader is read_scores else (len(data), width), np.float32)


def _layout(model: Model, data: Dataset) -> Layout:
    kernels, share = model.kernels, can_share_prefixes(model, data.longest)
    return Layout(row_length=kernels.row_length, share_prefixes=share, max_shapes=kernels.max_shapes)


def _read_into(results: np.ndarray, model: Model, bound: Bound, batches: list[Batch], reader: Reader) -> None:
    with advising("scoring", default_device(), "lower max_length", "quantise the model"):
        started: Iterable[jax.Array] = (_read(model, bound, batch, reader) for batch in batches)
        if any(batch.images for batch in batches):  # Features are large, so one batch has them at a time.
            started = (_read(model, bound, batch, reader) for batch in map(ImageEncoder(model, bound).attach, batches))
        else:
            started = list(started)
        for batch, values in zip(batches, started, strict=True):
            real = batch.sequence_id >= 0
            results[batch.sequence_id[real]] = found = np.asarray(values)[real]
            if not np.isfinite(found).all():
                raise not_finite(model, "outputs")
