"""A device or a peer that stops answering. Each case has processes of its own, since a hang outlives the run."""

import sys
import time
from pathlib import Path

import jax

import jaxlora as jl
from jaxlora.runs import watchdog
from tests.training import toy
from tests.training.test_processes import finish, run_job, start

STUCK = []


def stalling(model, adapter, batch, key):
    jax.debug.callback(lambda: time.sleep(600 * len(STUCK)))
    return toy.squared_error(model, adapter, batch, key)


def device(folder):
    """The first run compiles, so that the short limit of the second is not spent on that."""
    toy.train(objective=stalling, steps=1)
    toy.train(objective=stalling, out=folder, save_every=1, hang_timeout=8, callbacks=toy.at(2, STUCK.append))


def peer(folder, rank):
    toy.train(devices=None, steps=1)
    toy.train(
        devices=None, out=folder, save_every=1, hang_timeout=8, callbacks=toy.at(3, lambda _: time.sleep(600 * rank))
    )


def test_a_device_that_hangs_ends_the_run_and_its_checkpoint_resumes(tmp_path):
    statuses, (output,) = finish(start("device", tmp_path, module=__name__))
    assert statuses == [1] and "after step 2: a device has not answered for 8 seconds" in output.splitlines()[-1], (
        output
    )
    steps = []
    resumed = toy.train(objective=stalling, out=tmp_path, callbacks=[lambda run: steps.append(run.step)])
    assert steps == [3, 4, 5] and toy.bits(resumed.adapter) == toy.bits(toy.train(objective=stalling).adapter)


def test_a_peer_that_hangs_ends_the_job(tmp_path):
    statuses, outputs = run_job("peer", tmp_path, module=__name__)
    assert statuses == [1, 1] and "another process of the job has not answered for 8 seconds" in outputs[0], outputs
    steps = []
    toy.train(out=tmp_path, callbacks=[lambda run: steps.append(run.step)])
    assert steps in ([3, 4, 5], [4, 5]) and toy.logged(tmp_path) == [1, 2, 3, 4, 5]


def test_a_slow_callback_is_no_hang():
    toy.train(steps=2)
    assert toy.train(steps=2, hang_timeout=3, callbacks=toy.at(1, lambda _: time.sleep(4))).status == "finished"


if __name__ == "__main__":
    role, folder, *job = sys.argv[1:]
    watchdog.GRACE_SECONDS = 2
    if job:
        jl.parallel.start_distributed(
            coordinator=f"127.0.0.1:{job[0]}", processes=2, process_id=int(job[1]), timeout=10
        )
    globals()[role](Path(folder), *map(int, job[1:]))
