"""The kernels for a CPU."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora.arrays import aligned
from jaxlora.kernels import cache_attention
from jaxlora.kernels.cache_attention import Cached
from jaxlora.kernels.cpu import amx, decoding, filled, nf4, two_way
from jaxlora.kernels.cpu.bfloat16 import Bfloat16Weight
from jaxlora.kernels.cpu.experts import tile_by_tile
from jaxlora.kernels.cpu.workspace import trim_heap
from jaxlora.kernels.experts import Halves, Through
from jaxlora.kernels.head import Times
from jaxlora.kernels.record import Kernels
from jaxlora.kernels.weights import Weight, dense

# Small blocks skip the most in rows of short examples. In long rows, large ones keep more than one core busy.
_BLOCK, _LARGE_BLOCK, _LONG_ROW = 64, 256, 2048


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    """Small tiles that stay in the cache, and ways round XLA's copies and page faults."""

    platform: ClassVar[str] = "cpu"
    usable_memory: ClassVar[float] = 0.9  # Python and the compiler need some too.
    row_length: ClassVar[int] = 512
    useful_slots: ClassVar[int] = 512
    max_shapes: ClassVar[int | None] = None
    short_run_shapes: ClassVar[int] = 1  # See `filled.py`.
    joins_adapters: ClassVar[bool] = False
    # A second micro-batch keeps the cores busy while the first is in operations too small to share out.
    concurrent_batches: ClassVar[int] = 2
    reuses_activations: ClassVar[bool] = True
    launch_blocks: ClassVar[bool] = False
    rollout_rows: ClassVar[int] = 64
    reading_rows: ClassVar[int] = 4
    delta_chunk: ClassVar[int] = 32
    expert_tile: ClassVar[tuple[int, int]] = (32, 128)
    expert_weights_at_once: ClassVar[int] = 1

    head_tile: tuple[int, int] = (128, 1024)
    forward_only: bool = False  # No gradient is taken through its products.
    may_use_amx: bool = False  # The processor has the units, and the weights are held in 16 bits.
    uses_amx: bool = False

    @classmethod
    def default_dtype(cls, device: Any) -> str:
        return "float32"

    def for_weights(self, stored: DTypeLike, dtype: np.dtype) -> Self:
        may = _stays_bfloat16(stored, dtype) and amx.is_present()
        return dataclasses.replace(self, may_use_amx=may, uses_amx=may and amx.is_allowed())

    def as_recorded(self, stored_name: str | None) -> Self:
        forms = (dataclasses.replace(self, uses_amx=uses) for uses in (False, self.may_use_amx))
        return next((form for form in forms if form.stored_name == stored_name), self)

    @property
    def stored_name(self) -> str:
        return super().stored_name + "+amx" * self.uses_amx

    def hold(self, matrix: np.ndarray, dtype: np.dtype) -> Weight:
        if _stays_bfloat16(matrix.dtype, dtype):
            return Bfloat16Weight(matrix.view(np.uint16))
        return super().hold(matrix, dtype)

    def place(self, weight: Any) -> Any:
        return jax.device_put(weight, may_alias=True)

    def stack(self, layers: Iterator[Any], count: int) -> Any:
        stack = None
        for index, layer in enumerate(layers):
            if stack is None:
                stack = jax.tree.map(lambda x: aligned((count, *x.shape), x.dtype), layer)
            for into, piece in zip(jax.tree.leaves(stack), jax.tree.leaves(layer), strict=True):
                into[index] = piece
        return jax.block_until_ready(self.place(stack))

    def for_decoding(self) -> Self:
        return dataclasses.replace(self, compiler_options=decoding.fused_sums(), forward_only=True)

    def step_cost(self, tokens: int, *, compact: bool) -> float:
        return 1 + 0.4 * (tokens - 1) if tokens <= decoding.SUMMED_ROWS else 1.7 + 0.175 * tokens

    def arranged(self, weight: Weight) -> Weight:
        return amx.viewed(weight) if isinstance(weight, Bfloat16Weight) and self.uses_amx else weight

    def _fuses_sums(self, x: jax.Array) -> bool:
        return bool(self.compiler_options) and x.dtype == np.float32

    def linear(self, x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None) -> jax.Array:
        rows = x.size // x.shape[-1]
        if self.uses_amx and isinstance(weight, Bfloat16Weight) and amx.suits(weight, rows):
            return amx.linear(x, weight)
        if len(weight.shape) == 2 and rows <= (decoding.FORWARD_ROWS if self.forward_only else decoding.FEW_ROWS):
            summed = rows <= decoding.SUMMED_ROWS and self._fuses_sums(x)
            return decoding.linear(
                x, weight, out_dtype, summed=summed, by_halves=self.forward_only and nf4.is_nf4(weight)
            )
        return super().linear(x, weight, out_dtype)

    def adds_before_rounding(self, x: jax.Array, weight: Weight) -> bool:
        return False

    def linear_of_filled(self, x: jax.Array, weight: Weight, count: jax.Array, out_dtype: Any = None) -> jax.Array:
        if not filled.pays(x, weight):
            return self.linear(x, weight, out_dtype)
        if not (self.uses_amx and isinstance(weight, Bfloat16Weight)):
            weight = dense(weight, x.dtype)  # Here it is compiled once, and not for each size.
        return filled.linear(self, out_dtype, x, weight, count)

    def taps(self, weight: jax.Array) -> list[jax.Array]:
        """By a product, which XLA does not fuse. A loop that read them where they lie would not be vectorised."""
        identity = np.eye(weight.shape[-1], dtype=np.float32)
        return list(jnp.einsum("tu,...wu->t...w", identity, weight.astype(jnp.float32), precision="highest"))

    def fused_experts(self, halves: Halves) -> Through:
        kernels = dataclasses.replace(self, forward_only=True, uses_amx=False)
        return functools.partial(tile_by_tile, kernels, halves)

    def _times_rows(self, weight: Weight, start: jax.Array, count: int) -> Times:
        if not (isinstance(weight, Bfloat16Weight) and self.uses_amx):
            return super()._times_rows(weight, start, count)
        bits = weight.block_bits((start, 0), (count, weight.shape[1]))
        return lambda x, transposed: amx.product(x, bits, transposed)

    def attend_to_all(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return self.keep(two_way.attend_to_all(q, k, v))

    def attend_to_cache(
        self, q: jax.Array, own: Cached, prompts: Cached | None, sinks: Any, softcap: float | None
    ) -> jax.Array:
        if not self._fuses_sums(q):
            return super().attend_to_cache(q, own, prompts, sinks, softcap)
        return cache_attention.attend(q, own, prompts, sinks, softcap, (decoding.scores, decoding.weighted_values))

    def _attention_block(self, length: int) -> int:
        return _BLOCK if length < _LONG_ROW else _LARGE_BLOCK

    def unstack(self, stacks: Mapping[str, Any], layers: int) -> tuple[Any, ...]:
        """XLA copies a layer out of its stack before each product, which doubles a token's cost. These are views."""
        stacks = jax.tree.map(np.asarray, stacks)
        views = tuple(jax.tree.map(lambda x, n=n: x[n], stacks) for n in range(layers))
        return jax.device_put(views, may_alias=True)

    def release_host_memory(self) -> None:
        trim_heap()


def _stays_bfloat16(stored: DTypeLike, dtype: np.dtype) -> bool:
    return stored == jnp.bfloat16 and dtype == np.float32
