"""Reading runs back, comparing them, branching them and interrupting a loop over them."""

import shutil
import signal
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxlora as jl
from jaxlora.runs.report import seconds_left
from tests.inference.taught import taught
from tests.tiny import tiny_model
from tests.training import toy


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return toy.train(out=tmp_path_factory.mktemp("first"), steps=7, save_every=2, eval_data=toy.HELD_OUT)


def test_a_run_comes_back_from_its_folder():
    t = taught()
    before, run = toy.contents(t.out), jl.load_run(t.out)
    assert (repr(run), run.history, run.settings) == (repr(t.run), t.run.history, t.run.settings)
    assert toy.bits(run.adapter) == toy.bits(t.run.adapter) == toy.bits(run.adapter_at(60))
    assert run.checkpoints == [30, 60] and toy.bits(run.adapter_at(30)) != toy.bits(run.adapter)
    with pytest.raises(jl.InputError, match="it has 30, 60"):
        run.adapter_at(7)
    assert toy.contents(t.out) == before
    with pytest.raises(jl.InputError, match="not a run's folder"):
        jl.load_run(t.adapter)


def test_a_checkpoints_adapter_is_that_of_its_step(first):
    assert toy.bits(jl.load_run(first.folder).adapter_at(4)) == toy.bits(toy.train(steps=4).adapter)


def test_a_run_that_was_killed_gives_its_newest_checkpoint(tmp_path):
    stopped = toy.train(out=tmp_path, callbacks=toy.stop_at(3))
    shutil.rmtree(tmp_path / "adapter")
    run = jl.load_run(tmp_path)
    assert (run.status, run.step, run.steps) == ("unfinished", 3, 5) and toy.bits(run.adapter) == toy.bits(
        stopped.adapter
    )


@pytest.mark.parametrize("name", ["reward", "two-processes"])
def test_a_released_run_opens(name):
    run = jl.load_run(Path(__file__).parents[1] / "stored" / "runs-v1" / name, model=tiny_model())
    assert run.step == 2 and run.adapter_at(2).has_head == (name == "reward")
    assert any(tensor.any() for key, tensor in run.adapter_at(2).tensors().items() if "lora_B" in key)


def test_runs_are_plotted_together_with_labels(first):
    figure, other = pytest.importorskip("matplotlib.figure"), toy.train(learning_rate=0.01)
    ax = jl.plot_runs({"_$a$": first.folder, 0.01: other}, ax=figure.Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().texts] == [r" _\$a\$", r" _\$a\$, validation", "0.01"]
    assert [list(line.get_ydata()) for line in ax.lines[::2]] == [toy.column(first), toy.column(other)]
    assert ax.lines[0].get_color() == ax.lines[1].get_color() != ax.lines[2].get_color()
    ax = jl.plot_runs([first, other], "grad_norm", ax=figure.Figure().subplots())
    assert [line.get_label() for line in ax.lines] == [first.folder.name, "run 2"]


def test_the_time_left_counts_evaluating_and_not_compiling():
    run = types.SimpleNamespace(history=[{"seconds": each} for each in (30, 1, 1, 1, 1)], step=5, steps=15)
    assert seconds_left(run, [30, 31, 36, 37, 42]) == 10 * (1 + 2)


def branch(source, out, **options):
    return toy.train(**{"out": out, "steps": 7, "eval_data": toy.HELD_OUT, "branch_from": source} | options)


def test_a_branch_with_no_change_is_the_unbroken_run(first, tmp_path):
    before, run = toy.contents(first.folder), branch(first.folder / "checkpoints" / "step-00000004", tmp_path)
    assert toy.bits(run.adapter) == toy.bits(first.adapter) and toy.logged(tmp_path, "loss") == toy.column(first)
    assert toy.contents(first.folder) == before and run.settings["branch"] == {"run": str(first.folder), "step": 4}


def test_a_branch_keeps_the_moments_and_the_data_order_under_another_rate(first, tmp_path):
    source = shutil.copytree(first.folder, tmp_path / "a") / "checkpoints" / "step-00000004"
    branch(source, tmp_path / "b", learning_rate=0.001, callbacks=toy.stop_at(5))
    shutil.rmtree(tmp_path / "a")
    run = branch(source, tmp_path / "b", learning_rate=0.001)
    adamw = optax.adamw(lambda step: jax.numpy.where(step < 4, 0.05, 0.001), weight_decay=0)
    toy.assert_close(run.adapter, toy.train(steps=7, optimizer=adamw, learning_rate=2e-4).adapter)
    np.testing.assert_allclose(toy.column(run, "learning_rate"), [0.05] * 4 + [0.001] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2, "steps": 9}, "batch_size was 4 and is now 2"),
        ({"data": toy.examples(9), "steps": 9}, "training data differs"),
        ({}, "Ask for more steps"),
        ({"out": None}, "set out"),
        ({"branch_from": "absent"}, "holds no checkpoint"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(first, tmp_path, options, message):
    with pytest.raises(jl.InputError, match=message):
        branch(first.folder, **{"out": tmp_path} | options)
    assert not toy.contents(tmp_path)


def test_a_run_is_no_branch_of_itself(first):
    with pytest.raises(jl.InputError, match="did not branch from"):
        branch(first.folder, first.folder, steps=9)


def test_an_interrupt_can_raise_after_saving(tmp_path):
    interrupt = toy.at(2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        toy.train(out=tmp_path, raise_on_interrupt=True, callbacks=interrupt)
    assert (caught.value.run.status, caught.value.run.checkpoints) == ("interrupted", [2])
    assert toy.bits(toy.train(out=tmp_path).adapter) == toy.bits(toy.train().adapter)
