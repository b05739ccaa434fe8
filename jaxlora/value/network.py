"""The ensemble of MLPs, and the state that holds the weights of either model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxlora.display import Summarised
from jaxlora.storage.stored_names import stored_as
from jaxlora.value import newton
from jaxlora.value.config import ValueConfig

Params = dict[str, Any]
EXACT = jax.lax.Precision.HIGHEST  # Embeddings differ little beside their common offset, which TF32 would round away.


def _uniform(inputs: int, key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -(inputs**-0.5), inputs**-0.5)


def _dense(inputs: int, outputs: int) -> nn.Dense:
    uniform = functools.partial(_uniform, inputs)
    return nn.Dense(outputs, kernel_init=uniform, bias_init=uniform, precision=EXACT)


class WideLayer(nn.Module):
    """A dense layer whose `weight` is [outputs, inputs], so the members' weights stack into one matrix as they lie."""

    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        inputs = features.shape[-1]
        weight = self.param("weight", lambda key: _uniform(inputs, key, (inputs, self.outputs)).T)
        bias = self.param("bias", functools.partial(_uniform, inputs), (self.outputs,))
        return jnp.moveaxis(jnp.inner(weight, features, precision=EXACT), 0, -1) + bias


class Member(nn.Module):
    """One SiLU MLP: hidden_dim -> min(256, hidden_dim / 4) -> 64 -> 1."""

    hidden_dim: int

    def setup(self) -> None:
        width = max(1, min(256, self.hidden_dim // 4))
        self.first = WideLayer(width)
        self.second = _dense(width, 64)
        self.last = _dense(64, 1)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.finish(self.first(features))

    def finish(self, hidden: jax.Array) -> jax.Array:
        """Scores [...] from the first layer's output [..., width], before its activation."""
        return self.last(nn.silu(self.second(nn.silu(hidden))))[..., 0]


@stored_as(params="params", moments="moments")
@struct.dataclass(repr=False)
class ValueState(Summarised):
    """Every leaf of `params` has the members as its first axis. `moments` is what else training carries on."""

    params: Params
    moments: Any
    config: ValueConfig = struct.field(pytree_node=False)

    def parameter_count(self) -> int:
        """Count the weights of all the members of the ensemble together.

        Example:
            >>> taste.state.parameter_count()
        """
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def _summary(self) -> dict[str, object]:
        config = self.config
        return {
            "hidden_dim": config.hidden_dim,
            "members": config.members,
            "parameters": f"{self.parameter_count():,}",
            "method": config.method,
        }


@functools.partial(jax.jit, static_argnums=0)
def init_state(config: ValueConfig, key: jax.Array) -> ValueState:
    """Make the state of an untrained ensemble, for `update`, `score` and the other functions in `jaxlora.value`.

    Args:
        config: A `ValueConfig`.
        key: A JAX random key, which sets how the members differ.

    Example:
        >>> state = jl.value.init_state(jl.value.ValueConfig(512), jax.random.key(0))
    """
    if config.method == "newton":
        return ValueState(*newton.start(config, key), config)
    blank = jnp.zeros(config.hidden_dim, jnp.float32)
    params = jax.vmap(Member(config.hidden_dim).init, (0, None))(jax.random.split(key, config.members), blank)["params"]
    moments = optax.adam(config.learning_rate).init(params if config.method == "dense" else later_layers(params))
    return ValueState(params, moments, config)


def later_layers(params: Params) -> Params:
    return {name: layer for name, layer in params.items() if name != "first"}


def apply(config: ValueConfig, params: Params, inputs: jax.Array, method: str = "__call__") -> Any:
    """Run a method of `Member` with one member's weights."""
    return Member(config.hidden_dim).apply({"params": params}, inputs, method=method)


@jax.jit
def score_features(state: ValueState, features: jax.Array) -> jax.Array:
    """Scores [members, ...] of pooled features [..., hidden_dim]."""
    if state.config.method == "newton":
        return newton.scores(state.params, state.moments, features)
    return jax.vmap(lambda params: apply(state.config, params, features))(state.params)
