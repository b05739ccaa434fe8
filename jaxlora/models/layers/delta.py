"""Qwen3.5's linear attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.kernels import delta_rule
from jaxlora.lora.sites import Site
from jaxlora.models.layers.convolution import convolve
from jaxlora.models.layers.layer import Layer, Norm, Room, State
from jaxlora.models.layers.mlp import ACTIVATIONS

_INPUTS = tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))


@dataclasses.dataclass(frozen=True)
class GatedDeltaRule:
    """A short convolution, the recurrence of `kernels/delta_rule.py`, and a gated norm."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    taps: int
    activation: str
    norm: Norm
    sigmoid_gate: bool = False  # In place of SiLU, on the output.

    follows_parents = True

    @property
    def _convolved(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    def sites(self, width: int) -> list[Site]:
        heads, values = self.value_heads, self.value_heads * self.value_width
        sizes = (self._convolved, values, heads, heads)
        return [
            *(Site(name, "linear", (size, width)) for name, size in zip(_INPUTS, sizes, strict=True)),
            Site("linear_attn.out_proj", "linear", (width, values)),
            Site("linear_attn.conv1d", "convolution", (self._convolved, 1, self.taps)),
            Site("linear_attn.A_log", "parameter", (heads,)),
            Site("linear_attn.dt_bias", "parameter", (heads,)),
            self.norm.site("linear_attn.norm", self.value_width),
        ]

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((rows, self.taps - 1, self._convolved), dtype),
            jax.ShapeDtypeStruct((rows, self.value_heads, self.key_width, self.value_width), jnp.float32),
        ]

    def to_cache(self, state: State, room: Room) -> State:
        return state

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        mixed, gate, b, a = layer.kernels.keep(layer.linears(_INPUTS, x))
        mixed = ACTIVATIONS[self.activation](convolve(layer, "linear_attn.conv1d", mixed)).astype(jnp.float32)
        keys = self.key_heads * self.key_width
        qk, v = jnp.split(mixed, [2 * keys], -1)
        qk = qk.reshape(len(x), -1, self.key_width)
        scales = np.repeat(np.array([self.key_width**-0.5, 1], np.float32), self.key_heads)[:, None]
        qk *= jax.lax.rsqrt((qk * qk).sum(-1, keepdims=True) + 1e-6) * scales
        (q, k), v = jnp.split(qk.astype(x.dtype), 2, 1), v.reshape(len(x), self.value_heads, -1).astype(x.dtype)
        g = jax.nn.softplus(a.astype(jnp.float32) + layer.vector("linear_attn.dt_bias", a))
        g = -jnp.exp(layer.vector("linear_attn.A_log", a)) * g
        with jax.named_scope("delta_rule"):
            out = self._recur(layer, (q, k, v, g, jax.nn.sigmoid(b.astype(jnp.float32)))).reshape(v.shape)
        out = self.norm(layer.modules["linear_attn.norm"], out.astype(x.dtype))
        gate = jax.nn.sigmoid(gate) if self.sigmoid_gate else jax.nn.silu(gate)
        return layer.output("linear_attn.out_proj", out.reshape(len(x), -1) * gate)

    def _recur(self, layer: Layer, inputs: tuple[jax.Array, ...]) -> jax.Array:
        rows = layer.rows
        if rows.end is None or rows.parents is None:
            out, state = delta_rule.step(layer.remembered(1), *inputs)
        else:
            # A prompt's padding counts as more of the prompt, and the state is taken from before it.
            end = rows.end if rows.lengths is None else jnp.full_like(rows.end, rows.end.shape[1])
            last = None if rows.lengths is None else rows.lengths - 1
            inputs = tuple(map(rows.split, inputs))
            out, state = layer.kernels.delta_rule(inputs, rows.parents, end, last, rows.sequences)
        if state is not None:
            layer.remember(1, state)
        return out
