"""The adapted projection and embedding, and merging an adapter into its base."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.kernels import Kernels, default_device
from jaxlora.kernels.compiling import KernelJit
from jaxlora.kernels.experts import Tiles
from jaxlora.kernels.mask import MASK_VALUE
from jaxlora.kernels.matmul import matmul
from jaxlora.kernels.weights import Compact, Weight, as_matrices, dense, layer_of, take_layers, take_rows
from jaxlora.lora.adapter import Adapter, as_base, check_adapter
from jaxlora.lora.chat_format import format_of, with_format
from jaxlora.lora.sites import Base, has_tables, tower_sites
from jaxlora.lora.targets import Target, head_follows
from jaxlora.parallel.sharded import Sharded

# One site's arrays, ready for use: the base's "weight" and "bias" (or their trained replacements), and where it is
# adapted "A" [r, in], "B" [r, out] with the scale folded in, and DoRA's "gain" [out]. B lies that way round because XLA
# would otherwise transpose the wide output gradient to find B's, which took a quarter of a step on a CPU.
# Trained tokens have "rows" [tokens, hidden], and "row_of" [vocabulary] with each token's row or `FROZEN`.
Module = Mapping[str, Any]
FROZEN = -1


def check_fits(base: Base, adapter: Adapter) -> None:
    """Refuse an adapter that was made for a model of another shape."""
    check_adapter(adapter)
    sites = (*base.sites, *tower_sites(base))
    have = {site.name: (site.layers, site.shape) for site in sites}
    numbers = {site.name: site.indices for site in sites}
    if _resizes(base, adapter):
        have |= {site.name: (None, site.shape) for site in (adapter.sites[0], adapter.sites[-1])}
    wrong = [
        f"{site.name} has (layers, shape) {(site.layers, site.shape)}, the model {have.get(site.name, 'none')}"
        for site in (target.site for target in adapter.targets)
        if site.kind != "score"
        and (have.get(site.name) != (site.layers, site.shape) or numbers[site.name] != site.indices)
    ]
    if wrong:
        raise InputError(
            f"This adapter was made for another base model ({adapter.base_name}):\n  " + "\n  ".join(wrong)
        )


def _resizes(base: Base, adapter: Adapter) -> bool:
    """Whether the adapter has another vocabulary than the base, and holds every row that the base lacks."""
    if not (has_tables(base.sites) and has_tables(adapter.sites)):
        return False
    (size, width), (own_size, own_width) = base.sites[0].shape, adapter.sites[0].shape
    tables = [target for target in adapter.targets if target.site in (adapter.sites[0], adapter.sites[-1])]
    if size == own_size or width != own_width or len(tables) + head_follows(adapter.config, adapter.sites) < 2:
        return False
    return all(each.replaced[0] or 0 < own_size - size == sum(n >= size for n in each.tokens) for each in tables)


def bind(base: Base, adapter: Adapter | None) -> dict[str, dict[str, jax.Array]]:
    """What `adapter` adds to or replaces in each site's module.

    The result is arrays alone, so a function compiled for it serves every adapter of the same shape. A site is
    empty if it needs frozen weights that the base leaves out, as DoRA does on a vision tower that is not loaded.
    """
    if adapter is None:
        return {}
    check_fits(base, adapter)
    bound = {
        target.site.name: _bind_site(base, target, adapter.weights[target.site.name]) for target in adapter.targets
    }
    if head_follows(adapter.config, adapter.sites):
        embedding, head = adapter.targets[0], adapter.sites[-1]
        as_head = dataclasses.replace(embedding, site=head)
        own = _bind_site(base, as_head, adapter.weights[embedding.site.name])
        bound[head.name] = own | {"A": own["B"], "B": own["A"]} if "A" in own else own
    return bound


def _bind_site(base: Base, target: Target, own: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    site = target.site
    if site.kind == "score":
        return dict(own)

    def by_layer(values: Any, like: jax.Array) -> np.ndarray:
        return np.reshape(values, (-1,) + (1,) * (like.ndim - 1))

    is_held = getattr(base, "holds", lambda site: True)(site)
    if not is_held and ("magnitude" in own or len(set(target.replaced)) > 1):
        return {}
    frozen = jax.lax.stop_gradient(base.module(site.name)) if is_held else {}
    if site.padding is not None:  # As in torch, the pad token's embedding gets no gradient.
        is_pad = np.arange(site.shape[0]) == site.padding
        masks = {"weight": is_pad[:, None], "A": is_pad, "rows": is_pad[list(target.tokens), None]}
        own = {part: jnp.where(masks.get(part, False), jax.lax.stop_gradient(x), x) for part, x in own.items()}
    bound = {}
    if target.tokens:
        row_of = jnp.full(site.shape[0], FROZEN, jnp.int32).at[np.array(target.tokens)].set(np.arange(len(own["rows"])))
        bound = {"rows": own["rows"], "row_of": row_of}
    for part in site.parts:
        if all(target.replaced):
            bound[part] = own[part]
        elif any(target.replaced):
            bound[part] = jnp.where(by_layer(target.replaced, own[part]), own[part], dense(frozen[part], jnp.float32))
    if any(target.ranks):
        a, b = own["A"], own["B"]
        used = np.arange(b.shape[-1])[:, None] < by_layer(target.ranks, b)
        bound |= {"A": a, "B": b.mT * (used * by_layer(target.scales, b)).astype(np.float32)}
    if "magnitude" in own:
        kernels, factors = getattr(base, "kernels", Kernels()), jax.lax.stop_gradient((bound["A"], bound["B"]))
        norm = _row_norms(kernels, frozen["weight"], *factors, site.kind == "embedding")
        active = by_layer(target.ranks, norm) > 0
        bound["gain"] = jnp.where(active, own["magnitude"] / jnp.where(norm > 0, norm, 1), 1)
    return bound


@functools.partial(KernelJit, static_argnums=(0, 4))
def _row_norms(kernels: Kernels, weight: Weight, a: jax.Array, b: jax.Array, transposed: bool) -> jax.Array:
    if a.ndim == 3:
        layers = jnp.arange(len(a))
        return jax.lax.map(lambda n: _row_norms(kernels, *take_layers((weight, a, b), n), transposed), layers)
    matrix = dense(weight, jnp.float32)
    return jnp.linalg.norm((matrix.T if transposed else matrix) + _delta(a, b), axis=-1)


def _delta(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(b.mT, a, precision="highest")


def spread(vector: jax.Array, x: jax.Array) -> jax.Array:
    """A vector [width], or one for each row [R, width], shaped to multiply or add to x [..., width]."""
    if vector.ndim == 1:
        return vector
    return jnp.expand_dims(jnp.repeat(vector, len(x) // len(vector), axis=0), range(1, x.ndim - 1))


def _frozen_linear(
    kernels: Kernels, x: jax.Array, weight: Weight, out_dtype: DTypeLike | None, filled: jax.Array | None
) -> jax.Array:
    if isinstance(weight, Sharded):
        return weight.linear(kernels, x, out_dtype)
    if filled is None:
        return kernels.linear(x, weight, out_dtype)
    return kernels.linear_of_filled(x, weight, filled, out_dtype)


def _dtype_of_sum(kernels: Kernels, module: Module, x: jax.Array) -> DTypeLike | None:
    """float32, where the adapter's output would be added to one in bfloat16, and lost if under half its last bit."""
    is_lossy = "A" in module and x.dtype == jnp.bfloat16 and not kernels.adds_before_rounding(x, module["weight"])
    return jnp.float32 if is_lossy else None


def project(
    kernels: Kernels,
    module: Module,
    x: jax.Array,
    *,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    reduced: jax.Array | None = None,
    filled: jax.Array | None = None,
) -> jax.Array:
    """The adapted linear map of x [R, T, in] or [R x T, in]. Any of the module's arrays may have a first axis of R.

    `reduced` is x through the module's A, if `reduce_together` has already found that. Nothing may read the results
    after the first `filled` slots.
    """
    weight, wanted = module["weight"], out_dtype or x.dtype
    out_dtype = _dtype_of_sum(kernels, module, x) or out_dtype
    y = _frozen_linear(kernels, x, weight, out_dtype, filled)
    if "rows" in module:
        y = _with_rows(y, matmul(x, module["rows"].mT, out_dtype), module["row_of"])
    if "A" in module:
        dropped = x
        if dropout and key is not None:
            dropped = jnp.where(jax.random.bernoulli(key, 1 - dropout, x.shape), x / (1 - dropout), 0)
        reduced = kernels.linear(dropped, module["A"]) if reduced is None else reduced
        delta = matmul(kernels.keep(reduced), module["B"], out_dtype)
        if "gain" in module:
            # As in PEFT, the part of the base's output that DoRA adds or takes away sees the dropout too.
            gain = spread(module["gain"], y)
            rescaled = y if dropped is x else _frozen_linear(kernels, dropped, weight, out_dtype, filled)
            delta = ((gain - 1) * kernels.keep(rescaled) + gain * delta).astype(y.dtype)
        y = y + delta
    if "bias" in module:
        y = y + spread(module["bias"], y).astype(y.dtype)
    return y.astype(wanted)


def _with_rows(logits: jax.Array, trained: jax.Array, row_of: jax.Array) -> jax.Array:
    """The frozen head's logits, with those of the `trained` tokens in their places."""
    room = [(0, 0)] * (logits.ndim - 1) + [(0, row_of.shape[-1] - logits.shape[-1])]
    logits = jnp.pad(logits, room, constant_values=MASK_VALUE)
    places = jnp.broadcast_to(spread(row_of, logits), logits.shape)
    return jnp.where(places == FROZEN, logits, jnp.take_along_axis(trained, jnp.maximum(places, 0), -1))


def project_experts(
    kernels: Kernels, module: Module, x: jax.Array, tiles: Tiles, count: int, out_dtype: DTypeLike | None = None
) -> jax.Array:
    """Each tile of x [tiles, size, in] through its own one of a module's `count` experts, without their biases.

    If the module has a "layer", its weight is the whole stack, from which only the experts in use are read.
    """
    weight, layer = module["weight"], module.get("layer", 0)
    outputs, wanted = weight.shape[-2] // count, out_dtype or x.dtype
    out_dtype = _dtype_of_sum(kernels, module, x) or out_dtype
    experts = jnp.arange(count) if tiles.group is None else tiles.group % count
    span = None if tiles.used is None or tiles.group is None else (0, tiles.used)
    if isinstance(weight, Sharded):
        y = weight.tiled_linear(kernels, x, layer, experts, span[1] if span else len(x), count, out_dtype)
    elif tiles.group is None and not isinstance(weight, Compact):
        own = layer_of(weight, layer) if "layer" in module else weight
        y = kernels.linear(x, as_matrices(own, outputs), out_dtype)
    else:
        y = kernels.tiled_linear(x, as_matrices(weight, outputs), layer * count + experts, span, out_dtype)
    if "A" not in module:
        return y
    a, b = by_tile(module["A"], tiles), by_tile(module["B"], tiles)
    return (y + matmul(kernels.keep(matmul(x, a.mT)), b, out_dtype)).astype(wanted)


def by_tile(array: jax.Array, tiles: Tiles) -> jax.Array:
    """Each tile's entry of an array that has one for each expert, or for each row's copy of each."""
    return array if tiles.group is None else array[tiles.group % len(array)]


def reduce_together(kernels: Kernels, modules: Mapping[str, Module], x: jax.Array) -> dict[str, jax.Array]:
    """x through the A of each adapted module, in one product. The backward pass then writes x's gradient only once."""
    factors = {name: module["A"] for name, module in modules.items() if "A" in module}
    if len(factors) < 2 or len({a.shape[:-2] for a in factors.values()}) > 1:
        return {}
    joined = kernels.linear(x, jnp.concatenate(list(factors.values()), axis=-2))
    return dict(
        zip(factors, jax.lax.split(joined, [a.shape[-2] for a in factors.values()], joined.ndim - 1), strict=True)
    )


def look_up(module: Module, tokens: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The adapted embedding of tokens [R, T]. An id outside the table gives NaN, never another token's vector."""
    table = module["weight"]
    x = table.take_rows(tokens) if isinstance(table, Sharded) else take_rows(table, tokens)
    if "rows" in module:
        row_of = jnp.broadcast_to(module["row_of"], (len(tokens), module["row_of"].shape[-1]))
        places = jnp.take_along_axis(row_of, tokens, -1, mode="fill", fill_value=FROZEN)
        # A product, since the gradient of a lookup is a scatter, which adds in no fixed order on a GPU.
        chosen = jax.nn.one_hot(places, module["rows"].shape[-2])
        x = jnp.where(places[..., None] == FROZEN, x, jnp.matmul(chosen, module["rows"], precision="highest"))
    if "A" in module:
        x = x + matmul(take_rows(module["A"].mT, tokens), module["B"])
    if "gain" in module:
        x = x * spread(module["gain"], x)
    return x.astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merge_site(frozen: Module, bound: Module, transposed: bool, wanted: DTypeLike | None) -> dict[str, Weight]:
    dtype = wanted or frozen["weight"].dtype

    def merged(original: Weight, parts: Module) -> jax.Array:
        weight = dense(parts.get("weight", original), jnp.float32)
        if "rows" in parts:
            weight = jnp.pad(weight, [(0, len(parts["row_of"]) - len(weight)), (0, 0)])
            weight = jnp.where(parts["row_of"][:, None] == FROZEN, weight, parts["rows"][parts["row_of"]])
        if "A" in parts:
            weight = weight.mT if transposed else weight
            weight = weight + _delta(parts["A"], parts["B"]).reshape(weight.shape)
            if "gain" in parts:
                weight = weight * parts["gain"][..., None]
            weight = weight.mT if transposed else weight
        return weight.astype(dtype)

    weight, bias = frozen["weight"], bound.get("bias", frozen.get("bias"))
    if isinstance(weight, Sharded):
        rows = len(bound["row_of"]) if "row_of" in bound else bound.get("weight", weight).shape[-2]
        weight = weight.transformed(merged, bound, rows)
    else:
        weight = merged(weight, bound)
    return {"weight": weight} if bias is None else {"weight": weight, "bias": bias.astype(dtype)}


def merge(model: Any, adapter: Adapter) -> Any:
    """Fold an adapter into its base's weights. The change is added in float32, then rounded once.

    If the adapter changes a tied embedding or head, the two are untied, except with trained tokens or
    `ensure_weight_tying`.

    Args:
        model: A model from `load_model`, an NNX module or a pytree of parameters.
        adapter: An adapter for `model`. A reward adapter or a classifier cannot be merged.

    Returns:
        A copy of `model` that needs no adapter. The original is not changed.

    Example:
        >>> jl.save_model(jl.merge(model, adapter), "merged")
    """
    base = as_base(model)
    merged = base.with_modules({name: make() for name, make in site_mergers(base, adapter).items()})
    return with_format(merged, format_of(adapter) or format_of(model)) if base is model else merged


def site_mergers(
    base: Base, adapter: Adapter, dtype: DTypeLike | None = None
) -> dict[str, Callable[..., dict[str, Weight]]]:
    """For each site that `adapter` changes, a function that gives its merged arrays, or those of one layer.

    They are rounded to `dtype`, which by default is the base's.
    """
    check_fits(base, adapter)
    if adapter.has_head:
        raise InputError("This adapter has a reward or classifier head, which jaxlora does not merge. Use score.")
    base = base.with_tower() if adapter.adapts_tower else base  # type: ignore[attr-defined]
    kinds = {site.name: site.kind for site in (*base.sites, *tower_sites(base))}

    def merged(name: str, bound: Module, layer: int | None = None) -> dict[str, Weight]:
        frozen = jax.lax.stop_gradient(base.module(name))
        with advising("merging", default_device(), 'load and merge under jax.default_device("cpu")'):
            if layer is not None:
                frozen, bound = take_layers((frozen, bound), layer)
            return _merge_site(frozen, bound, kinds[name] == "embedding", dtype)

    mergers: dict[str, Any] = {name: functools.partial(merged, name, own) for name, own in bind(base, adapter).items()}
    if head_follows(adapter.config, adapter.sites) and base.sites[-1].tied:  # One array, so that they stay tied.
        mergers[base.sites[-1].name] = mergers[base.sites[0].name] = functools.cache(mergers[base.sites[0].name])
    return mergers
