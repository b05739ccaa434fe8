import json

import pytest


def test_prompts_alone_are_distilled_and_the_folder_is_enough_to_evaluate_and_resume(cli, at, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "{n} is"}}\n' for n in range(4)))
    own = {"objective": "distill", "teacher": at.adapter, "max_new_tokens": 4, "beta": 0.5, "devices": 1}
    cli("train", model=at.model, data=prompts, eval_data=prompts, steps=1, out=tmp_path / "run", **own)
    cli("train", config=tmp_path / "run", steps=2)
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    found = json.loads(cli("eval", "--json", adapter=tmp_path / "run" / "adapter", data=prompts, devices=1).out)
    assert last["step"] == 2 and found["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)

    found = json.loads(cli("eval", "--json", model=at.model, data=at.sft, on_policy=0, **own).out)
    assert found["labels"] == 8 * 6 and 0 < found["loss"] < found["forward_kl"]
    assert "needs --teacher" in cli("eval", model=at.model, data=prompts, objective="distill", expect=2).err
    assert "belongs to --objective distill" in cli("eval", model=at.model, data=at.sft, teacher=at.model, expect=2).err
