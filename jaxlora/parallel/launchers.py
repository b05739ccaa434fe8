"""What torchrun, Open MPI and Slurm tell a process about its job: where to meet the others, and which GPUs are its."""

import importlib.util
import os
import re
import subprocess
from typing import NamedTuple

from jaxlora.errors import InputError, logger

# torchrun's own store listens on MASTER_PORT. The ports next to it are often given to other jobs on the same host.
PORT_OFFSET = 222
LAST_PORT = 65535

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


class _Place(NamedTuple):
    """A process's place among the job's processes on its host."""

    rank: int
    size: int | None
    has_own_gpus: bool = False  # The launcher hides the other processes' GPUs from it.


def variable(*names: str) -> int | None:
    """The whole number in the first of these environment variables that is set."""
    for name in names:
        if value := os.environ.get(name):
            if not value.isdecimal():
                raise InputError(f"The environment variable {name} is {value!r}; it must be a whole number.")
            return int(value)
    return None


def coordinator() -> str | None:
    """The "host:port" of process 0, if the environment names it."""
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return address
    host, port = os.environ.get("MASTER_ADDR"), variable("MASTER_PORT")
    if not host or port is None:
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        port += PORT_OFFSET if port + PORT_OFFSET <= LAST_PORT else -PORT_OFFSET
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host  # An IPv6 address.
    return f"{host}:{variable('JAX_COORDINATOR_PORT') or port}"


def detection_method() -> str | None:
    """JAX's name for the cluster that it should read the job from. With None it tries every kind that it knows."""
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # Inside a Slurm job, mpirun's numbering is the one that counts.
        return "ompi"
    if "OMPI_COMM_WORLD_RANK" in os.environ:  # Open MPI 5 tells a process its rank, but not where the first one is.
        if not importlib.util.find_spec("mpi4py"):
            raise InputError(
                "Under Open MPI 5, the processes need help to find each other. Run pip install mpi4py, or give each "
                "the first one's 'host:port' as coordinator (--coordinator)."
            )
        return "mpi4py"
    return "slurm" if all(name in os.environ for name in _SLURM) else None


def local_device_ids() -> list[int] | None:
    """This process's equal share of the GPUs that it can see.

    None leaves the choice to JAX, which under Slurm and Open MPI takes one GPU a process. An empty list sets no limit.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if os.environ.get("JAX_CUDA_VISIBLE_DEVICES"):
        return []
    may_use_gpus = re.search("^$|cuda|gpu|rocm", os.environ.get("JAX_PLATFORMS", ""))
    gpus = _visible_gpus() if may_use_gpus else None
    if (place := _place(gpus)) is None:
        return None
    if place.has_own_gpus and place.size != 1 and place.rank == 0:
        logger.warning(
            "Slurm hides the other tasks' GPUs from each task, and NCCL may then fail with 'invalid device ordinal'. "
            "Ask for --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
        )
    if place.size == 1 or place.has_own_gpus or gpus == 1:
        return list(range(gpus or 0))
    if not gpus or place.size is None:
        return [place.rank]
    if gpus < place.size:
        raise InputError(f"This host has {gpus} GPUs for {place.size} processes. Start at most one for each GPU.")
    share, idle = divmod(gpus, place.size)  # pmap needs the same number of devices in every process.
    if idle and place.rank == 0:
        logger.warning(
            "%d of this host's %d GPUs will be idle, because its %d processes need equal shares. "
            "Start one process for each host, or one for each GPU.",
            *(idle, gpus, place.size),
        )
    return list(range(place.rank * share, (place.rank + 1) * share))


def _place(gpus: int | None) -> _Place | None:
    """The innermost launcher counts: Slurm may start torchrun or mpirun, and they pass its variables on."""
    for prefix, size in (("", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_", "OMPI_COMM_WORLD_LOCAL_SIZE")):
        if (rank := variable(f"{prefix}LOCAL_RANK")) is not None:
            return _Place(rank, variable(size))
    if "SLURM_STEP_NODELIST" not in os.environ or (rank := variable("SLURM_LOCALID")) is None:
        return None
    tasks = _slurm_tasks_on_host()
    asked = " ".join(os.environ.get(name, "") for name in ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"))
    per_task = re.search(r"(?:^|gpu[:=])(?:[\w.-]+[:=])?(\d+)\b", asked)  # Such as 2, a100:2 or cpu=8,gres/gpu=2.
    is_bound = gpus is not None and (
        gpus < max(variable("SLURM_GPUS_ON_NODE") or 0, tasks or 0)
        or (per_task is not None and gpus == int(per_task[1]))
    )
    return _Place(rank, tasks, is_bound)


def _slurm_tasks_on_host() -> int | None:
    """Slurm lists the count for each host, and writes 2, 2, 2, 1 as "2(x3),1"."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = [
        int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))
    ]
    if (host := variable("SLURM_NODEID") or 0) < len(counts):
        return counts[host]
    tasks, hosts = variable("SLURM_NTASKS"), variable("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    return tasks // hosts if tasks and hosts and tasks % hosts == 0 else None


def _visible_gpus() -> int | None:
    """Counted without JAX, whose backend would take memory on every one of them."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return sum(each.strip() not in ("", "-1") for each in os.environ[name].split(","))
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return variable("SLURM_GPUS_ON_NODE")
    return len(re.findall(r"^GPU \d+", listed, re.MULTILINE))
