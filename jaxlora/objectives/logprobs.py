"""Log-probabilities of a batch's labels. The head runs on labelled slots only, a chunk at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.kernels.attention import capped
from jaxlora.kernels.scopes import stage
from jaxlora.kernels.weights import take_rows
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import FROZEN, Module, bind, project
from jaxlora.models.decoder import Bound, head_inputs, module_of, states_of
from jaxlora.models.model import Model
from jaxlora.parallel.sharded import gathered


def batch_states(model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None) -> tuple[Bound, jax.Array]:
    """The bound adapter, and the final hidden states [R, T, hidden]."""
    bound = bind(model, adapter)
    dropout = adapter.config.lora_dropout if adapter else 0.0
    return bound, states_of(model, bound, batch, dropout=dropout, key=key)


def label_logprobs(
    model: Model, adapter: Adapter | None, batch: Batch, key: jax.Array | None, temperature: float = 1.0
) -> jax.Array:
    """[R, L] in float32, zero where a label has no weight."""
    bound, states = batch_states(model, adapter, batch, key)
    if temperature != 1:  # Dividing capped logits is capping the divided ones at a divided cap.
        config, cap = model.config, model.config.logit_softcap
        config = dataclasses.replace(
            config, logit_scale=config.logit_scale / temperature, logit_softcap=cap and cap / temperature
        )
        model = dataclasses.replace(model, config=config)
    dropout = adapter.config.lora_dropout if adapter else 0.0
    return _read_head(model, bound, states, batch, dropout, key)


@stage("head")
def _read_head(
    model: Model, bound: Bound, states: jax.Array, batch: Batch, dropout: float, key: jax.Array | None
) -> jax.Array:
    rows, capacity = batch.label_slot.shape
    size = min(model.kernels.head_tile[0], max(rows * capacity, 1))
    chunks = max(-(-rows * capacity // size), 1)

    # Bring the labels of all rows to the front, so that the chunks after them can be skipped.
    used = jnp.ravel(batch.label_weight) != 0
    order = jnp.flatnonzero(used, size=chunks * size, fill_value=rows * capacity)
    slots = jnp.ravel(batch.label_slot + states.shape[1] * jnp.arange(rows)[:, None])
    inputs = states.reshape(-1, states.shape[-1])[slots.at[order].get(mode="clip")].reshape(chunks, size, -1)
    targets = jnp.ravel(batch.label_token).at[order].get(mode="clip").reshape(chunks, size)
    needed = -(-used.sum() // size)

    config = model.config
    head, inputs = dict(module_of(model, bound, config.head)), head_inputs(config, inputs)
    # It is gathered now, since devices would wait for each other forever in the loops below.
    head["weight"] = gathered(head["weight"])
    if "rows" in head:
        logprobs = _head_with_rows(model, head, inputs, targets, needed)
    elif config.head in bound:
        logprobs = _trained_head(model, head, inputs, targets, needed, dropout, key)
    else:
        logprobs = model.kernels.label_logprobs(head["weight"], inputs, targets, needed, config.logit_softcap)
    return jnp.zeros(rows * capacity).at[order].set(logprobs.ravel(), mode="drop").reshape(rows, capacity)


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


def _trained_head(
    model: Model,
    head: Module,
    inputs: jax.Array,
    targets: jax.Array,
    needed: jax.Array,
    dropout: float,
    key: jax.Array | None,
) -> jax.Array:
    """A head with an adapter: the backward pass computes each chunk's logits again."""

    def run(n: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        own_key = None if key is None else jax.random.fold_in(key, ~n)  # The layers use the numbers from 0 up.
        logits = project(model.kernels, head, x, dropout=dropout, key=own_key, out_dtype=jnp.float32)
        logits = capped(logits, model.config.logit_softcap)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=-1, mode="fill")[:, 0]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(item: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.cond(item[0] < needed, run, lambda *_: jnp.zeros(targets.shape[1]), *item)

    return jax.lax.map(chunk, (jnp.arange(len(inputs)), inputs, targets))


def sum_by_sequence(batch: Batch, values: jax.Array) -> jax.Array:
    """[R, S]: the weighted sum of values [R, L] over each sequence's labels."""
    # A masked sum, because a scatter adds in no fixed order on a GPU.
    member = batch.label_sequence[:, None] == jnp.arange(batch.sequence_id.shape[1])[:, None]
    return jnp.where(member, (values * batch.label_weight)[:, None], 0).sum(-1)
