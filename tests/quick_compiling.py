"""Compiling in a fraction of the time, for tiny models, whose programs take far longer to compile than to run.

It changes how XLA writes machine code for each kernel, and so only rounding.
"""

import functools
import os

import jax
from jax._src import compiler

_UNOPTIMISED = "JAX_DISABLE_MOST_OPTIMIZATIONS"
# XLA's older code generator is twice as quick, and a tiny program gains nothing from being compiled in parts.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_FLAGS = [f"--{name}={str(value).lower()}" for name, value in _OPTIONS.items()]
_usual_options = compiler.get_compile_options


def turn(on):
    """Choose for this process, and for the processes that it starts."""
    os.environ[_UNOPTIMISED] = str(int(on))
    jax.config.update(_UNOPTIMISED.lower(), on)
    # XLA reads XLA_FLAGS only once, so this process must not find the options there, as a worker of xdist would.
    others = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag not in _FLAGS]
    os.environ["XLA_FLAGS"] = " ".join(others)
    if _has_older_generator():
        compiler.get_compile_options = _quick_options if on else _usual_options
        os.environ["XLA_FLAGS"] = " ".join(others + _FLAGS * on)


def _quick_options(*arguments, env_options_overrides=None, **settings):
    return _usual_options(*arguments, env_options_overrides=_OPTIONS | (env_options_overrides or {}), **settings)


@functools.cache
def _has_older_generator():
    try:
        jax.jit(abs, compiler_options=_OPTIONS).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
