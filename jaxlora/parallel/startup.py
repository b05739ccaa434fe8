"""Settings that only take effect before JAX starts its backend: virtual devices, several hosts, determinism."""

import errno
import os
import re
import socket

import jax

from jaxlora.errors import InputError, TrainingError, check_number, logger
from jaxlora.parallel import exits, launchers
from jaxlora.parallel.launchers import variable

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
_CPU_THREADS = 8
_MOST_CPU_DEVICES = 1024  # Each has threads of its own, and XLA aborts when it cannot start them.
_MOST_SECONDS = 10**7


def use_cpu_devices(count: int) -> None:
    """Split the CPU into virtual devices, which share its cores. With a GPU or TPU in use it has no effect.

    Call it before any other use of JAX.

    Args:
        count: How many devices to make, from 1 to 1024.

    Example:
        >>> jl.parallel.use_cpu_devices(8)
    """
    check_number("devices", count, whole=True, least=1, most=_MOST_CPU_DEVICES)
    if not _started():
        jax.config.update("jax_num_cpu_devices", count)
    elif jax.default_backend() == "cpu" and jax.local_device_count() < count:
        raise InputError(
            f"JAX has already started with {jax.local_device_count()} CPU device(s). Restart the process or kernel "
            f"and call use_cpu_devices({count}) before any other use of JAX, or set JAX_NUM_CPU_DEVICES={count}."
        )


def use_deterministic_kernels() -> None:
    """Fix the two things about rounding that only the whole process can. Call it before any other use of JAX.

    A CPU gets one number of threads for up to eight devices, which `reproducible` needs there. On a GPU, jaxlora's
    programs are deterministic without it, and it makes those that you compile yourself so too.

    A CPU with under eight cores then runs more threads than it has cores, which is slower.

    Example:
        >>> jl.parallel.use_deterministic_kernels()
    """
    fix_cpu_threads()
    flags = os.environ.get("XLA_FLAGS", "")
    if re.findall(r"--xla_gpu_deterministic_ops\S*", flags)[-1:] in ([_DETERMINISTIC], ["--xla_gpu_deterministic_ops"]):
        return
    if not _started():
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC}".strip()
    elif jax.default_backend() == "gpu":
        raise InputError(
            "JAX has already started, so your own GPU programs cannot be made deterministic now; jaxlora's are anyway. "
            "Restart the process or kernel and call jaxlora.parallel.use_deterministic_kernels() before any other "
            f"use of JAX, or set XLA_FLAGS={_DETERMINISTIC}."
        )


def fix_cpu_threads() -> None:
    """XLA divides a product's sums between its threads, and has one for each core or, if more, each virtual device."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = variable("PJRT_NPROC", "NPROC") or cores
    if not _started():
        os.environ.setdefault("PJRT_NPROC", str(max(threads, _CPU_THREADS)))
    elif jax.default_backend() == "cpu" and jax.local_device_count() > threads:
        logger.warning(
            "With more virtual devices than threads, a process with another number of them may round differently. "
            "In each, set PJRT_NPROC to the largest number or, for up to %d, call "
            "jaxlora.parallel.use_deterministic_kernels() before any other use of JAX.",
            _CPU_THREADS,
        )


def start_distributed(
    *,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    timeout: int = 60,
    start_timeout: int = 300,
) -> None:
    """Join the other processes of one job. Call it in each of them, before any other use of JAX.

    What is left out comes from JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID; then from MASTER_ADDR,
    MASTER_PORT, WORLD_SIZE and RANK, as torchrun sets them; then from Open MPI; then from what JAX detects (Slurm,
    Kubernetes, Cloud TPU). The processes that a launcher starts on one host share its GPUs equally.

    Inside a Slurm job, the ranks of mpirun are the ones that count, and Open MPI 5 needs mpi4py or `coordinator`.
    torchrun keeps MASTER_PORT for itself, so the processes meet on that port + 222, or on JAX_COORDINATOR_PORT. XLA
    aborts a process whose peer has died, so this installs a handler for SIGABRT, which says what happened.

    Set JAX_LOCAL_DEVICE_IDS to choose a process's GPUs yourself. A process that sees only its own uses all of those.

    When a peer dies, the others exit within seconds on a CPU, and otherwise within about `timeout` seconds. If an
    exchange of gradients fails before that, the first process saves a checkpoint.

    A job of several processes turns JAX's compilation cache off. Only process 0 writes the cache, so on a restart the
    others would keep it waiting while they compile. If all GPU hosts share the cache's folder,
    JAX_ENABLE_COMPILATION_CACHE=true keeps it. Between CPU hosts it is always off, because jax 0.12 hangs on a warm
    cache.

    Args:
        coordinator: The "host:port" of process 0.
        processes: The number of processes in the job.
        process_id: This process's number, counted from 0.
        timeout: When a peer has been silent for this many seconds, the process exits with code 1.
        start_timeout: How many seconds to wait for all the processes to join.

    Example:
        >>> jl.parallel.start_distributed(coordinator="host0:1234", processes=2, process_id=rank)
    """
    if jax.distributed.is_initialized():
        return
    if _started():
        raise InputError("JAX has already started on its own. Call start_distributed before any other use of JAX.")
    coordinator = coordinator or launchers.coordinator()
    address = re.fullmatch(r"\S+:(\d{1,5})", coordinator or "")
    if coordinator and not (address and 0 < int(address[1]) <= launchers.LAST_PORT):
        raise InputError(f"coordinator is {coordinator!r}; give the 'host:port' of process 0.")
    if processes is None:
        processes = variable("JAX_NUM_PROCESSES", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    if process_id is None:
        process_id = variable("JAX_PROCESS_ID", "RANK", "OMPI_COMM_WORLD_RANK")
    if processes is not None:
        check_number("processes", processes, whole=True, least=1, below=2**20)
    if process_id is not None:
        check_number("process_id", process_id, whole=True, least=0, below=processes)
    check_number("timeout", timeout, whole=True, least=1, most=_MOST_SECONDS)
    check_number("start_timeout", start_timeout, whole=True, least=1, most=_MOST_SECONDS)
    if address and process_id == 0:
        _check_port_is_free(int(address[1]))
    # Detection may query cloud metadata services, which is pointless when everything is known.
    method = "deactivate" if None not in (coordinator, processes, process_id) else launchers.detection_method()
    device_ids = launchers.local_device_ids()
    exits.explain_aborts()
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            local_device_ids=(device_ids or None) if method == "deactivate" else device_ids,
            cluster_detection_method=method,
            initialization_timeout=start_timeout,
            heartbeat_timeout_seconds=timeout,
            shutdown_timeout_seconds=timeout,
        )
    except ValueError as error:
        raise InputError(
            f"Cannot tell how to join the job ({error}). Give coordinator, processes and process_id."
        ) from error
    except jax.errors.JaxRuntimeError as error:
        raise TrainingError(f"Cannot join the job at {coordinator}: {error}", recoverable=True) from error
    if jax.process_count() > 1 and not _may_cache_programs():
        jax.config.update("jax_enable_compilation_cache", False)
    logger.info("Process %d of %d joined the job.", jax.process_index(), jax.process_count())


def _check_port_is_free(port: int) -> None:
    """JAX's coordinator dies of a segmentation fault when another program has its port."""
    both = socket.has_dualstack_ipv6()
    try:
        socket.create_server(
            ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        ).close()
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(
                f"Process 0 cannot listen on port {port} ({os.strerror(error.errno)}). Give every process another "
                "port, in coordinator or, under a launcher, in JAX_COORDINATOR_PORT."
            ) from None


def _may_cache_programs() -> bool:
    """Whether a job of several processes is safe from hanging when it starts on a warm compilation cache."""
    if jax.default_backend() == "cpu":
        return False  # With jax 0.12, the collectives between CPU processes hang.
    # Only process 0 writes the cache. Where the others cannot see it, process 0 alone skips compiling, and they wait
    # for its share of the GPU autotuning. A user whose hosts share the folder can ask for the cache by name.
    return jax.default_backend() != "gpu" or "JAX_ENABLE_COMPILATION_CACHE" in os.environ


def _started() -> bool:
    """Whether JAX's backend is up, found without starting it: from then on, JAX refuses to change this setting."""
    current = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(current) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", current)
    return False
