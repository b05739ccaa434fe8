"""Qwen3-VL and Qwen3.5: a learnt grid of positions stretched over the image. Qwen3-VL also reads some middle layers."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.lora.sites import Site
from jaxlora.models.layers import Mlp, Norm
from jaxlora.models.vision import qwen
from jaxlora.models.vision.encoder import TowerLayer
from jaxlora.models.vision.tower import Configs

_DEFAULTS = qwen.DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_POSITIONS = f"{qwen.ROOT}pos_embed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3(qwen.Qwen):
    positions: int  # The points of the learnt grid, which is square.

    def outer_sites(self) -> list[Site]:
        return [*super().outer_sites(), Site(_POSITIONS, "embedding", (self.positions, self.encoder.width))]

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        x, places = self.embedded(layer, patches), self.places(patches)
        x = x + self._stretched(layer, places, self.by_patch(patches.grid) * self.merge).astype(x.dtype)
        last, tapped = self.encoder(layer, x, self.tile_ends(patches), places)
        pairs = zip(self.mergers, (last, *tapped), strict=True)
        return jnp.concatenate([self.merged(layer, merger, own) for merger, own in pairs], -1)

    def _stretched(self, layer: TowerLayer, places: jax.Array, sizes: jax.Array) -> jax.Array:
        """The learnt grid at each patch, bilinearly, with its corners on those of the image."""
        side, total = math.isqrt(self.positions), jnp.zeros(())
        point = places * (side - 1) / jnp.maximum(sizes - 1, 1)
        for step in itertools.product((0, 1), repeat=2):
            corner = jnp.floor(point) + jnp.array(step)
            row, column = jnp.minimum(corner, side - 1).astype(jnp.int32).T
            total += layer.rows_of(_POSITIONS, row * side + column) * (1 - abs(point - corner)).prod(-1, keepdims=True)
        return total


def _merger(name: str, joins_first: bool) -> qwen.Merger:
    holder = qwen.ROOT + name
    return qwen.Merger(f"{holder}.norm", f"{holder}.linear_fc1", f"{holder}.linear_fc2", joins_first)


def read(configs: Configs, *, image_token: int = 151655, sections: tuple[int, ...] = (24, 20, 20)) -> Qwen3:
    values = configs.over(_DEFAULTS)
    taps = values.layer_numbers("deepstack_visual_indexes")
    if taps != sorted(set(taps) & set(range(values.size("depth")))):
        raise InputError(f"deepstack_visual_indexes is {taps}; it must list layers of the tower, in their order.")
    maps = ("mlp.linear_fc1",), "mlp.linear_fc2"
    mlp = Mlp(values.size("intermediate_size"), values.activation(), *maps, bias=True, gated=False)
    counts = qwen.rope_sections(configs, list(sections))  # The axes take turns, while rows and columns have some left.
    return Qwen3(
        **qwen.fields(configs, values, Norm(qwen.EPS, centred=True), mlp, taps=tuple(taps)),
        mergers=(_merger("merger", False), *(_merger(f"deepstack_merger_list.{n}", True) for n in range(len(taps)))),
        image_token=configs.size("image_token_id", image_token, 0),
        rope_axes=tuple(n % 3 if n // 3 < counts[n % 3] else 0 for n in range(configs.rope_pairs)),
        positions=values.size("num_position_embeddings"),
    )


def read_qwen3_5(configs: Configs) -> Qwen3:
    vision = {**configs.vision, "deepstack_visual_indexes": []}
    return read(configs._replace(vision=vision), image_token=248056, sections=(11, 11, 10))
