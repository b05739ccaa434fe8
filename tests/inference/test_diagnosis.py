"""`diagnose` and `jaxlora doctor --model`. Each check is shown to be able to fail."""

import dataclasses
import shutil

import numpy as np
import pytest

import jaxlora as jl
from jaxlora.cli import main
from jaxlora.inference import diagnosis, scoring
from jaxlora.storage import files
from tests.hub import SMOL, served_commit
from tests.inference.talker import talker


def failed(model, tokenizer):
    return [each.name for each in jl.diagnose(model, tokenizer) if not each.ok]


def test_random_weights_compute_consistently_but_do_not_work(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--model", str(talker().folder)])
    lines = capsys.readouterr().out.splitlines()[-5:]
    assert ["FAILED" in line for line in lines[:4]] == [True, True, False, False] and "does not work" in lines[4]


def test_a_cache_that_forgets_and_rows_that_leak_are_found(monkeypatch):
    def leaking(model, bound, batch, reader, read=scoring._read):
        return read(
            model, bound, dataclasses.replace(batch, tokens=np.roll(batch.tokens, batch.sequence_id.max())), reader
        )

    monkeypatch.setattr(diagnosis, "decode_step", lambda cache, ids, donate: (jl.decode_step(cache, ids)[0], cache))
    monkeypatch.setattr(scoring, "_read", leaking)
    assert failed(talker().model, talker().tokenizer)[2:] == ["Cached decoding", "Packed examples"]


@pytest.mark.hub
def test_a_real_model_passes_and_a_copy_with_the_wrong_rope_does_not(tmp_path):
    model = jl.load_model(SMOL, revision=served_commit(SMOL))
    tokenizer = jl.load_tokenizer(model.origin.folder)
    loss, recall = diagnosis._losses(model, tokenizer)
    assert loss < diagnosis._LOSS_LIMIT and recall < diagnosis._RECALL_LIMIT
    shutil.copy(model.origin.folder / "model.safetensors", tmp_path)
    files.write_json(
        tmp_path / "config.json", files.read_json(model.origin.folder / "config.json") | {"rope_theta": 100}
    )
    assert diagnosis._losses(jl.load_model(tmp_path), tokenizer)[1] > diagnosis._RECALL_LIMIT
