"""The `Kernels` record, with the portable form of each entry."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxlora.kernels import attention, head
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP, matmul
from jaxlora.kernels.weights import Weight, dense

Options = tuple[tuple[str, bool | int | str], ...]


class Heads(NamedTuple):
    """The shape of a model's attention, which decides whether a fused kernel can take it."""

    queries: int
    keys: int
    width: int


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Every choice that changes speed and rounding, but not the maths. It is hashable, so jit can key on it."""

    platform: ClassVar[str] = "portable"
    default_dtype: ClassVar[str] = "bfloat16"
    usable_memory: ClassVar[float] = 0.96  # Of JAX's limit. The rest is for fragmentation and the data.
    row_length: ClassVar[int] = 2048  # Slots in the usual packed row.
    useful_slots: ClassVar[int] = 8192  # This many slots in one call keep a device busy.
    max_shapes: ClassVar[int | None] = 2  # Usual row lengths in a run. Each one is compiled, which is slow.
    joins_adapters: ClassVar[bool] = True  # Whether adapters that read one input should share their first product.
    lanes: ClassVar[int] = 1  # Micro-batches that one device can usefully run at once.
    reuses_activations: ClassVar[bool] = False  # Whether a step should overwrite the saved activations of the last.
    launch_blocks: ClassVar[bool] = True  # Whether starting a loop of data-dependent length holds up the host thread.

    attention: str = "portable"
    head_tile: tuple[int, int] = (2048, 2**17)  # Labels by vocabulary entries in one block of logits.
    compiler_options: Options = ()  # For the programs that jaxlora compiles itself.

    @classmethod
    def choose(cls, device: Any, heads: Heads, dtype: np.dtype) -> Self:
        """The fastest record that is right on `device`."""
        return cls()

    def for_sharding(self, device: Any) -> Self:
        """This record, for a base that is divided among devices like `device`."""
        return self

    @property
    def stored_name(self) -> str:
        """What a checkpoint records of the choice."""
        return f"{self.platform}/{self.attention}"

    def hold(self, matrix: np.ndarray, dtype: np.dtype) -> Weight:
        """The form in which to keep a frozen matrix that is to compute in `dtype`."""
        return matrix.astype(dtype, copy=False)

    def place(self, weight: Any) -> Any:
        """A weight from the host, on the default device."""
        return jax.device_put(weight)

    def stack(self, layers: Iterator[Any], count: int) -> Any:
        """`count` layers' weights from the host, as one on the default device. One layer at a time is beside it."""
        stack = None
        for index, layer in enumerate(layers):
            if stack is None:
                stack = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), layer)
            stack = jax.block_until_ready(_with_layer(stack, index, layer))
        return stack

    def linear(self, x: jax.Array, weight: Weight, out_dtype: DTypeLike | None = None) -> jax.Array:
        """x [..., in] through a weight [out, in], or through one for each row [R, out, in]."""
        return matmul(x, dense(weight, x.dtype).mT, out_dtype)

    def keep(self, values: Any) -> Any:
        """Mark arrays that are dear to recompute in the backward pass."""
        return checkpoint_name(values, KEEP)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
        """Scaled queries [R, T, heads, d] of packed rows against keys and values [R, T, key heads, d]."""
        return attention.attend_in_blocks(q, k, v, mask, block=512)

    def attend_to_cache(self, q: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
        """Queries [N, group, d] against keys [N, d, capacity] and values [N, capacity, d], where `visible` allows."""
        return attention.attend_to_cache(q, keys, values, visible)

    def label_logprobs(self, weight: Weight, states: jax.Array, labels: jax.Array, chunks: jax.Array) -> jax.Array:
        """Log-probabilities of labels [N, size] under a frozen head. Only the first `chunks` of the N are computed."""
        return head.label_logprobs(self.head_tile[1], weight, states, labels, chunks)

    def unstack(self, stacks: Mapping[str, Any], layers: int) -> tuple[Any, ...]:
        """Arrays of its own for each layer, if decoding is faster that way. Otherwise the layers are scanned."""
        return ()

    def release_host_memory(self) -> None:
        """Called around compiling, for a platform whose steps need the memory that the compiler has freed."""


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Any, index: int, layer: Any) -> Any:
    return jax.tree.map(lambda into, x: jax.lax.dynamic_update_index_in_dim(into, x, index, 0), stack, layer)
