"""Names for the stages of a step, which show in profiles and in the compiled program."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """`jax.named_scope` as a decorator. JAX's own keeps state between calls, which two threads would share."""
    with jax.named_scope(name):
        yield
