"""Qwen2.5-VL: RMSNorm and gated MLPs. In most layers, a patch sees only its own square window."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxlora.batch import Patches
from jaxlora.errors import InputError
from jaxlora.models.layers import Mlp, Norm
from jaxlora.models.vision import qwen
from jaxlora.models.vision.encoder import MOST_LAYERS, TowerLayer
from jaxlora.models.vision.tower import Configs, tile_starts

_DEFAULTS = qwen.DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_MERGER = qwen.Merger(f"{qwen.ROOT}merger.ln_q", f"{qwen.ROOT}merger.mlp.0", f"{qwen.ROOT}merger.mlp.2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen25(qwen.Qwen):
    window: int  # The tokens along a window's side.

    def __call__(self, layer: TowerLayer, patches: Patches) -> jax.Array:
        slots, window_ends = self._by_windows(patches)
        order = jnp.argsort(slots)
        moved = jax.tree.map(lambda x: x[order], patches)  # Each stays within its tile.
        windows = self.by_patch(window_ends[order]) * self.merge**2
        x, _ = self.encoder(layer, self.embedded(layer, moved), self.tile_ends(patches), self.places(moved), windows)
        return self.merged(layer, _MERGER, x).at[slots].get(unique_indices=True)

    def _by_windows(self, patches: Patches) -> tuple[jax.Array, jax.Array]:
        """Each token's slot once they lie window after window, and the first slot after its window."""
        corner = patches.place // self.window * self.window
        (top, left), (row, column) = corner.T, (patches.place - corner).T
        height, width = jnp.clip(patches.grid - corner, 1, self.window).T
        start = tile_starts(patches) + top * patches.grid[:, 1] + left * height
        return start + row * width + column, start + height * width


def read(configs: Configs) -> Qwen25:
    values, sections = configs.over(_DEFAULTS), qwen.rope_sections(configs, [16, 24, 24])
    if sum(sections) != configs.rope_pairs:
        raise InputError(f"mrope_section is {sections}; it must add up to {configs.rope_pairs}, half a head.")
    full = values.layer_numbers("fullatt_block_indexes")
    windowed = tuple(n for n in range(values.size("depth", most=MOST_LAYERS)) if n not in full)
    mlp = Mlp(values.size("intermediate_size"), values.activation(), bias=True)
    fields = qwen.fields(configs, values, Norm(qwen.EPS), mlp, windowed=windowed)
    side = fields["patch"] * fields["merge"]
    return Qwen25(
        **fields,
        mergers=(_MERGER,),
        image_token=configs.size("image_token_id", 151655, 0),
        rope_axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)),
        window=values.size("window_size", least=side) // side,
    )
