"""The parts of an NNX module that change when it runs with an adapter."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlora.errors import InputError
from jaxlora.kernels import Kernels
from jaxlora.lora.apply import Module, project
from jaxlora.lora.trees import Path, dotted


class _AdaptedLinear(nnx.Linear):
    """An `nnx.Linear` that keeps the factors apart from its kernel, so that no full-size gradient is formed."""

    def __init__(self, merged: nnx.Linear, module: Module, dropout: float, key: jax.Array | None) -> None:
        # Code that reads `kernel` finds the merged one. Unread, it is never computed under jit.
        for name, value in vars(merged).items():
            if not name.startswith("_pytree__"):
                setattr(self, name, nnx.data(value) if name == "bias" else value)
        self.parts = nnx.data({part: nnx.Param(array) for part, array in module.items()})
        self.dropout, self.key = dropout, nnx.data(key)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        module = {part: variable[...] for part, variable in self.parts.items()}
        x = self.promote_dtype((inputs, module["weight"], module.get("bias")), dtype=self.dtype)[0]
        rows = jnp.reshape(x, (1, -1, x.shape[-1]))
        y = project(Kernels(), module, rows, dropout=self.dropout, key=self.key, out_dtype=self.preferred_element_type)
        return y.reshape(*x.shape[:-1], y.shape[-1])


def swap_layers(merged: Any, factored: Mapping[str, Module], dropout: float, key: jax.Array | None) -> Any:
    """`merged`, with its plain linear layers computing from the modules in `factored`, and its streams reseeded."""
    left = set(factored)

    def swap(path: Path, node: Any) -> Any:
        name = dotted(path) or "kernel"
        own_key = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()))
        if isinstance(node, nnx.RngKey) and own_key is not None:
            return jax.tree.map(lambda old: jax.random.split(own_key, old.shape), node)
        if type(node) is nnx.Linear and node.dot_general is jax.lax.dot_general and name in factored:
            left.remove(name)
            return _AdaptedLinear(node, factored[name], dropout, own_key)
        return node

    swapped = jax.tree.map_with_path(swap, merged, is_leaf=lambda node: type(node) in (nnx.Linear, nnx.RngKey))
    if dropout and left:
        raise InputError(
            f"lora_dropout works on the inputs of single nnx.Linear layers, and these are not: "
            f"{', '.join(sorted(left))}. Set it to 0, or leave them out of target_modules."
        )
    return swapped
