"""The compiled programs of decoding: giving rows to prompts, and adding tokens to them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.inference.sampling import Sampling, penalised, pick, pick_and_score
from jaxlora.kernels.compiling import KernelJit
from jaxlora.models.cache import KVCache, advance, empty_cache, extend, extend_rows, replace_rows
from jaxlora.models.decoder import logits_of
from jaxlora.models.layers.layer import Sharing
from jaxlora.models.prompts import PromptRows
from jaxlora.models.serving import Weights

STRIDE = 32  # The most tokens between two returns to Python, which is when Ctrl-C is noticed.
NO_TOKEN, NOT_FINITE = -1, -2


class Rules(NamedTuple):
    sampling: Sampling
    stops: np.ndarray  # [vocabulary] bool
    seed: np.uint32
    round: np.uint32 | None = None  # Only a rollout has one. Its draws are scored, and have no repetition penalty.


class State(NamedTuple):
    cache: KVCache
    last: jax.Array  # [R]: the token that each row has yet to read.
    numbers: jax.Array  # [R]: each row's answer.
    made: jax.Array  # [R]: how many tokens that has.
    seen: jax.Array | None  # [R, vocabulary] bool


class Prompts(NamedTuple):
    """What a prefill gave."""

    rows: PromptRows
    logits: jax.Array
    states: Any


class Drawn(NamedTuple):
    """[R, steps]. Each row's tokens come first, and `NO_TOKEN` fills the rest."""

    tokens: jax.Array
    logprobs: jax.Array | None
    entropies: jax.Array | None


# It keeps its arguments so that its results lie on their devices.
@functools.partial(KernelJit, static_argnums=(2, 3, 4), keep_unused=True)
def empty_state(weights: Weights, rules: Rules, rows: int, capacity: int, sharing: Sharing | None) -> State:
    seen = jnp.zeros((rows, len(rules.stops)), bool) if rules.round is None else None
    last, numbers, made = jnp.zeros((3, rows), jnp.int32)
    return State(empty_cache(weights, rows, capacity, sharing), last, numbers, made, seen)


def _draw(
    logits: jax.Array, state: State, rules: Rules, going: jax.Array, given: jax.Array | None = None
) -> tuple[State, Drawn]:
    """The next token of the rows that are `going`. It depends on the answer's number, and not on its row."""
    key = jax.random.key(rules.seed, impl="threefry2x32")
    key = key if rules.round is None else jax.random.fold_in(key, rules.round)
    keys = jax.vmap(lambda step, number: jax.random.fold_in(jax.random.fold_in(key, step), number))(
        state.made, state.numbers
    )
    seen, logprobs, entropies = state.seen, None, None
    if seen is None:
        tokens, logprobs, entropies = pick_and_score(logits, keys, rules.sampling)
    else:
        tokens = pick(penalised(logits, seen, rules.sampling), keys, rules.sampling)
    tokens = tokens if given is None else jnp.where(given >= 0, given, tokens)
    if seen is not None:
        seen = seen.at[jnp.arange(len(tokens)), tokens].max(going, unique_indices=True)
    state = state._replace(last=jnp.where(going, tokens, state.last), made=state.made + going, seen=seen)
    tokens = jnp.where(going, jnp.where(jnp.isfinite(logits.sum(-1)), tokens, NOT_FINITE), NO_TOKEN)
    return state, Drawn(tokens, logprobs, entropies)


@functools.partial(KernelJit, donate_argnums=1)
def admit(
    weights: Weights,
    state: State,
    rules: Rules,
    prompts: Prompts,
    sources: jax.Array,
    numbers: jax.Array,
    made: jax.Array,
) -> tuple[State, Drawn]:
    """Start row `i` from prompt `sources[i]`, unless that is -1, and draw its first token."""
    is_new, seen = sources >= 0, state.seen
    if seen is not None:
        rows = prompts.rows
        tokens = rows.tokens[rows.row[sources, None], rows.slots[sources]]
        is_real = (jnp.arange(tokens.shape[1]) < rows.lengths[sources, None]) & (tokens >= 0)
        prompted = jnp.zeros_like(seen).at[jnp.arange(len(seen))[:, None], tokens].max(is_real)
        seen = jnp.where(is_new[:, None], prompted, seen)
    cache = replace_rows(weights, state.cache, prompts.states, prompts.rows, sources)
    numbers, made = jnp.where(is_new, numbers, state.numbers), jnp.where(is_new, made, state.made)
    state, drawn = _draw(prompts.logits[sources], State(cache, state.last, numbers, made, seen), rules, is_new)
    return state, jax.tree.map(lambda each: each[:, None], drawn)


@functools.partial(KernelJit, donate_argnums=1, static_argnums=6)
def advance_rows(
    weights: Weights,
    state: State,
    rules: Rules,
    left: jax.Array,
    count: jax.Array,
    fewest: jax.Array,
    reach: Any,
    given: jax.Array | None = None,
) -> tuple[State, Drawn]:
    """Up to `count` more tokens a row, and at most its `left`. It ends early when only `fewest` rows go on.

    Where `given` [R, STRIDE] has a token, that is taken in place of a draw. A row that stops can then go on later.
    """

    def one_more(carry: Any) -> Any:
        n, going, state, drawn = carry
        cache = state.cache
        # A row that idles past the last learnt position would leave NaN in the cache for its next prompt.
        if limit := weights.model.config.position_limit:
            cache = dataclasses.replace(cache, lengths=cache.lengths - (~going & (cache.lengths == limit)))
        logits, cache = advance(weights, cache, state.last, reach, None if given is None else going)
        cache = dataclasses.replace(cache, lengths=state.cache.lengths + going)
        state, new = _draw(logits, state._replace(cache=cache), rules, going, None if given is None else given[:, n])
        stops = rules.stops[new.tokens] if given is None else rules.stops[new.tokens] & (given[:, n] < 0)
        going &= (new.tokens >= 0) & ~stops & (n + 1 < left)
        return n + 1, going, state, jax.tree.map(lambda into, each: into.at[:, n].set(each), drawn, new)

    scores = None if rules.round is None else jnp.zeros((len(left), STRIDE), jnp.float32)
    start = jnp.int32(0), left > 0, state, Drawn(jnp.full((len(left), STRIDE), NO_TOKEN, jnp.int32), scores, scores)
    with jax.named_scope("tokens"):
        return jax.lax.while_loop(lambda own: (own[0] < count) & (own[1].sum() > fewest), one_more, start)[2:]


@functools.partial(KernelJit, donate_argnums=1, static_argnums=5)
def check_guesses(
    weights: Weights, state: State, rules: Rules, left: jax.Array, guesses: jax.Array, reach: Any
) -> tuple[State, Drawn]:
    """Read each row's last token and its `guesses` [R, K - 1] in one pass, and draw up to K tokens, or its `left`.

    They are drawn as in `advance_rows`. A row ends with the first that was not guessed, as its later logits are wrong.
    """
    tokens = jnp.concatenate([state.last[:, None], jnp.maximum(guesses, 0)], 1)
    states, cache = extend(weights, state.cache, tokens, reach)
    logits = logits_of(weights.model, weights.bound, states)
    guesses = jnp.pad(guesses, [(0, 0), (0, 1)], constant_values=NO_TOKEN)

    def one_more(carry: Any) -> Any:
        n, going, state, drawn = carry
        state, (new, _, _) = _draw(logits[:, n], state, rules, going)
        going &= (new >= 0) & (new == guesses[:, n]) & ~rules.stops[new] & (n + 1 < left)
        return n + 1, going, state, drawn.at[:, n].set(new)

    start = jnp.int32(0), left > 0, state._replace(cache=None), jnp.full(tokens.shape, NO_TOKEN, jnp.int32)  # type: ignore[arg-type]
    after, drawn = jax.lax.while_loop(lambda own: own[1].any(), one_more, start)[2:]
    cache = dataclasses.replace(cache, lengths=cache.lengths + after.made - state.made)
    return after._replace(cache=cache), Drawn(drawn, None, None)


@functools.partial(KernelJit, donate_argnums=1)
def give_rows(weights: Weights, state: State, rows: jax.Array, given: jax.Array) -> State:
    """Add the tokens `given` [G, K] to these `rows` in one pass, and draw nothing. `NO_TOKEN` fills each of them up."""
    counts = (given >= 0).sum(-1)
    tokens = jnp.concatenate([state.last[rows, None], jnp.maximum(given, 0)], 1)
    cache = extend_rows(weights, state.cache, rows, tokens[:, :-1], counts)
    last = state.last.at[rows].set(tokens[jnp.arange(len(rows)), counts])
    seen = None if state.seen is None else state.seen.at[rows[:, None], tokens[:, 1:]].max(given >= 0)
    return State(cache, last, state.numbers, state.made.at[rows].add(counts), seen)
