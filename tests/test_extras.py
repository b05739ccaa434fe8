"""Each extra that is missing is named with its install command. The clean installs run this with none installed."""

import importlib.util
import sys
import tomllib
from pathlib import Path

import pytest

import jaxlora as jl
from jaxlora.cli import main
from jaxlora.kernels.gpu import cards
from jaxlora.runs.trackers import TRACKERS
from tests.inference.talker import talker
from tests.tiny import write_model
from tests.training import toy

NO_MODULE = {"cuda", "peers", "test", "dev"}  # `jaxlora doctor` names JAX's builds, and the others are for developers.


def holding(folder, name):
    (folder / name).write_text("x")
    return folder


def merge_to_gguf(folder):
    jl.save_gguf(jl.load_model(write_model(folder)), folder / "model.gguf")


USES = {
    "datasets": ("datasets", lambda folder: jl.load_data("owner/name")),
    "parquet": ("pyarrow", lambda folder: jl.load_data(holding(folder, "a.parquet"))),
    "gguf": ("gguf", merge_to_gguf),
    "plot": ("matplotlib", lambda folder: toy.train().plot()),
    "math": ("math_verify", lambda folder: jl.rl.math(["1"], answer=[1])),
    "sentencepiece": ("sentencepiece", lambda folder: jl.load_tokenizer(holding(folder, "tokenizer.model"))),
    "tekken": ("mistral_common", lambda folder: jl.load_tokenizer(holding(folder, "tekken.json"))),
    "cuda13": ("jax_plugins", lambda folder: jl.plan(write_model(folder), length=8, gpu="h100")),
    **{name: (kind.module, lambda x, name=name: toy.train(out=x, report_to=name)) for name, kind in TRACKERS.items()},
}


def test_every_extra_is_tried():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert USES.keys() == project["optional-dependencies"].keys() - NO_MODULE


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_is_named(extra, tmp_path, monkeypatch):
    module, use = USES[extra]
    if extra == "cuda13":
        monkeypatch.setattr(cards, "_PLUGINS", ())
    elif importlib.util.find_spec(module):
        for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
            monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(jl.InputError, match=rf"pip install '\.\[{extra}\]'"):
        use(tmp_path)
    assert extra not in TRACKERS or not list(tmp_path.iterdir())


def test_the_main_job_needs_no_extra(tmp_path, monkeypatch):
    for module in {module for module, _ in USES.values()} - {"jax_plugins"}:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text("prompt,completion\na,b\n")
    Path("run.yaml").write_text(
        f"model: {talker().folder}\ndata: train.csv\nout: run\nsteps: 1\ndevices: 1\nrank: 2\ntargets: v_proj"
    )
    answering = "generate --adapter run/adapter --data train.csv --out answers.jsonl --max-new-tokens 2"
    for command in ("train --config run.yaml", answering):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
    assert '"completion": "b", "generated": ' in Path("answers.jsonl").read_text()
