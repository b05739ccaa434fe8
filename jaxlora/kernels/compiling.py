"""Compiling a model's programs with the options of its kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxlora.kernels.record import Options


class KernelJit:
    """`jax.jit` for a function whose first argument is a `Kernels` or has `kernels`.

    Only the outermost jit may have compiler options, so inside a user's jit, grad or vmap there are none.
    """

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        self._jitted = functools.cache(lambda own: jax.jit(function, compiler_options=dict(own) or None, **settings))

    def __call__(self, *args: Any) -> Any:
        return self._jitted(_options(args[0]))(*args)

    def lower(self, *args: Any) -> Any:
        return self._jitted(_options(args[0])).lower(*args)


def is_outermost() -> bool:
    """Whether no jit, grad or vmap is tracing the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def _options(owner: Any) -> Options:
    options = getattr(getattr(owner, "kernels", owner), "compiler_options", ())
    return options if options and is_outermost() else ()
