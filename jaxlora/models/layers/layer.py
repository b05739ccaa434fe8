"""What the parts of a block compute with: the rows, one layer's modules, and its share of the cache."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlora.batch import Images
from jaxlora.kernels import Kernels
from jaxlora.kernels.scopes import stage
from jaxlora.lora.apply import Module, project, reduce_together, spread
from jaxlora.lora.sites import Site

State = tuple[jax.Array, ...]  # What a mixer remembers. Each array has a first axis of layers.


def residual_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of the residual stream, and of what is added to it. In many models these outgrow float16."""
    return np.dtype(np.float32 if dtype == np.float16 else dtype)


class Sharing(NamedTuple):
    """In a cache, each run of `rows` has one prompt of up to `width` tokens, whose keys and values are held once."""

    rows: int
    width: int


class Room(NamedTuple):
    """What the rows of a cache start from, and how much they may hold."""

    slots: jax.Array  # [R, T]: where each row's prompt lies in what was read.
    lengths: jax.Array  # [R]
    capacity: int  # With `sharing`, after the prompt.
    sharing: Sharing | None
    window: int | None
    by_slot: bool  # As in `Kernels.cache_by_slot`.


class Routing(NamedTuple):
    """What the routers made of each slot, summed over the layers. Both are float32 [R x T, experts]."""

    probabilities: jax.Array
    choices: jax.Array  # How many layers sent the slot to each expert.


class Rows(NamedTuple):
    """The R rows of T slots that the decoder reads. They are packed examples, prompts, or new tokens for a cache."""

    positions: jax.Array  # [R, T]
    end: jax.Array | None = None  # [R, T], as in `Batch`. None when tokens are added to a cache.
    lengths: jax.Array | None = None  # [R], for prompts that start a cache.
    parents: jax.Array | None = None  # [R, T], if a mixer follows them.
    starts: jax.Array | None = None  # [R]: with `Sharing`, the lengths of the rows' prompts.
    sequences: int = 1  # The most that a row holds.
    is_padding: jax.Array | None = None  # [R x T]: slots whose outputs nothing reads, where that is known.
    reach: int | None = None  # In a cache, no row goes past this many slots.
    images: Images | None = None
    shifts: jax.Array | None = None  # [R]: in a cache, how far images have put RoPE's positions behind `positions`.
    going: jax.Array | None = None  # [R]: in a cache, the other rows keep their states, and read their token again.

    @property
    def is_decoding(self) -> bool:
        return self.end is None

    @property
    def filled(self) -> jax.Array | None:
        """How many of the R x T slots come before the padding at their end, where that is known."""
        if self.is_padding is None:
            return None
        return jnp.where(self.is_padding, 0, np.arange(1, len(self.is_padding) + 1, dtype=np.int32)).max()

    def split(self, x: jax.Array) -> jax.Array:
        """[R x T, ...] as [R, T, ...]."""
        return x.reshape(*self.positions.shape, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it is `centred`."""

    eps: float
    offset: float = 0.0  # It multiplies by offset + weight.
    centred: bool = False
    groups: int = 1  # The features are cut into so many equal runs, which are normalised apart.

    def site(self, name: str, width: int) -> Site:
        return Site(name, "norm", (width,), bias=self.centred)

    @stage("norm")
    def __call__(self, module: Module, x: jax.Array) -> jax.Array:
        """Normalise the last axis of x. An empty `module` is a norm without a weight."""
        wide = x.astype(jnp.float32).reshape(x.shape if self.groups == 1 else (*x.shape[:-1], self.groups, -1))
        if self.centred:
            wide = wide - wide.mean(-1, keepdims=True)
        wide = (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)).reshape(x.shape)
        if "weight" in module:
            wide = wide * spread(module["weight"].astype(jnp.float32) + self.offset, x)
        if "bias" in module:
            wide = wide + spread(module["bias"], x)
        return wide.astype(x.dtype)


@dataclasses.dataclass
class Layer:
    """One layer, for as long as it is being traced. Its parts read from it, and leave their state in it."""

    kernels: Kernels
    dtype: np.dtype  # Of the inputs to products.
    rows: Rows
    modules: Mapping[str, Module]  # By their names within the layer.
    dropout: float = 0.0
    key: jax.Array | None = None
    window: Any = None  # An array, or a number when a token is added to a cache.
    rope: jax.Array | None = None  # What `Rope.tables` gives.
    chunk: int | None = None  # See `by_chunks`.
    own_input: jax.Array | None = None  # See `LayerInputs`.
    # The states of all layers, in groups, with each layer's (group, index) by its number, and this layer's own.
    cache: list[State] = dataclasses.field(default_factory=list)
    places: Sequence[tuple[int, int]] = ()
    place: tuple[int, Any] = (0, 0)
    shared_kv: dict[int, State] = dataclasses.field(default_factory=dict)  # Keys and values that later layers share.
    tokens: jax.Array | None = None  # [R, T]
    routing: Routing | None = None  # If it is asked for, that of the layers so far.
    reach: jax.Array | None = None  # As in `Mask`.

    def linear(self, name: str, x: jax.Array, **options: Any) -> jax.Array:
        own_key = None if self.key is None else jax.random.fold_in(self.key, zlib.crc32(name.encode()))
        with jax.named_scope(name):
            x = x.astype(self.dtype)
            options["filled"] = self.rows.filled
            return project(self.kernels, self.modules[name], x, dropout=self.dropout, key=own_key, **options)

    def output(self, name: str, x: jax.Array) -> jax.Array:
        """A map whose result goes to the residual stream."""
        return self.linear(name, x, out_dtype=residual_dtype(self.dtype))

    def linears(self, names: Sequence[str], x: jax.Array) -> tuple[jax.Array, ...]:
        """Several maps of one input. With dropout, each adapter sees another input."""
        together = self.kernels.joins_adapters and self.key is None
        reduced = reduce_together(self.kernels, {name: self.modules[name] for name in names}, x) if together else {}
        return tuple(self.linear(name, x, reduced=reduced.get(name)) for name in names)

    def vector(self, name: str, x: jax.Array) -> jax.Array:
        """A parameter [width], shaped to multiply or add to x [R x T, width]."""
        return spread(self.modules[name]["weight"], x)

    def by_chunks(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """`function(layer, *arrays)`, which takes each slot by itself, on at most `chunk` slots at a time."""
        slots = len(arrays[0])
        count = -(-slots // (self.chunk or slots))
        if count == 1:
            return function(self, *arrays)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one(inputs: Any) -> tuple[jax.Array, Routing | None]:
            number, is_padding, routing, own = inputs
            key = None if self.key is None else jax.random.fold_in(self.key, number)
            layer = dataclasses.replace(self, key=key, rows=self.rows._replace(is_padding=is_padding), routing=routing)
            return function(layer, *own), layer.routing

        def cut(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, -slots % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])

        found = jax.lax.map(one, (jnp.arange(count), *jax.tree.map(cut, (self.rows.is_padding, self.routing, arrays))))
        y, self.routing = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:slots], found)
        return y

    def remembered(self, number: int) -> jax.Array:
        """One of the arrays of this layer's state."""
        return self.cache[self.place[0]][number][self.place[1]]

    def remember(self, number: int, value: jax.Array, *where: Any) -> None:
        """Replace one of the arrays of this layer's state or, given `where`, that part of its group's."""
        group, index = self.place
        state, going = list(self.cache[group]), self.rows.going
        if going is not None and not where:  # A key or a value in a slot of its own is simply written again.
            value = jnp.where(going.reshape(-1, *[1] * (value.ndim - 1)), value, self.remembered(number))
        state[number] = state[number].at[where or index].set(value, unique_indices=True)
        self.cache[group] = tuple(state)
