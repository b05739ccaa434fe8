"""What JAX makes of each launcher's environment. Its own start-up code runs, with the network taken out."""

import os
import socket
import sys
import types

import jax
import pytest
from jax._src import clusters, distributed, xla_bridge

from jaxlora import InputError, parallel
from jaxlora.parallel import exits, startup

EIGHT = list(range(8))


class Joined(Exception):
    pass


class Mpi4py:
    """JAX's cluster of this name, which asks MPI itself where process 0 is."""

    name, opt_in_only_method = "mpi4py", True
    is_env_present = staticmethod(lambda: True)
    get_coordinator_address = staticmethod(lambda *args, **options: "127.0.0.1:61441")
    get_local_process_id = staticmethod(lambda: int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]))
    get_partition_index = staticmethod(lambda: None)


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """The coordinator, the process's number and its GPUs, on a host where nvidia-smi lists `gpus`."""
    settings = {}

    def join(address, *args, **options):
        raise Joined(address)

    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_service", join)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", join)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [clusters.OmpiCluster, clusters.SlurmCluster, Mpi4py])
    monkeypatch.setattr(startup, "_started", lambda: False)
    monkeypatch.setattr(startup, "_check_port_is_free", lambda port: None)
    monkeypatch.setattr(exits, "explain_aborts", lambda: None)

    def start(variables, gpus=8):
        if gpus is not None:
            (program := tmp_path / "nvidia-smi").write_text(
                "#!/bin/sh\n" + "".join(f"echo 'GPU {n}: NVIDIA H100 (UUID: GPU-{n})'\n" for n in range(gpus))
            )
            program.chmod(0o755)
        for name in list(os.environ):
            if not name.startswith("PYTEST"):
                monkeypatch.delenv(name)
        for name, value in {"PATH": tmp_path, **variables}.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(Joined):
            parallel.start_distributed()
        chosen, state = settings.get("jax_cuda_visible_devices"), distributed.global_state
        return state.coordinator_address, state.process_id, list(map(int, chosen.split(","))) if chosen else "all"

    return start


def torchrun(rank, size, **more):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "TORCHELASTIC_USE_AGENT_STORE": True}
    return job | {"WORLD_SIZE": 2 * size, "RANK": size + rank, "LOCAL_WORLD_SIZE": size, "LOCAL_RANK": rank} | more


def slurm(rank, size, **more):
    job = {"JOB_ID": 7, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": f"{size}(x2)", "NTASKS": 2 * size}
    job |= {"NODEID": 1, "PROCID": size + rank, "LOCALID": rank}
    return {f"SLURM_{name}": value for name, value in job.items()} | more


def mpirun_5(rank, size):
    job = {"SIZE": 2 * size, "RANK": size + rank, "LOCAL_SIZE": size, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in job.items()}


def mpirun(rank, size):
    return mpirun_5(rank, size) | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1:34911"}


@pytest.mark.parametrize("launcher", [torchrun, slurm, mpirun])
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_every_gpu_of_a_host_goes_to_exactly_one_process(launch, launcher, size):
    found = [launch(launcher(rank, size)) for rank in range(size)]
    assert [number for _, number, _ in found] == list(range(size, 2 * size))
    assert [gpu for *_, gpus in found for gpu in gpus] == EIGHT


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        (slurm(0, 1), None, "all"),
        (torchrun(0, 1), None, "all"),
        (torchrun(1, 2), None, [1]),
        (slurm(1, 2, SLURM_GPUS_ON_NODE=4), None, [2, 3]),
        (torchrun(1, 2, CUDA_VISIBLE_DEVICES="4,5,6,7"), 8, [2, 3]),
        (torchrun(3, 8, CUDA_VISIBLE_DEVICES="3"), 8, [0]),
        (slurm(3, 8, CUDA_VISIBLE_DEVICES="0", SLURM_GPUS_ON_NODE=8), 1, [0]),
        (slurm(1, 2, CUDA_VISIBLE_DEVICES="0,1,2,3", SLURM_GPUS_ON_NODE=8), 4, [0, 1, 2, 3]),
        (slurm(1, 2, SLURM_GPUS_PER_TASK="h100:4"), 4, [0, 1, 2, 3]),
        (slurm(1, 2, SLURM_TRES_PER_TASK="cpu=8,gres/gpu=4"), 4, [0, 1, 2, 3]),
        (slurm(1, 2, SLURM_TRES_PER_TASK="cpu=8,gres/gpu=4"), 8, [4, 5, 6, 7]),
        (slurm(1, 2, SLURM_STEP_TASKS_PER_NODE="4(x2),2", SLURM_NODEID=2), 8, [4, 5, 6, 7]),
        (slurm(0, 1) | torchrun(1, 4), 8, [2, 3]),
        (slurm(0, 1, JAX_LOCAL_DEVICE_IDS="2,5"), 8, [2, 5]),
        (torchrun(0, 1, JAX_LOCAL_DEVICE_IDS="2,5"), 8, [2, 5]),
    ],
)
def test_gpus_that_are_hidden_bound_or_chosen(launch, variables, gpus, expected):
    assert launch(variables, gpus)[2] == expected


def test_inside_a_slurm_job_open_mpi_5s_ranks_count(launch, monkeypatch):
    job = slurm(0, 1) | mpirun_5(3, 4)
    assert launch(job | {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:4000"}) == ("127.0.0.1:4000", 7, [6, 7])
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(InputError, match="pip install mpi4py"):
        launch(job)
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(__spec__=True))
    assert launch(job) == ("127.0.0.1:61441", 7, [6, 7])


def test_gpus_that_slurm_hides_from_other_tasks_are_reported(launch, caplog):
    launch(slurm(0, 2, SLURM_GPUS_PER_TASK=4), 8)
    launch(slurm(0, 1, SLURM_GPUS_PER_TASK=4), 4)
    assert not caplog.text
    launch(slurm(0, 2, SLURM_GPUS_PER_TASK=4), 4)
    assert "--gpus-per-node" in caplog.text


def test_gpus_that_do_not_divide_are_reported(launch, caplog):
    assert launch(torchrun(0, 3))[2] == [0, 1] and "2 of this host's 8 GPUs will be idle" in caplog.text
    with pytest.raises(InputError, match="2 GPUs for 4 processes"):
        launch(torchrun(0, 4), gpus=2)


@pytest.mark.parametrize(
    ("change", "address"),
    [
        ({}, "127.0.0.1:29722"),
        ({"MASTER_PORT": 65500}, "127.0.0.1:65278"),
        ({"MASTER_ADDR": "::1"}, "[::1]:29722"),
        ({"JAX_COORDINATOR_PORT": 4000}, "127.0.0.1:4000"),
        ({"TORCHELASTIC_USE_AGENT_STORE": False}, "127.0.0.1:29500"),
    ],
)
def test_the_port_of_torchruns_store_is_left_to_it(launch, change, address):
    assert launch(torchrun(0, 1) | change)[0] == address


def test_a_port_that_is_taken_is_refused(monkeypatch):
    monkeypatch.setattr(startup, "_started", lambda: False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot listen on port"):
        parallel.start_distributed(coordinator=f"127.0.0.1:{taken.getsockname()[1]}", processes=2, process_id=0)


@pytest.mark.parametrize(
    ("backend", "processes", "asked", "cached"),
    [("gpu", 2, False, False), ("gpu", 2, True, True), ("gpu", 1, False, True), ("cpu", 2, True, False)],
)
def test_a_job_uses_no_cache_that_only_process_0_may_see(monkeypatch, backend, processes, asked, cached):
    settings = {"jax_enable_compilation_cache": True}
    monkeypatch.setattr(startup, "_started", lambda: False)
    monkeypatch.setattr(startup, "_check_port_is_free", lambda port: None)
    monkeypatch.setattr(exits, "explain_aborts", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **options: None)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    if asked:
        monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    parallel.start_distributed(coordinator="127.0.0.1:29500", processes=processes, process_id=0)
    assert settings == {"jax_enable_compilation_cache": cached}
