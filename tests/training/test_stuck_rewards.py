"""Rewards that hang, or that start processes, and GRPO that learns nothing."""

import contextlib
import ctypes
import multiprocessing
import signal
import sys
import time
from pathlib import Path

import pytest

import jaxlora as jl
from jaxlora.runs import learning, watchdog
from tests.inference.talker import talker
from tests.objectives import rollout_job as job
from tests.training import toy
from tests.training.test_processes import finish, start


def train(trouble=lambda: None, **options):
    """The reward meets its `trouble` in the third update."""

    def tests_pass(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            trouble()
        return job.low_tokens(completion_ids)

    return job.train(talker().model, talker().tokenizer, tests_pass, **{"steps": 4} | options)


@pytest.fixture(scope="module")
def unbroken():
    return toy.bits(train().adapter)


def hang_and_catch_all():
    with contextlib.suppress(BaseException):
        time.sleep(100)


def test_hang_timeout_saves_and_names_the_reward(tmp_path, unbroken):
    with pytest.raises(
        jl.TrainingError, match="after step 2: the reward 'tests_pass' has not returned for 3"
    ) as caught:
        train(hang_and_catch_all, out=tmp_path, hang_timeout=3)
    assert caught.value.recoverable and caught.value.run.checkpoints == [2]
    assert toy.bits(train(out=tmp_path).adapter) == unbroken


@pytest.mark.parametrize("then", [hang_and_catch_all, lambda: None, lambda: 1 / 0], ids=["hangs", "returns", "raises"])
def test_sigterm_in_a_reward_saves_without_its_scores(tmp_path, unbroken, caplog, then):
    """A scheduler signals the reward's child processes too, so scores that it does return may be wrong."""
    with pytest.raises(SystemExit, match="143"):
        train(lambda: (signal.raise_signal(signal.SIGTERM), then()), out=tmp_path)
    assert jl.load_run(tmp_path).checkpoints == [2] and "the reward 'tests_pass'" in caplog.text
    assert toy.bits(train(out=tmp_path).adapter) == unbroken


def test_a_reward_that_hangs_on_the_saved_answers_is_named_too(tmp_path, unbroken):
    train(out=tmp_path, steps=3)
    with pytest.raises(jl.TrainingError, match="the reward 'tests_pass' has not returned for 1 "):
        train(hang_and_catch_all, out=tmp_path, hang_timeout=1)


def stuck_in_c():
    signal.raise_signal(signal.SIGTERM)
    mutex, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def test_a_reward_that_cannot_be_interrupted_still_leaves_a_checkpoint(tmp_path):
    statuses, (output,) = finish(start("stuck", tmp_path, module=__name__))
    assert statuses == [143] and "the reward 'tests_pass' had not returned" in output.splitlines()[-1], output
    assert jl.load_run(tmp_path).checkpoints == [2]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_process_that_is_started_in_a_run_ends_when_it_is_terminated():
    codes = []

    def start_and_terminate(run):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        child.start()
        time.sleep(0.2 * (run.step == 1))  # Otherwise the signal comes before the child has run any Python.
        child.terminate()
        child.join(10)
        codes.append(child.exitcode)
        child.kill()

    assert toy.train(steps=4, callbacks=[start_and_terminate]).status == "finished"
    assert codes == [-signal.SIGTERM] * 4 and not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_mostly_flat_groups_bring_a_warning_during_the_run_and_at_its_end(caplog):
    def rarely(completion_ids, trainer_state):
        return job.low_tokens(completion_ids) if trainer_state.global_step % 3 == 2 else [0] * len(completion_ids)

    during = toy.at(5, lambda _: seen.append(caplog.text))
    seen = []
    run = job.train(talker().model, talker().tokenizer, rarely, steps=6, callbacks=during)
    assert "In 4 of the last 5 steps, nothing was learnt. All answers to a prompt had the same reward" in seen[0]
    assert "In 4 of the run's 6 steps" in caplog.text and "steps that learnt nothing: 4" in repr(run)


@pytest.mark.parametrize(
    ("flat_groups", "grad_norm", "said"), [(0.2, 0, "The gradient was 0"), (1, 0.01, "same reward"), (0.9, 1, "")]
)
def test_either_sign_of_learning_nothing_is_enough(caplog, flat_groups, grad_norm, said):
    history = [{"flat_groups": flat_groups, "grad_norm": grad_norm, "reward": 0.5, "truncated": 0}] * 8
    watcher = learning.IdleWarning(history)
    watcher(None), watcher(None)
    assert len(caplog.records) == bool(said) and said in caplog.text


if __name__ == "__main__":
    watchdog.GRACE_SECONDS = 1
    train(stuck_in_c, out=Path(sys.argv[2]))
