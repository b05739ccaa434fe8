"""The kernels for an NVIDIA GPU."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora.device_memory import is_described
from jaxlora.errors import first_line, logger
from jaxlora.kernels.experts import Span, Through
from jaxlora.kernels.gpu import cudnn, delta_rule, experts
from jaxlora.kernels.gpu.attention import attend_in_tiles, tiling
from jaxlora.kernels.gpu.probe import find_fault
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.record import Heads, Kernels, Options
from jaxlora.kernels.weights import Compact, Weight, dense, take_layers

_DISABLED = "xla_disable_hlo_passes"
# cuBLAS reads a layer's weight where it lies in the stack, and adds an adapter's output as it writes its own. For a
# product that goes to Triton, or is merged with another, XLA first copies the weight out.
_OPTIONS: Options = (("xla_gpu_enable_triton_gemm", False), ("xla_gpu_dot_merger_threshold_mb", 0))
# The plan chooses what is recomputed. XLA's own pass would start well below the memory that may be used, and counts
# what is kept on the host too.
_OPTIONS += ((_DISABLED, "rematerialization"),)
# Sums in a fixed order, also in cuDNN's backward pass, and no timing of cuBLAS's algorithms.
_DETERMINISM: Options = (("xla_gpu_deterministic_ops", True),)
_SUMMED_ROWS = 4  # For more rows than this, expanding a quantised weight once is faster than for each row.


@dataclasses.dataclass(frozen=True)
class GpuKernels(Kernels):
    """cuDNN's attention where the card and the model allow it, and forms that seldom copy weights or stop the host."""

    platform: ClassVar[str] = "gpu"
    call_cost: ClassVar[float] = 6e10
    nests_layer_loops: ClassVar[bool] = False
    cache_by_slot: ClassVar[bool] = True
    can_offload: ClassVar[bool] = True
    delta_chunk: ClassVar[int] = 128

    unfused: tuple[Heads, ...] = ()  # If cuDNN takes only some of a model's layers, the shapes of the others.

    @classmethod
    def default_dtype(cls, device: Any) -> str:
        return "float16" if 0 < _capability(device) < 8 else "bfloat16"

    @classmethod
    def choose(cls, device: Any, heads: Sequence[Heads], dtype: np.dtype, *, deterministic: bool = True) -> Self:
        options = cls.determinism(device) if deterministic else ()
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

    @classmethod
    def determinism(cls, device: Any) -> Options:
        return _known_options(device, _DETERMINISM)

    @property
    def stored_name(self) -> str:
        return super().stored_name + "+deterministic" * self.deterministic

    def for_sharding(self, device: Any) -> Self:
        """The next layer is gathered while this one computes. Smaller tiles of logits make room for it."""
        options = self.compiler_options + _known_options(
            device, (("xla_gpu_pipeline_all_gather", "COLLECTIVE_PIPELINING_MODE_ON"),)
        )
        return dataclasses.replace(self, compiler_options=options, head_tile=(1024, self.head_tile[1]))

    def for_heads(self, device: Any, heads: Heads) -> Self:
        is_fused = self.attention == "cudnn" and heads not in self.unfused and _capability(device)
        if is_fused and not _can_fuse(device, _capability(device), heads, self.compiler_options):
            return dataclasses.replace(self, unfused=(*self.unfused, heads))
        return self

    def for_decoding(self) -> Self:
        """XLA would pad the few queries of each head of keys to eight, and so double the traffic of their scores."""
        options = (
            (name, "rematerialization,cublas-pad-for-gemms" if name == _DISABLED else value)
            for name, value in self.compiler_options
        )
        return dataclasses.replace(self, compiler_options=tuple(options))

    def step_cost(self, tokens: int, *, compact: bool) -> float:
        """Quantised weights that are expanded for a product are written out in 16 bits, and then read again."""
        return super().step_cost(tokens, compact=compact) * (5 if compact and tokens > _SUMMED_ROWS else 1)

    def linear(self, x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None) -> jax.Array:
        if _is_summed(x, weight):
            return _summed(x, weight, out_dtype)
        if x.size > x.shape[-1] or out_dtype in (None, x.dtype):
            return super().linear(x, weight, out_dtype)
        # For a single row with a wider result, as one prompt's logits are, XLA would widen the whole weight first.
        rows = jnp.pad(x.reshape(1, -1), ((0, 7), (0, 0)))
        return jax.lax.optimization_barrier(super().linear(rows, weight, out_dtype))[0].reshape(*x.shape[:-1], -1)

    def adds_before_rounding(self, x: jax.Array, weight: Weight) -> bool:
        return not _is_summed(x, weight)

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

    def delta_rule(
        self, inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, last: jax.Array | None, sequences: int
    ) -> tuple[jax.Array, jax.Array | None]:
        return delta_rule.all_at_once(inputs, parents, end, last, chunk=self.delta_chunk, sequences=sequences)

    def over_experts(
        self, through: Through, frozen: Any, inputs: Any, groups: jax.Array, count: int, copies: int
    ) -> jax.Array:
        if groups.size < count:
            return through(frozen, inputs, experts.pair_by_pair(groups, count * copies))
        if copies > 1:
            return super().over_experts(through, frozen, inputs, groups, count, copies)
        return experts.in_rounds(through, frozen, inputs, groups, count)

    def tiled_linear(
        self, x: jax.Array, matrices: Weight, chosen: jax.Array, span: Span | None, out_dtype: Any = None
    ) -> jax.Array:
        if x.shape[1] > 1:
            return super().tiled_linear(x, matrices, chosen, span, out_dtype)
        return _summed(x[:, 0], take_layers(matrices, chosen), out_dtype)[:, None]

    def keep(self, values: Any) -> Any:
        """Without the barrier, XLA computes a product twice: into the stack of kept values, and for its user."""
        return super().keep(jax.tree.map(jax.lax.optimization_barrier, values))


def _is_summed(x: jax.Array, weight: Weight) -> bool:
    return isinstance(weight, Compact) and len(weight.shape) == 2 and x.size <= _SUMMED_ROWS * x.shape[-1]


def _summed(x: jax.Array, weight: Weight, out_dtype: DTypeLike | None) -> jax.Array:
    """A product written as a sum. XLA makes one kernel of it, which picks and expands the weights as it reads them."""
    inputs = jax.lax.optimization_barrier(x).astype(jnp.float32)  # Or XLA would compute x again for each output.
    terms = dense(weight, x.dtype).astype(jnp.float32) * inputs[..., None, :]
    return jax.lax.optimization_barrier(terms.sum(-1).astype(out_dtype or x.dtype))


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
