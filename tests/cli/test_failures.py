"""Each failure of a command ends in one clear message and the documented exit code."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import jaxlora as jl
from jaxlora.device_memory import COMMAND_MEMORY_SHARE

ROOT = Path(__file__).parents[2]
PYTHON = (sys.executable, "-m", "jaxlora")


@pytest.fixture
def start():
    """Starts a process, and kills it when the test ends."""
    with contextlib.ExitStack() as stack:

        def run(*command, variables=None, **options):
            # gRPC would send even loopback traffic to a proxy. A variable that is given as None is removed.
            env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
            env = {name: str(value) for name, value in (env | (variables or {})).items() if value is not None}
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, **streams))
            stack.callback(process.kill)
            return process

        yield run


@pytest.fixture
def train(at, tmp_path):
    return ("train", "--model", at.model, "--data", at.sft, "--out", tmp_path / "out", "--targets", "o_proj")


def finish(process):
    said = process.communicate(timeout=240)[0]
    return process.returncode, said


def wait_for_a_step(out, *processes):
    deadline, metrics = time.monotonic() + 240, out / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Out of memory (MemoryError). Lower --batch-size"),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9GiB\nbuffers"), "(RESOURCE_EXHAUSTED: 9GiB). Lower"),
        (ValueError("RESOURCE_EXHAUSTED: Out of memory"), "Lower --batch-size"),
        (jax.errors.JaxRuntimeError("INTERNAL: no cuDNN"), "XLA failed (INTERNAL: no cuDNN)"),
        (jax.errors.JaxRuntimeError("UNKNOWN: Gloo: Connection closed by peer"), "Another process of the job"),
        (OSError(errno.ENOSPC, "No space left on device", "\x1b[2J"), "No space left on device"),
    ],
)
def test_a_failure_of_the_machine_is_one_line(cli, at, tmp_path, monkeypatch, error, message):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(jl, "load_model", fail, raising=False)
    (line,) = cli("generate", model=at.model, prompt="a", expect=1).err.splitlines()
    assert line.startswith("Error: ") and message in line and line.isprintable()


def test_a_bug_keeps_its_traceback(cli, at, monkeypatch):
    monkeypatch.setattr(jl, "load_model", lambda *args, **options: 1 / 0, raising=False)
    with pytest.raises(ZeroDivisionError):
        cli("generate", model=at.model, prompt="a")


def test_a_finished_run_leaves_its_edited_files_alone(cli, at, tmp_path):
    flags = {"model": at.model, "data": at.sft, "out": tmp_path, "steps": 1, "targets": "o_proj", "devices": 1}
    cli("train", **flags)
    for name in ("README.md", "adapter_config.json"):
        path = tmp_path / "adapter" / name
        path.write_text(path.read_text().replace(str(at.model), "owner/base") + "\n")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "Warning" not in cli("train", **flags).err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_full_disk_is_one_message(start, train):
    """A limit on the size of files makes the real writers fail, as a full disk does."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))"
    script = f"{limit}; from jaxlora.cli import main; main()"
    variables = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    # One matrix of this rank is over the limit. Smaller ones might all fit, as Orbax divides them among its files.
    flags = ("--steps", 1, "--rank", 256)
    code, said = finish(start(sys.executable, "-B", "-c", script, *train, *flags, variables=variables))
    assert code == 1 and "Traceback" not in said, said
    assert said.splitlines()[-1].startswith("Error: Cannot save to") and "File too large" in said


def test_ctrl_c_exits_with_130_when_it_also_ends_the_reader_of_the_log(start, train, tmp_path):
    process = start(*PYTHON, *train, "--steps", 10**6)
    wait_for_a_step(tmp_path / "out", process)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(240) == 130
    assert any((tmp_path / "out" / "checkpoints").glob("step-*")) and any((tmp_path / "out" / "adapter").iterdir())


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_peer_is_killed_the_other_exits_with_1_and_the_message_last(start, train, tmp_path, victim):
    job = ("--steps", 10**6, "--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2)
    processes = [start(*PYTHON, *train, *job, "--process-id", rank) for rank in range(2)]
    wait_for_a_step(tmp_path / "out", *processes)
    processes[victim].kill()
    killed = time.monotonic()
    code, said = finish(processes[1 - victim])
    last = said.splitlines()[-1]
    assert code == 1 and last.startswith("Error: ") and "another process of the job has ended" in last, said
    assert time.monotonic() - killed < 50  # It does not wait out the timeout of 60 seconds.
    assert victim == 0 or any((tmp_path / "out" / "checkpoints").glob("step-*"))


def test_a_job_under_the_real_torchrun(start, train, tmp_path):
    pytest.importorskip("torch")
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    command = (*launcher, "--master-port", free_port(), "-m", "jaxlora", *train, "--steps", 1, "--distributed")
    code, said = finish(start(sys.executable, *command))
    assert code == 0 and "on 2 x cpu" in said, said
    assert (tmp_path / "out" / "adapter" / "adapter_model.safetensors").exists()


def in_a_command(body):
    """A command line that runs `body` where a command would run."""
    lines = [
        "from jaxlora.cli.app import app, main",
        "@app.command()",
        "def probe():",
        f"    {body}",
        "main(['probe'])",
    ]
    return sys.executable, "-c", "\n".join(lines)


def test_an_entry_that_a_kill_left_in_the_compile_cache_keeps_no_other_out(start, tmp_path):
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled" / "jit_cos-0123-cache").touch()
    variables = {name: None for name in os.environ if "_CACHE" in name} | {"JAXLORA_CACHE": tmp_path}
    assert finish(start(*in_a_command("import jax; jax.jit(jax.lax.sin)(1.0)"), variables=variables)) == (0, "")
    assert list(tmp_path.glob("compiled/jit_sin-*-cache"))


@pytest.mark.parametrize("name", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_command_takes_most_of_a_gpu_unless_the_user_has_chosen(start, name):
    body = "from jaxlib import xla_client; print(xla_client.generate_pjrt_gpu_plugin_options()['memory_fraction'])"
    variables = {name: None for name in os.environ if "MEM_FRACTION" in name} | ({name: 0.5} if name else {})
    assert finish(start(*in_a_command(body), variables=variables)) == (0, f"{0.5 if name else COMMAND_MEMORY_SHARE}\n")


@pytest.mark.parametrize("count", [10**7, 10**9, 10**30])
@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]])
def test_a_limit_of_new_tokens_that_would_take_all_memory_is_refused(cli, at, prompts, count):
    (line,) = cli("generate", model=at.model, prompt=prompts, max_new_tokens=count, expect=2).err.splitlines()
    assert line.startswith("Error: max_new_tokens is")


def test_a_cache_larger_than_the_device_is_refused(cli, at, monkeypatch):
    monkeypatch.setattr("jaxlora.inference.generation.memory_limit", lambda device: 100_000)
    printed = cli("generate", model=at.model, prompt=["a", "b"], max_new_tokens=400, expect=2)
    assert "of 2 prompt(s), and the device has 0.1 MiB" in printed.err
