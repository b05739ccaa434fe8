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
from jaxlora.kernels.record import Heads, Options

_TILE, _LENGTH, _WINDOW = 256, 760, 530  # Three tiles, the last one padded.
_SHIFTS = (0, 128)  # Real models have scores as low as the second, where exp(-score) overflows.
_TOLERANCE = 0.03  # Relative; bf16 rounding alone gives under 0.01.


def probe_mask() -> Mask:
    """Two rows that need every form of the kernel: causal with a bias, with a bias alone, and with no mask.

    One is a prefix with two branches and then padding, so that some queries see nothing of a tile. The other is one
    long example, of which the window hides a part.
    """
    slots = np.arange(_LENGTH, dtype=np.int32)
    places = [slots < 30, slots < 330, slots < 710]
    end = np.stack([np.select(places, [710, 330, 710], slots + 1), np.full_like(slots, _LENGTH)])
    positions = np.stack([np.select(places, [slots, slots, slots - 300], 0), slots])
    return Mask(end, positions, np.int32(_WINDOW))  # type: ignore[arg-type]


def both_passes(attend: Callable[..., jax.Array], mask: Mask, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The output and the three gradients for q, k, v and the output's gradient, mapped as in a sweep."""
    out, backward = jax.vjp(jax.vmap(lambda q, k, v: attend(q, k, v, mask)), *arrays[:3])
    return out, *backward(arrays[3])


def _inputs(heads: Heads, shift: float) -> list[np.ndarray]:
    """q, k, v and the output's gradient. Every score lies near `-shift`."""
    random = np.random.default_rng(0)
    # One trial, so that the calls off the diagonal have a single tile as they do in training.
    arrays = [
        scale * random.standard_normal((1, 2, _LENGTH, count, heads.width), np.float32)
        for count, scale in ((heads.queries, heads.width**-0.5), (heads.keys, 1), (heads.keys, 1), (heads.queries, 1))
    ]
    arrays[0][..., 0], arrays[1][..., 0] = shift / 2, -2
    return [each.astype(jnp.bfloat16) for each in arrays]


@functools.cache
def find_fault(kernel: FusedKernel, heads: Heads, device: Any, options: Options = ()) -> str | None:
    """Why `kernel` cannot stand in for the portable one on `device`, judged by bf16 outputs and gradients."""
    cases = [jax.device_put((probe_mask(), *_inputs(heads, shift)), device) for shift in _SHIFTS]

    def results(attend: Callable[..., jax.Array]) -> list[np.ndarray]:
        program = jax.jit(functools.partial(both_passes, attend), compiler_options=dict(options) or None)
        return [np.asarray(x, np.float32) for case in cases for x in program(*case)]

    try:
        fused = results(functools.partial(attend_in_tiles, kernel=kernel, tile=_TILE))
    except Exception as error:  # Each cuDNN version and GPU refuses in its own way.
        return f"kernel failed: {first_line(error)}"
    if not all(np.isfinite(each).all() for each in fused):
        return "results are not finite"
    portable = results(functools.partial(attend_in_blocks, block=_TILE))
    # Each tile of each row is judged by itself, so that a fault in one form is not averaged away.
    parts = [np.s_[:, row, start : start + _TILE] for row in range(2) for start in range(0, _LENGTH, _TILE)]
    pairs = zip(fused, portable, strict=True)
    worst = np.max([np.linalg.norm(a[part] - b[part]) / np.linalg.norm(b[part]) for a, b in pairs for part in parts])
    return None if worst <= _TOLERANCE else f"results differ from the portable kernel's by {worst:.0%}"
