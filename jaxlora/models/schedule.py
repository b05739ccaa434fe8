"""Running a model's layers in a few loops, so that compiling takes no longer for a deeper model.

Consecutive layers of one kind are a run, which is one `scan`. Runs that repeat are a cycle, which is a `scan` of those.
On a GPU, cuBLAS reads a layer's weights in place only if their place in the stack follows from the counter of a single
loop. So there a cycle is `flat`: one `scan`, whose body has each layer of the pattern written out.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Run = tuple[int, int]  # A kind of layer, and how many of them.


class Cycle(NamedTuple):
    runs: tuple[Run, ...]
    repeats: int


class Place(NamedTuple):
    """A layer's indices, as functions of a loop's counter. A step works them out itself, so that none is saved."""

    first: tuple[Any, ...]
    stride: tuple[Any, ...]
    trip: Any

    def indices(self) -> tuple[Any, ...]:
        return tuple(first + stride * self.trip for first, stride in zip(self.first, self.stride, strict=True))


Step = Callable[[Any, Any, Place], Any]  # (carry, the layer's inputs, its place) -> carry


def cycles_of(kinds: Sequence[int]) -> Iterator[Cycle]:
    """Cut layers into cycles. Each time, it takes the repetition that saves the most runs."""
    runs = tuple((kind, len(list(same))) for kind, same in itertools.groupby(kinds))
    while runs:
        candidates = (_repeated(runs, period) for period in range(1, len(runs) + 1))
        best = max(candidates, key=lambda cycle: len(cycle.runs) * (cycle.repeats - 1))
        yield best
        runs = runs[len(best.runs) * best.repeats :]


def _repeated(runs: tuple[Run, ...], period: int) -> Cycle:
    repeats = 1
    while runs[repeats * period : (repeats + 1) * period] == runs[:period]:
        repeats += 1
    return Cycle(runs[:period], repeats)


def outer_loops(kinds: Sequence[int]) -> set[int]:
    """The lengths of the loops that lie inside no other."""
    return {repeats if repeats > 1 else count for runs, repeats in cycles_of(kinds) for _, count in runs}


def scan_layers(
    steps: Sequence[Step], carry: Any, inputs: Sequence[Any], kinds: Sequence[int], indices: np.ndarray, *, flat: bool
) -> Any:
    """Fold `steps[kind]` over the layers. `inputs[kind]` is a pytree with a first axis for the layers of that kind.

    Each column of `indices` [layers, n] numbers the layers of some kinds, from 0 up.
    """
    start = 0
    for runs, repeats in cycles_of(kinds):
        period = sum(count for _, count in runs)
        stride = indices[start + period * (repeats > 1) :][:period] - indices[start:][:period]
        parts, offset = [], 0
        for kind, count in [(kind, 1) for kind, n in runs for _ in range(n)] if flat and repeats > 1 else runs:
            layers = start + offset + period * np.arange(repeats)[:, None] + np.arange(count)
            own = np.cumsum(np.equal(kinds, kind))[layers] - 1
            taken = jax.tree.map(lambda x, own=own: _take(x, own), inputs[kind])
            parts.append(_Part(steps[kind], count, tuple(indices[layers[0, 0]]), tuple(stride[offset]), taken))
            offset += count
        carry = _scan_group(carry, parts, repeats, flat)
        start += period * repeats
    return carry


class _Part(NamedTuple):
    """Consecutive layers in a cycle's pattern."""

    step: Step
    count: int  # type: ignore[assignment]
    first: tuple[int, ...]
    stride: tuple[int, ...]
    inputs: Any  # [repeats, count, ...]


def _take(x: jax.Array, own: np.ndarray) -> jax.Array:
    """The layers `own` [repeats, count] of x, by slices. If there is one repeat, that axis is left out."""
    repeats, count = own.shape
    if np.array_equal(own.ravel(), own[0, 0] + np.arange(own.size)):
        x = x if own.size == len(x) else x[own[0, 0] : own[0, 0] + own.size]
        return x if repeats == 1 else x.reshape(repeats, count, *x.shape[1:])
    stride = own[1, 0] - own[0, 0]
    return jnp.stack([jax.lax.slice_in_dim(x, first, last + 1, stride) for first, last in own[[0, -1]].T], 1)


def _counter(length: int) -> jax.Array:
    """XLA recognises this constant as the loop's own counter, in the backward pass too. It would not a `jnp.arange`."""
    return jnp.asarray(np.arange(length, dtype=np.int32))


def _scan_group(carry: Any, parts: Sequence[_Part], repeats: int, flat: bool) -> Any:
    def scan_run(carry: Any, part: _Part, inputs: Any, first: tuple[Any, ...]) -> Any:
        def one(carry: Any, own: Any) -> tuple[Any, None]:
            return part.step(carry, own[0], Place(first, (1,) * len(first), own[1])), None

        return jax.lax.scan(one, carry, (inputs, _counter(part.count)))[0]

    def once(carry: Any, own: Any) -> tuple[Any, None]:
        for part, inputs in zip(parts, own[0], strict=True):
            place = Place(part.first, part.stride, own[1])
            if flat:
                carry = part.step(carry, jax.tree.map(lambda x: x[0], inputs), place)
            else:
                carry = scan_run(carry, part, inputs, place.indices())
        return carry, None

    if repeats > 1:
        return jax.lax.scan(once, carry, ([part.inputs for part in parts], _counter(repeats)))[0]
    for part in parts:
        carry = scan_run(carry, part, part.inputs, part.first)
    return carry
