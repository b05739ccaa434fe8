"""Log-probabilities of a batch's labels. The head runs on labelled slots only, a chunk at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import Module, bind, project
from jaxlora.models.config import HEAD
from jaxlora.models.decoder import Bound, module_of, packed_states
from jaxlora.models.model import Model

# On a CPU a chunk's logits should stay in the cache; on an accelerator a chunk should fill the device.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 64, 2048


def batch_states(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> tuple[Bound, jax.Array]:
    """The bound adapter, and the final hidden states [R, T, hidden]."""
    bound = bind(model, adapter)
    dropout = adapter.config.lora_dropout if adapter else 0.0
    return bound, packed_states(model, bound, batch.tokens, batch.positions, batch.end, dropout=dropout, key=key)


def label_logprobs(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> jax.Array:
    """[R, L] in float32, zero where a label has no weight."""
    bound, states = batch_states(model, adapter, batch, key)
    rows, capacity = batch.label_slot.shape
    size = min(_CPU_CHUNK if model.attention == "blocks" else _ACCELERATOR_CHUNK, max(rows * capacity, 1))
    chunks = max(-(-rows * capacity // size), 1)

    # Bring the labels of all rows to the front, so that the chunks after them can be skipped.
    used = jnp.ravel(batch.label_weight) != 0
    order = jnp.flatnonzero(used, size=chunks * size, fill_value=rows * capacity)
    slots = jnp.ravel(batch.label_slot + states.shape[1] * jnp.arange(rows)[:, None])
    inputs = states.reshape(-1, states.shape[-1])[slots.at[order].get(mode="clip")].reshape(chunks, size, -1)
    targets = jnp.ravel(batch.label_token).at[order].get(mode="clip").reshape(chunks, size)
    needed = -(-used.sum() // size)

    head = module_of(model, bound, HEAD)
    if adapter is not None and HEAD in bound:
        logprobs = _trained_head(head, inputs, targets, needed, adapter.config.lora_dropout, key)
    else:
        logprobs = _frozen_head(head["weight"], inputs, targets, needed)
    return jnp.zeros(rows * capacity).at[order].set(logprobs.ravel(), mode="drop").reshape(rows, capacity)


def _logits(head: Module, inputs: jax.Array, dropout: float = 0.0, key: jax.Array | None = None) -> jax.Array:
    return project(head, inputs, dropout=dropout, key=key, out_dtype=jnp.float32)


def _softmax_parts(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The targets' log-probabilities, and the softmax as a numerator and a denominator."""
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    picked = jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="fill")
    return (picked - peak - jnp.log(total))[:, 0], weights, total


def _trained_head(
    head: Module, inputs: jax.Array, targets: jax.Array, needed: jax.Array, dropout: float, key: jax.Array | None
) -> jax.Array:
    """A head with an adapter: the backward pass computes each chunk's logits again."""

    def run(n: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        own_key = None if key is None else jax.random.fold_in(key, ~n)  # The layers use the numbers from 0 up.
        return _softmax_parts(_logits(head, x, dropout, own_key), y)[0]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(item: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.cond(item[0] < needed, run, lambda *_: jnp.zeros(targets.shape[1]), *item)

    return jax.lax.map(chunk, (jnp.arange(len(inputs)), inputs, targets))


@jax.custom_vjp
def _frozen_head(weight: jax.Array, inputs: jax.Array, targets: jax.Array, needed: jax.Array) -> jax.Array:
    def chunk(n: jax.Array, logprobs: jax.Array) -> jax.Array:
        return logprobs.at[n].set(_softmax_parts(_logits({"weight": weight}, inputs[n]), targets[n])[0])

    return jax.lax.fori_loop(0, needed, chunk, jnp.zeros(targets.shape))


def _with_slopes(weight: jax.Array, inputs: jax.Array, targets: jax.Array, needed: jax.Array) -> tuple[jax.Array, Any]:
    """Each label's gradient with respect to its input is taken while the logits are at hand, and scaled later."""

    def chunk(n: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logprobs, weights, total = _softmax_parts(_logits({"weight": weight}, inputs[n]), targets[n])
        precision = "highest" if weight.dtype == jnp.float32 else None
        expected = jnp.matmul(
            weights.astype(weight.dtype), weight, precision=precision, preferred_element_type="float32"
        )
        slopes = weight[targets[n]] - expected / total
        return results[0].at[n].set(logprobs), results[1].at[n].set(slopes.astype(inputs.dtype))

    return jax.lax.fori_loop(0, needed, chunk, (jnp.zeros(targets.shape), jnp.zeros_like(inputs)))


def _scale_slopes(slopes: jax.Array, d_logprobs: jax.Array) -> tuple[Any, ...]:
    return None, (slopes * d_logprobs[..., None]).astype(slopes.dtype), None, None


_frozen_head.defvjp(_with_slopes, _scale_slopes)


def sum_by_sequence(batch: Batch, values: jax.Array) -> jax.Array:
    """[R, S]: the weighted sum of values [R, L] over each sequence's labels."""
    # A masked sum, because a scatter adds in no fixed order on a GPU.
    member = batch.label_sequence[:, None] == jnp.arange(batch.sequence_id.shape[1])[:, None]
    return jnp.where(member, (values * batch.label_weight)[:, None], 0).sum(-1)
