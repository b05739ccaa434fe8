"""The `Kernels` record, with the portable form of each entry."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxlora.kernels import attention, cache_attention, delta_rule, experts, head
from jaxlora.kernels.cache_attention import Cached
from jaxlora.kernels.mask import Mask
from jaxlora.kernels.matmul import KEEP, matmul
from jaxlora.kernels.weights import Weight, dense

Options = tuple[tuple[str, bool | int | str], ...]


class Heads(NamedTuple):
    """The shape of a model's attention, which decides whether a fused kernel can take it."""

    queries: int
    keys: int
    width: int
    softcap: float | None = None  # Scores become softcap x tanh(score / softcap).


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Every choice that changes speed and rounding, but not the maths. It is hashable, so jit can key on it."""

    platform: ClassVar[str] = "portable"
    usable_memory: ClassVar[float] = 0.96  # Of JAX's limit. The rest is for fragmentation and the data.
    row_length: ClassVar[int] = 2048  # Slots in the usual packed row.
    useful_slots: ClassVar[int] = 8192  # This many slots in one call keep a device busy.
    call_cost: ClassVar[float] = math.inf  # A layer's fixed time in a step, as the slots x weights that take as long.
    max_shapes: ClassVar[int | None] = 2  # Usual row lengths in a run. Each one is compiled, which is slow.
    short_run_shapes: ClassVar[int] = 2  # The same, in a run of few updates.
    joins_adapters: ClassVar[bool] = True  # Whether adapters that read one input should share their first product.
    concurrent_batches: ClassVar[int] = 1  # Micro-batches that one device can usefully run at once.
    reuses_activations: ClassVar[bool] = False  # Whether a step should overwrite the saved activations of the last.
    launch_blocks: ClassVar[bool] = True  # Whether starting a loop of data-dependent length holds up the host thread.
    rollout_rows: ClassVar[int] = 256  # The most answers that a device samples at once for training.
    reading_rows: ClassVar[int] = 8  # The rows that read a chunk of their tools' results in one pass.
    nests_layer_loops: ClassVar[bool] = True  # See `models/schedule.py`.
    cache_by_slot: ClassVar[bool] = False  # Whether a cache has a block for each slot; see `Cached`.
    can_offload: ClassVar[bool] = False  # Whether the host's memory is apart from the device's, and can add to it.
    delta_chunk: ClassVar[int] = 64  # Slots in a chunk of the delta rule.
    expert_tile: ClassVar[tuple[int, int]] = (64, 512)  # The fewest and the most tokens in one product of an expert.
    expert_weights_at_once: ClassVar[int] = 2**26  # The experts of several tiles are read together, up to this size.

    attention: str = "portable"
    head_tile: tuple[int, int] = (2048, 2**17)  # Labels by vocabulary entries in one block of logits.
    mlp_chunk: int = 4096  # With remat="offload", the MLP takes this many slots at a time.
    compiler_options: Options = ()  # For the programs that jaxlora compiles itself.
    deterministic: bool = True  # Whether a program gives the same bits each time. Only a GPU gains by not doing so.

    @classmethod
    def default_dtype(cls, device: Any) -> str:
        return "bfloat16"

    @classmethod
    def choose(cls, device: Any, heads: Sequence[Heads], dtype: np.dtype, *, deterministic: bool = True) -> Self:
        """The fastest record that is right on `device`, for a model with attention of these shapes."""
        return cls()

    @classmethod
    def determinism(cls, device: Any) -> Options:
        """The compiler's options that make any program on `device` give the same bits each time."""
        return ()

    def for_weights(self, stored: DTypeLike, dtype: np.dtype) -> Self:
        """This record, for weights that are published as `stored` and are to compute in `dtype`."""
        return self

    def as_recorded(self, stored_name: str | None) -> Self:
        """This record with the choices that a checkpoint recorded, where this device allows them."""
        return self

    def for_sharding(self, device: Any) -> Self:
        """This record, for a base that is divided among devices like `device`."""
        return self

    def for_heads(self, device: Any, heads: Heads) -> Self:
        """This record, for a model that also has attention of this shape."""
        return self

    def for_decoding(self) -> Self:
        """This record, for programs that add tokens to a cache."""
        return self

    def step_cost(self, tokens: int, *, compact: bool) -> float:
        """About how long a decoding step takes for so many tokens in all, beside one for a single token.

        It is a fixed estimate, for weights that are `compact` or not. Reading them is most of a small step.
        """
        return 1 + (tokens - 1) / 128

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

    def adds_before_rounding(self, x: jax.Array, weight: Weight) -> bool:
        """Whether what is added to `linear`'s result joins the product's own float32 sums, as on an accelerator."""
        return True

    def linear_of_filled(self, x: jax.Array, weight: Weight, count: jax.Array, out_dtype: Any = None) -> jax.Array:
        """As `linear` for x [slots, in], where nothing reads the results after the first `count`."""
        return self.linear(x, weight, out_dtype)

    def taps(self, weight: jax.Array) -> list[jax.Array]:
        """A convolution's weight [..., width, taps] as a float32 vector for each tap."""
        return list(jnp.unstack(weight.astype(jnp.float32), axis=-1))

    def keep(self, values: Any) -> Any:
        """Mark arrays that are dear to recompute in the backward pass."""
        return checkpoint_name(values, KEEP)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: Any = None, softcap: float | None = None
    ) -> jax.Array:
        """Scaled queries [R, T, heads, d] of packed rows against keys and values [R, T, key heads, d].

        `sinks` [R, heads] are the float32 scores of one more key that every query sees, whose value is zero.
        """
        block = self._attention_block(q.shape[1])
        return attention.attend_in_blocks(q, k, v, mask, sinks, softcap, block=block, in_rounds=self.launch_blocks)

    def attend_to_all(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Scaled queries, keys and values [R, T, heads, d], where every slot sees its whole row."""
        end = jnp.full(q.shape[:2], q.shape[1])
        return self.attend(q, k, v, Mask(end, jnp.zeros_like(end), reach=end - 1))

    def workspace_bytes(self, heads: Sequence[Heads], rows: int, length: int) -> int:
        """The memory that attention takes for such rows on a real device, and that a compile without one leaves out."""
        return 0

    def _attention_block(self, length: int) -> int:
        return 512

    def attend_to_cache(
        self, q: jax.Array, own: Cached, prompts: Cached | None, sinks: Any, softcap: float | None
    ) -> jax.Array:
        """Queries [R, key heads, group, d] against each row's keys and values, and any that it shares with others."""
        return cache_attention.attend(q, own, prompts, sinks, softcap)

    def delta_rule(
        self, inputs: tuple[jax.Array, ...], parents: jax.Array, end: jax.Array, last: jax.Array | None, sequences: int
    ) -> tuple[jax.Array, jax.Array | None]:
        """The gated delta rule along each of up to so many `sequences` a row, and the states after the slots `last`."""
        return delta_rule.in_chunks(inputs, parents, end, last, chunk=self.delta_chunk)

    def over_experts(
        self, through: experts.Through, frozen: Any, inputs: Any, groups: jax.Array, count: int, copies: int
    ) -> jax.Array:
        """`through` for N tokens that each go to k `groups`, which are so many `copies` of `count` experts.

        The usual group fills two to four tiles.
        """
        fewest, most = self.expert_tile
        half = 1 << max(groups.size // (count * copies) // 2, 1).bit_length() - 1
        size = min(max(half, fewest), most, len(groups))
        return through(frozen, inputs, experts.sort_into_tiles(groups, count * copies, size))

    def fused_experts(self, halves: experts.Halves) -> experts.Through | None:
        """A faster `through` for experts that are whole on each device, if there is one."""
        return None

    def tiled_linear(
        self, x: jax.Array, matrices: Weight, chosen: jax.Array, span: experts.Span | None, out_dtype: Any = None
    ) -> jax.Array:
        """The tiles of x [tiles, size, in], or a span of them, each through its `chosen` one of [count, out, in]."""
        at_once = max(1, self.expert_weights_at_once // (matrices.shape[1] * matrices.shape[2]))
        return experts.tiled_linear(at_once, matrices, x, chosen, span, out_dtype)

    def label_logprobs(
        self,
        weight: Weight,
        states: jax.Array,
        labels: jax.Array,
        chunks: jax.Array,
        softcap: float | None = None,
        left_out: jax.Array | None = None,
    ) -> jax.Array:
        """Log-probabilities of labels [N, size] under a frozen head. Only the first `chunks` of the N are computed."""
        block = self.head_tile[1]
        return head.label_logprobs(self._times_rows, block, softcap, weight, states, labels, chunks, left_out)

    def logits(self, weight: Weight, states: jax.Array) -> jax.Array:
        """Float32 logits [size, vocabulary] under a frozen head, of which only a block is expanded at a time."""
        return head.logits(self._times_rows, self.head_tile[1], weight, states)

    def _times_rows(self, weight: Weight, start: jax.Array, count: int) -> head.Times:
        return head.times_rows(weight, start, count)

    def arranged(self, weight: Weight) -> Weight:
        """A compact weight or a stack of them, in the form that decodes fastest. It takes no more memory."""
        return weight

    def unstack(self, stacks: Mapping[str, Any], layers: int) -> tuple[Any, ...]:
        """Arrays of its own for each layer, if decoding is faster that way. Otherwise the layers are scanned."""
        return ()

    def release_host_memory(self) -> None:
        """Called around compiling, for a platform whose steps need the memory that the compiler has freed."""


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Any, index: int, layer: Any) -> Any:
    return jax.tree.map(lambda into, x: jax.lax.dynamic_update_index_in_dim(into, x, index, 0), stack, layer)
