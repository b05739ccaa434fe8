"""Every notebook runs in a real kernel, at its small size and on a tiny model."""

import importlib
import sys
from pathlib import Path

import pytest

from tests.inference.talker import write_talker

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_the_notebooks_are_found():
    assert NOTEBOOKS


@each_notebook
def test_is_valid_and_can_be_read_without_running_it(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert path.stat().st_size < 200_000


@each_notebook
def test_runs_quietly_with_each_training_cell_twice(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLORA_SMALL", "1")
    if path.stem == "receipts":
        pytest.importorskip("peft")
        importlib.import_module("tests.parity.vision").write_checkpoint(tmp_path / "model", "qwen2_5_vl")
    else:
        write_talker(tmp_path / "model")
    monkeypatch.setenv("JAXLORA_MODEL", str(tmp_path / "model"))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))  # Not a user's own "python3" kernel.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    work = tmp_path / "work"
    work.mkdir()
    cells = [
        nbformat.v4.new_code_cell(cell.source)
        for cell in nbformat.read(path, as_version=4).cells
        if cell.cell_type == "code"
        for _ in range(2 if "training" in cell.metadata.get("tags", []) else 1)
    ]

    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells), cwd=work, kernel_name="python3", timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert not list(work.iterdir())
