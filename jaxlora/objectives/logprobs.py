"""Log-probabilities of a batch's labels. The head runs on labelled slots only, a chunk at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import Module, bind, look_up, project
from jaxlora.lora.products import times
from jaxlora.lora.quantize import Weight, some_rows
from jaxlora.models.config import HEAD
from jaxlora.models.decoder import Bound, module_of, packed_states
from jaxlora.models.mask import HIDDEN
from jaxlora.models.model import Model

# Labels by vocabulary entries. On a CPU a tile of logits should stay in the cache; an accelerator wants to be filled.
CPU_TILE, _ACCELERATOR_TILE = (128, 1024), (2048, 32768)


def batch_states(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> tuple[Bound, jax.Array]:
    """The bound adapter, and the final hidden states [R, T, hidden]."""
    bound = bind(model, adapter)
    dropout = adapter.config.lora_dropout if adapter else 0.0
    rows = map(jnp.asarray, (batch.tokens, batch.positions, batch.end))
    return bound, packed_states(model, bound, *rows, dropout=dropout, key=key)


def label_logprobs(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> jax.Array:
    """[R, L] in float32, zero where a label has no weight."""
    bound, states = batch_states(model, adapter, batch, key)
    rows, capacity = batch.label_slot.shape
    size, block = CPU_TILE if model.attention == "blocks" else _ACCELERATOR_TILE
    size = min(size, max(rows * capacity, 1))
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
        logprobs = _frozen_head(block, head["weight"], inputs, targets, needed)
    return jnp.zeros(rows * capacity).at[order].set(logprobs.ravel(), mode="drop").reshape(rows, capacity)


def _trained_head(
    head: Module, inputs: jax.Array, targets: jax.Array, needed: jax.Array, dropout: float, key: jax.Array | None
) -> jax.Array:
    """A head with an adapter: the backward pass computes each chunk's logits again."""

    def run(n: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        own_key = None if key is None else jax.random.fold_in(key, ~n)  # The layers use the numbers from 0 up.
        logits = project(head, x, dropout=dropout, key=own_key, out_dtype=jnp.float32)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=-1, mode="fill")[:, 0]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(item: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.cond(item[0] < needed, run, lambda *_: jnp.zeros(targets.shape[1]), *item)

    return jax.lax.map(chunk, (jnp.arange(len(inputs)), inputs, targets))


def _over_vocabulary(
    block: int, weight: Weight, inputs: jax.Array, targets: jax.Array, needed: jax.Array, *, slopes: bool
) -> tuple[jax.Array, Any]:
    """Log-probabilities by a running softmax over blocks of the vocabulary, each block read once for all chunks.

    With `slopes`, also each label's gradient with respect to its input, taken while the logits are at hand.
    """
    vocabulary = weight.shape[0]
    block = min(block, vocabulary)

    def over_chunks(b: jax.Array, sums: Any) -> Any:
        start = jnp.minimum(b * block, vocabulary - block)
        rows = some_rows(weight, start, block)

        def add(n: jax.Array, sums: Any) -> Any:
            peak, total, expected = sums
            logits = times(inputs[n], rows.T, jnp.float32)
            if vocabulary % block:  # The last block reaches back into the one before.
                logits = jnp.where(start + jnp.arange(block) >= b * block, logits, HIDDEN)
            top = jnp.maximum(peak[n], logits.max(-1, keepdims=True))
            fade, shares = jnp.exp(peak[n] - top), jnp.exp(logits - top)
            if slopes:
                expected = expected.at[n].set(expected[n] * fade + times(shares.astype(rows.dtype), rows, jnp.float32))
            return peak.at[n].set(top), total.at[n].set(total[n] * fade + shares.sum(-1, keepdims=True)), expected

        return jax.lax.fori_loop(0, needed, add, sums)

    ones = jnp.ones((*targets.shape, 1), jnp.float32)  # The first block fades this away; skipped chunks keep it.
    empty = (ones * HIDDEN, ones, jnp.zeros(inputs.shape, jnp.float32) if slopes else None)
    peak, total, expected = jax.lax.fori_loop(0, -(-vocabulary // block), over_chunks, empty)
    wanted = look_up({"weight": weight}, targets, jnp.float32)
    logprobs = (wanted * inputs).sum(-1) - peak[..., 0] - jnp.log(total[..., 0])
    return logprobs, (wanted - expected / total).astype(inputs.dtype) if slopes else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _frozen_head(block: int, weight: Weight, inputs: jax.Array, targets: jax.Array, needed: jax.Array) -> jax.Array:
    return _over_vocabulary(block, weight, inputs, targets, needed, slopes=False)[0]


def _scale_slopes(_: int, slopes: jax.Array, d_logprobs: jax.Array) -> tuple[Any, ...]:
    return None, (slopes * d_logprobs[..., None]).astype(slopes.dtype), None, None


_frozen_head.defvjp(functools.partial(_over_vocabulary, slopes=True), _scale_slopes)


def sum_by_sequence(batch: Batch, values: jax.Array) -> jax.Array:
    """[R, S]: the weighted sum of values [R, L] over each sequence's labels."""
    # A masked sum, because a scatter adds in no fixed order on a GPU.
    member = batch.label_sequence[:, None] == jnp.arange(batch.sequence_id.shape[1])[:, None]
    return jnp.where(member, (values * batch.label_weight)[:, None], 0).sum(-1)
