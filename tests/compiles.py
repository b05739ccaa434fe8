"""Seeing whether a block of code compiles anything."""

import contextlib

import jax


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
