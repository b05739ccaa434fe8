"""Real processes: a fresh one that restores a state, and a job of two on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxlora as jl
from jaxlora.storage import store
from jaxlora.training import job
from tests.training import toy, worker


def start(role, folder, *job, module="tests.training.worker"):
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", module, role, *map(str, (folder, *job))]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(*children):
    """Each child's exit status and output. One that hangs fails the test."""
    with contextlib.ExitStack() as stack:
        for child in children:
            stack.enter_context(child)
            stack.callback(child.kill)
        outputs = [child.communicate(timeout=150)[0] for child in children]
        return [child.returncode for child in children], outputs


def run_job(role, folder, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return finish(*(start(role, folder, port, rank, **options) for rank in range(2)))


def test_five_steps_a_save_and_three_more_in_a_fresh_process(tmp_path):
    state = worker.steps(worker.new_state(), range(5))
    jl.save_state(state, tmp_path)
    statuses, outputs = finish(start("three_more", tmp_path))
    assert statuses == [0], outputs
    assert toy.bits(jl.load_state(tmp_path, worker.new_state())) == toy.bits(worker.steps(state, range(5, 8)))


def test_two_processes_with_two_devices_each(tmp_path):
    out, expected = tmp_path / "out", toy.train(**worker.JOB)
    statuses, outputs = run_job("die", tmp_path)
    assert statuses[0] != 0 and statuses[1] == -signal.SIGKILL, outputs
    assert ["on 4 x cpu" in output for output in outputs] == [True, False]
    for rank in range(2):
        toy.assert_close(dict(np.load(tmp_path / f"default-{rank}.npz")), toy.train().adapter)
    assert toy.logged(out) == [1, 2, 3]
    names = ("step-00000001", "step-00000001.part-1")
    first, second = (store.load(out / "checkpoints" / name, kind="checkpoint", version=3)[0] for name in names)
    assert first and second and not first.keys() & second.keys()

    alone = toy.train(out=shutil.copytree(out, tmp_path / "copy"), **worker.JOB)
    assert toy.bits(alone.adapter) == toy.bits(expected.adapter)

    statuses, outputs = run_job("restart", tmp_path)
    assert statuses == [0, 0], outputs
    assert all("terminated" in output for output in outputs) and "Resuming from step 4" in outputs[0]
    for rank in range(2):
        assert toy.bits(dict(np.load(tmp_path / f"resumed-{rank}.npz"))) == toy.bits(expected.adapter)
    assert toy.logged(out, "loss") == toy.column(expected)

    shutil.rmtree(out / "checkpoints" / "step-00000006.part-1")
    steps = []
    toy.train(out=out, callbacks=[lambda run: steps.append(run.step)], **worker.JOB)
    assert steps == [5, 6]


def test_a_checkpoint_from_mid_evaluation_survives_a_kill_in_its_second_save(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "validate", interrupt)
        assert toy.train(out=tmp_path / "out", **worker.JOB).step == 3  # It is saved before its evaluation.
    statuses, outputs = run_job("die_saving_again", tmp_path)
    assert (tmp_path / "saved-0").exists() and -signal.SIGKILL in statuses, outputs
    steps = []
    resumed = toy.train(out=tmp_path / "out", callbacks=[lambda run: steps.append(run.step)], **worker.JOB)
    assert steps == [4, 5, 6] and toy.bits(resumed.adapter) == toy.bits(toy.train(**worker.JOB).adapter)


def test_a_short_soak(tmp_path):
    command = [sys.executable, "-m", "bench", "soak", "--quick", "--out", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    (figures,) = json.loads((tmp_path / "soak.json").read_text())["contestants"]["jaxlora"]["runs"]
    assert [figures[name] for name in ("kills", "two processes", "unreadable", "damaged")] == [3, 1, 1, 1]
    assert figures["exports cut off by a kill"] == figures["exports cut off by a full disk"] == 1
