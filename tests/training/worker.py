"""What the child processes of test_processes.py do: `python -m tests.training.worker ROLE FOLDER [PORT RANK]`."""

import logging
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxlora as jl
from jaxlora import parallel
from jaxlora.core import programs
from jaxlora.runs.checkpoints import Checkpoints
from tests.training import toy

JOB = {"data": toy.examples(38), "batch_size": 18, "eval_data": toy.HELD_OUT, "steps": 6, "reproducible": True}


def new_state():
    return jl.init_state(toy.MODEL, toy.ADAPTER, objective=toy.with_dropout, accumulate=2)


def steps(state, seeds):
    for seed in seeds:
        state, _ = jl.train_step(toy.MODEL, state, toy.examples(2, seed))
    return state


def three_more(folder):
    jl.save_state(steps(jl.load_state(folder, new_state()), range(5, 8)), folder)


def die(folder, rank):
    """Train in the default mode, then lose the second process in the middle of a reproducible run."""
    total = parallel.all_reduce(parallel.shard(np.array([1.0, 2.0]) + 2 * rank), method="ring")
    assert np.asarray(total).tolist() == [10, 10]
    np.savez(folder / f"default-{rank}.npz", **toy.train(devices=None).adapter)
    callbacks = toy.at(3, lambda _: signal.raise_signal(signal.SIGKILL)) if rank else []
    toy.train(out=folder / "out", devices=None, save_every=1, callbacks=callbacks, **JOB)


def with_options(folder, rank):
    """Train with a GPU's compiler options, which pmap cannot carry between processes."""
    programs.determinism = lambda model, device: (("xla_gpu_deterministic_ops", True),)
    for name, options in {"default": {}, "reproducible": JOB}.items():
        np.savez(folder / f"{name}-{rank}.npz", **toy.train(devices=None, **options).adapter)


def restart(folder, rank):
    """Resume; stop together when only the second process is told to; resume again and finish."""
    try:
        callbacks = toy.at(4, lambda _: signal.raise_signal(signal.SIGTERM)) if rank else []
        toy.train(out=folder / "out", devices=None, callbacks=callbacks, **JOB)
    except SystemExit:
        print("terminated")
    np.savez(folder / f"resumed-{rank}.npz", **toy.train(out=folder / "out", devices=None, **JOB).adapter)


def die_saving_again(folder, rank):
    """The second process dies before its part of the next save, and the first once its own part is on disk."""
    start = Checkpoints.start

    def start_and_die(self, *args):
        if rank == 0:
            start(self, *args)
            self.abandon()
        (folder / f"saved-{rank}").touch()
        while not (folder / "saved-0").exists():
            time.sleep(0.05)
        signal.raise_signal(signal.SIGKILL)

    Checkpoints.start = start_and_die
    toy.train(out=folder / "out", devices=None, save_every=1, **JOB)


if __name__ == "__main__":
    role, folder, *job = sys.argv[1:]
    logging.basicConfig()
    logging.getLogger("jaxlora").setLevel(logging.INFO)
    if job:
        parallel.use_cpu_devices(2)
        parallel.start_distributed(coordinator=f"127.0.0.1:{job[0]}", processes=2, process_id=int(job[1]), timeout=20)
        assert not jax.config.jax_enable_compilation_cache  # With it, the restart hangs on jax 0.12.
    globals()[role](Path(folder), *map(int, job[1:]))
