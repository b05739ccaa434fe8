"""A user's own NNX module or parameter pytree, seen as a base for adapters."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxlora.errors import InputError
from jaxlora.lora.sites import Site

Path = tuple[Any, ...]

_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose)


def dotted(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _value(node: Any) -> Any:
    return node.get_value() if is_variable(node) else node


def _is_parameter(node: Any) -> bool:
    if is_variable(node) and not isinstance(node, nnx.Param):
        return False
    return isinstance(_value(node), jax.Array | np.ndarray) and jnp.issubdtype(_value(node).dtype, jnp.floating)


@dataclasses.dataclass(frozen=True)
class _Home:
    """Where a site's arrays lie in the tree."""

    site: Site
    leaves: dict[str, str]  # For "weight" and "bias", the leaf's dotted path.

    def transposed(self, part: str) -> bool:
        return part == "weight" and self.site.kind in ("linear", "matrix")  # Flax keeps [in, out].

    def shape(self, part: str) -> tuple[int, ...]:
        """The array's shape in the tree, with the input axes joined into one and the output axes into another."""
        own = self.site.parts[part][:: -1 if self.transposed(part) else 1]
        return own if self.site.layers is None else (self.site.layers, *own)


class TreeBase:
    """A site is named by its dotted path, less a final `kernel` or `embedding`. A stack of layers gains `*.`."""

    name = None

    def __init__(self, model: Any) -> None:
        self._model = model
        nodes = jax.tree.leaves_with_path(model, is_leaf=is_variable)
        found = [(dotted(path), _value(node)) for path, node in nodes if _is_parameter(node)]
        if not any(array.ndim > 1 for _, array in found):
            raise InputError(
                "Expected a model from load_model, an NNX module or a pytree that holds floating-point matrices; "
                f"this {type(model).__name__} holds none."
            )
        self._arrays = dict(found)
        layers = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, _LAYERS))
        self._layers = {dotted(path): node for path, node in layers if isinstance(node, _LAYERS)}
        self._has_kernels = any(path.rpartition(".")[2] == "kernel" for path in self._arrays)
        homes = [self._home(path) for path, _ in found]
        biases = {home.leaves.get("bias") for home in homes}
        homes = [home for home in homes if home.leaves["weight"] not in biases]
        if twice := [name for name, count in Counter(home.site.name for home in homes).items() if count > 1]:
            raise InputError(f"Two arrays of the model have the dotted path {twice[0]!r}. Rename one of them.")
        self._homes = {home.site.name: home for home in homes}
        self.sites = tuple(home.site for home in homes)

    def _home(self, path: str) -> _Home:
        parent, _, last = path.rpartition(".")
        shape, leaves = self._arrays[path].shape, {"weight": path}
        name = (parent if last in ("kernel", "embedding") else "") or path or "weight"
        if last == "kernel" and len(shape) > 1:
            return self._kernel_home(name, path, self._layers.get(parent))
        if len(shape) not in (2, 3):
            return _Home(Site(path, "array", shape or (1,)), leaves)
        if last == "embedding" and len(shape) == 2:
            return _Home(Site(name, "embedding", shape), leaves)
        # Beside layers that call their matrices kernels, another matrix is more likely a table than a linear map.
        site = Site(name, "matrix" if self._has_kernels else "linear", (shape[-1], shape[-2]))
        return _Home(_stacked(site, shape[0]) if len(shape) == 3 else site, leaves)

    def _kernel_home(self, name: str, path: str, layer: Any) -> _Home:
        shape, bias_path = self._arrays[path].shape, path.removesuffix("kernel") + "bias"
        bias = self._arrays[bias_path].shape if bias_path in self._arrays else None
        if isinstance(layer, nnx.LinearGeneral):
            outputs, own = len(layer.out_features), len(layer.in_features) + len(layer.out_features)
        elif isinstance(layer, nnx.Linear) or (len(shape) == 3 and bias == shape[::2] != shape[1:] and not layer):
            outputs, own = 1, 2
        else:  # Attention's projections have several axes a side, and the bias has those of the output.
            outputs, own = len(bias) if bias and bias == shape[1:][-len(bias) :] else 1, len(shape)
        depth = math.prod(shape[:-own])
        features = math.prod(shape[-outputs:]), math.prod(shape[-own:-outputs])
        biased = bias is not None and math.prod(bias) == depth * features[0]
        is_linear = isinstance(layer, nnx.Linear | nnx.LinearGeneral) if layer else own < 4
        site = Site(name, "linear" if is_linear else "matrix", features, bias=biased)
        leaves = {"weight": path, "bias": bias_path} if biased else {"weight": path}
        return _Home(_stacked(site, depth) if own < len(shape) else site, leaves)

    def module(self, name: str) -> dict[str, Any]:
        home = self._homes[name]
        arrays = {part: jnp.reshape(self._arrays[path], home.shape(part)) for part, path in home.leaves.items()}
        return {part: array.mT if home.transposed(part) else array for part, array in arrays.items()}

    def with_modules(self, modules: Mapping[str, Mapping[str, Any]]) -> Any:
        changed = {}
        for name, module in modules.items():
            home = self._homes[name]
            for part, array in module.items():
                old = self._arrays[home.leaves[part]]
                changed[home.leaves[part]] = (array.mT if home.transposed(part) else array).reshape(old.shape)

        # Mapping makes new modules and variables all the way down, so the user's own are never touched.
        def copy(path: Path, node: Any) -> Any:
            return jax.tree.map(lambda old: changed.get(dotted(path), old), node)

        return jax.tree.map_with_path(copy, self._model, is_leaf=is_variable)


def _stacked(site: Site, layers: int) -> Site:
    return dataclasses.replace(site, name=f"*.{site.name}", indices=tuple(range(layers)))
