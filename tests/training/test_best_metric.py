"""The figure that chooses the best step must be known, and so must its direction."""

import pytest

import jaxlora as jl
from jaxlora.training import train as launch
from jaxlora.training.best import unclear_direction
from tests import tiny
from tests.objectives.packed import pairs
from tests.training import toy

MISTAKES = [0.9, 0.2, 0.5]


def log_mistakes(run):
    run.log(mistakes=MISTAKES[run.step - 1])


def test_the_direction_of_an_unknown_metric_is_asked_for(tmp_path):
    options = {"steps": 3, "best_metric": "mistakes", "callbacks": [log_mistakes], "out": tmp_path / "out"}
    with pytest.raises(jl.InputError, match=r"'mistakes'.*--less-is-better"):
        toy.train(**options)
    assert not (tmp_path / "out").exists() and toy.train(greater_is_better=False, **options).best_step == 2


def test_only_well_known_names_need_no_direction():
    def is_asked(name):
        return bool(unclear_direction(jl.TrainConfig(best_metric=name), ["maths"]))

    assert not any(map(is_asked, ["loss", "eval_maths_loss", "maths_exact_match", "BLEU", "rougeL", "rewards/short"]))
    assert all(map(is_asked, ["error_rate", "inaccuracy", "no_exact_match", "score", "rewards/short/std", "kl"]))


def test_a_run_that_began_before_it_was_asked_for_resumes(tmp_path, monkeypatch, caplog):
    options = {"best_metric": "mistakes", "callbacks": [log_mistakes], "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(launch, "unclear_direction", lambda *_: None)
        toy.train(steps=1, **options)
    assert toy.train(steps=2, **options).best_step == 1 and "as if more were" in caplog.text
    assert toy.train(steps=3, greater_is_better=True, **options).step == 3
    with pytest.raises(jl.InputError, match="greater_is_better was True"):
        toy.train(steps=3, greater_is_better=False, **options)


@pytest.mark.parametrize("shard", [False, True])
def test_a_name_that_nothing_measures_is_refused_before_any_update(tmp_path, monkeypatch, shard):
    monkeypatch.delattr(jl.Trainer, "step")
    model = jl.load_model(tiny.tiny_model().name, **{"shard": True, "devices": 2} if shard else {})
    adapter, data = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=["v_proj"])), jl.load_data(pairs())
    options = {"row_length": 64, "devices": 2, "best_metric": "acuracy", "out": tmp_path / "out"}
    with pytest.raises(jl.InputError, match="Did you mean 'accuracy'"):
        toy.train(model=model, adapter=adapter, data=data, eval_data=data, objective="dpo", **options)
    assert not (tmp_path / "out").exists()
