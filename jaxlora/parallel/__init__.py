"""Devices, collectives, health probes and multi-host start-up."""

from jaxlora.parallel.collectives import all_gather, all_reduce, broadcast, shard, sync_gradients
from jaxlora.parallel.health import probe, simulate_failure
from jaxlora.parallel.startup import start_distributed, use_cpu_devices, use_deterministic_kernels

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "probe",
    "shard",
    "simulate_failure",
    "start_distributed",
    "sync_gradients",
    "use_cpu_devices",
    "use_deterministic_kernels",
]
