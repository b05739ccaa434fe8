"""The model's outputs for a batch's labels. The head runs on labelled slots only, a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError
from jaxlora.kernels.attention import capped
from jaxlora.kernels.indices import indices_of
from jaxlora.kernels.scopes import stage
from jaxlora.kernels.weights import take_rows
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import FROZEN, Module, bind, project
from jaxlora.models.decoder import Bound, Decoded, check_model, check_predicts_tokens, head_inputs, module_of, run_batch
from jaxlora.models.model import Model
from jaxlora.parallel.sharded import gathered


def label_logprobs(
    model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None = None, *, temperature: float = 1.0
) -> jax.Array:
    """Compute the log-probability of each label, without ever holding all the logits.

    Args:
        model, adapter, batch, key: What the objective was given. Without a `key` there is no dropout.
        temperature: The logits are divided by this.

    Returns:
        A float32 array [R, L], which is 0 where a label has no weight.

    Example:
        >>> total = -(jl.objectives.label_logprobs(model, adapter, batch, key) * batch.label_weight).sum()
    """
    check_predicts_tokens(adapter)
    return logprobs_of(model, adapter, *bound_states(model, adapter, batch, key), batch, key, temperature)


def logprobs_of(
    model: Model,
    adapter: Adapter | None,
    bound: Bound,
    states: jax.Array,
    batch: Batch,
    key: jax.Array | None,
    temperature: float,
) -> jax.Array:
    if temperature != 1:  # Dividing capped logits is capping the divided ones at a divided cap.
        config, cap = model.config, model.config.logit_softcap
        config = dataclasses.replace(
            config, logit_scale=config.logit_scale / temperature, logit_softcap=cap and cap / temperature
        )
        model = dataclasses.replace(model, config=config)
    return _read_head(model, bound, states, batch, _dropout(adapter), key)


def map_logits(
    function: Callable[..., Any],
    model: Model,
    adapter: Adapter | None,
    batch: Batch,
    key: jax.Array | None,
    *arrays: Any,
) -> Any:
    """Apply a function to the logits of each label, a chunk of labels at a time, and again in the backward pass.

    Args:
        function: It takes float32 logits [N, vocabulary], those labels' tokens [N], and their part [N, ...] of each of
            `arrays`. It returns an array [N, ...] or a pytree of them.
        model, adapter, batch, key: What the objective was given.
        *arrays: Further arrays [R, L, ...].

    Returns:
        The results as arrays [R, L, ...], which are 0 where a label has no weight.

    Example:
        >>> entropy = jl.objectives.map_logits(lambda z, _: entr(jax.nn.softmax(z)).sum(-1), model, adapter, batch, key)
    """
    check_predicts_tokens(adapter)
    return _read_head(model, *bound_states(model, adapter, batch, key), batch, _dropout(adapter), key, function, arrays)


def hidden_states(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """Compute the final hidden state in every slot. Each sequence sees only its own tokens.

    Args:
        model, adapter, batch, key: What the objective was given. Without a `key` there is no dropout.

    Returns:
        An array [R, T, hidden] in the model's dtype. The states of padding mean nothing.

    Example:
        >>> states = jl.objectives.hidden_states(model, adapter, batch, key)
        >>> last = jnp.take_along_axis(states, batch.last_slot[..., None], axis=1)
    """
    return bound_states(model, adapter, batch, key)[1]


def sum_by_sequence(batch: Batch, values: jax.Array) -> jax.Array:
    """Add up a value over each sequence's labels, each times its `label_weight`.

    Args:
        batch: What the objective was given.
        values: An array [R, L].

    Returns:
        An array [R, S], which is 0 where there is no sequence.

    Example:
        >>> logprobs = jl.objectives.sum_by_sequence(batch, jl.objectives.label_logprobs(model, adapter, batch, key))
    """
    return jnp.where(_members(batch), (values * batch.label_weight)[:, None], 0).sum(-1)


def for_each_label(batch: Batch, values: jax.Array) -> jax.Array:
    """Give each label the value of its sequence.

    Args:
        batch: What the objective was given.
        values: An array [R, S].

    Returns:
        An array [R, L], which is 0 where a label has no weight.

    Example:
        >>> weights = jl.objectives.for_each_label(batch, batch.extras["weight"])
    """
    return jnp.where(_members(batch) & (batch.label_weight != 0)[:, None], values[..., None], 0).sum(1)


def _members(batch: Batch) -> jax.Array:
    """[R, S, L]. Sums are masked with this, because a scatter adds in no fixed order on a GPU."""
    return jnp.asarray(batch.label_sequence)[:, None] == jnp.arange(batch.sequence_id.shape[1])[:, None]


def _dropout(adapter: Adapter | None) -> float:
    return adapter.config.lora_dropout if adapter else 0.0


def bound_states(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> tuple[Bound, jax.Array]:
    bound, decoded = decode(model, adapter, batch, key)
    return bound, decoded.states


def decode(
    model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None, *, with_routing: bool = False
) -> tuple[Bound, Decoded]:
    check_model(model)
    if not isinstance(batch, Batch):
        raise InputError(f"Expected a Batch, not a {type(batch).__name__}. Read the data with load_data.")
    bound = bind(model, adapter)
    return bound, run_batch(model, bound, batch, dropout=_dropout(adapter), key=key, with_routing=with_routing)


class LabelChunks:
    """The labels of all rows, brought to the front of chunks of up to `size`. Only the first `needed` hold any."""

    def __init__(self, batch: Batch, size: int) -> None:
        self._slots = batch.label_slot
        self._rows, self._capacity = map(int, batch.label_slot.shape)
        self._total, used = self._rows * self._capacity, jnp.ravel(batch.label_weight) != 0
        size = min(size, max(self._total, 1))
        self._shape, self.needed = (max(-(-self._total // size), 1), size), -(-used.sum() // size)
        self._order = indices_of(used, self._shape[0] * size, fill=self._total)

    def of(self, array: Any) -> jax.Array:
        """An array [R, L, ...] as [chunks, size, ...]."""
        flat = jnp.asarray(array).reshape(self._total, *array.shape[2:])
        return flat.at[self._order].get(mode="clip").reshape(*self._shape, *flat.shape[1:])

    def inputs(self, model: Model, states: jax.Array) -> jax.Array:
        """What the model's head reads for each label, from its final hidden states [R, T, hidden]."""
        slots = self.of(self._slots + states.shape[1] * jnp.arange(self._rows)[:, None])
        return head_inputs(model.config, states.reshape(-1, states.shape[-1])[slots.ravel()].reshape(*self._shape, -1))

    def in_rows(self, found: jax.Array) -> jax.Array:
        flat = found.reshape(len(self._order), *found.shape[2:])
        spread = jnp.zeros((self._total, *flat.shape[1:]), flat.dtype).at[self._order].set(flat, mode="drop")
        return spread.reshape(self._rows, self._capacity, *flat.shape[1:])


def whole_head(model: Model, bound: Bound) -> Module:
    """It is gathered ahead, since devices would wait for each other forever in a loop over their own chunks."""
    head = module_of(model, bound, model.config.head)
    return {**head, "weight": gathered(head["weight"])}


@stage("head")
def _read_head(
    model: Model,
    bound: Bound,
    states: jax.Array,
    batch: Batch,
    dropout: float,
    key: jax.Array | None,
    function: Callable[..., Any] | None = None,
    arrays: tuple[Any, ...] = (),
) -> Any:
    chunks, config, head = LabelChunks(batch, model.kernels.head_tile[0]), model.config, whole_head(model, bound)
    inputs, targets = chunks.inputs(model, states), chunks.of(batch.label_token)
    needed, in_rows = chunks.needed, chunks.in_rows
    if function is None and "rows" in head:
        return in_rows(_head_with_rows(model, head, inputs, targets, needed))
    if function is None and config.head not in bound:
        return in_rows(model.kernels.label_logprobs(head["weight"], inputs, targets, needed, config.logit_softcap))
    parts = inputs, targets, *map(chunks.of, arrays)
    return jax.tree.map(in_rows, _each_chunk(function or _picked, model, head, parts, needed, dropout, key))


def _head_with_rows(model: Model, head: Module, inputs: jax.Array, targets: jax.Array, needed: jax.Array) -> jax.Array:
    """A frozen head in which a few tokens have trained rows. They join the softmax of the others."""
    weight, softcap, states = head["weight"], model.config.logit_softcap, inputs.astype(jnp.float32)
    places, known = head["row_of"][targets], jnp.minimum(targets, weight.shape[0] - 1)
    frozen = capped((take_rows(weight, known).astype(jnp.float32) * states).sum(-1), softcap)
    left_out = head["row_of"][: weight.shape[0]] != FROZEN
    others = frozen - model.kernels.label_logprobs(weight, inputs, known, needed, softcap, left_out)
    trained = capped(jnp.matmul(states, head["rows"].T, precision="highest"), softcap)
    own = jnp.where(places == FROZEN, frozen, (trained * jax.nn.one_hot(places, trained.shape[-1])).sum(-1))
    return own - jnp.logaddexp(others, jax.nn.logsumexp(trained, -1))


def _picked(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=-1, mode="fill")[:, 0]


def _each_chunk(
    function: Callable[..., Any],
    model: Model,
    head: Module,
    parts: tuple[jax.Array, ...],
    needed: jax.Array,
    dropout: float,
    key: jax.Array | None,
) -> Any:
    """The backward pass computes each chunk's logits again."""

    def run(n: jax.Array, x: jax.Array, *others: jax.Array) -> Any:
        own_key = None if key is None else jax.random.fold_in(key, ~n)  # The layers use the numbers from 0 up.
        logits = project(model.kernels, head, x, dropout=dropout, key=own_key, out_dtype=jnp.float32)
        return function(capped(logits, model.config.logit_softcap), *others)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(item: tuple[jax.Array, ...]) -> Any:
        shapes = jax.eval_shape(run, *item)
        if any(each.shape[:1] != item[1].shape[:1] for each in jax.tree.leaves(shapes)):
            raise InputError(
                "The function for map_logits must give a result for each label. Sum over the last axis only."
            )
        return jax.lax.cond(item[0] < needed, run, lambda *_: jax.tree.map(jnp.zeros_like, shapes), *item)

    return jax.lax.map(chunk, (jnp.arange(len(parts[0])), *parts))
