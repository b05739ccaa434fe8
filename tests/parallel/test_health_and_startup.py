import os
import subprocess
import sys
import threading

import jax
import pytest

from jaxlora import InputError, parallel
from jaxlora.parallel import exits, health, startup


def test_a_probe_finds_exactly_the_failed_device():
    devices = jax.devices()[:3]
    with parallel.simulate_failure(devices[1]):
        found = parallel.probe(devices)
    assert [(each.device, each.ok) for each in found] == list(zip(devices, [True, False, True], strict=True))
    assert "simulated failure" in found[1].problem
    assert all(each.ok for each in parallel.probe(devices))


def test_a_device_that_hangs_fails_its_probe(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(health, "_problem", lambda device: release.wait())
    (found,) = parallel.probe(jax.devices()[:1], timeout=0.01)
    release.set()
    assert found.problem == "no answer in 0.01 s"


def test_settings_that_come_too_late_are_refused():
    jax.devices()
    parallel.use_cpu_devices(4)
    assert jax.device_count() == 8
    with pytest.raises(InputError, match="Restart the process"):
        parallel.use_cpu_devices(9)
    with pytest.raises(InputError, match="before any other use of JAX"):
        parallel.start_distributed(coordinator="127.0.0.1:1", processes=1, process_id=0)


@pytest.fixture
def not_started(monkeypatch):
    calls = []
    monkeypatch.setattr(startup, "_started", lambda: False)
    monkeypatch.setattr(exits, "explain_aborts", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **options: calls.append(args))
    return calls


@pytest.mark.parametrize(
    "variables",
    [
        {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:29500", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"},
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "4", "RANK": "3"},
    ],
)
def test_cluster_variables_are_read(not_started, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    parallel.start_distributed()
    assert not_started == [("127.0.0.1:29500", 4, 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"coordinator": "127.0.0.1"}, "host:port"), ({"processes": 2, "process_id": 2}, "process_id is 2")],
)
def test_a_bad_job_is_refused(not_started, options, message):
    with pytest.raises(InputError, match=message):
        parallel.start_distributed(**options)
    assert not not_started


def test_deterministic_mode_is_added_once_to_the_users_flags(not_started, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "8")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_as_text")
    parallel.use_deterministic_kernels()
    parallel.use_deterministic_kernels()
    assert os.environ["XLA_FLAGS"] == "--xla_dump_hlo_as_text --xla_gpu_deterministic_ops=true"


PRODUCT = """
import hashlib, sys, jax, numpy as np
from jaxlora import parallel
parallel.use_cpu_devices(int(sys.argv[1]))
parallel.use_deterministic_kernels()
x = np.random.default_rng(0).standard_normal((1536, 528), np.float32)
print(hashlib.sha256(np.asarray(jax.jit(lambda a, b: a.T @ b)(x[:, :512], x[:, 512:]))).hexdigest())
"""


def test_a_large_product_has_the_same_bits_with_one_virtual_device_or_eight():
    """Tiny models cannot show this: their sums are too short to be divided between threads."""
    one, eight = (subprocess.check_output([sys.executable, "-c", PRODUCT, count]) for count in "18")
    assert one == eight


def test_more_virtual_devices_than_threads_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("PJRT_NPROC", "2")
    jax.devices()
    parallel.use_deterministic_kernels()
    assert "may round differently" in caplog.text
