"""DeepSeek's multi-head latent attention.

In training, the narrower of the keys and the values are padded with zeros, so that cuDNN can take them.

The cache holds each token's latent vector and the part of its key that RoPE turns. That is 576 values a token and
layer, where the keys and values of GLM-4.7-Flash's heads would be 10,240. Adapters on `kv_b_proj` work with it,
unmerged.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels import Heads, cache_attention
from jaxlora.kernels.attention import product
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.weights import dense
from jaxlora.lora.sites import Site
from jaxlora.models.layers.layer import Layer, Norm, Room, State
from jaxlora.models.layers.rings import read_rings, remember_prompts, to_rings
from jaxlora.models.rope import rotate

_Q, _Q_DOWN, _Q_NORM, _Q_UP = (f"self_attn.{name}" for name in ("q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj"))
_KV_DOWN, _KV_NORM, _KV_UP = (f"self_attn.{name}" for name in ("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"))
_OUTPUT = "self_attn.o_proj"


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """All heads' keys and values come from one latent vector a token. The part of a key that RoPE turns is shared.

    The cache holds only those two. In decoding, the map out of the latent is applied to the queries and the results.
    """

    count: int  # Of heads.
    query_rank: int | None
    rank: int  # Of the latent.
    plain_width: int  # The features of a query or key that are not turned.
    rope_width: int
    value_width: int
    scale: float
    norm: Norm
    interleaved: bool = True  # RoPE pairs each even feature with the next.
    bias: bool = False

    follows_parents = False

    @property
    def heads(self) -> Heads:
        """The kernels take keys and values of one width, so the narrower get zeros."""
        return Heads(self.count, self.count, max(self.plain_width + self.rope_width, self.value_width))

    def sites(self, width: int) -> list[Site]:
        queries = self.count * (self.plain_width + self.rope_width)
        sites = [Site(_Q, "linear", (queries, width))]
        if self.query_rank:
            down = Site(_Q_DOWN, "linear", (self.query_rank, width), bias=self.bias)
            sites = [down, self.norm.site(_Q_NORM, self.query_rank), Site(_Q_UP, "linear", (queries, self.query_rank))]
        return [
            *sites,
            Site(_KV_DOWN, "linear", (self.rank + self.rope_width, width), bias=self.bias),
            self.norm.site(_KV_NORM, self.rank),
            Site(_KV_UP, "linear", (self.count * (self.plain_width + self.value_width), self.rank)),
            Site(_OUTPUT, "linear", (width, self.count * self.value_width), bias=self.bias),
        ]

    def prompt_state(self, rows: int, length: int, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((rows, 1, length, own), dtype) for own in (self.rope_width, self.rank)]

    def to_cache(self, state: State, room: Room) -> State:
        return to_rings(state, room)

    def __call__(self, layer: Layer, x: jax.Array) -> jax.Array:
        keep = layer.kernels.keep
        q, joined = keep(layer.linears((_Q_DOWN if self.query_rank else _Q, _KV_DOWN), x))
        if self.query_rank:
            q = keep(layer.linear(_Q_UP, self.norm(layer.modules[_Q_NORM], q)))
        plain, turned = jnp.split(q.reshape(len(x), self.count, -1), [self.plain_width], -1)
        latent, k = jnp.split(joined[:, None], [self.rank], -1)
        latent = self.norm(layer.modules[_KV_NORM], latent)
        with jax.named_scope("rope"):
            plain, turned, k = (
                rotate(plain, None, self.scale),
                self._turn(layer, turned, self.scale),
                self._turn(layer, k),
            )
        attend = self._attend_to_cache if layer.rows.is_decoding else self._attend
        return layer.output(_OUTPUT, attend(layer, plain, turned, k, latent).reshape(len(x), -1))

    def _turn(self, layer: Layer, x: jax.Array, scale: float = 1.0) -> jax.Array:
        """Queries and keys are reordered alike, which leaves their products as they are."""
        return rotate(x.reshape(*x.shape[:2], -1, 2).mT.reshape(x.shape) if self.interleaved else x, layer.rope, scale)

    def _attend(self, layer: Layer, plain: jax.Array, turned: jax.Array, k: jax.Array, latent: jax.Array) -> jax.Array:
        rows = layer.rows
        assert rows.end is not None
        remember_prompts(layer, rows.split(k), rows.split(latent))
        both = layer.kernels.keep(layer.linear(_KV_UP, latent[:, 0])).reshape(len(latent), self.count, -1)
        own, v = jnp.split(both, [self.plain_width], -1)

        def joined(*parts: jax.Array) -> jax.Array:
            x = jnp.concatenate(parts, -1)
            return rows.split(jnp.pad(x, [(0, 0), (0, 0), (0, self.heads.width - x.shape[-1])]))

        with jax.named_scope("attention"):
            q, k = joined(plain, turned), joined(own, jnp.broadcast_to(k, turned.shape))
            return layer.kernels.attend(q, k, joined(v), Mask(rows.end, rows.positions))[..., : self.value_width]

    def _attend_to_cache(
        self, layer: Layer, plain: jax.Array, turned: jax.Array, k: jax.Array, latent: jax.Array
    ) -> jax.Array:
        module, dtype = layer.modules[_KV_UP], plain.dtype

        def by_head(array: Any) -> list[jax.Array]:
            """[..., outputs, n] as its parts for keys and for values, [..., heads, features, n]."""
            array = dense(array, dtype)
            return jnp.split(array.reshape(*array.shape[:-2], self.count, -1, array.shape[-1]), [self.plain_width], -2)

        def gained(x: jax.Array, part: int) -> jax.Array:
            return x * by_head(module["gain"][..., None])[part][..., 0] if "gain" in module else x

        with jax.named_scope(_KV_UP):
            weights, plain = by_head(module["weight"]), gained(plain, 0)
            q = product("...hd,...hdl->...hl", plain, weights[0])
            if "A" in module:
                a, b = module["A"].astype(dtype), by_head(module["B"].mT)
                q += product("...hr,...rl->...hl", product("...hd,...hdr->...hr", plain, b[0]), a)
        with jax.named_scope("attention"):
            q = jnp.concatenate([turned, q.astype(dtype)], -1)[:, None]
            # So many heads share each key that the portable matrix products suit every platform.
            mixed = cache_attention.attend(q, *read_rings(layer, layer.place, 1, (k, latent)), None, None)
        with jax.named_scope(_KV_UP):
            out = product("...hl,...hdl->...hd", mixed, weights[1])
            if "A" in module:
                out += product("...hr,...hdr->...hd", product("...hl,...rl->...hr", mixed, a), b[1])
            return gained(out, 1).astype(dtype)
