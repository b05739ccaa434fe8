"""The compiled decoding loop, and cutting prompts into batches of a few shapes for it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.inference.sampling import Sampling, pick
from jaxlora.kernels import default_device
from jaxlora.kernels.compiling import KernelJit
from jaxlora.lora.adapter import Adapter
from jaxlora.models.cache import KVCache, advance, pad_prompts, read_prompts, remember, round_up
from jaxlora.models.model import Model
from jaxlora.models.serving import Weights, bind_rows, lay_out

STRIDE = 32  # The most tokens between two returns to Python, which is when Ctrl-C is noticed.
_LEAST_CAPACITY = 128
_STOPPED, _NOT_FINITE = -1, -2  # In place of a token.

logger = logging.getLogger("jaxlora")


@dataclasses.dataclass(frozen=True)
class Request:
    """Checked prompts, each with its adapter, and how to continue them."""

    model: Model
    prompts: list[tuple[int, ...]]
    adapters: list[Adapter | None]
    max_new_tokens: int
    sampling: Sampling
    stops: np.ndarray  # [vocabulary] bool
    seed: int


class _Rules(NamedTuple):
    sampling: Sampling
    stops: np.ndarray
    seed: np.uint32
    numbers: np.ndarray  # [R]: each row's place among the prompts, or -1 for a row that only fills out the shape.


def continuations(request: Request, *, batch_size: int, stride: int = STRIDE) -> Iterator[tuple[int, list[int]]]:
    """(a prompt's number, its next few tokens) as they are made. Stop tokens are left out."""
    count = len(request.prompts)
    rows = min(batch_size, _power_of_two(count))
    # Similar lengths waste little padding together, and equal prompts are read once.
    order = sorted(range(count), key=lambda number: (len(request.prompts[number]), request.prompts[number]))
    with advising("generating", default_device(), "lower batch_size or max_new_tokens", "quantise the model"):
        for start in range(0, count, rows):
            yield from _batch(request, order[start : start + rows], rows, stride)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _start(request: Request, members: list[int]) -> tuple[Weights, KVCache, jax.Array]:
    model, adapters = request.model, [request.adapters[number] for number in members]
    prompts = [request.prompts[number] for number in members]
    distinct, sources = prompts, np.arange(len(prompts))
    if all(adapter is adapters[0] for adapter in adapters):
        distinct = list(dict.fromkeys(prompts))
        sources = np.array([distinct.index(prompt) for prompt in prompts])
        distinct += distinct[:1] * (min(_power_of_two(len(distinct)), len(prompts)) - len(distinct))
    tokens, lengths = pad_prompts(model, distinct)
    bound = bind_rows(model, adapters, len(adapters))
    weights = lay_out(model, bound)
    logits, states = read_prompts(model, bound, tokens, lengths)
    capacity = round_up(int(lengths.max()) + request.max_new_tokens, _LEAST_CAPACITY)
    return weights, remember(weights, states, lengths, sources, capacity), logits[sources]


def _batch(request: Request, members: list[int], rows: int, stride: int) -> Iterator[tuple[int, list[int]]]:
    spare = rows - len(members)
    weights, kv_cache, logits = _start(request, members + members[-1:] * spare)
    rules = _Rules(request.sampling, request.stops, np.uint32(request.seed), np.array(members + [-1] * spare))
    last = _choose(logits, rules, np.int32(0), rules.numbers >= 0)
    made, count, step = np.asarray(last)[:, None], 1, 0
    while True:
        if (made == _NOT_FINITE).any():
            raise InputError("The model's logits are not finite. Check the adapter: its training may have diverged.")
        for number, tokens in zip(members, made, strict=False):
            yield number, tokens[tokens >= 0].tolist()
        step += count
        if step >= request.max_new_tokens or (made[:, count - 1] < 0).all():
            break
        count = min(stride, request.max_new_tokens - step)
        kv_cache, last, made = _continue(weights, kv_cache, last, rules, np.int32(step), np.int32(count))
        made = np.asarray(made)
    limit = request.model.config.max_position_embeddings
    if (np.asarray(kv_cache.lengths) > limit)[np.asarray(last) >= 0].any():
        logger.warning("A prompt and its answer went past the %d positions that the model was made for.", limit)


@jax.jit
def _choose(logits: jax.Array, rules: _Rules, step: jax.Array, going: jax.Array) -> jax.Array:
    # A draw depends on the seed, the prompt's number and the step, and not on the batch that holds the prompt.
    key = jax.random.fold_in(jax.random.key(rules.seed, impl="threefry2x32"), step)
    tokens = pick(logits, jax.vmap(jax.random.fold_in, (None, 0))(key, rules.numbers), rules.sampling)
    tokens = jnp.where(rules.stops[tokens], _STOPPED, tokens)
    return jnp.where(going, jnp.where(jnp.isfinite(logits.sum(-1)), tokens, _NOT_FINITE), _STOPPED)


@functools.partial(KernelJit, donate_argnums=1)
def _continue(
    weights: Weights, kv_cache: KVCache, last: jax.Array, rules: _Rules, step: jax.Array, count: jax.Array
) -> tuple[KVCache, jax.Array, jax.Array]:
    """Up to `count` more tokens a row, at the front of [R, STRIDE]. It ends early once every row has stopped."""

    def one_more(
        state: tuple[jax.Array, KVCache, jax.Array, jax.Array],
    ) -> tuple[jax.Array, KVCache, jax.Array, jax.Array]:
        n, kv_cache, last, made = state
        logits, kv_cache = advance(weights, kv_cache, jnp.maximum(last, 0))
        last = _choose(logits, rules, step + n, last >= 0)
        return n + 1, kv_cache, last, made.at[:, n].set(last)

    start = jnp.int32(0), kv_cache, last, jnp.full((len(last), STRIDE), _STOPPED, jnp.int32)
    return jax.lax.while_loop(lambda state: (state[0] < count) & (state[2] >= 0).any(), one_more, start)[1:]
