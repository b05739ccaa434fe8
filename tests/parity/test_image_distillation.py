"""Distilling on images from an adapter that shares the student's base, against PEFT."""

import numpy as np
import pytest

pytest.importorskip("peft")

import torch

import jaxlora as jl
from jaxlora.objectives import Distill
from tests.parity import vision
from tests.parity.test_images import RECORDS, adapted, written  # noqa: F401


def test_an_adapter_teaches_on_images_and_another_tower_is_refused(written, tmp_path):  # noqa: F811
    case, gaps = written("idefics3"), []
    theirs, teacher = adapted(case, tmp_path, r".*text_model.*_proj")
    data = jl.load_data(RECORDS, case.tokenizer)
    for number, record in enumerate(RECORDS):
        given, (trained,) = vision.inputs(case.processor, record["messages"], record["images"]), data[number].trained
        with torch.no_grad():
            p, q = (x(**given).logits[0, : len(trained) - 1].double().log_softmax(-1) for x in (theirs, case.theirs))
        gaps += (p.exp() * (p - q)).sum(-1).numpy()[trained[1:]].tolist()
    found = jl.evaluate(case.model, data, objective=Distill(teacher=teacher, on_policy=0, beta=0), devices=1)
    assert found["loss"] == pytest.approx(np.mean(gaps), rel=1e-4)

    start, config = jl.init_adapter(case.model), jl.TrainConfig(steps=1, devices=1, progress=False)
    run = jl.train(case.model, start, data, config, objective=Distill(teacher=teacher, on_policy=0.5, max_new_tokens=3))
    assert run.history[0]["grad_norm"] > 0 and 0 < run.history[0]["sampled_labels"] < 1
    for other in (jl.load_model(case.folder), adapted(case, tmp_path / "all", "all-linear")[1]):
        with pytest.raises(jl.InputError, match="would see through another vision tower"):
            jl.evaluate(case.model, data, objective=Distill(teacher=other, on_policy=0), devices=1)
