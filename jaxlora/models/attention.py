"""The attention kernels for packed rows, and the choice among them.

Each takes scaled queries [R, T, heads, d], keys and values [R, T, key heads, d] and a mask.
"""

import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxlora.errors import first_line
from jaxlora.lora.apply import KEEP
from jaxlora.models.block_attention import attend_in_blocks
from jaxlora.models.config import ModelConfig
from jaxlora.models.mask import HIDDEN, Mask

Kernel = Callable[[jax.Array, jax.Array, jax.Array, Mask], jax.Array]

STRIP = 512
_PROBE_LENGTH = 256
_PROBE_TOLERANCE = 0.03  # Relative; bf16 rounding alone gives under 0.01.

logger = logging.getLogger("jaxlora")


def attend_densely(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Queries [R, Q, heads, d] against keys and values [R, key heads, K, d], where visible [R, Q, K] allows."""
    grouped = q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[-1])
    precision = "highest" if q.dtype == jnp.float32 else None
    scores = jnp.einsum("rqhgd,rhkd->rhqgk", grouped, k, precision=precision, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, HIDDEN))
    return jnp.einsum("rhqgk,rhkd->rqhgd", weights.astype(v.dtype), v, precision=precision).reshape(q.shape)


def attend_in_strips(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """A strip of queries at a time against all keys: linear memory, and no loop that an accelerator must wait on."""
    rows, length = q.shape[:2]
    size = min(STRIP, length)
    extra = -length % size
    mask, k, v = mask.padded(extra), k.swapaxes(1, 2), v.swapaxes(1, 2)
    strips = jnp.pad(q, ((0, 0), (0, extra), (0, 0), (0, 0))).reshape(rows, -1, size, *q.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def attend(strip: tuple[jax.Array, jax.Array]) -> jax.Array:
        return attend_densely(strip[0], k, v, mask.between(strip[1], size, 0, length))

    out = jax.lax.map(attend, (strips, jnp.arange(len(strips)) * size))
    return checkpoint_name(out.swapaxes(0, 1).reshape(rows, -1, *q.shape[2:])[:, :length], KEEP)


def attend_with_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """cuDNN's fused kernel. It takes the mask as one T x T matrix a row, so very long rows go in strips."""
    length = q.shape[1]
    if length % 64 or length > 8192:
        return attend_in_strips(q, k, v, mask)
    visible = mask.between(0, length, 0, length)[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=visible, scale=1.0, implementation="cudnn")


KERNELS: dict[str, Kernel] = {"blocks": attend_in_blocks, "strips": attend_in_strips, "cudnn": attend_with_cudnn}


def choose_kernel(config: ModelConfig, dtype: np.dtype) -> str:
    """The fastest kernel that is right on this machine."""
    if jax.default_backend() == "cpu":
        return "blocks"
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return "strips"
    fault = find_fault(attend_with_cudnn, config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    if fault:
        logger.warning("Using portable attention, because cuDNN's %s.", fault)
    return "strips" if fault else "cudnn"


@functools.cache
def find_fault(kernel: Kernel, heads: int, key_heads: int, width: int) -> str | None:
    """Why `kernel` cannot stand in for the portable one, judged by outputs and gradients on two packed bf16 rows."""
    random = np.random.default_rng(0)
    q, k, v, d_out = (
        jnp.asarray(random.normal(0, scale, (2, _PROBE_LENGTH, count, width)), jnp.bfloat16)
        for count, scale in ((heads, width**-0.5), (key_heads, 1), (key_heads, 1), (heads, 1))
    )
    # One row has a prefix with two branches and then padding; the other has two examples.
    slots = np.arange(_PROBE_LENGTH)
    forked = np.select([slots < 30, slots < 100, slots < 230], [230, 100, 230], slots + 1)
    end = np.stack([forked, np.where(slots < 77, 77, _PROBE_LENGTH)])
    mask = Mask(jnp.asarray(end), jnp.asarray(np.stack([slots, slots])))

    def results(attend: Kernel) -> list[np.ndarray]:
        def both_passes(*inputs: jax.Array) -> tuple[jax.Array, ...]:
            out, backward = jax.vjp(functools.partial(attend, mask=mask), *inputs)  # type: ignore[call-arg]
            return out, *backward(d_out)

        return [np.asarray(x, np.float32) for x in jax.jit(both_passes)(q, k, v)]

    try:
        fused = results(kernel)
    except Exception as error:  # Each cuDNN version and GPU refuses in its own way.
        return f"kernel failed: {first_line(error)}"
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(fused, results(attend_in_strips), strict=True)]
    worst = np.max(errors)
    return None if worst <= _PROBE_TOLERANCE else f"results differ from the portable kernel's by {worst:.0%}"
