"""The one decoder that serves every family, for packed rows and for a cache alike."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxlora.batch import Batch, refuse_packed_tokens
from jaxlora.errors import InputError, check_choice
from jaxlora.kernels.attention import capped
from jaxlora.kernels.compiling import KernelJit, is_outermost
from jaxlora.kernels.forest import parents_of, tree_depths
from jaxlora.kernels.matmul import KEEP
from jaxlora.kernels.scopes import stage
from jaxlora.kernels.weights import Compact, layer_of
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.lora.apply import Module, bind, look_up, project
from jaxlora.models.config import ModelConfig, Stack
from jaxlora.models.image_inputs import NO_WINDOW, ImageInputs
from jaxlora.models.layers import Attention
from jaxlora.models.layers.layer import Layer, Routing, Rows, State, residual_dtype
from jaxlora.models.layers.ngrams import TABLE
from jaxlora.models.model import Model
from jaxlora.models.rope import Rope
from jaxlora.models.schedule import Place, Step, scan_layers

Bound = Mapping[str, Module]  # What `bind` makes of an adapter.

_LAYER_INPUT = "layer_input"
_POLICIES = {
    "matmuls": jax.checkpoint_policies.save_only_these_names(KEEP),
    "full": None,
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[_LAYER_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}
REMATS = ("none", *_POLICIES)


class Decoded(NamedTuple):
    states: jax.Array  # [R, T, hidden]: the final hidden states.
    cache: tuple[State, ...]  # After the last layer.
    routing: Routing | None


def module_of(model: Model, bound: Bound, name: str) -> Module:
    """A site's frozen arrays, with what the adapter adds or replaces."""
    return {**jax.lax.stop_gradient(model.module(name)), **bound.get(name, {})}


def modules_under(model: Model, bound: Bound, prefix: str) -> dict[str, Module]:
    """The modules whose names start with `prefix`, by the rest of their names."""
    names = (name for name in model.weights if name.startswith(prefix))
    return {name.removeprefix(prefix): module_of(model, bound, name) for name in names}


def with_rounded_factors(model: Model, bound: Bound) -> Bound:
    """With the layers' A and B in the type of their products. Rounded all at once, they can be read where they lie."""
    return {
        name: {part: x.astype(model.dtype) if part in ("A", "B") and "*" in name else x for part, x in module.items()}
        for name, module in bound.items()
    }


def run_decoder(
    model: Model,
    bound: Bound,
    tokens: jax.Array,
    rows: Rows,
    cache: Sequence[State] = (),
    *,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    unrolled: Sequence[Mapping[str, Module]] = (),
    with_routing: bool = False,
) -> Decoded:
    """Run tokens [R, T] through the layers. Only `with_routing` is it recorded what the routers do.

    The layers run under `scan`. `cache` has a state for each stack while prompts are read, and then one for each group
    of `cache_places`. Given the modules of each layer as `unrolled`, those run one after another, each with its own.
    """
    config, key = model.config, key if dropout else None
    outer = modules_under(model, bound, config.names.root)
    outer_key = None if key is None else jax.random.fold_in(key, config.num_hidden_layers)
    seen = rows.images and ImageInputs.of(model, bound, tokens, rows.images, dropout, outer_key)
    tokens = jnp.where(tokens < 0, config.tower.stand_in or 0, tokens) if seen else tokens
    x = _embed(model, outer, tokens, rows.positions)
    x = seen.embedded(x) if seen else x
    outside, layer_inputs = (
        Layer(model.kernels, model.dtype, rows, outer, dropout, outer_key),
        config.blocks[0].layer_inputs,
    )
    own_inputs = layer_inputs.of_tokens(outside, tokens, x) if layer_inputs else None
    x = jnp.tile(x, config.streams.count) if config.streams else x
    if rows.parents is None and not rows.is_decoding and any(block.mixer.follows_parents for block in config.blocks):
        rows = rows._replace(parents=parents_of(rows.positions))
    tables = _rope_tables(config, rows)
    places = config.cache_places if rows.is_decoding else config.places
    places = tuple((layer, 0) for layer in range(len(unrolled))) or places
    chunk = model.kernels.mlp_chunk if model.remat == "offload" and not cache else None

    def run(like: int, carry: Any, modules: Any, place: Any, own: Mapping[str, Any]) -> Any:
        """One layer, which has the block and the group in the cache of the layer `like`."""
        (x, cache, shared_kv, routing), stack = carry, config.stacks[config.places[like][0]]
        if stack.block.ngrams:
            modules = {**modules, TABLE: outer[config.layer_prefix(like) + TABLE]}
        own_key = None if key is None else jax.random.fold_in(key, own["number"])
        window = config.windows[like] if rows.is_decoding else own.get("window")
        layer = Layer(model.kernels, model.dtype, rows, modules, dropout, own_key, window, chunk=chunk)
        layer.cache, layer.places, layer.place, layer.shared_kv = list(cache), places, place, dict(shared_kv)
        layer.own_input, layer.tokens, layer.routing = own.get("input"), tokens, routing
        for number, rope in enumerate(_ropes(config, stack)):
            table = tables[rope]
            layer.rope = table if layer.rope is None else jnp.where(own["rope"] == number, table, layer.rope)
        layer.reach = seen.reach(window) if seen else None
        x = stack.block(layer, checkpoint_name(x, _LAYER_INPUT))
        return seen.after_layer(own["number"], x) if seen else x, tuple(layer.cache), layer.shared_kv, layer.routing

    def scanned(like: int) -> tuple[Step, Any]:
        number = config.places[like][0]
        modules, indexed = _split_scan_inputs(model, bound, config.stacks[number])
        inputs = modules, facts[number]

        def step(carry: Any, sliced: Any, place: Place) -> Any:
            index, in_cache = place.indices()
            # A group of the cache may hold only some layers of a stack, so decoding reads everything where it lies.
            given, own = jax.tree.map(lambda x: layer_of(x, index), inputs) if rows.is_decoding else sliced
            read = {name: given[name] | get(index) for name, get in indexed.items()}
            return run(like, carry, given | read, (places[like][0], in_cache), own)

        return (step, None) if rows.is_decoding else (_with_remat(model, step, bool(indexed)), inputs)

    routing = Routing(*jnp.zeros((2, len(x), config.experts.count))) if with_routing and config.experts else None
    carry = (x, tuple(cache), {} if rows.is_decoding else _empty_shared_kv(model, len(x)), routing)
    facts = [_layer_facts(config, stack, own_inputs) for stack in config.stacks]
    if unrolled:
        for like, (modules, (number, index)) in enumerate(zip(unrolled, config.places, strict=True)):
            carry = run(like, carry, modules, places[like], {name: each[index] for name, each in facts[number].items()})
    else:
        kinds = [kind for kind, _ in places]
        steps, inputs = zip(*(scanned(kinds.index(kind)) for kind in range(max(kinds) + 1)), strict=True)
        indices = np.array([config.places, places], np.int32)[..., 1].T
        carry = scan_layers(steps, carry, inputs, kinds, indices, flat=not model.kernels.nests_layer_loops)
    x, name = carry[0], config.names.final_norm
    x = config.streams.read(outside, name, x) if config.streams else config.norm(outer[name], x)
    return Decoded(rows.split(x.astype(model.dtype)), carry[1], carry[3])


@stage("embedding")
def _embed(model: Model, modules: Mapping[str, Module], tokens: jax.Array, positions: jax.Array) -> jax.Array:
    config = model.config
    x = look_up(modules[config.names.embedding], tokens, residual_dtype(model.dtype))
    if config.embedding_scale != 1:
        x = x * config.embedding_scale
    if config.names.positions:
        x = x + look_up(modules[config.names.positions], positions, x.dtype)
    # Rows are joined end to end: on a CPU, XLA sums over [1, T, hidden] some twenty times slower than over [T, hidden].
    return x.reshape(tokens.size, -1)


def _ropes(config: ModelConfig, stack: Stack) -> list[Rope]:
    return list(dict.fromkeys(filter(None, map(config.rope_of, stack.layers))))


def _rope_tables(config: ModelConfig, rows: Rows) -> dict[Rope, jax.Array]:
    last = tree_depths(rows.positions).ravel() if config.long_after and not rows.is_decoding else None
    ropes = dict.fromkeys(rope for stack in config.stacks for rope in _ropes(config, stack))
    if rows.images and config.vision and (axes := config.vision.rope_axes):
        return {rope: rope.tables(jnp.reshape(rows.images.positions, (-1, 3)), last, axes) for rope in ropes}
    positions = rows.positions if rows.shifts is None else rows.positions - rows.shifts[:, None]
    return {rope: rope.tables(positions.ravel(), last) for rope in ropes}


def _layer_facts(config: ModelConfig, stack: Stack, own_inputs: jax.Array | None) -> dict[str, Any]:
    """What the layers of a stack differ in besides their weights, each with a first axis of layers."""
    numbers, ropes = np.array(stack.layers, np.int32), _ropes(config, stack)
    facts: dict[str, Any] = {"number": numbers}
    if any(windows := [config.windows[layer] for layer in stack.layers]):
        facts["window"] = np.array([window or NO_WINDOW for window in windows], np.int32)
    if len(ropes) > 1:
        facts["rope"] = np.array([ropes.index(config.rope_of(layer)) for layer in stack.layers], np.int32)  # type: ignore[arg-type]
    return facts if own_inputs is None else facts | {"input": own_inputs[numbers]}


def _split_scan_inputs(
    model: Model, bound: Bound, stack: Stack
) -> tuple[dict[str, Module], dict[str, Callable[..., Any]]]:
    """A stack's arrays for `scan` to slice, and functions that read the other weights where they lie.

    Slicing copies a weight if it is compact, or if only some of it is used: a few experts, or a run of its layers.
    """
    # The gradients of an MLP's chunks are added in the factors' own type, so those must stay float32. Beside a
    # sharded base, XLA overlaps fewer of a layer's gathers with its products if the factors are rounded ahead.
    own = bound if model.remat == "offload" or model.mesh is not None else with_rounded_factors(model, bound)
    modules, indexed = modules_under(model, own, stack.prefix), {}
    for site in stack.block.sites(model.config.hidden_size):
        module = dict(modules[site.name])
        weight = module.pop("weight")
        if "weight" in bound.get(stack.prefix + site.name, {}) or not site.is_matrix:
            continue
        if site.kind == "experts":
            indexed[site.name] = lambda index, weight=weight: {"weight": weight, "layer": index}
        elif isinstance(weight, Compact) or len(model.config.stacks) > 1:
            indexed[site.name] = lambda index, weight=weight: {"weight": layer_of(weight, index)}
        if site.name in indexed:
            modules[site.name] = module
    return modules, indexed


def _empty_shared_kv(model: Model, slots: int) -> dict[int, State]:
    mixers = (stack.block.mixer for stack in model.config.stacks)
    shapes = {each.kv_layer: each.heads for each in mixers if isinstance(each, Attention) and each.kv_layer is not None}
    return {kv_layer: (jnp.zeros((slots, own.keys, own.width), model.dtype),) * 2 for kv_layer, own in shapes.items()}


def _with_remat(model: Model, step: Callable[..., Any], reads_weights: bool) -> Callable[..., Any]:
    check_choice("remat", model.remat, REMATS)
    # Keeping everything would keep a copy of each weight that the step reads for itself.
    if model.remat == "none" and not reads_weights:
        return step
    return jax.checkpoint(step, policy=_POLICIES.get(model.remat, _POLICIES["matmuls"]), prevent_cse=False)


def states_of(
    model: Model, bound: Bound, batch: Batch, *, dropout: float = 0.0, key: jax.Array | None = None
) -> jax.Array:
    """Final hidden states [R, T, hidden] of packed rows. Those of padding mean nothing."""
    return run_batch(model, bound, batch, dropout=dropout, key=key).states


def run_batch(model: Model, bound: Bound, batch: Batch, **options: Any) -> Decoded:
    """`run_decoder` on packed rows."""
    tokens, positions, end = map(jnp.asarray, (batch.tokens, batch.positions, batch.end))
    slots = jnp.arange(end.shape[1])
    used = jnp.concatenate([batch.last_slot, batch.label_slot, jnp.where(positions > 0, slots, 0)], 1)
    is_padding = (slots > used.max(1, keepdims=True)).ravel()
    rows = Rows(positions, end, sequences=batch.sequence_id.shape[1], is_padding=is_padding, images=batch.images)
    return run_decoder(model, bound, tokens, rows, **options)


def head_inputs(config: ModelConfig, states: jax.Array) -> jax.Array:
    """The head has no bias, so a scale on its logits can be put on its much smaller input."""
    return states if config.logit_scale == 1 else states * config.logit_scale


@stage("head")
def logits_of(model: Model, bound: Bound, states: jax.Array) -> jax.Array:
    """Float32 logits [R, T, vocabulary] of final hidden states."""
    config = model.config
    head, inputs = module_of(model, bound, config.head), head_inputs(config, states)
    return capped(project(model.kernels, head, inputs, out_dtype=jnp.float32), config.logit_softcap)


def check_length(model: Model, length: int, subject: str) -> None:
    """Refuse a sequence that a model with learnt positions cannot read."""
    if (limit := model.config.position_limit) and length > limit:
        raise InputError(f"{subject} {length} tokens, but this model has learnt only {limit} positions.")


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from load_model, not a {type(model).__name__}.")


def check_tokens(vocabulary: int, token_ids: Any) -> jax.Array:
    """`token_ids` as an int32 array. Ids outside the vocabulary are refused; under jit they give NaN instead."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(token_ids)):
        return jnp.asarray(token_ids)
    try:
        ids = np.asarray(token_ids)
    except ValueError as error:
        raise InputError("The rows of token_ids differ in length; pad them on the right.") from error
    if not ids.size or ids.dtype.kind not in "iu":
        raise InputError(f"token_ids must hold at least one integer; it has shape {ids.shape} and type {ids.dtype}.")
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if outside.size:
        raise InputError(
            f"Token id {outside[0]} is outside the vocabulary of {vocabulary}. "
            "Use the tokenizer that belongs to this model."
            + " For the ids of an image, use generate, or a Batch from jaxlora.batches."
            * int(outside[0] < -(2**16))
        )
    return jnp.asarray(ids.astype(np.int32))  # Converting in JAX would compile for each new shape.


def checked_for(model: Model, adapter: Adapter | None, batch: Batch) -> Model:
    """`model`, with its tower if `batch` needs that. Ids outside the vocabulary are refused."""
    is_traced = isinstance(batch.tokens, jax.core.Tracer)
    check_tokens(
        vocabulary_of(model, adapter), np.maximum(batch.tokens, 0) if batch.images and not is_traced else batch.tokens
    )
    return model.with_tower() if batch.images and batch.images.patches and is_outermost() else model


def check_predicts_tokens(adapter: Adapter | None) -> None:
    if isinstance(adapter, Adapter) and adapter.has_head:
        raise InputError(
            "This is a reward adapter (SEQ_CLS): it scores text and cannot predict tokens. "
            "Use it with score, or with the reward objective."
        )


def forward(model: Model, token_ids: Any, *, adapter: Adapter | None = None) -> jax.Array:
    """Compute the logits of the next token at every position. It is pure, and works under jit, grad and vmap.

    Args:
        model: From `load_model`.
        token_ids: Token ids [..., T]. Attention is causal, so padding on the right changes nothing before it.
            For packed rows, give the `Batch` itself. A label's logits are then those at its `label_slot`.
        adapter: The adapter to apply, or None for the base alone. Gradients reach the adapter only.

    Returns:
        Float32 logits [..., T, vocabulary].

    Example:
        >>> logits = jl.forward(model, tokenizer.encode("Once upon a time"), adapter=adapter)
    """
    check_model(model)
    check_predicts_tokens(adapter)
    if isinstance(token_ids, Batch):
        model = checked_for(model, adapter, token_ids)
        return _forward_packed(model, bind(model, adapter), token_ids)
    refuse_packed_tokens(token_ids)
    tokens = jnp.atleast_1d(check_tokens(vocabulary_of(model, adapter), token_ids))
    check_length(model, tokens.shape[-1], "A row of token_ids has")
    return _forward(model, bind(model, adapter), tokens)


@functools.partial(KernelJit, inline=True)
def _forward(model: Model, bound: Bound, tokens: jax.Array) -> jax.Array:
    rows = tokens.reshape(-1, tokens.shape[-1])
    positions = jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape)
    states = run_decoder(model, bound, rows, Rows(positions, jnp.full_like(positions, rows.shape[1])))[0]
    return logits_of(model, bound, states).reshape(*tokens.shape, -1)


@functools.partial(KernelJit, inline=True)
def _forward_packed(model: Model, bound: Bound, batch: Batch) -> jax.Array:
    return logits_of(model, bound, states_of(model, bound, batch))
