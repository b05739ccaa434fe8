"""The start-up comparison of a fused attention kernel with the portable one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.errors import first_line
from jaxlora.kernels.attention import attend_in_blocks
from jaxlora.kernels.gpu.attention import FusedKernel, attend_in_tiles
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.record import Heads

_TILE, _LENGTH, _WINDOW = 192, 570, 400  # Three tiles, the last one padded.
_TOLERANCE = 0.03  # Relative; bf16 rounding alone gives under 0.01.


def probe_mask() -> Mask:
    """Two rows that need every form of the kernel: causal with a bias, with a bias alone, and with no mask.

    One is a prefix with two branches and then padding, so that some queries see nothing of a tile. The other is one
    long example, of which the window hides a part.
    """
    slots = np.arange(_LENGTH, dtype=np.int32)
    places = [slots < 30, slots < 250, slots < 530]
    end = np.stack([np.select(places, [530, 250, 530], slots + 1), np.full_like(slots, _LENGTH)])
    positions = np.stack([np.select(places, [slots, slots, slots - 220], 0), slots])
    return Mask(end, positions, np.int32(_WINDOW))  # type: ignore[arg-type]


def both_passes(attend: Callable[..., jax.Array], mask: Mask, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The output and the three gradients for q, k, v and the output's gradient, mapped as in a sweep."""
    out, backward = jax.vjp(jax.vmap(lambda q, k, v: attend(q, k, v, mask)), *arrays[:3])
    return out, *backward(arrays[3])


@functools.cache
def find_fault(kernel: FusedKernel, heads: Heads, device: Any) -> str | None:
    """Why `kernel` cannot stand in for the portable one on `device`, judged by bf16 outputs and gradients."""
    random = np.random.default_rng(0)
    # One trial, so that the calls off the diagonal have a single tile as they do in training.
    arrays = [
        (scale * random.standard_normal((1, 2, _LENGTH, count, heads.width), np.float32)).astype(jnp.bfloat16)
        for count, scale in ((heads.queries, heads.width**-0.5), (heads.keys, 1), (heads.keys, 1), (heads.queries, 1))
    ]

    def results(attend: Callable[..., jax.Array]) -> list[np.ndarray]:
        found = jax.jit(functools.partial(both_passes, attend))(*jax.device_put((probe_mask(), *arrays), device))
        return [np.asarray(x, np.float32) for x in found]

    try:
        fused = results(functools.partial(attend_in_tiles, kernel=kernel, tile=_TILE))
    except Exception as error:  # Each cuDNN version and GPU refuses in its own way.
        return f"kernel failed: {first_line(error)}"
    portable = results(functools.partial(attend_in_blocks, block=_TILE))
    # Each tile of each row is judged by itself, so that a fault in one form is not averaged away.
    parts = [np.s_[:, row, start : start + _TILE] for row in range(2) for start in range(0, _LENGTH, _TILE)]
    pairs = zip(fused, portable, strict=True)
    worst = np.max([np.linalg.norm(a[part] - b[part]) / np.linalg.norm(b[part]) for a, b in pairs for part in parts])
    return None if worst <= _TOLERANCE else f"results differ from the portable kernel's by {worst:.0%}"
