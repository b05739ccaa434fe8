"""The kernels for an NVIDIA GPU."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora.device_memory import is_described
from jaxlora.errors import first_line
from jaxlora.kernels.gpu import cudnn
from jaxlora.kernels.gpu.attention import attend_in_tiles, tiling
from jaxlora.kernels.gpu.probe import find_fault
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.record import Heads, Kernels, Options
from jaxlora.kernels.weights import Weight

# cuBLAS reads a layer's weight where it lies in the stack, and adds an adapter's output as it writes its own. For a
# product that goes to Triton, or is merged with another, XLA first copies the weight out.
_OPTIONS: Options = (("xla_gpu_enable_triton_gemm", False), ("xla_gpu_dot_merger_threshold_mb", 0))
# Sums in a fixed order, also in cuDNN's backward pass, and no timing of cuBLAS's algorithms.
_DETERMINISM: Options = (("xla_gpu_deterministic_ops", True),)

logger = logging.getLogger("jaxlora")


@dataclasses.dataclass(frozen=True)
class GpuKernels(Kernels):
    """cuDNN's fused attention where the card and the model allow it."""

    platform: ClassVar[str] = "gpu"

    unfused: tuple[Heads, ...] = ()  # If cuDNN takes only some of a model's layers, the shapes of the others.

    @classmethod
    def default_dtype(cls, device: Any) -> str:
        return "float16" if 0 < _capability(device) < 8 else "bfloat16"

    @classmethod
    def choose(cls, device: Any, heads: Sequence[Heads], dtype: np.dtype, *, deterministic: bool = True) -> Self:
        options = _known_options(device, _DETERMINISM) if deterministic else ()
        if not (capability := _capability(device)):
            return cls(compiler_options=options, deterministic=deterministic)
        options += _known_options(device, _OPTIONS)
        # The bias that hides keys from cuDNN does not fit in float16.
        unfused = tuple(
            own for own in heads if dtype != jnp.bfloat16 or not _can_fuse(device, capability, own, options)
        )
        if len(unfused) == len(heads):
            return cls(compiler_options=options, deterministic=deterministic)
        return cls(attention="cudnn", compiler_options=options, deterministic=deterministic, unfused=unfused)

    @property
    def stored_name(self) -> str:
        return super().stored_name + "+deterministic" * self.deterministic

    def for_sharding(self, device: Any) -> Self:
        """The next layer is gathered while this one computes. Smaller tiles of logits make room for it."""
        options = self.compiler_options + _known_options(
            device, (("xla_gpu_pipeline_all_gather", "COLLECTIVE_PIPELINING_MODE_ON"),)
        )
        return dataclasses.replace(self, compiler_options=options, head_tile=(1024, self.head_tile[1]))

    def linear(self, x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None) -> jax.Array:
        if x.size > x.shape[-1] or out_dtype in (None, x.dtype):
            return super().linear(x, weight, out_dtype)
        # For a single row with a wider result, as one prompt's logits are, XLA would widen the whole weight first.
        rows = jnp.pad(x.reshape(1, -1), ((0, 7), (0, 0)))
        return jax.lax.optimization_barrier(super().linear(rows, weight, out_dtype))[0].reshape(*x.shape[:-1], -1)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: Any = None, softcap: float | None = None
    ) -> jax.Array:
        heads = Heads(q.shape[2], k.shape[2], q.shape[3], softcap)
        if self.attention == "cudnn" and q.dtype == jnp.bfloat16 and heads not in self.unfused:
            return attend_in_tiles(q, k, v, mask, sinks, kernel=cudnn.KERNEL)
        return super().attend(q, k, v, mask, sinks, softcap)

    def workspace_bytes(self, heads: Sequence[Heads], rows: int, length: int) -> int:
        """cuDNN's backward pass sums gradients in float32 and, to be deterministic, writes out those of the scores."""
        per_row, size = tiling(length)
        fused = (own for own in heads if self.attention == "cudnn" and own not in self.unfused)
        per_slot = max((own.queries * (8 * own.width + 2 * size * self.deterministic) for own in fused), default=0)
        return per_slot * size * (rows if per_row == 1 else 1)

    def keep(self, values: Any) -> Any:
        """Without the barrier, XLA computes a product twice: into the stack of kept values, and for its user."""
        return super().keep(jax.tree.map(jax.lax.optimization_barrier, values))


def _capability(device: Any) -> float:
    """The card's compute capability, or 0 for another maker's, which has a name there."""
    version = str(getattr(device, "compute_capability", ""))
    return float(version) if version[:1].isdigit() else 0


def _can_fuse(device: Any, compute_capability: float, heads: Heads, options: Options = ()) -> bool:
    """Whether cuDNN's bf16 attention is right for these heads on `device`. If not, a warning says why."""
    if compute_capability < 8:
        logger.warning(
            "The %s has no bfloat16 arithmetic, so that is emulated in float32, which is several times slower than "
            "float16. Leave dtype out to compute in float16.",
            device.device_kind,
        )
        return False
    fault = "scores cannot be soft-capped" if heads.softcap else cudnn.refusal(compute_capability, heads.width)
    if not fault and not is_described(device):
        fault = find_fault(cudnn.KERNEL, heads, device, options)
    if fault:
        logger.warning("Using portable attention, which is slower, because cuDNN's %s.", fault)
    return not fault


@functools.cache
def _known_options(device: Any, wanted: Options) -> Options:
    """The options that the user has not set in XLA_FLAGS, if this release of XLA still has them."""
    options: dict[str, Any] = {name: value for name, value in wanted if name not in os.environ.get("XLA_FLAGS", "")}
    nothing = jax.ShapeDtypeStruct((), np.float32, sharding=jax.sharding.make_single_device_sharding(device))
    try:
        jax.jit(lambda x: x).lower(nothing).compile(options)
    except jax.errors.JaxRuntimeError as error:
        logger.warning("This XLA refuses %s, so its defaults hold: %s", " or ".join(options), first_line(error))
        return ()
    return tuple(options.items())
