"""The one decoder that serves every family, for packed rows and for a cache alike."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import InputError, check_choice
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP
from jaxlora.kernels.scopes import stage
from jaxlora.kernels.weights import Compact
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.apply import Module, bind, look_up, project, reduce_together, spread
from jaxlora.models.config import ACTIVATIONS, EMBEDDING, FINAL_NORM, HEAD, LAYER, ModelConfig
from jaxlora.models.model import Model
from jaxlora.models.rope import rotate

Bound = Mapping[str, Module]  # What `bind` makes of an adapter.
# (carry, layer, q, k, v, window) -> (output, carry). The carry is a cache's keys and values, or None.
Attend = Callable[[Any, Any, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

REMATS = ("none", "matmuls", "full")
_NO_WINDOW = np.iinfo(np.int32).max


def module_of(model: Model, bound: Bound, name: str) -> Module:
    """A site's frozen arrays, with what the adapter adds or replaces."""
    return {**jax.lax.stop_gradient(model.module(name)), **bound.get(name, {})}


def stacked_layers(model: Model, bound: Bound) -> dict[str, Module]:
    """The layers' modules by their names within a layer, each array with the layers on its first axis."""
    return {name.removeprefix(LAYER): module_of(model, bound, name) for name in model.weights if LAYER in name}


@stage("norm")
def _norm(config: ModelConfig, module: Module, x: jax.Array) -> jax.Array:
    weight = spread(module["weight"].astype(jnp.float32) + config.family.norm_offset, x)
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.rms_norm_eps)
    return (wide * scale * weight).astype(x.dtype)


def _layer(
    model: Model,
    modules: Mapping[str, Module],
    x: jax.Array,
    rope: jax.Array,
    attend: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]],
    dropout: float,
    key: jax.Array | None,
) -> tuple[jax.Array, Any]:
    config, kernels = model.config, model.kernels

    def linear(name: str, x: jax.Array, reduced: jax.Array | None = None) -> jax.Array:
        own_key = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()))
        with jax.named_scope(name):
            return project(kernels, modules[name], x, dropout=dropout, key=own_key, reduced=reduced)

    def linears(names: Sequence[str], x: jax.Array) -> tuple[jax.Array, ...]:
        """Several maps of one input. With dropout, each adapter sees another input."""
        together = kernels.joins_adapters and key is None
        reduced = reduce_together(kernels, {name: modules[name] for name in names}, x) if together else {}
        return tuple(linear(name, x, reduced.get(name)) for name in names)

    def norm(name: str, x: jax.Array) -> jax.Array:
        return _norm(config, modules[name], x)

    # Where a norm follows a product, the backward pass needs its input. Elsewhere, keeping a later value saves work.
    head_norms, sandwich = config.family.head_norms, config.family.sandwich_norms
    h = norm("input_layernorm", x)
    q, k, v = (y.reshape(len(x), -1, config.head_dim) for y in linears([f"self_attn.{n}_proj" for n in "qkv"], h))
    if head_norms:
        q, k = norm("self_attn.q_norm", kernels.keep(q)), norm("self_attn.k_norm", kernels.keep(k))
    with jax.named_scope("rope"):
        q, k = rotate(q, rope * config.attention_scale), rotate(k, rope)
    with jax.named_scope("attention"):
        q, k = (q, k) if head_norms else kernels.keep((q, k))
        h, carry = attend(q, k, kernels.keep(v))
    h = linear("self_attn.o_proj", h.reshape(len(x), -1))
    x = x + norm("post_attention_layernorm", kernels.keep(h)) if sandwich else kernels.keep(x + h)

    h = norm("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm", x)
    gate, up = kernels.keep(linears(["mlp.gate_proj", "mlp.up_proj"], h))
    with jax.named_scope("activation"):
        h = ACTIVATIONS[config.activation](gate) * up
    h = linear("mlp.down_proj", h)
    return x + (norm("post_feedforward_layernorm", kernels.keep(h)) if sandwich else h), carry


def run_decoder(
    model: Model,
    bound: Bound,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    carry: Any = None,
    *,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    layers: Sequence[Mapping[str, Module]] | None = None,
) -> tuple[jax.Array, Any]:
    """Final hidden states [R, T, hidden] for tokens [R, T], and `attend`'s carry after the last layer.

    The model's layers run under `scan`. Given `layers`, one entry a layer, those run unrolled in their place.
    """
    config = model.config
    # Rows are joined end to end: on a CPU, XLA sums over [1, T, hidden] some twenty times slower than over [T, hidden].
    with jax.named_scope("embedding"):
        x = look_up(module_of(model, bound, EMBEDDING), tokens, model.dtype).reshape(tokens.size, -1)
    if config.family.scaled_embedding:
        x = x * math.sqrt(config.hidden_size)
    rope, windowed_rope = (each.tables(jnp.ravel(positions)) for each in (config.rope, config.windowed_rope))
    windows = np.array([window or _NO_WINDOW for window in config.windows], np.int32) if any(config.windows) else None
    stacks = stacked_layers(model, bound)
    # These are read inside the step, from their stacks, which lets a kernel read a layer where it lies.
    compact = {name: module["weight"] for name, module in stacks.items() if isinstance(module["weight"], Compact)}

    def step(state: tuple[jax.Array, Any], layer: Any) -> tuple[tuple[jax.Array, Any], None]:
        (x, carry), (index, modules, window) = state, layer
        modules = modules | {name: modules[name] | {"weight": stack.at_layer(index)} for name, stack in compact.items()}
        own_rope = rope if window is None else jnp.where(window < _NO_WINDOW, windowed_rope, rope)
        own_key = jax.random.fold_in(key, index) if dropout and key is not None else None

        def own_attend(*heads: jax.Array) -> tuple[jax.Array, Any]:
            q, k, v = (each.reshape(*tokens.shape, *each.shape[1:]) for each in heads)
            return attend(carry, index, q, k, v, window)

        return _layer(model, modules, x, own_rope, own_attend, dropout, own_key), None

    if layers is None:
        indices = np.arange(config.num_hidden_layers, dtype=np.int32)
        (x, carry), _ = jax.lax.scan(_with_remat(model, step), (x, carry), (indices, stacks, windows))
    else:
        for index, modules in enumerate(layers):
            (x, carry), _ = step((x, carry), (index, modules, config.windows[index]))
    return _norm(config, module_of(model, bound, FINAL_NORM), x).reshape(*tokens.shape, -1), carry


def _with_remat(model: Model, step: Callable[..., Any]) -> Callable[..., Any]:
    check_choice("remat", model.remat, REMATS)
    # Keeping everything would keep every layer's expanded weights.
    if model.remat == "none" and not model.is_compact:
        return step
    policy = None if model.remat == "full" else jax.checkpoint_policies.save_only_these_names(KEEP)
    return jax.checkpoint(step, policy=policy, prevent_cse=False)


def packed_states(
    model: Model,
    bound: Bound,
    tokens: jax.Array,
    positions: jax.Array,
    end: jax.Array,
    *,
    dropout: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """Final hidden states [R, T, hidden] of packed rows, laid out as in `Batch`."""

    def attend(_: None, layer: Any, q: jax.Array, k: jax.Array, v: jax.Array, window: Any) -> tuple[jax.Array, None]:
        return model.kernels.attend(q, k, v, Mask(end, positions, window)), None

    return run_decoder(model, bound, tokens, positions, attend, dropout=dropout, key=key)[0]


@stage("head")
def logits_of(model: Model, bound: Bound, states: jax.Array) -> jax.Array:
    """Float32 logits [R, T, vocabulary] of final hidden states."""
    return project(model.kernels, module_of(model, bound, HEAD), states, out_dtype=jnp.float32)


def check_tokens(model: Model, token_ids: Any) -> jax.Array:
    """`token_ids` as an int32 array. Ids outside the vocabulary are refused; under jit they give NaN instead."""
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from load_model, not a {type(model).__name__}.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(token_ids)):
        return jnp.asarray(token_ids)
    try:
        ids = np.asarray(token_ids)
    except ValueError as error:
        raise InputError("The rows of token_ids differ in length; pad them on the right.") from error
    if not ids.size or ids.dtype.kind not in "iu":
        raise InputError(f"token_ids must hold at least one integer; it has shape {ids.shape} and type {ids.dtype}.")
    outside = ids[(ids < 0) | (ids >= model.config.vocab_size)]
    if outside.size:
        raise InputError(
            f"Token id {outside[0]} is outside the vocabulary of {model.config.vocab_size}. "
            "Use the tokenizer that belongs to this model."
        )
    return jnp.asarray(ids.astype(np.int32))  # Converting in JAX would compile for each new shape.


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
        adapter: The adapter to apply, or None for the base alone. Gradients reach the adapter only.

    Returns:
        Float32 logits [..., T, vocabulary].

    Example:
        >>> logits = jl.forward(model, tokenizer.encode("Once upon a time"), adapter=adapter)
    """
    tokens = jnp.atleast_1d(check_tokens(model, token_ids))
    check_predicts_tokens(adapter)
    return _forward(model, bind(model, adapter), tokens)


@functools.partial(jax.jit, inline=True)
def _forward(model: Model, bound: Bound, tokens: jax.Array) -> jax.Array:
    rows = tokens.reshape(-1, tokens.shape[-1])
    positions = jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape)
    states = packed_states(model, bound, rows, positions, jnp.full_like(positions, rows.shape[1]))
    return logits_of(model, bound, states).reshape(*tokens.shape, -1)
