"""A model's and its adapters' arrays, arranged for decoding."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxlora.errors import InputError
from jaxlora.kernels import Kernels
from jaxlora.kernels.weights import dense
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.lora.apply import FROZEN, Module, bind
from jaxlora.models.decoder import Bound, check_predicts_tokens, modules_under, with_rounded_factors
from jaxlora.models.model import Model

_BLANK = {"A": 0, "B": 0, "gain": 1, "rows": 0, "row_of": FROZEN}


@struct.dataclass
class Weights:
    """What a decoding step reads. With `layers`, one entry a layer, `model` and `bound` hold only the other sites."""

    model: Model
    bound: Bound
    layers: tuple[Mapping[str, Module], ...] = ()

    @property
    def kernels(self) -> Kernels:
        return self.model.kernels

    def without_options(self) -> "Weights":
        """For a user's own program, which lacks the kernels' compiler options, and so must avoid what needs them."""
        kernels = dataclasses.replace(self.kernels, compiler_options=())
        return dataclasses.replace(self, model=dataclasses.replace(self.model, kernels=kernels))


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def adapters_by_row(adapter: Any, rows: int) -> list[Adapter | None]:
    """An adapter or None for each row, from one for all or a list of them."""
    adapters = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * rows
    if len(adapters) != rows:
        raise InputError(f"There are {len(adapters)} adapters for {rows} prompts; give one, or one for each prompt.")
    for each in adapters:
        check_predicts_tokens(each)
    return adapters


def vocabulary_size(model: Model, bound: Bound) -> int:
    """How many tokens the model reads with what `bind` or `bind_rows` gave."""
    table = bound.get(model.config.embedding, {})
    if "row_of" in table:
        return table["row_of"].shape[-1]
    return table["weight"].shape[-2] if "weight" in table else model.config.vocab_size


def bind_rows(model: Model, adapter: Any, rows: int) -> Bound:
    """Like `bind`. Where the rows' adapters differ, each array gains an axis of rows, after that of layers."""
    adapters = adapters_by_row(adapter, rows)
    bounds = {key: bind(model, each) for key, each in {id(each): each for each in adapters}.items()}
    if len(bounds) == 1:
        return bounds[id(adapters[0])]
    by_row = [bounds[id(each)] for each in adapters]
    sizes = {vocabulary_of(model, each) for each in adapters}
    tables = (bound.get(name, {}) for bound in by_row for name in (model.config.embedding, model.config.head))
    if sizes != {model.config.vocab_size} and any(table.keys() - {"rows", "row_of"} for table in tables):
        raise InputError(
            "Some of these adapters change the vocabulary's size, and some adapt the embedding or the head. "
            "Generate with each in a call of its own."
        )
    return {
        site: {
            part: _stack_rows(model, site, part, [bound.get(site, {}).get(part) for bound in by_row])
            for part in {part for bound in by_row for part in bound.get(site, {})}
        }
        for site in {site for bound in by_row for site in bound}
    }


def _stack_rows(model: Model, site: str, part: str, arrays: Sequence[jax.Array | None]) -> jax.Array:
    """A row without this part gets what leaves the base as it is, and a smaller array is padded with that."""
    given, blank = [array for array in arrays if array is not None], _BLANK.get(part)
    if blank is None:
        neutral = dense(model.module(site)[part], jnp.float32)
    else:
        neutral = jnp.full_like(max(given, key=lambda array: array.size), blank)

    def fit(array: jax.Array) -> jax.Array:
        room = [(0, full - own) for full, own in zip(neutral.shape, array.shape, strict=True)]
        return array if array.shape == neutral.shape else jnp.pad(array, room, constant_values=blank or 0)

    return jnp.stack([neutral if array is None else fit(array) for array in arrays], axis=int("*" in site))


def lay_out(model: Model, bound: Bound) -> Weights:
    """Take the kernels for decoding, and give each layer arrays of its own where they are faster that way.

    Compact weights are expanded for each product anyway, so they stay stacked and compile sooner.
    """
    if is_traced((model, bound)):
        return Weights(model, bound)
    model = dataclasses.replace(model, kernels=model.kernels.for_decoding())
    with jax.ensure_compile_time_eval():
        bound = with_rounded_factors(model, bound)
    if model.is_compact:
        with jax.ensure_compile_time_eval():
            arranged = {
                name: module | {"weight": model.kernels.arranged(module["weight"])}
                for name, module in model.weights.items()
            }
        return Weights(dataclasses.replace(model, weights=arranged), bound)
    with jax.ensure_compile_time_eval():
        stacks = [
            model.kernels.unstack(modules_under(model, bound, stack.prefix), len(stack.layers))
            for stack in model.config.stacks
        ]
    if not all(stacks):
        return Weights(model, bound)
    layers = tuple(stacks[kind][index] for kind, index in model.config.places)

    def others(sites: Mapping[str, Any]) -> dict[str, Any]:
        return {name: module for name, module in sites.items() if "*" not in name}

    return Weights(dataclasses.replace(model, weights=others(model.weights)), others(bound), layers)
