"""Memory for the activations that a step saves, handed on from one micro-batch to the next.

On a CPU, XLA maps its working memory afresh at every call, and the page faults take up to a tenth of the step. But it
builds a result in the place of a donated argument. So the step returns its saved activations, which nobody reads, and
the next step of that shape is given them to overwrite.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp

Shapes = tuple[jax.ShapeDtypeStruct, ...]
Buffers = tuple[jax.Array, ...]

LEAST_STATES = 2**20  # With fewer hidden-state values over all layers, the allocator keeps the memory by itself.


def activations(backward: Any, inputs: Any, loops: Container[int]) -> Buffers:
    """Of what the function from `jax.vjp` holds, the arrays that loops of these lengths stacked up.

    Those of `inputs` are left out, because they would be copied.
    """
    weights = {shape for leaf in jax.tree.leaves(inputs) for shape in _either_way(leaf.shape)}
    stacks = (leaf for leaf in jax.tree.leaves(backward) if jnp.ndim(leaf) > 2 and len(leaf) in loops)
    return tuple(leaf for leaf in stacks if leaf.shape not in weights)


def _either_way(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return shape, (*shape[:-2], *shape[-2:][::-1])


def trim_heap() -> None:
    """Give freed memory back to the system."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def zeros(shapes: Shapes, _: Any) -> Buffers:
    return tuple(jnp.zeros(each.shape, each.dtype) for each in shapes)


class Workspace:
    """The sets of buffers that no step is using. There are never more sets than there are steps at one time."""

    def __init__(self, allocate: Callable[[Shapes], Buffers]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._spare: list[tuple[Shapes, Buffers]] = []

    def take(self, shapes: Shapes) -> Buffers:
        """Arrays to donate. If no spare set has these shapes, one that has others makes way."""
        if not shapes:
            return ()
        with self._lock:
            held = [own for own, _ in self._spare]
            if shapes in held:
                return self._spare.pop(held.index(shapes))[1]
            del self._spare[:1]
        trim_heap()
        return self._allocate(shapes)

    def give_back(self, shapes: Shapes, buffers: Buffers) -> None:
        if shapes:
            with self._lock:
                self._spare.append((shapes, buffers))
