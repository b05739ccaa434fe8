"""Seeing whether a block of code compiles anything."""

import contextlib
from unittest import mock

import jax
from jax._src import compiler


@contextlib.contextmanager
def counting_compiles():
    """A list that gains an entry for each program lowered in the block, even one that a disk cache then supplies."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.jit(lambda: 0)()
        assert events, "JAX no longer reports compilation under this name"
        events.clear()
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def watching_compiles():
    """A list that gains the name, the StableHLO and the compiler's options of each program compiled in the block."""
    programs, usual = [], compiler.compile_or_get_cached

    def watch(backend, module, devices, options, *args, **more):
        name = module.operation.attributes["sym_name"].value
        programs.append((name, str(module), dict(options.env_option_overrides)))
        return usual(backend, module, devices, options, *args, **more)

    jax.clear_caches()
    with mock.patch.object(compiler, "compile_or_get_cached", watch):
        yield programs
