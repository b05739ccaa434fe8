"""Progress, displays, plots and recorded settings."""

import errno
import io
import json
import sys
import types
from xml.etree import ElementTree

import pytest

import jaxlora as jl
from tests.training import toy


def test_the_bar_goes_to_stderr(capsys):
    toy.train(progress=True, eval_data=toy.HELD_OUT)
    printed = capsys.readouterr()
    assert not printed.out
    assert all(part in printed.err for part in ("5/5", " left", "examples/s", "validation"))


def test_a_notebook_gets_one_picture_that_is_redrawn(monkeypatch, capsys):
    ipython = pytest.importorskip("IPython")
    shown = []

    def display(bundle, **_):
        return types.SimpleNamespace(update=lambda bundle, **_: shown.append(bundle))

    monkeypatch.setattr(ipython, "get_ipython", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", display)
    toy.train(progress=True, eval_data=toy.HELD_OUT)
    assert "step 1 of 5" in shown[0]["text/plain"] and " left" in shown[0]["text/plain"]
    curves = ElementTree.fromstring(shown[-1]["image/svg+xml"]).findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [5, 2]
    assert not capsys.readouterr().err


def test_history_goes_into_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame(toy.train(eval_data=toy.HELD_OUT).history)
    assert frame.step.tolist() == [1, 2, 3, 4, 5] and frame.eval_loss.count() == 2
    assert all(dtype.kind in "if" for dtype in frame.dtypes)


def test_plot():
    figure = pytest.importorskip("matplotlib.figure")
    run = toy.train(eval_data=toy.HELD_OUT)
    training, validation = run.plot(ax=figure.Figure().subplots()).lines
    assert list(training.get_ydata()) == toy.column(run) and list(validation.get_xdata()) == [3, 5]
    with pytest.raises(jl.InputError, match="Did you mean 'grad_norm'"):
        run.plot("gradnorm")


def test_displays_are_short_and_escaped(tmp_path):
    run = toy.train(out=tmp_path / "<b>", steps=1)
    assert repr(run) == f"Run(status: finished, step: 1 of 1, loss: {run.history[0]['loss']:.4g}, out: {tmp_path}/<b>)"
    assert "&lt;b&gt;" in run._repr_html_() and "<b>" not in run._repr_html_()


def test_the_recorded_settings_make_the_same_config(tmp_path):
    run = toy.train(out=tmp_path, steps=1, betas=(0.8, 0.9), notes={"data": tmp_path / "é.jsonl"})
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert run.settings.items() <= settings.items() and settings["notes"] == {"data": f"{tmp_path}/é.jsonl"}
    config = jl.TrainConfig(**settings["train"])
    assert (config.betas, config.to_dict()) == ((0.8, 0.9), settings["train"])


def test_a_bar_whose_reader_has_gone_does_not_end_the_run(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(sys, "stderr", Closed())
    assert toy.train(progress=True).status == "finished"
