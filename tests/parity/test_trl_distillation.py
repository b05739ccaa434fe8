"""Whole runs of distillation beside TRL's trainer, which is given the answers that ours sampled."""

import pytest

pytest.importorskip("trl")

import trl

from jaxlora.core.policy import Policy
from jaxlora.objectives import Distill
from tests.parity import reference
from tests.parity.test_trl_runs import EOS, TEXTS, assert_same_run, folder, ours  # noqa: F401


@pytest.mark.parametrize(("beta", "temperature"), [(1.0, 1.0), (0.0, 1.0), (0.3, 0.7)])
def test_distillation_on_the_same_answers(folder, tmp_path, monkeypatch, beta, temperature):  # noqa: F811
    teacher, drawn, draw = tmp_path / "teacher", [], Policy.draw
    reference.write_reference(teacher, vocab_size=12, hidden_size=48, eos_token_id=EOS, bos_token_id=None)

    def noted(*arguments, **options):
        rollout = draw(*arguments, **options)
        drawn.append([each.tokens[each.sampled].tolist() for (each,) in rollout])
        return rollout

    monkeypatch.setattr(Policy, "draw", noted)
    records, settings = [{"prompt": text} for text in TEXTS], {"beta": beta, "temperature": temperature}
    start, run = ours(folder, tmp_path, records, "distill", Distill(teacher=teacher, max_new_tokens=9, **settings), 4)
    assert {ids[-1] == EOS for batch in drawn for ids in batch} == {False, True}

    monkeypatch.setattr(trl.DistillationTrainer, "_generate_single_turn", lambda *_, **__: drawn.pop(0))
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    options = {"teacher_model": reference.load_reference(teacher)}
    assert_same_run(folder, tmp_path, start, run, records, "Distillation", settings, **options)
    assert not drawn and min(each["loss"] for each in run.history) > 1e-3
